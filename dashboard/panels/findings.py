"""The headline: what a source is, whether it is healthy, and what to try. In plain text, for any medium."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from moescope.analysis.diagnosis.catalog import MEANINGS
from moescope.analysis.diagnosis.finding import Finding
from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.report import counted
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.dashboard.charts import Row
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Question, command, steps_in_words
from moescope.dashboard.text import number

_TITLES = {
    "exposed_comm": "Exposed communication",
    "gc_pause": "Garbage-collector pauses",
    "fp32_compute": "Compute in fp32",
    "small_gemms": "Small GEMMs",
}
CARDS_PER_CAUSE = 2  # A slow node would otherwise give eight cards.


class Card(NamedTuple):
    title: str
    cost: str
    meaning: str
    evidence: str
    action: str


def question(diagnosed: DiagnosisViews) -> Question:
    shown = command("diagnose", diagnosed.source, diagnosed.where, ep=diagnosed.ep)
    return Question(shown, (diagnosed.source,), diagnosed.findings)


def typical(where: Selection, steps: Sequence[int]) -> Selection:
    """The selection, with these steps if it names none."""
    return replace(where, step=spans_text(steps)) if where.step is None and steps else where


def verdict(outline: Outline | str) -> tuple[Tone, str, str]:
    """In the very words of `moescope diagnose`. In place of an outline, it takes the reason why there is none."""
    if not isinstance(outline, Outline):
        return "plain", "Not diagnosed.", outline
    tones: dict[str, Tone] = {"good": "good", "bad": "bad", "unchecked": "plain"}
    return tones[outline.verdict.tone], outline.verdict.headline, outline.verdict.detail


def tiles(source: Source, row: Row | None, outline: Outline | None = None) -> list[Tile]:
    """Of the row of `summary`, which an outline has for the steps that were diagnosed."""
    if row is None:
        return []
    ranks = counted(row["ranks"], "rank") if row["ranks"] else "–"
    axes = " × ".join(axis.replace("=", " ") for axis in (row["mesh"] or "").split() if not axis.endswith("=1"))
    if outline and outline.steps:
        timed = Tile("Step time", number(row["step_ms"]), "ms", f"mean of {steps_in_words(outline.steps)}")
    elif outline and outline.measured_ms:
        timed = Tile("Length", number(row["step_ms"]), "ms", "the capture marks no steps")
    else:
        meaning = "mean of the steady steps" if row["step_ms"] else "no step is timed"
        timed = Tile("Step time", number(row["step_ms"]), "ms", meaning)
    shown = [
        Tile("Device", row["device"], "", row["status"] or ""),
        Tile("Mesh", axes or ranks, "", ranks if axes else "no parallel axes" if row["mesh"] else "axes not recorded"),
        timed,
    ]
    if row["tokens_per_s"]:
        shown.append(Tile("Throughput", number(row["tokens_per_s"]), "tokens/s", "all ranks, in the same steps"))
    if row["mfu_pct"]:
        shown.append(Tile("MFU", f"{row['mfu_pct']:.1f}", "%", "model FLOPs over the peak"))
    if row["goodput_pct"] is not None:
        knows_starts = source.jobs and all(job.started for job in source.jobs)
        meaning = "of the whole run's wall clock" if knows_starts else "at most: its starts were not timed"
        shown.append(Tile("Goodput", f"{row['goodput_pct']:.0f}", "%", meaning))
    return shown


def title(cause: str, rank: int | None = None, layer: int | None = None) -> str:
    name = _TITLES.get(cause) or cause.replace("_", " ").capitalize()
    place = ", ".join(f"{key} {value}" for key, value in (("rank", rank), ("layer", layer)) if value is not None)
    return f"{name} ({place})" if place else name


def cards(outline: Outline) -> Iterator[tuple[Finding, Card]]:
    """Each finding that gets a card."""
    shown: Counter[str] = Counter()
    for finding in outline.findings:
        shown[finding.cause] += 1
        if shown[finding.cause] > CARDS_PER_CAUSE:
            continue
        text = card(finding, outline)
        alike = [other for other in outline.findings if other.cause == finding.cause][CARDS_PER_CAUSE:]
        if alike and shown[finding.cause] == CARDS_PER_CAUSE:
            ranks = spans_text({other.rank for other in alike if other.rank is not None})
            more = f"{counted(len(alike), 'more finding')} of this cause{f', on ranks {ranks}' if ranks else ''}"
            text = text._replace(evidence=f"{text.evidence} The table has {more}.")
        yield finding, text


def card(finding: Finding, outline: Outline) -> Card:
    action = finding.action
    if finding.options:
        action += f" Try: {', or '.join(f'`{option}`' for option in finding.options)}"
    heading = title(finding.cause, finding.rank, finding.layer)
    return Card(heading, _cost(finding, outline), MEANINGS[finding.cause], finding.evidence, action)


def _cost(finding: Finding, outline: Outline) -> str:
    if finding.cost_ms is None:
        return "not priced" if finding.step is None else f"from step {finding.step}"
    share = f", {finding.share_pct:.0f}% of it" if finding.share_pct else ""
    period = "of the capture" if outline.measured_ms and not outline.steps else "per step"
    return f"{number(finding.cost_ms)} ms {period}{share}"
