"""Give each kernel and copy of a shard its launch and labels, and each range the kernels launched inside it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import (
    among,
    codes,
    concat,
    decoded,
    extend,
    map_names,
    named,
    nullable,
    numbers,
    pick,
    split_by,
    without_unused_names,
    write_parquet,
)
from moescope.analysis.sources.derived import classes, communication, inference, layers, range_labels, waits
from moescope.analysis.sources.derived.intervals import RangeStacks, reach_in_lane
from moescope.analysis.sources.derived.labelling import Labeller, label_carriers
from moescope.analysis.sources.derived.launches import Launches
from moescope.analysis.sources.derived.range_labels import FIELDS, Labels, UserRanges
from moescope.analysis.sources.derived.shards import Process, Shard
from moescope.analysis.sources.derived.vocabulary import NameRules
from moescope.analysis.sources.grouping import order_by
from moescope.analysis.sources.readers.events import COLUMNS
from moescope.instrumentation.labels import ALL_AXES

_RANGE_COLUMNS = ["thread", "name", "start_ns", "end_ns"]
_ACTIVITY_COLUMNS = ["kind", "start_ns", "end_ns", "correlation", "device"]
_CALL_COLUMNS = ("description", "sequence", "peer")  # A range's columns that move to the kernel that it launches.
# A send or a receive under such a name belongs to a layer, and not to a pipeline.
_WITHIN_LAYER = re.compile(r"(?i)all.?to.?all|a2a|dispatch|combine|\bring|attn|attention")
_EXCHANGES = ("all_to_all", "dispatch", "combine", "notify", "barrier", "send_recv")
_CLASSES = (classes.COMMUNICATION, classes.UNCLASSIFIED, *classes.CLASSES, "memset", "graph")
_AXIS_OF_STAGE = {
    range_labels.DISPATCH: "ep", range_labels.COMBINE: "ep", range_labels.PIPELINE: "pp",
    range_labels.GATHER_PARAMS: "dp", range_labels.REDUCE_GRADS: "dp",
}  # fmt: skip


def write(number: int, processes: list[Process], tables: Iterable[str], vocabulary: NameRules, folder: Path) -> None:
    """Write a shard's `TABLE.parquet` for each of the tables into a new folder, and what was counted on the way."""
    folder.mkdir()
    shard, counts = Shard(processes), Counter[str]()

    def write_on_host(table: str, batches: Iterable[pa.Table]) -> None:
        write_parquet(folder / f"{table}.parquet", (shard.with_ranks(batch, on_host=True) for batch in batches))

    if "calls" in tables:
        write_on_host("calls", shard.batches("calls", list(COLUMNS["calls"])))
    if set(tables) != {"calls"}:
        attribution = Attribution(shard, vocabulary, all_columns="activity" in tables)
        counts = attribution.counts
    if "activity" in tables:
        activity = attribution.activity()
        ids = (number << 32) + np.arange(len(activity))
        rows, after = waits.dependencies(activity, shard.fetch(["waits"], list(COLUMNS["waits"])))
        activity = shard.with_ranks(extend(activity, {"id": ids}), on_host=False)
        awaited = {"rank": activity["rank"].take(rows), "id": ids[rows], "after_id": nullable(ids[after], after < 0)}
        write_parquet(folder / "activity.parquet", [activity])
        write_parquet(folder / "waits.parquet", [pa.table(awaited)])
        write_on_host("steps", [attribution.steps()])
    if "ranges" in tables:
        write_on_host("ranges", attribution.ranges())
    if "totals" in tables:
        write_parquet(folder / "totals.parquet", [pa.concat_tables(attribution.totals())])
    (folder / "counts.json").write_text(json.dumps(counts))


class Attribution:
    def __init__(self, shard: Shard, vocabulary: NameRules, all_columns: bool) -> None:
        self._shard, self._axis, self._vocabulary = shard, shard.axis, vocabulary
        self.counts = Counter[str]()
        self._labeller: Labeller | None = None
        stated = []
        for batch in shard.batches("ranges", [*_RANGE_COLUMNS, "kind"]):
            self.counts["cut"] += int(np.count_nonzero(batch["cut"]))
            stated.append(without_unused_names(batch.filter(among(batch, "kind", "user"))))
        self._user_ranges = UserRanges(concat(stated), shard.axis, vocabulary)
        layers.number_virtual_stages(self._user_ranges.stated, [process.pp for process in shard.processes])

        activity = shard.fetch(["kernels", "copies"], list(COLUMNS["kernels"]) if all_columns else _ACTIVITY_COLUMNS)
        self._activity, self._is_kernel = activity, among(activity, "kind", "kernel")
        self._durations = numbers(activity, "end_ns") - numbers(activity, "start_ns")
        self._launches = Launches(activity, shard.fetch(["calls"], list(COLUMNS["calls"])), shard.axis)
        self._launched = _LaunchTotals(self._launches.points, self._user_ranges, self._is_kernel, self._durations)
        lost_ns = self._durations[self._is_kernel & ~self._launches.known]
        self.counts["kernels"] = int(self._is_kernel.sum())
        self.counts["unattributed"], self.counts["unattributed_ns"] = len(lost_ns), int(lost_ns.sum())

    def totals(self) -> Iterator[pa.Table]:
        """Sums for each range name, which need no labels and so take a quarter of the time of `ranges`."""
        for batch in self._shard.batches("ranges", [*_RANGE_COLUMNS, "annotation"]):
            batch = batch if numbers(batch, "annotation").all() else batch.filter(batch["annotation"])
            _, kernels, gpu_ns = self._launched.inside(*self._axis.spans(batch))
            names, cpu_ns = batch["name"].combine_chunks(), numbers(batch, "end_ns") - numbers(batch, "start_ns")
            weights = {"instances": 1, "cpu_ns": cpu_ns, "kernels": kernels, "gpu_ns": gpu_ns}
            sums = {key: _sums(codes(names), values, len(names.dictionary)) for key, values in weights.items()}
            yield pa.table({"name": names.dictionary} | sums).filter(sums["instances"] > 0)

    def ranges(self) -> Iterator[pa.Table]:
        user_ranges, labeller = self._user_ranges, self._labeller or self._read_inner_ranges()[1]
        marks_of_users, users_seen = user_ranges.marks(), 0
        for batch in self._shard.batches("ranges", [name for name in COLUMNS["ranges"] if name not in _CALL_COLUMNS]):
            starts, ends = self._axis.spans(batch)
            first, kernels, gpu_ns = self._launched.inside(starts, ends)
            labels, is_complete = labeller.at(starts), user_ranges.is_complete(numbers(batch, "process"))
            labels.phase[labels.in_layer_stage() & (labels.phase < 0) & ~is_complete] = range_labels.FORWARD
            marks, users = np.full(len(batch), -1), np.flatnonzero(among(batch, "kind", "user"))
            marks[users] = marks_of_users[users_seen : users_seen + len(users)]
            users_seen += len(users)
            added = {"range_name": user_ranges.range_name(starts)} | labels.columns(user_ranges.stages)
            added |= {"marks": decoded(marks, range_labels.MARKS), "kernels": kernels, "gpu_ns": gpu_ns}
            yield extend(batch, added | {"device": pick(self._activity["device"], first)})

    def steps(self) -> pa.Table:
        """The ranges that mark a step."""
        stated = self._user_ranges.stated
        is_step = self._user_ranges.marks() == range_labels.MARKS.index("step")
        ranges = stated.table.select(["process", "name", "start_ns", "end_ns", "cut"]).filter(is_step)
        first, _, _ = self._launched.inside(stated.starts[is_step], stated.ends[is_step])
        return extend(ranges, {"step": stated.values("step")[is_step], "device": pick(self._activity["device"], first)})

    def activity(self) -> pa.Table:
        launches, activity = self._launches, self._activity
        inner, self._labeller = self._read_inner_ranges()
        kernel_classes, rank_keys = self._classes(), self._shard.rank_keys(activity)
        is_comm = kernel_classes == _CLASSES.index(classes.COMMUNICATION)
        calls = communication.describe(launches, is_comm, inner, self._axis)
        operator = RangeStacks(*self._axis.spans(inner), among(inner, "kind", "operator")).innermost(launches.points)
        range_name = self._user_ranges.range_name(launches.points)
        callers = pa.table({"range_name": range_name, "operator": pick(inner["name"], operator)})

        labels, is_complete = self._labeller.at(launches.points), self._user_ranges.is_complete(launches.process)
        _label_communication(labels, calls, is_complete, callers)
        inferred = np.zeros(len(activity), bool)
        if not is_complete.all():
            in_launch_order = order_by(launches.starts, numbers(activity, "start_ns"))
            ranks = split_by(in_launch_order[~is_complete[in_launch_order]], rank_keys)
            inferred = self._infer(ranks, labels, calls, is_comm, callers)
        self.counts["inferred"] += int(inferred.sum())
        axes = codes(calls["axis"]).copy()
        has_no_axis = is_comm & (axes < 0)
        for stage, axis in _AXIS_OF_STAGE.items():
            axes[has_no_axis & (labels.stage == stage)] = ALL_AXES.index(axis)
        axes[has_no_axis & is_complete & (labels.stage == range_labels.ATTENTION)] = ALL_AXES.index("cp")

        added = {"class": decoded(kernel_classes, _CLASSES)} | launches.columns(rank_keys)
        added |= {"range_name": range_name} | labels.columns(self._user_ranges.stages) | {"inferred": inferred}
        added |= {"operator": callers["operator"], "operator_start_ns": pick(inner["start_ns"], operator)}
        added |= {name: pick(inner[name], operator) for name in ("shapes", "dtypes", "scalars")}
        added |= {name: calls[name] for name in calls.column_names} | {"axis": decoded(axes, ALL_AXES)}
        return extend(activity, added | {"added_ns": _added_ns(activity, rank_keys, is_comm)})

    def _classes(self) -> np.ndarray:
        """Each row's index in _CLASSES. What is no kernel has its kind for a class."""
        by_name = map_names(self._activity, "name", lambda name: _CLASSES.index(self._vocabulary.kernel_class(name)))
        by_kind = map_names(self._activity, "kind", lambda kind: -1 if kind == "kernel" else _CLASSES.index(kind))
        return np.where(self._is_kernel, by_name, by_kind)

    def _read_inner_ranges(self) -> tuple[pa.Table, Labeller]:
        """The operators and library ranges that launch something or have a payload, and a labeller that knows all."""
        kept, labelling = [], []
        for batch in self._shard.batches("ranges", list(COLUMNS["ranges"])):
            is_inner = ~among(batch, "kind", "user")
            first, _, _ = self._launched.inside(*self._axis.spans(batch))
            kept.append(without_unused_names(batch.filter(is_inner & ((first >= 0) | (numbers(batch, "bytes") >= 0)))))
            labelling.append(label_carriers(batch, is_inner, self._vocabulary))
        return concat(kept), Labeller(self._user_ranges, concat(labelling), self._vocabulary)

    def _infer(
        self, ranks: list[np.ndarray], labels: Labels, calls: pa.Table, is_comm: np.ndarray, callers: pa.Table
    ) -> np.ndarray:
        """`ranks` has the rows of each in order of launch."""
        activity, threads = self._activity, self._axis.thread(self._launches.points)
        roles = map_names(activity, "name", lambda name: inference.role(name, self._vocabulary.kernel_class(name)))
        roles[~self._is_kernel] = inference.OTHER
        roles[named(callers, "range_name", lambda name: name.startswith("Optimizer.step"))] = inference.UPDATE
        could_exchange = among(calls, "collective", *_EXCHANGES) | (codes(calls["collective"]) < 0)
        may_exchange = among(calls, "axis", "ep") & ~among(calls, "collective", "all_reduce", "broadcast")
        may_exchange |= could_exchange & (codes(calls["axis"]) < 0)
        may_exchange &= ~np.isin(labels.stage, (range_labels.GATHER_PARAMS, range_labels.REDUCE_GRADS))
        columns = {
            "roles": roles,
            "names": codes(activity["name"]),
            "durations": self._durations,
            "communicates": is_comm,
            "may_exchange": may_exchange,
            "may_pipe": is_comm & among(calls, "collective", "send_recv") & (codes(calls["axis"]) < 0),
            "in_layer": among(calls, "axis", "tp", "cp"),
            "directions": map_names(activity, "name", inference.named_direction),
            "backward": named(activity, "name", inference.named_backward),
            "streams": numbers(activity, "stream"),
        }
        inferred = np.zeros(len(activity), bool)
        for rows in ranks:
            off_main = _off_main(threads[rows], self._user_ranges.main_threads)
            kernels = inference.LaunchSequence(off_main=off_main, **{name: columns[name][rows] for name in columns})
            of_rank = Labels(*(getattr(labels, field)[rows] for field in FIELDS))
            inferred[rows] = inference.infer(kernels, of_rank)
            for field in ("layer", "stage", "phase"):
                getattr(labels, field)[rows] = getattr(of_rank, field)
        return inferred


def _off_main(threads: np.ndarray, main_threads: np.ndarray) -> np.ndarray:
    """Which of a rank's launches are not the main thread's, or if that launches nothing, not the first launcher's."""
    known = threads[threads >= 0]
    if not len(known):
        return threads >= 0
    main = main_threads[known[0]]
    return (threads >= 0) & (threads != (main if main in known else known[0]))


def _label_communication(labels: Labels, calls: pa.Table, is_complete: np.ndarray, callers: pa.Table) -> None:
    """A group's description says more than the module in which its call happened to be made."""
    unstated = (labels.stage < 0) | (labels.in_layer_stage() & ~is_complete)
    for axis, operations, stage in [
        ("pp", ("point_to_point", "send_recv"), range_labels.PIPELINE),
        ("dp", ("all_gather",), range_labels.GATHER_PARAMS),
        ("dp", ("reduce_scatter", "all_reduce"), range_labels.REDUCE_GRADS),
    ]:
        labels.stage[unstated & among(calls, "axis", axis) & among(calls, "collective", *operations)] = stage
    transfers = among(calls, "collective", "point_to_point") & (labels.stage < 0) & (codes(calls["axis"]) < 0)
    for column in callers.column_names if transfers.any() else ():
        transfers &= ~named(callers, column, _WITHIN_LAYER.search)
    labels.stage[transfers] = range_labels.PIPELINE


def _added_ns(activity: pa.Table, rank_keys: np.ndarray, is_comm: np.ndarray) -> np.ndarray:
    """What each row adds to the union of its rank's compute, communication, copies or memsets."""
    starts, ends = numbers(activity, "start_ns"), numbers(activity, "end_ns")
    categories = np.select([is_comm, among(activity, "kind", "copy"), among(activity, "kind", "memset")], [1, 2, 3])
    covered_until = reach_in_lane(4 * rank_keys + categories, starts, ends)
    return np.maximum(ends - np.maximum(starts, covered_until), 0)


class _LaunchTotals:
    """Running totals of what the threads launched, so that a range's share is the difference of two."""

    def __init__(self, points: np.ndarray, ranges: UserRanges, is_kernel: np.ndarray, durations: np.ndarray) -> None:
        label_points = ranges.label_points(points)
        # A launch that inherits the main thread's ranges counts there too.
        both = np.column_stack((points, np.where(label_points != points, label_points, -1))).ravel()
        order = np.flatnonzero(both >= 0)
        order = order[np.argsort(both[order], kind="stable")]
        rows = order // 2
        self._rows, self._points = np.append(rows, -1), both[order]
        self._kernels = np.append(0, np.cumsum(is_kernel[rows]))
        self._gpu_ns = np.append(0, np.cumsum((durations * is_kernel)[rows]))

    def inside(self, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each range: the first activity launched in it (or −1), how many kernels, and their summed time."""
        low, high = np.searchsorted(self._points, starts), np.searchsorted(self._points, ends)
        first = self._rows[np.where(high > low, low, -1)]
        return first, self._kernels[high] - self._kernels[low], self._gpu_ns[high] - self._gpu_ns[low]


def _sums(groups: np.ndarray, values: np.ndarray | int, size: int) -> np.ndarray:
    """Exact, where `bincount` would add in doubles."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, groups, values)
    return sums
