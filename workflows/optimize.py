"""The whole loop, unattended: diagnose, predict, run the most promising change, and keep it if it proves itself."""

import json
import math
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from moescope.analysis.diagnosis.finding import Change
from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.report import Report, counted
from moescope.analysis.sources.source import Source
from moescope.analysis.step.times import WARM_UP_STEPS
from moescope.analysis.timeline.diff import FEWEST_STEPS, diff
from moescope.analysis.timeline.steps import step_times
from moescope.analysis.training.validate import TOLERANCE, validate
from moescope.planning.config import Config, load_config, override, to_dict
from moescope.planning.errors import CannotAnswer, InputError
from moescope.planning.files import write_text
from moescope.workflows import training
from moescope.workflows.candidates import ALLOWABLE, alterations, candidates, keeping_balance

FORMAT = 1  # Of report.json.
MIN_GAIN_PCT = 3  # Less is not worth a trial, or a change of config.
# A machine drifts between runs, which the scatter within one does not show. So a gain below this must also hold against
# a second run of the config that it replaces.
SURE_GAIN_PCT = 20
TRIAL_SETTINGS = ("record.timing_every=100", "train.checkpoint_every=0", "log.tensorboard=false", "log.wandb_project=")
_COLUMNS = pa.schema(
    {"change": pa.string(), "predicted_ms": pa.float64(), "measured_ms": pa.float64(), "verdict": pa.string()}
    | {"before_ms": pa.float64(), "cause": pa.string(), "run": pa.string(), "reason": pa.string()}
)


@dataclass(frozen=True, slots=True)
class Candidate:
    change: Change
    config: Config
    cause: str | None
    predicted_ms: float | None
    gain_pct: float | None  # Predicted, in time per token.


def optimize(
    config: str,
    overrides: Sequence[str],
    out: Path,
    trials: int = 6,
    steps: int = 12,
    allow: Collection[str] = (),
    tries: Sequence[str] = (),
    tolerance: float = TOLERANCE,
    progress: Callable[[str], object] = lambda message: None,
) -> Report:
    """One row per change tried. `tries` are the caller's own changes, each some KEY=VALUE words, which go first."""
    first = load_config(config, overrides)
    if unknown := sorted(set(allow) - set(ALLOWABLE)):
        raise InputError(f"--allow {unknown[0]} is not something to allow. Use {', '.join(ALLOWABLE)}.")
    if steps < (least := WARM_UP_STEPS + FEWEST_STEPS):
        raise InputError(f"--steps {steps} is too few to tell a gain from noise. Use {least} or more.")
    if not 0 <= tolerance < math.inf:
        raise InputError(f"--tolerance {tolerance} is not a relative difference. Give one such as 5e-3.")
    requested = [_parse_try(words, first, allow) for words in tries]
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder, and earlier trials are never overwritten. Name a new one.")
    training.require_trainer()
    search = _TrialSearch(first, out, steps, allow, tolerance, progress)
    while len(search.rows) < trials and (candidate := search.choose(requested)):
        search.attempt(candidate)
        search.write(["The search was cut short."])
    if len(search.rows) == trials:
        budget = counted(trials, "trial")
        return search.write([f"The budget of {budget} is spent. Raise --trials, or start from best.toml."])
    return search.write([f"No other change is predicted to gain {MIN_GAIN_PCT}% or more."])


def _parse_try(words: str, config: Config, allow: Collection[str]) -> Change:
    change = tuple(re.split(r"\s+(?=[\w.]+=)", words.strip()))
    if altered := sorted(alterations(config, _apply_change(config, change)[1]) - set(allow)):
        advice = "Give it with --set instead." if "experiment" in altered else f"Add --allow {altered[0]}."
        raise InputError(f"--try {shlex.quote(words)} alters the {' and the '.join(altered)}. {advice}")
    return change


def _apply_change(config: Config, change: Change) -> tuple[Change, Config]:
    change += keeping_balance(config, override(config, change))
    return change, override(config, change)


class _TrialSearch:
    def __init__(
        self, config: Config, out: Path, steps: int, allow: Collection[str], tolerance: float,
        progress: Callable[[str], object],
    ) -> None:  # fmt: skip
        self.out, self.steps, self.allow, self.tolerance, self.progress = out, steps, set(allow), tolerance, progress
        self.first = self.config = config
        self.rows: list[dict[str, Any]] = []
        self.tried, self.rejected = {_with_resolved_schedule(config)}, set[Change]()
        self.forbidden: dict[str, Candidate] = {}
        self.ranked: list[Candidate] | None = None
        (out / "trials").mkdir(parents=True, exist_ok=True)
        progress(f"baseline: training {steps} steps")
        baseline = self._train(config, "00-baseline")
        if isinstance(baseline, str):
            raise InputError(f"the baseline did not train: {baseline}")
        self.baseline = self.best = baseline
        progress(f"baseline: {_step_ms(baseline):,.1f} ms per step on {baseline.device}")

    def choose(self, requested: list[Change]) -> Candidate | None:
        while requested:
            if candidate := self._predict(requested.pop(0), None):
                return candidate
        if self.ranked is None:
            self.ranked = self._rank()
        return next(
            (candidate for candidate in self.ranked if _with_resolved_schedule(candidate.config) not in self.tried),
            None,
        )

    def attempt(self, candidate: Candidate) -> None:
        name, change = f"{len(self.rows) + 1:02d}", " ".join(candidate.change)
        expected = "no prediction" if candidate.predicted_ms is None else f"predicted {candidate.predicted_ms:,.1f} ms"
        self.progress(f"trial {name}: {change} ({expected})")
        self.tried.add(_with_resolved_schedule(candidate.config))
        run, before_ms = self._train(candidate.config, name), _step_ms(self.best)
        verdict, reason = ("failed", run) if isinstance(run, str) else self._judge(candidate, run, name)
        self.rows.append(
            {"change": change, "predicted_ms": candidate.predicted_ms, "verdict": verdict, "reason": reason}
            | {"measured_ms": None if isinstance(run, str) else _step_ms(run), "before_ms": before_ms}
            | {"cause": candidate.cause, "run": f"trials/{name}"}
        )
        self.progress(f"trial {name}: {verdict}. {reason}")
        if verdict == "kept" and isinstance(run, Source):
            self.best, self.config, self.ranked = run, candidate.config, None
        elif verdict in ("trains_differently", "unverified", "failed"):
            self.rejected.add(candidate.change)

    def write(self, ending: list[str]) -> Report:
        """Write best.toml and the report as they stand now."""
        baseline_ms, best_ms = _step_ms(self.baseline), _step_ms(self.best)
        kept = [row["change"] for row in self.rows if row["verdict"] == "kept"]
        change = f"from {baseline_ms:,.1f} ms to {best_ms:,.1f} ms ({100 * (best_ms / baseline_ms - 1):+.1f}%)"
        result = f"The step went {change}, by {'; '.join(kept)}."
        notes = [
            result if kept else f"Nothing helped: the step stays at {baseline_ms:,.1f} ms.",
            f"Measured on {self.first.mesh.size} × {self.baseline.device}, as the mean steady step of {self.steps}.",
            *ending,
            *(
                f"Not tried, since it alters the {name}: {' '.join(candidate.change)}, predicted to gain "
                f"{candidate.gain_pct:.0f}% per token. Add --allow {name}."
                for name, candidate in self.forbidden.items()
            ),
            f"Train on with: moescope train {shlex.quote(str(self.out / 'best.toml'))}",
        ]
        report = Report(pa.Table.from_pylist(self.rows, _COLUMNS), tuple(notes))
        runs = {"baseline": f"trials/{self.baseline.path.name}", "best": f"trials/{self.best.path.name}"}
        stored = json.dumps({"format": FORMAT, **runs, "rows": report.rows, "notes": notes}, indent=2) + "\n"
        write_text(self.out / "best.toml", _toml(self.config))
        write_text(self.out / "report.json", stored)
        write_text(self.out / "report.md", _markdown(report))
        return report

    def _rank(self) -> list[Candidate]:
        """The permitted changes to the best config: by predicted gain, then those that cannot be predicted."""
        found: dict[Config, Candidate] = {}
        self.forbidden = {}
        for change, cause in candidates(self.best, self.config, self.out / f"placement-{self.best.path.name}.json"):
            candidate = self._predict(change, cause, known=found)
            if candidate is None or (candidate.gain_pct is not None and candidate.gain_pct < MIN_GAIN_PCT):
                continue
            found[_with_resolved_schedule(candidate.config)] = candidate
        ranked = []
        for candidate in sorted(found.values(), key=lambda candidate: -(candidate.gain_pct or 0)):
            if not (altered := alterations(self.first, candidate.config) - self.allow):
                ranked.append(candidate)
            elif len(altered) == 1 and altered <= set(ALLOWABLE) and candidate.gain_pct:
                self.forbidden.setdefault(altered.pop(), candidate)
        return ranked

    def _predict(self, change: Change, cause: str | None, known: Collection[Config] = ()) -> Candidate | None:
        try:
            change, config = _apply_change(self.config, change)
        except InputError:
            return None
        if _with_resolved_schedule(config) in {*self.tried, *known} or change in self.rejected:
            return None
        try:
            row = whatif(self.best, changes=change).rows[0]
        except (CannotAnswer, InputError):
            return Candidate(change, config, cause, None, None)
        if row["fits"] is False:
            return None
        ratio = row["predicted_ms"] / row["replayed_ms"]
        gain_pct = 100 * (1 - ratio * _tokens(self.config) / _tokens(config))
        return Candidate(change, config, cause, ratio * _step_ms(self.best), gain_pct)

    def _judge(self, candidate: Candidate, run: Source, name: str) -> tuple[str, str]:
        if "batch" in alterations(self.first, candidate.config):
            pct = 100 * (_step_ms(run) / _tokens(candidate.config) / (_step_ms(self.best) / _tokens(self.config)) - 1)
            return (
                "unverified",
                f"The time per token changes by {pct:+.1f}%, but losses at another batch size cannot be compared.",
            )
        # Validate against the baseline and not the best run, so that small departures cannot add up.
        alike = validate(self.baseline, run, tolerance=self.tolerance)
        step = diff(self.best, run, by="step").rows[0]
        noise_pct = 100 * step["noise_ms"] / step["a_ms"]
        speed = f"The step changes by {step['change_pct']:+.1f}%, with noise of ±{noise_pct:.1f}%."
        if not alike.passed:
            return "trains_differently", f"{speed} {alike.notes[0]}"
        if not _is_faster(step):
            return "slower" if step["verdict"] == "slower" else "no_gain", speed
        if step["change_pct"] > -SURE_GAIN_PCT:
            self.progress(f"trial {name}: running the config before it again, to rule out drift")
            control = self._train(self.config, f"{name}-control")
            if isinstance(control, str) or not _is_faster(diff(control, run, by="step").rows[0]):
                return "no_gain", f"{speed} The gain did not hold against trials/{name}-control."
        return "kept", f"{speed} {alike.notes[0]}"

    def _train(self, config: Config, name: str) -> Source | str:
        """Run one trial. Returns its run, or the error message if it failed."""
        run = self.out / "trials" / name
        file, log = run.with_suffix(".toml"), run.with_suffix(".log")
        file.write_text(_toml(config), encoding="utf-8")
        # --until keeps the learning rate's schedule that of the whole run.
        status = training.start(["train", str(file.resolve()), f"--until={self.steps}"], TRIAL_SETTINGS, run, log)
        if not status:
            return Source(run)
        errors = [line for line in log.read_text(errors="replace").splitlines() if line.startswith("error: ")]
        return f"{errors[0].removeprefix('error: ') if errors else f'Exit status {status}.'} See {log}."


def _with_resolved_schedule(config: Config) -> Config:
    """Replace the schedule `auto` by what it stands for, so that one job is not tried twice."""
    return override(config, [f"parallel.schedule={config.schedule}"])


def _tokens(config: Config) -> int:
    return config.train.global_batch * config.train.seq_len


def _is_faster(step: dict[str, Any]) -> bool:
    return step["verdict"] == "faster" and step["change_pct"] <= -MIN_GAIN_PCT


def _step_ms(run: Source) -> float:
    """The mean steady step time, as in `diff`."""
    steady = [row["time_ms"] for row in step_times(run).rows if row["steady"]]
    return sum(steady) / len(steady)


def _toml(config: Config) -> str:
    """JSON spells numbers, strings and lists as TOML does."""
    return "\n".join(
        f"[{name}]\n"
        + "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items() if value is not None
        )
        for name, table in to_dict(config).items()
    )


def _markdown(report: Report) -> str:
    def text(value: object) -> str:
        shown = "" if value is None else f"{value:,.1f}" if isinstance(value, float) else str(value)
        return re.sub(r"([\\`*|<>\[\]])", r"\\\1", " ".join(shown.split()))

    names = report.table.column_names
    table = [names, ["---"] * len(names), *([text(value) for value in row.values()] for row in report.rows)]
    lines = ["# moescope optimize", "", *(f"- {text(note)}" for note in report.notes), ""]
    return "\n".join(lines + [f"| {' | '.join(cells)} |" for cells in table if report.rows]) + "\n"
