"""Give each kernel and copy its launch and labels, and each range the kernels launched inside it.

This goes a process at a time, because correlation ids restart in each and would otherwise join across ranks.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import (
    among,
    codes,
    concat,
    decoded,
    map_names,
    numbers,
    pick,
    split_by,
    take,
    without_unused_names,
)
from moescope.analysis.sources.derived import classes, communication, inference, layers, range_labels, waits
from moescope.analysis.sources.derived.communication import CommCalls
from moescope.analysis.sources.derived.intervals import reach_before
from moescope.analysis.sources.derived.labelling import Labeller, label_carriers
from moescope.analysis.sources.derived.launches import Launches
from moescope.analysis.sources.derived.process import ProcessTables
from moescope.analysis.sources.derived.range_labels import FIELDS, Labels, UserRanges
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.instrumentation.labels import ALL_AXES

_RANGE_COLUMNS = ["thread", "name", "start_ns", "end_ns"]
_ACTIVITY_COLUMNS = ["kind", "name", "start_ns", "end_ns", "correlation", "device"]
_INNER_RANGE_COLUMNS = [name for name in COLUMNS["ranges"] if name != "annotation"]
_CALL_COLUMNS = ("description", "sequence", "peer")  # A range's columns that move to the kernel that it launches.
# A send or a receive under such a name belongs to a layer, and not to a pipeline.
_WITHIN_LAYER = re.compile(r"(?i)all.?to.?all|a2a|dispatch|combine|\bring|attn|attention")
_CLASSES = (classes.COMMUNICATION, classes.UNCLASSIFIED, *classes.CLASSES, "memset", "graph")
_AXIS_OF_STAGE = {
    range_labels.DISPATCH: "ep", range_labels.COMBINE: "ep", range_labels.PIPELINE: "pp",
    range_labels.GATHER_PARAMS: "dp", range_labels.REDUCE_GRADS: "dp",
}  # fmt: skip


class Attribution:
    """One process's tables. With `one_rank` the process is a rank; otherwise each of its devices is."""

    def __init__(
        self,
        process: ProcessTables,
        vocabulary: NameRules,
        one_rank: bool,
        all_columns: bool,
        pp: tuple[int, int | None],
    ) -> None:
        self._process, self._vocabulary, self._one_rank = process, vocabulary, one_rank
        self._user_rows = process.user_ranges(_RANGE_COLUMNS)
        self._user_ranges = UserRanges(self._user_rows, process.main_thread, vocabulary)
        layers.number_virtual_stages(self._user_ranges.stated, pp)
        activity = process.fetch(["kernels", "copies"], list(COLUMNS["kernels"]) if all_columns else _ACTIVITY_COLUMNS)
        self._launches = Launches(activity, process.fetch(["calls"], [*_RANGE_COLUMNS, "correlation"]))
        self._launched = _LaunchTotals(self._launches, self._user_ranges)
        self._labeller: Labeller | None = None
        is_kernel = among(activity, "kind", "kernel")
        unattributed_ns = (numbers(activity, "end_ns") - numbers(activity, "start_ns"))[
            is_kernel & ~self._launches.known
        ]
        self.counts = Counter(
            kernels=int(is_kernel.sum()), unattributed=len(unattributed_ns), unattributed_ns=int(unattributed_ns.sum())
        )

    def totals(self) -> Iterator[pa.Table]:
        """Sums for each range name, which need no labels and so take a quarter of the time of `ranges`."""
        for batch in self._process.ranges([*_RANGE_COLUMNS, "annotation"]):
            self.counts["cut"] += int(numbers(batch, "cut").sum())
            batch = batch if numbers(batch, "annotation").all() else batch.filter(batch["annotation"])
            threads, starts, ends = _threads_and_times(batch)
            _, kernels, gpu_ns = self._launched.inside(threads, starts, ends)
            names = batch["name"].combine_chunks()
            weights = {"instances": 1, "cpu_ns": ends - starts, "kernels": kernels, "gpu_ns": gpu_ns}
            sums = {key: _sums(codes(names), values, len(names.dictionary)) for key, values in weights.items()}
            yield pa.table({"name": names.dictionary} | sums).filter(sums["instances"] > 0)

    def ranges(self) -> Iterator[pa.Table]:
        labeller = self._labeller or self._read_inner_ranges()[1]
        marks_of_users, users_seen = self._user_ranges.marks(), 0
        for batch in self._process.ranges([name for name in COLUMNS["ranges"] if name not in _CALL_COLUMNS]):
            threads, starts, ends = _threads_and_times(batch)
            first, kernels, gpu_ns = self._launched.inside(threads, starts, ends)
            labels = labeller.at(threads, starts)
            if not self._user_ranges.complete:
                labels.phase[labels.in_layer_stage() & (labels.phase < 0)] = range_labels.FORWARD
            marks, users = np.full(len(batch), -1), np.flatnonzero(among(batch, "kind", "user"))
            marks[users] = marks_of_users[users_seen : users_seen + len(users)]
            users_seen += len(users)
            added = {"range_name": self._user_ranges.range_name(threads, starts)} | labels.columns(
                self._user_ranges.stages
            )
            added |= {"marks": decoded(marks, range_labels.MARKS), "kernels": kernels, "gpu_ns": gpu_ns}
            yield _extend(batch, added | {"device": pick(self._launches.activity["device"], first)})

    def steps(self) -> pa.Table:
        """The ranges that mark a step."""
        is_step = self._user_ranges.marks() == range_labels.MARKS.index("step")
        ranges = self._user_rows.select(["thread", "start_ns", "end_ns", "cut"]).filter(is_step)
        first, _, _ = self._launched.inside(*_threads_and_times(ranges))
        steps = self._user_ranges.stated.values("step")[is_step]
        return _extend(ranges, {"step": steps, "device": pick(self._launches.activity["device"], first)})

    def activity(self) -> pa.Table:
        launches, activity = self._launches, self._launches.activity
        inner, self._labeller = self._read_inner_ranges()
        kernel_classes = self._classes()
        is_comm = kernel_classes == _CLASSES.index(classes.COMMUNICATION)
        calls = communication.describe(launches, is_comm, inner)
        operator = launches.innermost(inner, among(inner, "kind", "operator"))
        range_name = self._user_ranges.range_name(launches.threads, launches.starts)
        callers = pa.table({"range_name": range_name, "operator": pick(inner["name"], operator)})

        labels = self._labeller.at(launches.threads, launches.starts)
        self._label_communication(labels, calls, is_comm, callers)
        complete = self._user_ranges.complete
        inferred = np.zeros(len(activity), bool) if complete else self._infer(labels, calls, is_comm, callers)
        for stage, axis in (_AXIS_OF_STAGE | ({range_labels.ATTENTION: "cp"} if complete else {})).items():
            calls.axes[is_comm & (calls.axes < 0) & (labels.stage == stage)] = ALL_AXES.index(axis)
        self.counts["inferred"] += int(inferred.sum())

        added = {"class": decoded(kernel_classes, _CLASSES)} | launches.columns(self._one_rank)
        added |= {"range_name": range_name} | labels.columns(self._user_ranges.stages) | {"inferred": inferred}
        added |= {"operator": callers["operator"], "operator_start_ns": pick(inner["start_ns"], operator)}
        added |= {name: pick(inner[name], operator) for name in ("shapes", "dtypes", "scalars")}
        added |= calls.columns | {"axis": decoded(calls.axes, ALL_AXES), "added_ns": self._added_ns(is_comm)}
        return _extend(activity, added)

    def waits(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of `activity`, and the row that each waited for, or −1."""
        return waits.dependencies(self._launches.activity, self._process.fetch(["waits"], list(COLUMNS["waits"])))

    def _classes(self) -> np.ndarray:
        """Each row's index in _CLASSES. What is no kernel has its kind for a class."""
        activity = self._launches.activity
        by_name = map_names(activity, "name", lambda name: _CLASSES.index(self._vocabulary.kernel_class(name)))
        by_kind = map_names(activity, "kind", lambda kind: -1 if kind == "kernel" else _CLASSES.index(kind))
        return np.where(by_kind >= 0, by_kind, by_name)

    def _read_inner_ranges(self) -> tuple[pa.Table, Labeller]:
        """The operators and library ranges that launch something or have a payload, and a labeller that knows all."""
        kept, labelling = [], []
        for batch in self._process.ranges(_INNER_RANGE_COLUMNS):
            self.counts["cut"] += int(numbers(batch, "cut").sum())
            batch = without_unused_names(batch.filter(~among(batch, "kind", "user")))
            first, _, _ = self._launched.inside(*_threads_and_times(batch))
            kept.append(batch.filter((first >= 0) | (numbers(batch, "bytes") >= 0)))
            labelling.append(label_carriers(batch, self._vocabulary))
        return concat(kept), Labeller(self._user_ranges, concat(labelling), self._vocabulary)

    def _label_communication(self, labels: Labels, calls: CommCalls, is_comm: np.ndarray, callers: pa.Table) -> None:
        """A group's description says more than the module in which its call happened to be made."""
        unstated = labels.stage < 0 if self._user_ranges.complete else labels.in_layer_stage() | (labels.stage < 0)
        for axis, operations, stage in [
            ("pp", ("point_to_point", "send_recv"), range_labels.PIPELINE),
            ("dp", ("all_gather",), range_labels.GATHER_PARAMS),
            ("dp", ("reduce_scatter", "all_reduce"), range_labels.REDUCE_GRADS),
        ]:
            labels.stage[is_comm & unstated & calls.on_axis(axis) & calls.is_one_of(*operations)] = stage
        transfers = calls.is_one_of("point_to_point") & (labels.stage < 0) & (calls.axes < 0)
        for column in callers.column_names if transfers.any() else ():
            transfers &= map_names(callers, column, lambda name: bool(_WITHIN_LAYER.search(name)), 0) == 0
        labels.stage[transfers] = range_labels.PIPELINE

    def _infer(self, labels: Labels, calls: CommCalls, is_comm: np.ndarray, callers: pa.Table) -> np.ndarray:
        launches, activity = self._launches, self._launches.activity
        roles = map_names(activity, "name", lambda name: inference.role(name, self._vocabulary.kernel_class(name)))
        roles[~among(activity, "kind", "kernel")] = inference.OTHER
        in_update = map_names(callers, "range_name", lambda name: name.startswith("Optimizer.step"), 0)
        roles[in_update > 0] = inference.UPDATE
        could_exchange = calls.is_one_of("all_to_all", "dispatch", "combine", "notify", "barrier", "send_recv")
        may_exchange = calls.on_axis("ep") & ~calls.is_one_of("all_reduce", "broadcast")
        may_exchange |= (calls.axes < 0) & (could_exchange | (calls.operations < 0))
        columns = {
            "roles": roles,
            "names": codes(activity["name"].combine_chunks()),
            "durations": numbers(activity, "end_ns") - numbers(activity, "start_ns"),
            "communicates": is_comm,
            "may_exchange": may_exchange
            & ~np.isin(labels.stage, (range_labels.GATHER_PARAMS, range_labels.REDUCE_GRADS)),
            "in_layer": calls.on_axis("tp", "cp"),
            "directions": map_names(activity, "name", inference.named_direction),
            "backward": map_names(activity, "name", inference.named_backward, 0) > 0,
            "off_main": launches.known & (launches.threads != self._main_launcher()),
            "streams": numbers(activity, "stream"),
        }
        inferred = np.zeros(len(activity), bool)
        in_launch_order = np.lexsort((numbers(activity, "start_ns"), launches.starts))
        for rows in split_by(in_launch_order, self._rank_keys()):
            of_rank = Labels(*(getattr(labels, field)[rows] for field in FIELDS))
            kernels = inference.LaunchSequence(**{name: column[rows] for name, column in columns.items()})
            inferred[rows] = inference.infer(kernels, of_rank)
            for field in ("layer", "stage", "phase"):
                getattr(labels, field)[rows] = getattr(of_rank, field)
        return inferred

    def _main_launcher(self) -> int:
        """The main thread, or if that launches nothing, the thread that launches first."""
        threads, times = self._launches.threads[self._launches.known], self._launches.starts[self._launches.known]
        main = self._user_ranges.main_thread
        return main if not len(threads) or main in threads else threads[times.argmin()]

    def _rank_keys(self) -> np.ndarray:
        devices = numbers(self._launches.activity, "device")
        return np.zeros_like(devices) if self._one_rank else devices

    def _added_ns(self, is_comm: np.ndarray) -> np.ndarray:
        """What each row adds to the union of its rank's compute, communication, copies or memsets."""
        activity = self._launches.activity
        starts, ends = numbers(activity, "start_ns"), numbers(activity, "end_ns")
        categories = np.where(
            is_comm, 1, map_names(activity, "kind", lambda kind: {"copy": 2, "memset": 3}.get(kind, 0))
        )
        added = np.zeros_like(starts)
        for rows in split_by(np.argsort(starts, kind="stable"), 4 * self._rank_keys() + categories):
            added[rows] = np.maximum(ends[rows] - np.maximum(starts[rows], reach_before(ends[rows])), 0)
        return added


class _LaunchTotals:
    """Running totals of what each thread launched, so that a range's share is the difference of two."""

    def __init__(self, launches: Launches, user_ranges: UserRanges) -> None:
        activity, main = launches.activity, user_ranges.main_thread
        is_kernel = among(activity, "kind", "kernel")
        kernel_ns = np.where(is_kernel, numbers(activity, "end_ns") - numbers(activity, "start_ns"), 0)
        inherited = user_ranges.inherits_main_ranges(launches.threads, launches.starts)
        self._threads = {}
        for thread in {*np.unique(launches.threads[launches.known]), main} - {-1}:
            rows = np.flatnonzero((launches.threads == thread) | (inherited & (thread == main)))
            rows = rows[np.argsort(launches.starts[rows], kind="stable")]
            totals = (np.append(0, np.cumsum(values[rows])) for values in (is_kernel, kernel_ns))
            self._threads[thread] = (rows, launches.starts[rows], *totals)

    def inside(self, threads: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each range: the first activity launched in it (or −1), how many kernels, and their summed time."""
        first, kernels, gpu_ns = np.full(len(starts), -1), np.zeros_like(starts), np.zeros_like(starts)
        for thread, (rows, times, counts, durations) in self._threads.items():
            on_thread = np.flatnonzero(threads == thread)
            low, high = np.searchsorted(times, starts[on_thread]), np.searchsorted(times, ends[on_thread])
            first[on_thread] = take(rows, np.where(high > low, low, -1))
            kernels[on_thread], gpu_ns[on_thread] = counts[high] - counts[low], durations[high] - durations[low]
        return first, kernels, gpu_ns


def _sums(groups: np.ndarray, values: np.ndarray | int, size: int) -> np.ndarray:
    """Exact, where `bincount` would add in doubles."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values)
    return sums


def _threads_and_times(ranges: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return numbers(ranges, "thread"), numbers(ranges, "start_ns"), numbers(ranges, "end_ns")


def _extend(table: pa.Table, added: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)
