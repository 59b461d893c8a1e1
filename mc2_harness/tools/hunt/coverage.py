"""What a hunt has covered. Only a case that reached a verdict counts."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from mc2_harness.op_interface.operator import Operator
from mc2_harness.results.record import Result, Status


class Coverage:
    def __init__(self, op: type[Operator]) -> None:
        self._op = op
        self.passed = self.failed = 0
        self.not_judged: list[Result] = []
        self._kinds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._values: defaultdict[str, list[object]] = defaultdict(list)
        self._sizes: defaultdict[str, list[int]] = defaultdict(list)

    @property
    def cases(self) -> int:
        return self.passed + self.failed + len(self.not_judged)

    def add(self, operator: Operator, result: Result) -> None:
        self.passed += result.status is Status.PASS
        self.failed += result.status is not Status.PASS
        patterns = [name for name in ("stress", "weight_same") if getattr(operator, name)]
        groups = f"{operator.subgroups} subgroups of " if operator.subgroups > 1 else ""
        self._kinds["data"][operator.data] += 1
        self._kinds["calls"].update(patterns or ["plain"])
        self._kinds["ranks"][f"{groups}{operator.ranks}"] += 1
        for name, value in operator.point().items():
            if name in self._op.sizes:
                self._sizes[name].append(value)
            elif value not in self._values[name]:
                self._values[name].append(value)

    def lines(self) -> Iterator[str]:
        for topic, counts in self._kinds.items():
            yield f"  {topic:8} " + ", ".join(f"{kind} ({count})" for kind, count in sorted(counts.items()))
        if self._sizes:
            yield "  sizes    " + ", ".join(
                f"{n} {min(each)} to {max(each)}" for n, each in self._sizes.items()
            )
        if options := self._op.options:
            seen = {name: sum(value in self._values[name] for value in options[name]) for name in options}
            yield "  options  " + ", ".join(
                f"{name} {seen[name]} of {len(options[name])}" for name in options
            )
        if self.not_judged:
            yield f"  {len(self.not_judged)} case(s) were not judged. The first: {self.not_judged[0].message}"
