"""What ran when: the timeline, the critical path and the pipeline's schedule."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.critical_path import critical_path as find_path
from moescope.analysis.timeline.delay import READABLE_RANKS
from moescope.analysis.timeline.schedule import schedule as find_schedule
from moescope.analysis.timeline.window import CRITICAL_LANE, window
from moescope.dashboard import charts
from moescope.dashboard.charts import Row
from moescope.dashboard.panel import Panel, ask
from moescope.dashboard.text import hover, label, shorten

ColourBy = Literal["stage", "pass", "class"]
PIECES = 2000  # About as many as a browser draws without delay.
PATH = {"critical path": "#C8385F", "critical path, waiting": "rgba(200,56,95,0.35)"}
NO_PASS = "in no pass"
WAITS = {"bubble": charts.STAGES["bubble"], "wait": charts.STAGES["pipeline"]}
_PATH_KINDS = {"launch": "the host", "wait": "unexplained"}
_LANES = ("compute", "communication", "pipeline")


def timeline(
    source: Source, where: Selection, start_ms: float = 0, end_ms: float | None = None, colour_by: ColourBy = "stage"
) -> Panel:
    about = (
        "A lane is a stream of one rank. A pale bar merges short pieces with gaps between them. The critical path is "
        "the chain of work and waits that sets the length."
    )
    question = ask(
        "timeline", window, source, where, start_ms=start_ms, end_ms=end_ms, limit=PIECES, most_ranks=READABLE_RANKS
    )
    return Panel("Ranks and streams", about, question, partial(_timeline, start_ms, end_ms, colour_by))


def _timeline(start_ms: float, end_ms: float | None, colour_by: ColourBy, report: Report) -> go.Figure:
    rows = report.rows
    end_ms = max(row["end_ms"] for row in rows) if end_ms is None else end_ms
    work = [row for row in rows if row["lane"] != CRITICAL_LANE]
    has_classes = any(row["kind"] not in ("stage", "range") for row in work)
    if colour_by != "pass":
        by_class = has_classes and (colour_by == "class" or not any(row["stage"] for row in work))
        colour_by = "class" if by_class else "stage"
    lanes = sorted({(row["rank"], row["lane"]) for row in rows}, key=_lane_order)
    places = {lane: place for place, lane in enumerate(lanes)}
    groups = defaultdict(list)
    for row in rows:
        if row["lane"] == CRITICAL_LANE:
            group = "critical path, waiting" if row["kind"] in ("launch", "wait") else "critical path"
        else:
            group = _group(row, colour_by)
        length = row["end_ms"] - row["start_ms"]
        facts = {key: row[key] for key in ("kind", "step", "microbatch", "layer", "stage", "phase", "start_ms")}
        facts |= {"time_ms": length} | ({"merged pieces": row["pieces"]} if row["pieces"] > 1 else {})
        groups[group].append(
            {
                "from": max(row["start_ms"], start_ms),
                "to": min(row["end_ms"], end_ms),
                "place": places[row["rank"], row["lane"]],
                "height": 0.4 if group in PATH else 0.8,
                "opacity": piece_opacity(row),
                "text": row["name"],
                "hover": hover(row["name"], facts, limit=600),
            }
        )
    fixed = {"class": charts.CLASSES, "pass": charts.PASSES | {NO_PASS: charts.GREY}}
    colours = (fixed.get(colour_by) or charts.stage_colours(groups.keys() - PATH.keys())) | PATH
    drawn = gantt(groups, colours, [f"rank {rank} · {lane}" for rank, lane in lanes], start_ms, end_ms, 30)
    ranks = [rank for rank, _ in lanes]
    bands = [
        {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "layer": "below", "line_width": 0}
        | {"y0": ranks.index(rank) - 0.5, "y1": ranks.index(rank) + ranks.count(rank) - 0.5, "fillcolor": charts.FAINT}
        for rank in list(dict.fromkeys(ranks))[1:64:2]
    ]
    return drawn.update_layout(shapes=bands)


def _group(row: Row, colour_by: ColourBy) -> str:
    match colour_by:
        case "class":
            return charts.class_of(row["kind"])
        case "pass":
            return charts.PHASES.get(row["phase"], NO_PASS)
        case "stage":
            return charts.stage_or_pass(row)


def piece_opacity(row: Row) -> float:
    """A bar that merges pieces gets paler with its share of gaps."""
    length = row["end_ms"] - row["start_ms"]
    return min(0.25 + 0.75 * row["busy_ms"] / length, 1) if length else 1


def _lane_order(lane: tuple[int | None, str]) -> tuple[Any, ...]:
    rank, name = lane
    return rank is None, rank, name != CRITICAL_LANE, (*_LANES, name).index(name), len(name), name


def gantt(
    groups: Mapping[str, Sequence[Row]],
    colours: Mapping[str, str],
    lanes: Sequence[str],
    start_ms: float,
    end_ms: float,
    lane_px: int,
) -> go.Figure:
    """A bar is captioned with as much of its text as fits on a laptop's screen."""
    letter_ms = (end_ms - start_ms) / 135 or 1

    def caption(bar: Row) -> str:
        letters = int((bar["to"] - bar["from"]) / letter_ms)
        return label(bar["text"], letters) if bar["text"] and letters >= min(len(bar["text"]), 7) else ""

    traces = [
        go.Bar(
            base=[bar["from"] for bar in bars],
            x=[round(bar["to"] - bar["from"], 6) for bar in bars],
            y=[bar["place"] for bar in bars],
            width=[bar["height"] for bar in bars],
            orientation="h",
            name=group,
            # The outline keeps a piece that is narrower than a pixel in sight.
            marker_color=[charts.faded(colour, bar["opacity"]) for bar in bars],
            marker_line={"color": colour, "width": 0.3},
            text=["" if group in PATH else caption(bar) for bar in bars],
            textposition=["inside" if caption(bar) and group not in PATH else "none" for bar in bars],
            insidetextanchor="middle",
            textangle=0,
            textfont_size=11,
            hovertext=[bar["hover"] for bar in bars],
            hoverinfo="text",
        )
        for group, colour in colours.items()
        if (bars := groups.get(group))
    ]
    return charts.figure(
        traces, "Time (ms)", height=charts.rows_height(len(lanes), lane_px, 70), barmode="overlay", showlegend=True,
        xaxis={"range": [start_ms, end_ms], "exponentformat": "none"}, yaxis=charts.rows_axis(lanes),
    )  # fmt: skip


def critical_path(source: Source, where: Selection) -> Panel:
    def draw(report: Report) -> go.Figure:
        rows = report.rows
        kinds = [_PATH_KINDS.get(row["kind"], "work") for row in rows]
        colours = {"work": PATH["critical path"], "the host": charts.SKY, "unexplained": charts.PALE}
        names = [_path_name(row) for row in rows]
        drawn = charts.ranking(rows, names, "max_saving_ms", "Time on the critical path (ms)", kinds, colours, 60)
        return drawn.update_layout(showlegend=True)

    about = "Removing one saves this much at most, since another chain then takes over."
    question = ask("critical-path", find_path, source, where, top=10)
    return Panel("On the critical path", about, question, draw)


def _path_name(row: Row) -> str:
    """Time on the host is named for the launch that ends it, and must not read as that kernel's own."""
    name = row["name"] or "an unnamed piece"
    match row["kind"]:
        case "launch":
            return f"host time before {shorten(name, 40)}"
        case "wait":
            return f"idle before {shorten(name, 40)}"
    return name


def schedule(source: Source, where: Selection, ranks: Sequence[int] | None = None) -> Panel:
    about = (
        "Each rank's forward passes (above) and backward passes (below), numbered by microbatch. Where both run at "
        "once, one's all-to-all hides under the other's compute. "
        "The bubble is what filling and draining the pipeline take. A wait is for a slower or later stage."
    )
    question = ask("schedule", find_schedule, source, Selection(where.step, where.rank))
    return Panel("The schedule as it ran", about, question, _schedule, ranks=ranks)


def _schedule(report: Report) -> go.Figure:
    rows = report.rows
    ranks = {rank: place for place, rank in enumerate(sorted({row["rank"] for row in rows}))}
    end_ms = max(row["end_ms"] for row in rows)
    groups = defaultdict(list)
    # With very many passes, only the longest are drawn. The table has all.
    for row in sorted(rows, key=lambda row: row["start_ms"] - row["end_ms"])[: 2 * PIECES]:
        group = charts.PHASES.get(row["phase"], row["phase"])
        is_wide = row["end_ms"] - row["start_ms"] > end_ms / 200
        gap_ms = end_ms / 2000 if is_wide else 0  # Separates neighbouring passes of one colour.
        groups[group].append(
            {
                "from": row["start_ms"] + gap_ms,
                "to": row["end_ms"],
                "place": ranks[row["rank"]] + (0 if group in WAITS else -0.2 if group == "forward" else 0.2),
                "height": 0.78 if group in WAITS else 0.38,
                "opacity": 0.6 if group in WAITS else 1,
                "text": "" if group in WAITS else str(row["microbatch"]),
                "hover": charts.describe(group, row),
            }
        )
    return gantt(
        groups, WAITS | charts.PASSES, [f"rank {rank}" for rank in ranks], 0, end_ms, 52 if len(ranks) <= 8 else 30
    )
