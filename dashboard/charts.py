"""Colours, and the few shapes of chart that the panels are made of. All of them work on light and on dark."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.colors import qualitative

from moescope.dashboard.markup import LegendEntry
from moescope.dashboard.text import distinct_names, hover, label, number

Row = Mapping[str, Any]

# Okabe and Ito's colours for a layer's stages, cool for compute and warm for communication. The others were chosen to
# lie far from these and from each other under each of the three kinds of colour blindness.
BLUE, ORANGE, GREEN, RED, SKY, PINK = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7"
GREY, PALE = "#6B6E76", "#BFC3CA"
STAGES = {
    "data": "#86CC69", "embed": "#8066E3", "attention": BLUE, "dispatch": ORANGE, "mlp": GREEN, "combine": RED,
    "aggregate": SKY, "head": "#592AD9", "pipeline": PINK, "gather_params": "#66521D", "reduce_grads": "#953045",
    "optimizer": "#37DCA1", "checkpoint": "#947C43", "gc": "#8C267F", "bubble": PALE, "unlabelled": GREY,
}  # fmt: skip
# What a step holds beside its stages. A run has the first and a capture the second, so they never meet.
BETWEEN_STAGES = {
    "untimed": "#D9C9A3", "idle": "#D9C9A3", "untraced wait": "#F2B8B0", "copies": "#C3B1F5",
    "communication": "#F0E442",
}  # fmt: skip
PASSES = {"forward": "#44619D", "backward": "#12857E", "weight gradient": "#A9629B"}
# A class of kernels takes the colour of the stage in which it usually runs.
CLASSES = {
    "attention": BLUE, "gemm": SKY, "grouped_gemm": GREEN, "communication": ORANGE, "permute": RED, "copy": PINK,
    "elementwise": STAGES["embed"], "norm": STAGES["data"], "optimizer": STAGES["optimizer"], "loss": STAGES["head"],
    "router": STAGES["reduce_grads"], "quantise": STAGES["checkpoint"], "activation": STAGES["gc"], "other": GREY,
}  # fmt: skip
SERIES = (BLUE, ORANGE, GREEN, PINK, SKY, RED, STAGES["embed"], STAGES["checkpoint"])
MARKED = {"the finding's": RED, "others": PALE}
PHASES = {"f": "forward", "b": "backward", "w": "weight gradient"}

# Translucent, so that low values fade into a light or a dark background.
FAINT = "rgba(128,132,140,0.12)"
RISING = [[0, "rgba(20,140,215,0.06)"], [0.4, "rgba(20,140,215,0.55)"], [1, "rgba(20,140,215,1)"]]
DIVERGING = [
    [0, "rgba(0,114,178,1)"], [0.499, "rgba(86,180,233,0.1)"], [0.501, "rgba(230,159,0,0.1)"], [1, "rgba(213,94,0,1)"],
]  # fmt: skip
COSTLY = [[0, "rgba(128,132,140,0.16)"], [0.3, "rgba(230,159,0,0.7)"], [1, "rgba(213,94,0,1)"]]
GRID = "rgba(128,132,140,0.22)"


def stage_of(row: Row) -> str:
    return row.get("stage") or "unlabelled"


def stage_or_pass(row: Row) -> str:
    """Another trainer may have one stage for all its layers. Its forward and backward then tell most."""
    return stage_of(row) if stage_of(row) in STAGES | BETWEEN_STAGES else stage_name(row)


def stage_colours(stages: Iterable[str]) -> dict[str, str]:
    """Ours have one colour everywhere. A stage that only another trainer names takes one that is free."""
    names = set(stages)
    colours = {name: colour for name, colour in (STAGES | BETWEEN_STAGES).items() if name in names}
    candidates = ["#1448A2", *STAGES.values(), *qualitative.Dark24]
    free = itertools.cycle([colour for colour in candidates if colour not in {*colours.values(), PALE, GREY}])
    for name in sorted(names - colours.keys()):
        of_pass = (colour for word, colour in PASSES.items() if word in name and colour not in colours.values())
        colours[name] = next(of_pass, None) or next(free)
    return colours


def stage_name(row: Row) -> str:
    return " ".join(filter(None, [row.get("stage"), PHASES.get(row.get("phase", ""))]))


def class_of(name: str | None) -> str:
    return name if name in CLASSES else "other"


def figure(traces: Iterable[Any], x: str, y: str = "", height: int = 300, **layout: Any) -> go.Figure:
    """The axes' titles are not optional: they carry the units."""
    axis = {
        "automargin": True,
        "gridcolor": GRID,
        "zerolinecolor": GRID,
        "exponentformat": "none",
        "separatethousands": True,
    }
    drawn = go.Figure(
        list(traces),
        {
            "template": "none",
            "height": height,
            "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "hovermode": "closest",
            "hoverlabel": {"align": "left", "namelength": -1},
            "xaxis": axis | {"title": {"text": x, "standoff": 8}},
            "yaxis": axis | {"title": {"text": y, "standoff": 16}},
        },
    )
    return drawn.update_layout(layout) if layout else drawn


def grid(x: str, y_titles: Sequence[str], row_px: int, x_values: Sequence[int], **layout: Any) -> go.Figure:
    """Empty charts, two in a row, that share their x axis. `cell` puts a trace in one of them."""
    across = min(len(y_titles), 2)
    down = math.ceil(len(y_titles) / across)
    drawn = figure([], x, height=60 + row_px * down, **layout)
    shared = drawn.layout.to_plotly_json()
    for place, title in enumerate(y_titles):
        row, column = divmod(place, across)
        left, top, number = column / across, 1 - row / down, str(place + 1) if place else ""
        left_gap, right_gap = 0.06 if column > 0 else 0, 0.05 if column < across - 1 else 0
        bottom_gap = 55 / (row_px * down) if row < down - 1 else 0
        drawn.layout[f"xaxis{number}"] = shared["xaxis"] | whole_ticks(x_values) | {
            "domain": [left + left_gap, left + 1 / across - right_gap],
            "anchor": f"y{number}",
            "matches": "x" if place else None,
        }  # fmt: skip
        drawn.layout[f"yaxis{number}"] = shared["yaxis"] | {
            "domain": [max(top - 1 / down, 0) + bottom_gap, top],
            "anchor": f"x{number}",
            "title": {"text": title, "standoff": 16},
        }
    return drawn


def cell(place: int) -> dict[str, str]:
    number = str(place + 1) if place else ""
    return {"xaxis": f"x{number}", "yaxis": f"y{number}"}


def take_legend(drawn: go.Figure) -> list[LegendEntry]:
    """The legend's entries, to be set as text above the figure. Plotly's own would take space from the plot."""
    keyed = [trace for trace in drawn.data if trace.type in ("bar", "scatter") and trace.showlegend is not False]
    wanted = len(keyed) > 1 if drawn.layout.showlegend is None else drawn.layout.showlegend
    drawn.layout.showlegend = False
    keys = []
    for trace in keyed if wanted else []:
        if trace.type == "scatter" and "lines" in (trace.mode or ""):
            keys.append(LegendEntry(trace.name, trace.line.color, trace.line.dash or "solid"))
        else:
            colour = trace.marker.color
            keys.append(LegendEntry(trace.name, colour if isinstance(colour, str) else trace.marker.line.color))
    return keys


def faded(colour: str, opacity: float) -> str:
    """Plotly's selection fails on bars whose opacities differ, so the opacity goes into the colour."""
    if not colour.startswith("#"):
        return colour
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.2f})"


def rows_axis(names: Sequence[object], width: int = 48) -> dict[str, Any]:
    """A y axis that labels row i with names[i], from the top down."""
    stride = math.ceil(len(names) / 64) or 1
    return {
        "tickvals": list(range(0, len(names), stride)),
        "ticktext": [
            label(name, 2 * width) + " " for name in distinct_names([number(n) for n in names[::stride]], width)
        ],
        "range": [len(names) - 0.5, -0.5],
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
    }


def rows_height(count: int, row_px: int = 24, around: int = 60) -> int:
    return max(around + min(count, 64) * (row_px if count <= 30 else 16), 124)  # An axis needs so much.


def ranking(
    rows: Sequence[Row],
    names: Sequence[object],
    value: str,
    axis: str,
    groups: Sequence[str] = (),
    colours: Mapping[str, str] | None = None,
    width: int = 48,
) -> go.Figure:
    """One bar per row, coloured by its group, with the row's full name and figures on hover."""
    traces = []
    for group, colour in (colours or {"": BLUE}).items():
        if places := [place for place in range(len(rows)) if not groups or groups[place] == group]:
            traces.append(
                go.Bar(
                    x=[rows[place][value] for place in places],
                    y=places,
                    width=0.72,
                    orientation="h",
                    name=label(group),
                    marker_color=colour,
                    text=[_caption(rows[place], value) for place in places],
                    textposition="outside",
                    cliponaxis=False,
                    hovertext=[describe(names[place], rows[place]) for place in places],
                    hoverinfo="text",
                )
            )
    needs_legend = len(set(groups)) > 1 and list(groups) != list(names)
    return figure(
        traces, axis, height=rows_height(len(rows)), yaxis=rows_axis(names, width),
        barmode="overlay", showlegend=needs_legend, margin_r=90,
    )  # fmt: skip


def stage_ranking(rows: Sequence[Row], names: Sequence[object], value: str, axis: str, width: int = 48) -> go.Figure:
    """A ranking whose bars have their stage's colour. Their names say which that is, so it needs no legend."""
    stages = [stage_of(row) for row in rows]
    return ranking(rows, names, value, axis, stages, stage_colours(stages), width).update_layout(showlegend=False)


def _caption(row: Row, value: str) -> str:
    share = row.get("share_pct")
    return label(row[value]) + ("" if share is None else f"  ({share:.1f}%)")


def describe(title: object, row: Row) -> str:
    return hover(title, {key: value for key, value in row.items() if value != title})


def stacked(
    names: Sequence[object], parts: Mapping[str, Sequence[float | None]], colours: Mapping[str, str], axis: str
) -> go.Figure:
    """One bar per name, made of the parts that are not empty."""
    totals = {part: sum(value or 0 for value in values) for part, values in parts.items()}
    traces = [
        go.Bar(
            x=list(parts[part]),
            showlegend=totals[part] > sum(totals.values()) / 1000,  # A part too thin to see needs no legend entry.
            y=list(range(len(names))),
            orientation="h",
            name=label(part),
            marker_color=colour,
            hovertext=[hover(part, {str(name): value}) for name, value in zip(names, parts[part], strict=True)],
            hoverinfo="text",
        )
        for part, colour in colours.items()
        if totals.get(part)
    ]
    height = rows_height(len(names), 30, 70)
    return figure(traces, axis, height=height, yaxis=rows_axis(names), barmode="stack", bargap=0.3, showlegend=True)


def heat(
    rows: Sequence[Row], x: str, y: str, z: str, scale: str, titles: tuple[str, str] | None = None, **style: Any
) -> go.Figure:
    """A cell for each row. `scale` titles the colour bar."""
    columns, lines = sorted({row[x] for row in rows}), sorted({row[y] for row in rows})
    across, down = ({value: place for place, value in enumerate(values)} for values in (columns, lines))
    cells = np.full((len(lines), len(columns)), np.nan, np.float32)
    for row in rows:
        if row[z] is not None:
            cells[down[row[y]], across[row[x]]] = row[z]
    x_title, y_title = titles or (x.capitalize(), y.capitalize())
    gap = 1 if max(cells.shape) <= 64 else 0
    trace = go.Heatmap(
        {"colorscale": RISING, "xgap": gap, "ygap": gap} | style,
        x=columns,
        y=[str(line) for line in lines],
        z=cells,
        hoverongaps=False,
        colorbar={"title": {"text": scale, "side": "right"}, "thickness": 10, "outlinewidth": 0},
        hovertemplate=f"{y_title} %{{y}}<br>{x_title} %{{x}}<br>{scale}: %{{z:,.4~r}}<extra></extra>",
    )
    bare = {"showgrid": False, "zeroline": False}
    return figure(
        [trace], x_title, y_title, min(max(90 + 14 * len(lines), 300), 560),
        xaxis=bare | whole_ticks(columns), yaxis=bare | {"type": "category", "autorange": "reversed", "nticks": 16},
    )  # fmt: skip


def whole_ticks(values: Sequence[int]) -> dict[str, Any]:
    """Integer ticks for a short range, where Plotly would show step 1.5."""
    return {"dtick": 1} if values and max(values) - min(values) <= 10 else {}


def line(x: Sequence[Any], y: Sequence[Any], name: str, colour: str, **style: Any) -> go.Scatter:
    mode = "lines+markers" if len(x) < 20 else "lines"
    plain = {"mode": mode, "line": {"color": colour, "width": 1.8}, "marker": {"size": 5}}
    return go.Scatter(plain | style, x=list(x), y=list(y), name=label(name))
