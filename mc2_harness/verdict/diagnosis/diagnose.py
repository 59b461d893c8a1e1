from collections.abc import Sequence

from mc2_harness.op_interface.case import Case
from mc2_harness.results.record import Fault
from mc2_harness.verdict.looks import Look


def diagnose(case: Case, looks: Sequence[Look]) -> tuple[Fault, str]:
    own = [
        *(text for look in looks for text in [*look.malformations, *look.call.damage]),
        *(
            f"{name} {'probe' if look.call.is_probe else 'random'} {each.objection}"
            for look in looks
            for name, each in look.comparisons.items()
            if each.failed
        ),
    ]
    return "unknown", "; ".join(next(filter(None, case.group.share(own))))
