"""Where the tokens go."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.routing import batches, pairs, tokens
from moescope.analysis.routing import health as healths
from moescope.analysis.routing.churn import churn
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.traffic import traffic as find_traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, Question, ask, command
from moescope.dashboard.terms import TERMS

SIGNS = ("max_vio", "entropy", "dead_experts", "hot_experts", "confidence", "cv")


def _ratio_map(rows: Sequence[Row], y: str, ratio: str, scale: str) -> go.Figure:
    """Pale at 1, and on a scale that doubles up to the highest ratio, so that the hottest cell stands out."""
    reach = max(math.log2(max(row[ratio] or 1 for row in rows)), 1)
    ratios = {(row[y], row["expert"]): row[ratio] for row in rows}
    logs = [dict(row) | {ratio: None if row[ratio] is None else math.log2(max(row[ratio], 2**-reach))} for row in rows]
    drawn = charts.heat(logs, "expert", y, ratio, scale, colorscale=charts.DIVERGING, zmin=-reach, zmax=reach)
    ticks = [-reach, -reach / 2, 0, reach / 2, reach]
    lines, experts = sorted({row[y] for row in rows}), drawn.data[0].x
    return drawn.update_traces(
        customdata=np.array([[ratios.get((line, expert)) for expert in experts] for line in lines], np.float32),
        hovertemplate=drawn.data[0].hovertemplate.replace("%{z:", "%{customdata:"),
        colorbar={"tickvals": ticks, "ticktext": [f"≤ {2**-reach:.2g}", *(f"{2**tick:.3g}" for tick in ticks[1:])]},
    )


def load(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        return _ratio_map(report.rows, "layer", "load_ratio", "Load (× the layer's mean)")

    about = "The tokens that each expert took. Orange is more than its share, blue is less, and even load is pale."
    question = ask("experts", expert_load, source, where, by="expert")
    return Panel("Load by layer and expert", about, question, draw)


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

    question = ask("experts", expert_load, source, where)
    return Panel("Imbalance by layer", f"max_vio: {TERMS['max_vio']}", question, draw)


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

    about = "A dispatch batch is the tokens of one all-to-all. Ranks wait for each one, so step totals hide this."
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
        drawn = _ratio_map(rows, "domain", "lift", "Lift (× chance)")
        return drawn.update_layout(height=charts.rows_height(len({row["domain"] for row in rows}), 40, 110))

    about = "Lift is how many times more of an expert's tokens come from a domain than chance would give."
    question = ask("specialization", tokens.specialization, source, where, top=0)
    return Panel(f"Domains in layer {where.layer}", about, question, draw)


def expert_domains(source: Source, where: Selection, expert: int) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = sorted((row for row in report.rows if row["lift"] is not None), key=lambda row: -row["lift"])[:30]
        drawn = charts.ranking(rows, [row["domain"] for row in rows], "lift", "Lift (× chance)")
        return drawn.add_vline(1, line_width=1, line_color=charts.GREY)

    about = "How many times more of this expert's tokens come from a domain than chance would give."
    question = ask("specialization", tokens.specialization, source, where, expert=expert, top=0)
    return Panel(f"Domains of expert {expert} in layer {where.layer}", about, question, draw)


def rollout(source: Source, where: Selection, by: Literal["layer", "step"] = "layer") -> Panel:
    def draw(report: Report) -> go.Figure:
        columns = report.table.to_pydict()
        series = {
            "changed_pct": ("all tokens", charts.GREY),
            "prompt_changed_pct": ("prompts", charts.BLUE),
            "response_changed_pct": ("responses", charts.ORANGE),
        }
        traces = [
            charts.line(columns[by], columns[column], name, colour)
            for column, (name, colour) in series.items()
            if any(value is not None for value in columns[column])
        ]
        axes: dict[str, Any] = {
            "xaxis": charts.whole_ticks(columns[by]),
            "yaxis_rangemode": "tozero",
            "showlegend": True,
        }
        return charts.figure(traces, by.capitalize(), "Took other experts (%)", hovermode="x unified", **axes)

    about = "The same tokens, as generate() routed them and as the training pass did. Differences destabilise RL."
    question = Question(
        command("churn", source, where, by=by), (source,), lambda: churn(source, None, where, by=by), where
    )
    return Panel(f"Rollout against training, by {by}", about, question, draw)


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
        rows = report.rows
        names = [row["token"] or f"token {row['token_id']}" for row in rows]
        return charts.ranking(rows, names, "lift", "Lift (× its share of all tokens)")

    about = "Tokens that it takes beyond its share, the best attested first. A lift of 2 is twice as often as others."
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
