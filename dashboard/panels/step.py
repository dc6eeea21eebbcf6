"""Where a step's time goes, and who waits for whom."""

from collections import defaultdict
from collections.abc import Sequence

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown as find_breakdown
from moescope.analysis.timeline.readings import machine_readings
from moescope.analysis.timeline.stages import stage_times
from moescope.analysis.timeline.stragglers import stragglers as find_stragglers
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, Question, ask, command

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
_READINGS = {
    "clock_mhz": "GPU clock (MHz)",
    "temperature_c": "Temperature (°C)",
    "power_w": "Power (W)",
    "cpu_wait_pct": "Waiting for a core (%)",
}


def stages(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = sorted((row for row in report.rows if row["per_step_ms"]), key=lambda row: -row["per_step_ms"])
        axis = f"Time per step on {charts.label(source.device)} (ms)"
        return charts.stage_ranking(rows, [row["stage"] for row in rows], "per_step_ms", axis)

    about = "What each stage adds to a mean rank's step. Communication counts only where compute waits for it."
    return Panel("Where the step goes", about, ask("stages", stage_times, source, where, by=("stage",)), draw)


def stages_by(source: Source, where: Selection, key: str, ranks: Sequence[int] | None = None) -> Panel:
    def draw(report: Report) -> go.Figure:
        if not (rows := [row for row in report.rows if row[key] is not None and row["per_step_ms"]]):
            raise source.lacks(f"{key} labels", f"record the job with `attach`, or give each stage its {key}")
        places = {value: place for place, value in enumerate(dict.fromkeys(row[key] for row in rows))}
        parts: dict[str, list[float]] = defaultdict(lambda: [0.0] * len(places))
        for row in rows:
            parts[charts.stage_of(row)][places[row[key]]] += row["per_step_ms"] or 0
        names = [f"{key} {value}" for value in places]
        return charts.stacked(names, parts, charts.stage_colours(parts), "Time per step (ms)")

    about = "The bubble is time in which a rank has nothing to do until a neighbour in the pipeline sends."
    return Panel(
        f"Stages by {key}", about, ask("stages", stage_times, source, where, by=(key, "stage")), draw, ranks=ranks
    )


def breakdown(source: Source, where: Selection, ranks: Sequence[int] | None = None) -> Panel:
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

    about = "Each rank from its first kernel to its last. Communication is exposed where no compute runs beside it."
    return Panel("Busy and idle", about, ask("breakdown", find_breakdown, source, where), draw, ranks=ranks)


def overlap(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = [row for row in report.rows if row["exposed_ms"] is not None and row["stage"] != "pipeline"]
        if not rows:
            raise source.lacks("communication in labelled stages", "record a job that runs on several ranks")
        names = [charts.stage_name(row) for row in rows]
        by_stage = charts.stage_colours(map(charts.stage_of, rows))
        colours = [by_stage[charts.stage_of(row)] for row in rows]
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

    about = "The solid part is exposed: compute stands waiting for it. The pale part runs hidden under compute."
    question = ask("stages", stage_times, source, where, by=("stage", "phase"))
    return Panel("Hidden and exposed communication", about, question, draw)


def collectives(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows[:12]
        names = [" in ".join(filter(None, [row["collective"], row["stage"] or row["communicator"]])) for row in rows]
        parts = {name: [row.get(column) for row in rows] for name, (column, _) in _PARTS.items()}
        parts["hidden"] = [row["time_ms"] - row["exposed_comm_ms"] for row in rows]
        colours = {name: colour for name, (_, colour) in _PARTS.items()} | {"hidden": "rgba(128,132,140,0.3)"}
        return charts.stacked(names, parts, colours, "Time, summed over ranks (ms)")

    about = "What each kind of collective exposed, by cause, and how much of it ran hidden."
    return Panel("Collectives", about, ask("breakdown", find_breakdown, source, where, by="collective"), draw)


def stragglers(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        names = [f"rank {row['rank']}" for row in report.rows]
        return charts.ranking(report.rows, names, "per_step_ms", "Cost (ms per step)")

    about = "A straggler reaches a collective last. This is what the replayed step gains when it keeps its peers' pace."
    return Panel("Stragglers", about, ask("stragglers", find_stragglers, source, where, top=16), draw)


def machine(source: Source, where: Selection, marked: int | None = None) -> Panel:
    """`marked` is a rank to set off from its peers."""

    def draw(report: Report) -> go.Figure:
        rows = report.rows
        if not (known := [column for column in _READINGS if any(row[column] is not None for row in rows)]):
            raise source.lacks("readings of clocks or cores", "record the job on Linux, with `nvidia-ml-py` installed")
        groups = {f"rank {marked}": charts.RED, "its peers" if marked is not None else "ranks": charts.BLUE}
        members = [[row for row in rows if row["rank"] == marked], [row for row in rows if row["rank"] != marked]]
        drawn = charts.grid("Rank", [_READINGS[column] for column in known], 200, [row["rank"] for row in rows])
        for place, column in enumerate(known):
            for (name, colour), group in zip(groups.items(), members, strict=True):
                if group:
                    dots = {"mode": "markers", "marker": {"color": colour, "size": 11 if colour == charts.RED else 7}}
                    tips = {"hovertext": [charts.describe(f"rank {row['rank']}", row) for row in group]}
                    x, y = [row["rank"] for row in group], [row[column] for row in group]
                    style = dots | tips | charts.cell(place) | {"hoverinfo": "text", "showlegend": not place}
                    drawn.add_trace(charts.line(x, y, name, colour, **style))
        return drawn.update_yaxes(rangemode="tozero")

    about = "What each rank's GPU and host reported during these steps. Hover for throttling and memory errors."
    where = Selection(where.step, where.rank)
    shown = command("stragglers", source, where, by="machine")
    question = Question(shown, (source,), lambda: machine_readings(source, where), where)
    return Panel("The machines' readings", about, question, draw)


def late_collectives(source: Source, where: Selection) -> Panel:
    about = "The single collectives at which waiting cost most. The rank is the one that came last."
    return Panel(
        "The latest arrivals", about, ask("stragglers", find_stragglers, source, where, by="collective", top=10)
    )
