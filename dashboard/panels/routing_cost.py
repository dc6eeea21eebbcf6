"""What uneven routing costs, and the fit that prices it."""

import math

import plotly.graph_objects as go

from moescope.analysis.diagnosis.routing_cost import routing_cost as find_routing_cost
from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, ask

DOTS = 3000


def by_layer(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        layers = [row["layer"] for row in rows]
        tooltips = [charts.describe(f"layer {row['layer']}", row) for row in rows]
        series = {"wait_ms": ("all waiting for the busiest rank", 0.3), "cost_ms": ("what overlap does not hide", 1)}
        traces = [
            go.Bar(
                x=layers, y=[row[column] for row in rows], name=name, hovertext=tooltips, hoverinfo="text",
                marker_color=charts.faded(charts.RED, opacity),
            )
            for column, (name, opacity) in series.items()
        ]  # fmt: skip
        return charts.figure(traces, "Layer", "Time per step (ms)", barmode="overlay", xaxis=charts.whole_ticks(layers))

    about = "In each batch the ranks wait for the one whose experts got most tokens."
    return Panel("What imbalance costs", about, ask("routing-cost", find_routing_cost, source, where), draw)


def fit(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        count = report.table.num_rows
        rows = report.table.take(list(range(0, count, math.ceil(count / DOTS)))).to_pylist()
        ranks = sorted({row["rank"] for row in rows})
        if len(ranks) <= len(charts.SERIES):
            groups = {f"rank {rank}": [row for row in rows if row["rank"] == rank] for rank in ranks}
        else:
            groups = {f"{len(ranks)} ranks": rows}
        traces = []
        for (name, group), colour in zip(groups.items(), charts.SERIES, strict=False):
            dots = {"mode": "markers", "marker": {"color": colour, "size": 6, "opacity": 0.6}}
            x, y = [row["assignments"] for row in group], [row["time_ms"] for row in group]
            traces.append(charts.line(x, y, name, colour, **dots, hovertext=[f"rank {row['rank']}" for row in group]))
        ends = [pick(rows, key=lambda row: row["assignments"]) for pick in (min, max)]
        x, y = [row["assignments"] for row in ends], [row["fitted_ms"] for row in ends]
        traces.append(charts.line(x, y, "fit", charts.GREY, mode="lines"))
        return charts.figure(traces, "Assignments served", "Expert time (ms)", 320, yaxis_rangemode="tozero")

    about = (
        "A dot is one batch on one rank. A rank far to the right got more tokens; one above the line is simply slow."
    )
    question = ask("routing-cost", find_routing_cost, source, where, by="batch")
    return Panel(f"Time against tokens in layer {where.layer}", about, question, draw)
