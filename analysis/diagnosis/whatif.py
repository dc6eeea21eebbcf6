"""Predict the step under a change. The one baseline is the measured step, which an unchanged replay gives."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.costs.model import CostModel
from moescope.analysis.costs.pricing import Removal, durations_without, ms_without
from moescope.analysis.diagnosis.catalog import CAUSES
from moescope.analysis.diagnosis.cause import Case
from moescope.analysis.prediction.changes import Changes, parse
from moescope.analysis.prediction.replanning import replan
from moescope.analysis.prediction.rerouting import rerouted
from moescope.analysis.prediction.speedups import from_operators, require_known, sped_up, with_faster_kernels
from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.analysis.step.replay import Durations, Link
from moescope.analysis.step.step import Step, choose_record
from moescope.analysis.step.waits import Waits
from moescope.planning.config import Config, override, to_dict
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.fit import USABLE
from moescope.planning.memory import stage_ranks
from moescope.planning.placement import Placement, read_placement

FIXABLE = tuple(cause.name for cause in CAUSES if cause.describe)
# A replay has no measurement of what these would do to a stage.
_UNKNOWABLE = ("model.", "train.precision", "train.compile", "train.device", "optimizer.name", "data.mask_documents")
_PLACEMENT, _SPARES = "parallel.placement", "parallel.spare_experts"
_REPLANNED = ("parallel.", "train.micro_batch", "train.global_batch", "train.seq_len", "train.recompute")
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
    for fix in parsed.fixes:
        _require_fixable(fix)
    if choose_record(source, where):
        row, notes = _Prediction(source, where, parsed, placement).answer()
    else:
        row, notes = from_operators(source, where, parsed, placement)
    measured_ms, predicted_ms = row["measured_ms"], row["predicted_ms"]
    row["change"] = " ".join([*changes, "placement"] if placement else changes) or "none"
    row |= {"replayed_ms": measured_ms, "change_pct": 100 * (predicted_ms / measured_ms - 1) if measured_ms else None}
    headline = f"A prediction: {predicted_ms:,.1f} ms in place of {measured_ms:,.1f} ({row['change_pct'] or 0:+.1f}%)."
    return source.answer(pa.Table.from_pylist([row], _COLUMNS), notes, headline=headline)


def replays_schedule(source: Source) -> bool:
    """Whether the source is a run of our trainer with stage times, whose settings can be changed too."""
    return source.config is not None and source.has("timing")


def removal_of(case: Case, step: Step, fix: str) -> Removal | None:
    """Of a cause, or as `slow_rank.3` of one rank's part of it. None if the step's record cannot show it."""
    name, _, rank = fix.partition(".")
    removal = next(cause for cause in CAUSES if cause.name == name).removes(case, step.derived(CostModel))
    if removal and rank:
        return Removal(removal.share.only(step.graph.pieces.rank[removal.share.pieces] == int(rank)))
    return removal


def _require_fixable(fix: str) -> None:
    name = re.sub(r"\.[0-9]{1,9}$", "", fix)
    if name not in FIXABLE and any(cause.name == name for cause in CAUSES):
        raise CannotAnswer(f"--set fix={fix}: {name} is no part of a step's time, so no replay can remove it.")
    if name not in FIXABLE:
        raise InputError(f"--set fix={fix} names no cause. Use one of {', '.join(FIXABLE)}.")


class _Prediction:
    """Changes of durations alone are replayed on the recorded graph. Others need a planned one."""

    def __init__(self, source: Source, where: Selection, changes: Changes, placement: Placement | None) -> None:
        self.source, self.changes, self.case = source, changes, Case(source, where)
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
        self.step = Step.of(source, where, "timing" if self.replanned else None)
        # As in `diagnose`, a run's capture serves for what its `timing` cannot show.
        if source.on_gpu and self.step.record == "timing" and not self.replanned:
            is_shown = all(removal_of(self.case, self.step, fix) for fix in changes.fixes)
            self.step = self.step if is_shown and changes.host == 1 else Step.of(source, where, "capture")

    def answer(self) -> tuple[dict[str, Any], list[str]]:
        source, step, changes, config = self.source, self.step, self.changes, self.config
        removals = self._removals()
        durations = durations_without(step, removals)
        durations = with_faster_kernels(step, durations, changes)
        row: dict[str, Any] = {"measured_ms": step.measured_ms, "ranks": len(step.graph.ranks), "extrapolated": False}
        if self.replanned:
            assert config
            if changes.host != 1 or any(removal.fills_bubble for removal in removals):
                raise InputError(f"--set {self.replanned[0]} goes with neither a filled bubble nor faster.host.")
            stages = sorted({*step.graph.stages, "dispatch", "combine", "pipeline"})
            require_known("stage", changes.stages, stages, source)
            require_known("rank", changes.ranks, range(config.mesh.size), source)
            predicted, notes = replan(step, durations, config, changes, self._placement_for(config))
            row, self.notes = row | predicted | {"ranks": config.mesh.size}, [*notes, *self.notes]
        else:
            row |= self._replay(sped_up(step, durations, changes), removals)
        if idle := [key for key in self.changed if not key.startswith(_REPLANNED)]:
            self.notes.append(f"No stage's time is taken to depend on {', '.join(idle)}.")
        if changes.kernels and step.record == "timing":
            self.notes.append("A stage shrinks by all that its kernels save: too much if it waits for their launches.")
        row |= {"fits": self._fits(), "replay_error_pct": step.explained_pct - 100}
        return row, [*self.notes, *step.replay_notes]

    def _replay(self, durations: Durations, removals: list[Removal]) -> dict[str, Any]:
        step, graph, changes = self.step, self.step.graph, self.changes
        predicted_ms, fills_bubble = ms_without(step, removals, durations), any(of.fills_bubble for of in removals)
        if step.record == "capture" and changes != Changes():
            sliver_ms, best_ms = step.measured_ms / 200, step.replayed_ms(durations, Link.GUESSED)
            if changes.host == 1 and not removals and abs(best_ms - step.measured_ms) < sliver_ms:
                self.notes.append(
                    "The step hardly changes, since other work or launches set its pace: see `critical-path`."
                )
            if step.replayed_ms(durations) - best_ms > sliver_ms and not fills_bubble:
                self.notes.append(
                    f"If streams are free wherever they were not seen to wait, the step takes {best_ms:,.3f} ms."
                )
            self.notes.append(
                "Ranks that were not captured are taken to speed up alike, and kernels not to slow each other."
            )

        def exposed_ms(waits: Waits) -> float:
            return step.per_step_ms(waits.exposed_ns[~waits.in_pipeline].sum()) / len(graph.ranks)

        before, after = (exposed_ms(step.replayed_waits(of)) for of in (graph.durations, durations))
        return {
            "predicted_ms": predicted_ms,
            "bubble_ms": 0.0 if fills_bubble else step.bubble_ms(durations),
            "exposed_comm_ms": max(exposed_ms(step.waits) + after - before, 0),
        }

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

    def _removals(self) -> list[Removal]:
        """What the fixes, and another routing on the same mesh, take out of the recorded durations."""
        source, step, changes = self.source, self.step, self.changes
        fixes = list(changes.fixes)
        moves_tokens = not self.replanned and bool(self.placement or _SPARES in self.changed)
        if not self.replanned and (changes.perfect_balance or (moves_tokens and "expert_imbalance" in fixes)):
            moves_tokens = False
            if source.run and source.segments[-1].mesh.get("ep", 1) == 1:
                self.notes.append("Each rank holds all experts, so balance changes nothing.")
            else:
                fixes += ["expert_imbalance", "router_collapse"]
        removals = [self._removal(fix) for fix in dict.fromkeys(fixes)]
        if not moves_tokens:
            return removals
        model = step.derived(CostModel)
        if model.experts is None or model.imbalance is None:
            raise source.lacks("experts' times on several ranks, with their tokens", "record a job with ep above 1")
        if self.placement:  # Refuses one that does not fit.
            layout.placements(source, source.segments[-1].mesh.get("ep"), self.placement)
        self.notes.append(
            "Tokens choose the experts that they did. A rank's time follows its load; the all-to-all's does not."
        )
        return [*removals, *map(Removal, rerouted(step, model.experts, self.placement, self._spares()))]

    def _removal(self, fix: str) -> Removal:
        if (removal := removal_of(self.case, self.step, fix)) is None:
            raise CannotAnswer(f"{self.source.path} cannot show {fix}. `moescope diagnose` says what that needs.")
        if fix in self.changes.fixes and removal.is_empty:
            self.notes.append(f"No {fix} was found, so removing it changes nothing.")
        return removal

    def _spares(self) -> int | None:
        if self.config:
            return self.config.parallel.spare_experts or (self.placement.spare if self.placement else 0)
        if (stated := self.stated.get(_SPARES)) is None:
            return None
        if not (stated.isascii() and stated.isdigit() and int(stated) <= layout.sizes(self.source).experts):
            raise InputError(f"--set {_SPARES}={stated} needs a number of experts, as in {_SPARES}=1.")
        return int(stated)

    def _fits(self) -> bool | None:
        source, config = self.source, self.config
        sizes = [device.memory_bytes or 0 for device in source.run.devices] if source.run else []
        memory = USABLE * min(sizes, default=0)
        if not (config and memory) or source.device == "CPU":
            return None
        peak = max(next(stage_ranks(config, stage)).reserved for stage in range(config.mesh.pp))
        if peak > memory:
            self.notes.insert(
                0, f"It would not fit: a rank needs about {peak / 1e9:.0f} GB, and can use {memory / 1e9:.0f}."
            )
        return peak <= memory
