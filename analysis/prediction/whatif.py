"""Predict the step under a change."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.prediction.changes import Changes, parse
from moescope.analysis.prediction.fixes import BUBBLE, GPU_CAUSES, NOTHING, Fixes, shared_fixes
from moescope.analysis.prediction.replanning import replan
from moescope.analysis.prediction.rerouting import rerouted
from moescope.analysis.prediction.speedups import kernel_table, require_known, sped_up, with_faster_kernels
from moescope.analysis.report import Report
from moescope.analysis.routing.collapse_filter import collapsed_layers
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.build import step_graph
from moescope.analysis.step.exposed_time import Waiting
from moescope.analysis.step.graph import Durations, Share
from moescope.analysis.step.sample import times_stages
from moescope.analysis.timeline.record_choice import CAPTURE_HINT
from moescope.analysis.timeline.steps import step_times
from moescope.planning.config import Config, override, to_dict
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.fit import USABLE
from moescope.planning.memory import stage_ranks
from moescope.planning.placement import Placement, read_placement

# A replay has no measurement of what these would do to a stage.
_UNKNOWABLE = ("model.", "train.precision", "train.compile", "train.device", "optimizer.name", "data.mask_documents")
_PLACEMENT, _SPARES = "parallel.placement", "parallel.spare_experts"
_REPLANNED = (
    "parallel.",
    "train.micro_batch",
    "train.global_batch",
    "train.seq_len",
    "train.recompute",
    "balance.scope",
)
_COLUMNS = pa.schema(
    {"change": pa.string()}
    | dict.fromkeys(("measured_ms", "predicted_ms", "replayed_ms", "change_pct"), pa.float64())
    | dict.fromkeys(("bubble_ms", "exposed_comm_ms"), pa.float64())
    | {"ranks": pa.int64(), "extrapolated": pa.bool_(), "fits": pa.bool_(), "replay_error_pct": pa.float64()}
)


def whatif(
    source: Source, where: Selection = ALL, changes: Sequence[str] = (), placement: Placement | None = None
) -> Report:
    """One row: the step as measured, and as predicted with all the changes. The notes state what was assumed."""
    parsed, where = parse(changes), Selection(step=where.step)
    if source.on_gpu or times_stages(source) or (source.has("timing") and not parsed.kernels):
        row, notes = _Prediction(source, where, parsed, placement).answer()
    else:
        row, notes = _from_operators(source, where, parsed, placement)
    row["change"] = " ".join([*changes, "placement"] if placement else changes) or "none"
    row["change_pct"] = 100 * (row["predicted_ms"] / row["replayed_ms"] - 1) if row["replayed_ms"] else None
    return source.answer(pa.Table.from_pylist([row], _COLUMNS), notes)


def replays_schedule(source: Source) -> bool:
    """Whether the source is a run of our trainer with stage times, whose settings can be changed too."""
    return source.config is not None and source.has("timing")


class _Prediction:
    """Changes of durations alone are replayed on the recorded graph. Others need a planned one."""

    def __init__(self, source: Source, where: Selection, changes: Changes, placement: Placement | None) -> None:
        self.source, self.where, self.changes = source, where, changes
        self.notes: list[str] = []
        self.stated = {
            key.strip(): value.strip() for key, _, value in (word.partition("=") for word in changes.settings)
        }
        self.config = override(source.config, changes.settings) if source.config and replays_schedule(source) else None
        self.changed = self._changed_keys()
        self.replanned = [
            key for key in self.changed if key.startswith(_REPLANNED) and key not in (_PLACEMENT, _SPARES)
        ]
        self.placement = placement or self._stated_placement()
        needs_capture = changes.host != 1 or bool(set(changes.fixes) & set(GPU_CAUSES))
        needs_capture |= bool(changes.kernels) and not times_stages(source)
        by_capture = source.on_gpu and not self.replanned and (needs_capture or not times_stages(source))
        self.graph = step_graph(source, where, "capture" if by_capture else "timing")

    def answer(self) -> tuple[dict[str, Any], list[str]]:
        source, changes, config = self.source, self.changes, self.config
        fixes = self._fixes() if changes.fixes or self._moves_tokens() else None
        unseen = fixes is not None and bool(
            {"input_stall", "exposed_comm"} & (set(changes.fixes) - fixes.shares.keys())
        )
        if unseen and source.on_gpu and not self.replanned:  # As in `diagnose`, the capture adds what `timing` lacks.
            self.graph = step_graph(source, self.where, "capture")
            fixes = self._fixes()
        graph = self.graph
        durations = graph.durations.without(*self._removed(fixes)) if fixes else graph.durations
        durations = with_faster_kernels(source, graph, durations, changes)
        row: dict[str, Any] = {"ranks": len(graph.ranks), "extrapolated": False}
        if self.replanned:
            assert config
            if BUBBLE in changes.fixes or changes.host != 1:
                raise InputError(
                    f"--set {self.replanned[0]} goes with neither fix={BUBBLE} nor faster.host. Ask for each alone."
                )
            require_known("stage", changes.stages, sorted({*graph.stages, "dispatch", "combine", "pipeline"}), source)
            require_known("rank", changes.ranks, range(config.mesh.size), source)
            predicted, notes = replan(source, graph, durations, config, changes, self._placement_for(config))
            row, self.notes = row | predicted | {"ranks": config.mesh.size}, [*notes, *self.notes]
        else:
            row |= self._replay(sped_up(source, graph, durations, changes), fixes)
        if idle := [key for key in self.changed if not key.startswith(_REPLANNED)]:
            self.notes.append(f"No stage's time is taken to depend on {', '.join(idle)}.")
        if changes.kernels and graph.record == "timing":
            self.notes.append(
                "A stage shrinks by all that its kernels save, which is too much if it waits for their launches."
            )
        fidelity = graph.fidelity
        row |= {"measured_ms": fidelity.measured_ms, "replayed_ms": fidelity.replayed_ms, "fits": self._fits()}
        lead = f"A prediction, of the mean step on {len(graph.ranks)} rank(s). {' '.join(graph.notes)}"
        return row | {"replay_error_pct": fidelity.error_pct}, [lead, *self.notes, fidelity.note()]

    def _replay(self, durations: Durations, fixes: Fixes | None) -> dict[str, Any]:
        graph, changes = self.graph, self.changes
        no_bubble = BUBBLE in changes.fixes
        step_ms = graph.step_ms(durations)
        predicted_ms = step_ms - (fixes.bubble_ms(durations) if fixes and no_bubble else 0)
        waiting = Waiting(graph, graph.replay(durations))
        bubble_ms = max(waiting.bubble_ms - (step_ms - predicted_ms), 0)
        if graph.record == "capture" and changes != Changes():
            self.notes.append(
                "A rank that was not captured is taken to speed up alike. Kernels are taken not to slow each other."
            )
            best_ms = graph.step_ms(durations, "guesses") if graph.wiring.guessed.any() else step_ms
            if changes.host == 1 and not changes.fixes and abs(best_ms - graph.replayed_ms) < 0.005 * graph.replayed_ms:
                self.notes.append(
                    "The step hardly changes, since other work or the host's launches set its pace: see "
                    "`critical-path`."
                )
            if step_ms - best_ms > 0.005 * graph.replayed_ms and not no_bubble:
                self.notes.append(
                    f"If streams are free wherever they were not seen to wait, the step takes {best_ms:,.3f} ms."
                )
        return {"predicted_ms": predicted_ms, "bubble_ms": bubble_ms, "exposed_comm_ms": waiting.exposed_comm_ms}

    def _changed_keys(self) -> list[str]:
        source = self.source
        if self.config is None or source.config is None:
            if others := [key for key in self.stated if key not in (_PLACEMENT, _SPARES)] + list(self.changes.assumed):
                raise CannotAnswer(
                    f"{source.path} is no timed run of `moescope train`, so {others[0]} cannot be predicted: only the "
                    "faster.* changes, fix=CAUSE, balance=perfect and another placement can."
                )
            return list(self.stated)
        was, now = to_dict(source.config), to_dict(self.config)
        changed = [f"{part}.{key}" for part in now for key in now[part] if now[part][key] != was[part].get(key)]
        unknowable = [key for key in changed if key.startswith(_UNKNOWABLE)]
        if unknowable := unknowable + (["faster.host"] if self.changes.host != 1 and not source.on_gpu else []):
            raise CannotAnswer(
                f"{source.path}: its stage times cannot tell what {unknowable[0]} would do to them. State the effect "
                "that you expect, as in --set faster.stage.mlp=1.5."
            )
        return changed

    def _stated_placement(self) -> Placement | None:
        if _PLACEMENT not in self.stated:
            return None
        path = self.config.parallel.placement if self.config else self.stated[_PLACEMENT]
        ep = self.config.mesh.ep if self.config else self.source.segments[-1].mesh.get("ep", 1)
        return read_placement(Path(path).expanduser()) if path else Placement(ep)

    def _placement_for(self, config: Config) -> Placement:
        assert self.source.run
        in_force, model = self.source.run.placements[-1][2], config.model
        placement = self.placement or (in_force if in_force.ep == config.mesh.ep else Placement(config.mesh.ep))
        name = config.parallel.placement or "the placement"
        placement.check(name, ep=config.mesh.ep, num_experts=model.num_experts, moe_layers=model.moe_layers)
        return placement

    def _moves_tokens(self) -> bool:
        return not self.replanned and bool(self.changes.perfect_balance or self.placement or _SPARES in self.changed)

    def _fixes(self) -> Fixes:
        collapsed: list[dict[str, Any]] = []
        with suppress(CannotAnswer):
            collapsed = collapsed_layers(self.source, self.where, [])
        return shared_fixes(self.source, self.graph, {row["layer"] for row in collapsed})

    def _removed(self, fixes: Fixes) -> list[Share]:
        """What the fixes, and another routing on the same mesh, take out of the recorded durations."""
        source, changes = self.source, self.changes
        shares = {cause: self._share_of(fixes, cause) for cause in changes.fixes}
        if not self._moves_tokens():
            return list(shares.values())
        if changes.perfect_balance or shares.keys() & {"expert_imbalance", "router_collapse"}:
            if "expert_imbalance" not in fixes.shares:
                self.notes.append("No two of its ranks are seen to share experts, so balance changes nothing.")
            shares |= {cause: fixes.shares.get(cause, NOTHING) for cause in ("expert_imbalance", "router_collapse")}
            return list(shares.values())
        if fixes.fit is None:
            raise source.lacks("expert times with token counts", "record `dispatch` and the stage mlp with ep above 1")
        if self.placement:
            layout.placements(
                source, source.segments[-1].mesh.get("ep"), self.placement
            )  # Refuses one that does not fit.
        self.notes.append(
            "Tokens choose the experts that they did. A rank's time follows its load; the all-to-all's does not."
        )
        return [*shares.values(), *rerouted(source, self.graph, fixes.fit, self.placement, self._spares())]

    def _spares(self) -> int | None:
        if self.config:
            return self.config.parallel.spare_experts or (self.placement.spare if self.placement else 0)
        if (stated := self.stated.get(_SPARES)) is None:
            return None
        if not (stated.isascii() and stated.isdigit() and int(stated) <= layout.sizes(self.source).experts):
            raise InputError(f"--set {_SPARES}={stated} needs a number of experts, as in {_SPARES}=1.")
        return int(stated)

    def _share_of(self, fixes: Fixes, cause: str) -> Share:
        cause, _, rank = cause.partition(".")
        shows_loads = cause == "router_collapse" and "expert_imbalance" in fixes.shares
        if cause not in fixes.shares and not shows_loads:
            raise CannotAnswer(f"{self.source.path} cannot show {cause}. `moescope diagnose` says what that needs.")
        share = fixes.shares.get(cause, NOTHING)
        if rank:
            share = next((slow.excess for slow in fixes.slow_ranks if slow.rank == int(rank)), NOTHING)
        elif cause == "slow_rank" and len(fixes.slow_ranks) > 1:
            self.notes.append(
                "All slow ranks are mended, which gains the sum of their rows. fix=slow_rank.N mends one."
            )
        if not len(share.pieces) and cause != BUBBLE:
            self.notes.append(
                f"No {cause}{f' on rank {rank}' if rank else ''} was found, so removing it changes nothing."
            )
        return share

    def _fits(self) -> bool | None:
        source, config = self.source, self.config
        memory = (
            USABLE * min((device.memory_bytes or 0 for device in source.run.devices), default=0) if source.run else 0
        )
        if not (config and memory) or source.device == "CPU":
            return None
        peak = max(next(stage_ranks(config, stage)).reserved for stage in range(config.mesh.pp))
        if peak > memory:
            self.notes.append(
                f"It would not fit: a rank needs about {peak / 1e9:.0f} GB, and can use {memory / 1e9:.0f}."
            )
        return peak <= memory


def _from_operators(
    source: Source, where: Selection, changes: Changes, placement: Placement | None
) -> tuple[dict[str, Any], list[str]]:
    """A capture on a CPU has no streams to replay."""
    if not source.contents.traces:
        raise source.lacks("stage times or kernels", f"train with moescope, or {CAPTURE_HINT}")
    if changes.settings or changes.fixes or changes.perfect_balance or changes.assumed or placement:
        raise CannotAnswer(
            f"{source.path} has neither stage times nor GPU kernels, so only the faster.* changes can be predicted. "
            "For the others, give a run with record.timing_every above 0."
        )
    kernel_table(source, changes)
    held = source.query(
        "operators",
        "SELECT list(DISTINCT rank ORDER BY rank), list(DISTINCT stage), count(DISTINCT step) FROM operators",
        where,
    )
    ranks, stages, steps = (column[0].as_py() for column in held.columns)
    require_known("stage", changes.stages, sorted(filter(None, stages)), source)
    require_known("rank", changes.ranks, ranks, source)
    if changes.link != 1 or changes.host != 1:
        raise source.lacks("communication kernels" if changes.link != 1 else "launch records", CAPTURE_HINT)
    measured = float(np.mean(step_times(source, where).table["time_ms"].to_numpy()))
    sql = f"""SELECT sum(self_ns * (1 - 1 / ({changes.operator_speed()}))) / 1e6 FROM operators
              GROUP BY rank, thread ORDER BY sum(self_ns) DESC LIMIT 1"""
    predicted = measured - source.query("operators", sql, where)[0][0].as_py() / max(steps, 1)
    row = {"measured_ms": measured, "predicted_ms": predicted, "replayed_ms": measured, "ranks": len(ranks)}
    note = "A prediction from a capture on a CPU, with no replay: the step shrinks by what its busiest thread saves."
    return row | {"extrapolated": False}, [note]
