"""Where the tokens go."""

from dataclasses import replace
from typing import Any

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.routing import batches, pairs, tokens
from moescope.analysis.routing import health as healths
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.traffic import traffic as find_traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, ask
from moescope.dashboard.terms import TERMS

SIGNS = ("max_vio", "entropy", "dead_experts", "hot_experts", "confidence", "cv")
_RATIO: dict[str, Any] = {"colorscale": charts.DIVERGING, "zmin": 0, "zmax": 2}


def load(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        drawn = charts.heat(report.rows, "expert", "layer", "load_ratio", "Load (× the layer's mean)", **_RATIO)
        return drawn.update_traces(
            colorbar={"tickvals": [0, 0.5, 1, 1.5, 2], "ticktext": ["0", "0.5", "1", "1.5", "≥ 2"]}
        )

    about = "The tokens that each expert took. Orange is more than its share, blue is less, and even load is pale."
    return Panel("Load by layer and expert", about, ask("experts", expert_load, source, where, by="expert"), draw)


def balance(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        layers = [row["layer"] for row in rows]
        bars = go.Bar(
            x=layers,
            y=[row["max_vio"] for row in rows],
            marker_color=charts.BLUE,
            hovertext=[charts.describe(f"layer {row['layer']}", row) for row in rows],
            hoverinfo="text",
        )
        return charts.figure([bars], "Layer", "max_vio (× the mean)", 240, xaxis=charts.whole_ticks(layers))

    return Panel("Imbalance by layer", f"max_vio: {TERMS['max_vio']}", ask("experts", expert_load, source, where), draw)


def health(source: Source, where: Selection, sign: str = "max_vio") -> Panel:
    def draw(report: Report) -> go.Figure:
        return charts.heat(report.rows, "step", "layer", sign, sign, reversescale=sign == "entropy", xgap=0)

    question = ask("health", healths.health, source, where, buckets=100)
    return Panel("Health over time", f"{sign}: {TERMS[sign]}", question, draw)


def collapse(source: Source, where: Selection) -> Panel:
    about = "A layer has collapsed when nearly all tokens take the same few experts, and go on doing so."
    return Panel("Collapse", about, ask("collapse", healths.collapse, source, where))


def batch_imbalance(source: Source, where: Selection, ep: int | None = None) -> Panel:
    def draw(report: Report) -> go.Figure:
        columns = report.table.to_pydict()
        series = {
            "batch_max_vio": ("busiest expert of a batch", 0, charts.ORANGE, "solid"),
            "step_max_vio": ("busiest expert of a step", 0, charts.ORANGE, "dot"),
            "rank_imbalance": ("busiest rank of a batch", 1, charts.BLUE, "solid"),
            "step_rank_imbalance": ("busiest rank of a step", 1, charts.BLUE, "dot"),
        }
        traces = [
            charts.line(columns["layer"], [value and value - even for value in columns[column]], name, colour).update(
                line_dash=dash
            )
            for column, (name, even, colour, dash) in series.items()
        ]
        axes = {"xaxis": charts.whole_ticks(columns["layer"]), "yaxis_rangemode": "tozero"}
        return charts.figure(traces, "Layer", "Load above the mean (× the mean)", 360, hovermode="x unified", **axes)

    about = "A dispatch batch is the tokens of one all-to-all. Ranks wait for each one, so a step's total flatters."
    return Panel(
        "Imbalance of single batches", about, ask("batches", batches.batch_imbalance, source, where, ep=ep), draw
    )


def specialization(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        columns = report.table.to_pydict()
        bars = go.Bar(x=columns["layer"], y=columns["information_bits"], marker_color=charts.BLUE, name="")
        return charts.figure([bars], "Layer", "Information (bits)", 240, xaxis=charts.whole_ticks(columns["layer"]))

    about = "How much a token's choice of expert tells about its domain. At 0 the experts do not care."
    question = ask("specialization", tokens.specialization, source, where, by="layer")
    return Panel("Specialisation by layer", about, question, draw)


def domains(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = [row | {"domain": charts.label(row["domain"])} for row in report.rows]
        drawn = charts.heat(rows, "expert", "domain", "lift", "Lift (× chance)", **_RATIO)
        return drawn.update_layout(height=charts.rows_height(len({row["domain"] for row in rows}), 40, 110))

    about = "Lift is how many times more of an expert's tokens come from a domain than chance would give."
    question = ask("specialization", tokens.specialization, source, where, top=0)
    return Panel(f"Domains in layer {where.layer}", about, question, draw)


def coactivation(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        rows += [row | {"expert": row["other_expert"], "other_expert": row["expert"]} for row in rows]
        titles = ("Expert", "Other expert")
        drawn = charts.heat(rows, "expert", "other_expert", "jaccard", "Shared tokens (Jaccard)", titles, zmin=0)
        return drawn.update_layout(height=440)

    about = "Of the tokens that took either of two experts, the share that took both."
    return Panel(
        f"Experts that fire together in layer {where.layer}",
        about,
        ask("coactivation", pairs.coactivation, source, where, top=0),
        draw,
    )


def paths(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        titles = ("Expert of the next layer", f"Expert of layer {where.layer}")
        drawn = charts.heat(report.rows, "next_expert", "expert", "share", "Share of its tokens", titles, zmin=0)
        return drawn.update_layout(height=440)

    about = "Of an expert's tokens, the share that goes on to each expert of the next layer."
    return Panel("Paths to the next layer", about, ask("paths", pairs.paths, source, where, top=0), draw)


def typical_tokens(source: Source, where: Selection, expert: int) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = sorted(report.rows, key=lambda row: -row["lift"])
        names = [row["token"] or f"token {row['token_id']}" for row in rows]
        return charts.ranking(rows, names, "lift", "Lift (× its share of all tokens)")

    about = "Frequent tokens that it takes beyond its share. A lift of 2 means twice as often as other tokens."
    question = ask("typical-tokens", tokens.typical_tokens, source, where, expert=expert, top=20)
    return Panel(f"Typical tokens of expert {expert} in layer {where.layer}", about, question, draw)


def traffic(source: Source, where: Selection, ep: int | None = None) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        value, scale = ("tokens", "Sent (tokens)") if rows[0]["tokens_mb"] is None else ("tokens_mb", "Sent (MB)")
        figures = {"texttemplate": "%{z:.3~s}" if value == "tokens" else "%{z:,.3~r}"} if len(rows) <= 64 else {}
        drawn = charts.heat(rows, "to_rank", "from_rank", value, scale, ("To rank", "From rank"), **figures)
        return drawn.update_traces(zmin=0, zmax=1.5 * max(row[value] for row in rows) or 1)  # Pale enough for text.

    about = "What dispatch sends between the ranks of an expert-parallel group. A token goes once to each rank."
    return Panel("Traffic", about, ask("traffic", find_traffic, source, replace(where, rank=None), ep=ep), draw)
