"""A seeded fault for operators whose routing changes: the kernel keeps the first one that it saw."""

from mc2_harness.tensors.random_inputs import given_values
from mc2_harness.tensors.specs import Role
from mc2_harness.tools.selftest.injector import FaultInjector, Returned, Wrapper
from mc2_harness.verdict.uploads import Upload


def _with_first_routing(injector: FaultInjector, upload: Upload) -> Returned:
    first = injector.in_round(0)
    return first.real_on(
        upload.host | {spec.name: given_values(spec) for spec in first.with_role(Role.INDEX)}
    )


def _only_values_change(injector: FaultInjector) -> bool:
    """Where a shape follows the routing, an old one is a fault of shape."""
    rounds = [injector.in_round(number) for number in range(injector.rounds)]
    shapes = {tuple(output.shape for output in each.outputs.values()) for each in rounds}
    fitting = [injector.has_shapes_of(each) for each in rounds[1:]]
    if not fitting or not all(fitting) or injector.group.anyone(len(shapes) > 1):
        return False
    # An even routing may have no other form.
    truths = [each.truth(each.probe_inputs(), with_noise=False)[injector.main].data for each in rounds[:2]]
    return injector.group.anyone(not truths[0].equal(truths[1]))


OLD_ROUTING = Wrapper("keeps its first ids and counts", "stale", _with_first_routing, _only_values_change)
