"""A finding's evidence: the answer of the question that it names, with its figure marked, and what goes with it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import plotly.graph_objects as go

from moescope.analysis.diagnosis.asking import Sum, answer, figure_in_words, sums, unit
from moescope.analysis.diagnosis.finding import Figure, Finding
from moescope.analysis.explore.extent import shown_ranks
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.stages import has_stages
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, Question
from moescope.dashboard.panels import experts, memory, runs, step, training

BARS = 12
_CURVES: dict[str, tuple[str, ...]] = {"slow_steps": ("step_time_s",), "memory_pressure": ("memory_gb",)}
_ACROSS_RANKS = ("pipeline_bubble", "uneven_stages", "input_stall", "unexplained")


def shown(source: Source, finding: Finding) -> Panel:
    ask, figure = finding.ask, finding.ask.figure
    if finding.cause == "hang":
        return runs.waiting(source)
    if ask.question == "metrics":
        metrics = _CURVES.get(finding.cause, ("loss", "grad_norm"))
        metrics += ("rollout_s",) if finding.stage == "rollout" else ()
        marked = figure.row.get("step") if figure else finding.step
        panel = training.training({"run": source}, ask.where, metrics, marked=marked)
    else:
        where = None if ask.question == "sql" else ask.where
        question = Question(ask.command(source.path), (source,), partial(answer, source, ask), where)
        bars = partial(_marked, figure) if figure and figure.row else None
        draw = _leak if finding.cause == "memory_pressure" and ask.question == "sql" else bars
        panel = Panel("Evidence", "The answer of the command that the finding names.", question, draw)
    return replace(panel, state=partial(figure_in_words, figure=figure)) if figure else panel


def beside(source: Source, finding: Finding) -> Iterator[Panel]:
    """What else a reader would look at next, of the same steps."""
    steps = Selection(step=finding.ask.where.step)
    if finding.cause in ("slow_rank", "slow_steps") and finding.rank is not None:
        yield step.machine(source, steps, finding.rank)
    if finding.cause == "slow_steps" and finding.stage != "rollout":
        yield training.life(source)
    if finding.cause in _ACROSS_RANKS and finding.ask.question == "stages" and has_stages(source):
        yield step.stages_by(source, steps, "rank", shown_ranks(source, steps))
    if finding.cause in ("expert_imbalance", "router_collapse") and source.has("load"):
        yield experts.load(source, steps)
    if finding.cause == "memory_pressure" and finding.ask.question == "memory":
        yield memory.holders(source, Selection(steps.step, finding.rank))
    if finding.cause == "crash" and source.has("metrics") and finding.ask.question != "metrics":
        yield training.training({"run": source}, steps, ("loss", "step_time_s"))


def _leak(report: Report) -> go.Figure:
    steps, held = report.table.columns[:2]
    line = charts.line(steps.to_pylist(), [size and size / 1e6 for size in held.to_pylist()], "held", charts.BLUE)
    return charts.figure([line], "Step", "Memory in use (MB)")


def _marked(figure: Figure, report: Report) -> go.Figure:
    """The largest, the finding's wherever it ranks, and of very many the middle one."""
    found = sums(report, figure)
    bars = [bar for place, bar in enumerate(found) if bar.is_figure or (place < BARS and bar.value)]
    if len(found) > 2 * BARS:
        bars.append(Sum(f"the median of all {len(found):,}", found[len(found) // 2].value, False))
    groups = ["the finding's" if bar.is_figure else "others" for bar in bars]
    rows, names = [{figure.column: bar.value} for bar in bars], [bar.name for bar in bars]
    return charts.ranking(rows, names, figure.column, unit(figure), groups, charts.MARKED)
