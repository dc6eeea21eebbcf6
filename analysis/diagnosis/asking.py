"""Ask the question that a finding gives as its evidence, and find the finding's figure in the answer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.finding import Ask, Figure
from moescope.analysis.diagnosis.routing_cost import routing_cost
from moescope.analysis.diagnosis.views import replay_report
from moescope.analysis.explore.sql import run_sql
from moescope.analysis.live.who_waits import who_waits
from moescope.analysis.report import Report
from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.health import collapse
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.ranges import range_times
from moescope.analysis.timeline.stages import stage_times
from moescope.analysis.timeline.steps import summary
from moescope.analysis.timeline.stragglers import stragglers
from moescope.analysis.training.memory import memory

_UNITS = {
    "per_step_ms": "ms per step",
    "time_ms": "ms in all",
    "total_time_ms": "ms in all",
    "exposed_ms": "ms exposed, over all ranks and steps",
    "gpu_idle_ms": "ms of idle GPU per step",
    "peak_gb": "GB at the peak",
    "rank_imbalance": "times the mean load on a batch's busiest rank",
    "step_rank_imbalance": "times the mean load on a step's busiest rank",
    "tokens": "tokens",
    "max_step_time_s": "s",
    "max_loss": "as its loss",
    "spread_now": "as its spread, where 1 is even",
}


class Sum(NamedTuple):
    name: str
    value: float
    is_figure: bool


def answer(source: Source, ask: Ask) -> Report:
    """What the ask's command prints, with the command's defaults. `metrics` is drawn as curves, and not asked here."""
    where, options = ask.where, dict[str, Any](ask.options)
    match ask.question:
        case "stages":
            return stage_times(source, where, options["by"].split(","))
        case "replay":
            return replay_report(source, where, **options)
        case "breakdown":
            return breakdown(source, where, **options)
        case "kernels":
            return heavy_kernels(source, where, **options)
        case "ranges":
            return range_times(source, where, **options)
        case "stragglers":
            return stragglers(source, where, top=options.pop("top", 20), **options)
        case "routing-cost":
            return routing_cost(source, where, **options)
        case "batches":
            return batch_imbalance(source, where, **options)
        case "collapse":
            return collapse(source, where, **options)
        case "memory":
            return memory(source, where, **options)
        case "sql":
            return run_sql(source, **options)
        case "summary":
            return summary(source, where)
        case "waiting":
            return who_waits(source)
        case "diagnose":
            return diagnose(source, where)
    raise ValueError(f"No finding gives `{ask.question}` as its evidence.")


def sums(report: Report, figure: Figure) -> list[Sum]:
    """The figure beside its like: its column summed for each value of the columns that pick it out, largest first."""
    # Among several labels, those in words say what is measured, and those in numbers where.
    fixed = {key: value for key, value in figure.row.items() if isinstance(value, str) and len(figure.row) > 1}
    totals: dict[tuple[object, ...], float] = defaultdict(float)
    for row in report.rows:
        if fixed.items() <= row.items():
            totals[tuple(_label(row, key, wanted) for key, wanted in figure.row.items())] += row[figure.column] or 0
    found = [
        Sum(_name(dict(zip(figure.row, labels, strict=True))), total, labels == tuple(figure.row.values()))
        for labels, total in totals.items()
    ]
    return sorted(found, key=lambda found: -found.value)


def unit(figure: Figure) -> str:
    return _UNITS.get(figure.column, f"as {figure.column}")


def figure_in_words(report: Report, figure: Figure) -> str:
    """Read from the answer, and not from the finding."""
    for name, value, is_figure in sums(report, figure):
        if is_figure:
            amount = f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
            return f"The finding's figure is {f'that of {name[:70]}: ' if name else ''}{amount} {unit(figure)}."
    return "The finding's figure is no longer in this answer."


def _label(row: Mapping[str, Any], key: str, wanted: Any) -> object:
    """A row that pools steps stands for each of them."""
    return wanted if key == "step" and "last_step" in row and row["step"] <= wanted <= row["last_step"] else row[key]


def _name(labels: Mapping[str, object]) -> str:
    known = {key: value for key, value in labels.items() if value is not None}
    return ", ".join(value if isinstance(value, str) else f"{key} {value}" for key, value in known.items())
