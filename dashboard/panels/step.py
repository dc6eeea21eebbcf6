"""Where a step's time goes, and who waits for whom."""

from collections import defaultdict

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown as find_breakdown
from moescope.analysis.timeline.stages import stage_times
from moescope.analysis.timeline.stragglers import stragglers as find_stragglers
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, ask, highest
from moescope.dashboard.text import number

_PARTS = {
    "compute": ("compute_ms", charts.BLUE),
    "exposed transfer": ("exposed_transfer_ms", charts.ORANGE),
    "waiting for a late peer": ("exposed_late_peer_ms", charts.RED),
    "waiting in the pipeline": ("exposed_pipeline_ms", charts.PINK),
    "exposed, cause unknown": ("exposed_unknown_ms", "#EBC46C"),
    "copies": ("uncovered_ms", charts.STAGES["embed"]),
    "idle, waiting for a launch": ("idle_launch_ms", charts.PALE),
    "idle, after a sync": ("idle_sync_ms", charts.GREY),
    "idle, between kernels": ("idle_between_ms", "rgba(128,132,140,0.25)"),
    "idle, cause unknown": ("idle_unknown_ms", "rgba(128,132,140,0.65)"),
}


def stages(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = sorted((row for row in report.rows if row["per_step_ms"]), key=lambda row: -row["per_step_ms"])
        names, groups = [row["stage"] for row in rows], [charts.stage_of(row) for row in rows]
        axis = f"Time per step on {charts.label(source.device)} (ms)"
        return charts.ranking(rows, names, "per_step_ms", axis, groups, charts.STAGES).update_layout(showlegend=False)

    def state(report: Report) -> str:
        row = highest(report, "per_step_ms")
        return f"The largest part is {row['stage']}: {number(row['per_step_ms'])} ms."

    about = "What each stage adds to a mean rank's step. Communication counts only where compute waits for it."
    return Panel("Where the step goes", about, ask("stages", stage_times, source, where, by=("stage",)), draw, state)


def stages_by(source: Source, where: Selection, key: str) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = [row for row in report.rows if row[key] is not None]
        places = {value: place for place, value in enumerate(dict.fromkeys(row[key] for row in rows))}
        parts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(places))
        for row in rows:
            parts[charts.stage_of(row)][places[row[key]]] += row["per_step_ms"] or 0
        return charts.stacked([f"{key} {value}" for value in places], parts, charts.STAGES, "Time per step (ms)")

    def state(report: Report) -> str:
        if not (rows := [row for row in report.rows if row[key] is not None and row["per_step_ms"]]):
            return ""
        row = max(rows, key=lambda row: row["per_step_ms"])
        return f"The largest part is {row['stage']} in {key} {row[key]}: {number(row['per_step_ms'])} ms."

    about = "The bubble is time in which a rank has nothing to do until a neighbour in the pipeline sends."
    return Panel(f"Stages by {key}", about, ask("stages", stage_times, source, where, by=(key, "stage")), draw, state)


def breakdown(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        # What fills the rest of a busy bar can only be copies and memsets.
        rows = [
            row | {"uncovered_ms": round(row["busy_ms"] - row["compute_ms"] - row["exposed_comm_ms"], 6)}
            for row in report.rows
        ]
        parts = {name: [row[column] for row in rows] for name, (column, _) in _PARTS.items()}
        colours = {name: colour for name, (_, colour) in _PARTS.items()}
        axis = f"Time on {charts.label(source.device)} (ms)"
        return charts.stacked([f"rank {row['rank']}" for row in rows], parts, colours, axis)

    def state(report: Report) -> str:
        row = min(report.rows, key=lambda row: row["compute_ms"] / (row["span_ms"] or 1))
        return (
            f"Rank {row['rank']} computes least: {number(row['compute_ms'])} of {number(row['span_ms'])} ms, with "
            f"{number(row['exposed_comm_ms'])} ms of exposed communication and {number(row['idle_ms'])} ms idle."
        )

    about = "Each rank from its first kernel to its last. Communication is exposed where no compute runs beside it."
    return Panel("Busy and idle", about, ask("breakdown", find_breakdown, source, where), draw, state)


def overlap(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = [row for row in report.rows if row["exposed_ms"] is not None and row["stage"] != "pipeline"]
        if not rows:
            raise source.lacks("communication in labelled stages", "record a job that runs on several ranks")
        names = [charts.stage_name(row) for row in rows]
        colours = [charts.STAGES[charts.stage_of(row)] for row in rows]
        traces = [
            go.Bar(
                x=[row[f"{part}_ms"] for row in rows],
                y=list(range(len(rows))),
                orientation="h",
                name=part,
                marker={"color": colours, "opacity": opacity},
                hovertext=[charts.describe(name, row) for name, row in zip(names, rows, strict=True)],
                hoverinfo="text",
            )
            for part, opacity in (("exposed", 1), ("hidden", 0.3))
        ]
        return charts.figure(
            traces, "Time, summed over ranks and steps (ms)", height=charts.rows_height(len(rows)),
            yaxis=charts.rows_axis(names), barmode="stack", bargap=0.3, showlegend=False,
        )  # fmt: skip

    def state(report: Report) -> str:
        rows = [row for row in report.rows if row["exposed_ms"] is not None and row["stage"] != "pipeline"]
        row = max(rows, key=lambda row: row["exposed_ms"])
        return f"Most exposed is {charts.stage_name(row)}: {number(row['exposed_ms'])} ms over all ranks and steps."

    about = "The solid part is exposed: compute stands waiting for it. The pale part runs hidden under compute."
    question = ask("stages", stage_times, source, where, by=("stage", "phase"))
    return Panel("Hidden and exposed communication", about, question, draw, state)


def collectives(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows[:12]
        names = [" in ".join(filter(None, [row["collective"], row["stage"] or row["communicator"]])) for row in rows]
        parts = {name: [row.get(column) for row in rows] for name, (column, _) in _PARTS.items()}
        parts["hidden"] = [row["time_ms"] - row["exposed_comm_ms"] for row in rows]
        colours = {name: colour for name, (_, colour) in _PARTS.items()} | {"hidden": "rgba(128,132,140,0.3)"}
        return charts.stacked(names, parts, colours, "Time, summed over ranks (ms)")

    def state(report: Report) -> str:
        row = highest(report, "exposed_comm_ms")
        return f"Most exposed is {row['collective']}: {number(row['exposed_comm_ms'])} ms over all ranks."

    about = "What each kind of collective exposed, by cause, and how much of it ran hidden."
    return Panel("Collectives", about, ask("breakdown", find_breakdown, source, where, by="collective"), draw, state)


def stragglers(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        names = [f"rank {row['rank']}" for row in report.rows]
        return charts.ranking(report.rows, names, "per_step_ms", "Cost (ms per step)")

    def state(report: Report) -> str:
        row = highest(report, "per_step_ms")
        return f"Rank {row['rank']} costs most: {number(row['per_step_ms'])} ms per step."

    about = "A straggler reaches a collective last. This is what the replayed step gains when it keeps its peers' pace."
    return Panel("Stragglers", about, ask("stragglers", find_stragglers, source, where, top=16), draw, state)


def late_collectives(source: Source, where: Selection) -> Panel:
    about = "The single collectives at which waiting cost most. The rank is the one that came last."
    return Panel(
        "The latest arrivals", about, ask("stragglers", find_stragglers, source, where, by="collective", top=10)
    )
