"""The cases of a capture, and those of the failures that a run has kept."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from mc2_harness.captures.arguments import SIZE_ARGUMENTS, TP_ARGUMENT, TP_SIZE_ARGUMENT
from mc2_harness.captures.folder import SavedCall, SavedTensor, rank_folder, read_capture
from mc2_harness.captures.kept import KEPT_FILES, kept_file, read_kept
from mc2_harness.captures.replayed import rerouted
from mc2_harness.cases.case import Case, SavedInputs
from mc2_harness.engine.config import RunConfig, Warn
from mc2_harness.engine.workers import flags_to_keep
from mc2_harness.errors import InputError
from mc2_harness.op_interface.call_readers import reader_of_entry
from mc2_harness.op_interface.extras import entries_of
from mc2_harness.op_interface.loading import load_operators
from mc2_harness.op_interface.seen_calls import NoRow, SeenCall, SeenTensor
from mc2_harness.results.plans import digest_of
from mc2_harness.results.store import INFO, load_run
from mc2_harness.results.wording import name_ranks
from mc2_harness.tensors.formats import FORMATS
from mc2_harness.tools.importers.imported import checked, row_of


class _Member(NamedTuple):
    """One rank's part in a call."""

    place: int
    """Among the rank's calls."""
    rank: int
    call: SavedCall


def captured_cases(capture: Path, warn: Warn) -> list[Case]:
    """Every call is a case, so that the record shows those that do not run."""
    by_rank = read_capture(capture)
    calls, groups = _joint_calls(by_rank)
    if not calls:
        raise InputError(f"{capture} holds no saved call")
    cases = []
    for (group, _), members in calls.items():
        first = members[0]
        name = f"call{first.place + 1}_{first.call.kernel}" + f"_from_rank{first.rank}" * bool(first.rank)
        if reasons := [member.call.not_saved for member in members if member.call.not_saved]:
            cases.append(_not_run(name, first.call, "SKIP", f"its tensors were not saved: {reasons[0]}"))
            continue
        try:
            if absent := sorted(groups[group] - {member.rank for member in members}):
                raise NoRow(f"{name_ranks(absent)} did not make this call")
            if len(members) == 1 < len(by_rank):
                raise NoRow(f"no other rank has its communicator, {first.call.group!r}")
            cases.append(_captured_case(capture, name, members))
        except InputError as reason:
            cases.append(_not_run(name, first.call, "ERROR", f"it cannot be replayed: {reason}"))
    if lost := sum(bool(case.not_run and case.not_run[0] == "SKIP") for case in cases):
        warn(f"{lost} of {len(cases)} calls were not saved, and are skipped. Capture with a larger budget_mb")
    return cases


def _not_run(name: str, call: SavedCall, status: Literal["SKIP", "ERROR"], reason: str) -> Case:
    for op in load_operators().values():
        if call.kernel in entries_of([op]):
            return Case(op=op.name, name=name, cells={}, not_run=(status, reason))
    raise InputError(f"the capture has a call of {call.kernel}, but no operator calls that kernel")


def _joint_calls(
    by_rank: Sequence[Sequence[SavedCall]],
) -> tuple[dict[tuple[str, int], list[_Member]], dict[str, set[int]]]:
    """By communicator and turn, in the order in which they were made. With the ranks of each communicator."""
    calls, groups = defaultdict[tuple[str, int], list[_Member]](list), defaultdict[str, set[int]](set)
    grids = _grids([call for own in by_rank for call in own])
    for rank, own in enumerate(by_rank):
        turns: Counter[str] = Counter()
        for place, call in enumerate(own):
            group = grids[call.group] if TP_SIZE_ARGUMENT in call.settings else call.group
            turns[group] += 1
            calls[group, turns[group]].append(_Member(place, rank, call))
            groups[group].add(rank)
    return dict(sorted(calls.items(), key=lambda item: item[1][0][:2])), groups


def _grids(calls: Sequence[SavedCall]) -> dict[str, str]:
    """For each EP communicator of a grid, a name for that grid. Its EP groups all meet the same TP groups."""
    crossing = defaultdict[str, set[str]](set)
    for call in (call for call in calls if TP_SIZE_ARGUMENT in call.settings):
        crossing[call.group].add(str(call.settings.get(TP_ARGUMENT)))
    return {group: str(sorted(names)) for group, names in crossing.items()}


def _rank_lists(members: Sequence[_Member]) -> dict[str, object]:
    """Of a grid, by the ranks' places in it."""
    names = {
        "ep": [each.call.group for each in members],
        "tp": [str(each.call.settings.get(TP_ARGUMENT)) for each in members],
    }
    return {
        f"{kind}_ranks_list": [
            [place for place, own in enumerate(found) if own == name] for name in dict.fromkeys(found)
        ]
        for kind, found in names.items()
    }


def _captured_case(capture: Path, name: str, members: Sequence[_Member]) -> Case:
    call, ranks = members[0].call, len(members)
    if not (reader := reader_of_entry(call.kernel)):
        raise NoRow(f"calls of {call.kernel} are saved, but no case takes their tensors")
    if any(
        (each.call.kernel, each.call.tensors.keys()) != (call.kernel, call.tensors.keys()) for each in members
    ):
        raise NoRow("the ranks made different calls")
    if (size := next(filter(None, map(call.settings.get, SIZE_ARGUMENTS)), ranks)) != ranks:
        raise NoRow(f"it is for {size} ranks, but {ranks} made it on the communicator {call.group!r}")
    renamed = {argument: reader.entries[call.kernel].get(argument, argument) for argument in call.tensors}
    tensors = {
        renamed[argument]: _seen(each, call.settings.get(f"{renamed[argument]}_dtype"))
        for argument, each in call.tensors.items()
    }
    seen = SeenCall(call.kernel, tensors, call.settings | _rank_lists(members), ranks, is_captured=True)
    row = row_of(reader, seen)
    if unread := seen.unread(seen.tensors):
        raise NoRow(f"{row.op.name} is tested without {', '.join(unread)}")
    saved = SavedInputs(
        paths=[str(rank_folder(capture, member.rank)) for member in members],
        calls=[member.place for member in members],
        digest=digest_of("".join(member.call.model_dump_json() for member in members).encode()),
    )
    rerouted(checked(row), saved)
    case = Case.of({"case_name": name, **row.cells}, op=row.op.name)
    return case.model_copy(update={"saved": saved, "notes": tuple(seen.notes)})


def _seen(tensor: SavedTensor, named_dtype: object) -> SeenTensor:
    """Another argument names a format that torch lacks. Two 4-bit values share a byte."""
    dtype, shape = named_dtype if isinstance(named_dtype, str) else tensor.dtype, list(tensor.shape)
    if shape and dtype in FORMATS and FORMATS[dtype].bits == 4:
        shape[-2 if tensor.transposed else -1] *= 2
    return SeenTensor(tuple(shape), dtype, transposed=tensor.transposed)


def kept_cases(folder: Path, config: RunConfig, warn: Warn) -> list[Case]:
    """Of one failed case's folder, or of all in a run's."""
    folders = sorted(
        {path.parent for path in [*folder.glob(KEPT_FILES), *folder.glob(f"cases/*/{KEPT_FILES}")]}
    )
    if not folders:
        raise InputError(
            f"{folder} holds no capture, and no inputs of a failed case. "
            "Give the folder of a capture, of a failed case (see its note), or of a run"
        )
    cases, flags = [], dict[str, None]()
    for each in folders:
        case, used = read_kept(min(each.glob(KEPT_FILES)))
        paths = list(_kept_files(each, case))
        digest = digest_of(b"".join(digest_of(path.read_bytes()).encode() for path in paths))
        # A captured call's routing is only in its capture.
        saved = (
            case.saved
            if case.saved and case.saved.calls
            else SavedInputs(paths=list(map(str, paths)), digest=digest)
        )
        cases.append(case.model_copy(update={"saved": saved}))
        flags[used] = None
    if (folder / INFO).is_file():
        kept = {(case.op, case.name) for case in cases}
        for record in load_run(folder).all_cases:
            if record.failed and (record.op, record.case_name) not in kept:
                reason = f"it kept no inputs. To run it again: {record.repro}"
                cases.append(Case(op=record.op, name=record.case_name, cells={}, not_run=("SKIP", reason)))
    for used in flags.keys() - {flags_to_keep(config)}:
        warn(f"it failed with {used}, and this replay has {flags_to_keep(config)}")
    return cases


def _kept_files(folder: Path, case: Case) -> Iterator[Path]:
    ranks = 1
    for column in ("world_size", "subgroups"):
        with suppress(ValueError):
            ranks *= int(str(case.cells.get(column)))
    for rank in range(ranks):
        if not (path := kept_file(folder, rank)).is_file():
            raise InputError(f"{folder} lacks {path.name}: copy every server's files into it")
        yield path
