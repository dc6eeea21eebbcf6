"""All runs at a glance, and who waits for whom in one that hangs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import plotly.graph_objects as go

from moescope.analysis.diagnosis.run_list import list_runs
from moescope.analysis.live.who_waits import who_waits
from moescope.analysis.report import Report
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts
from moescope.dashboard.panel import Panel, Question, ask, command
from moescope.dashboard.text import label

WAITS_DRAWN = 40  # Those nearest the cause. The table has all.


def question(runs: Sequence[Path], progress: Callable[[str], object], with_findings: bool = True) -> Question:
    return Question(command("runs", *map(str, runs)), (), lambda: list_runs(runs, progress, with_findings))


def waiting(source: Source) -> Panel:
    about = "An arrow leads from the ranks that stand in a collective to those that have not reached it."
    return Panel("Who waits for whom", about, ask("waiting", who_waits, source), _draw)


def _draw(report: Report) -> go.Figure:
    """A tree from left to right: each wait stands a column after the one in which its missing ranks wait."""
    rows = report.rows[:WAITS_DRAWN]
    children: dict[object, list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        children[row["awaited_ranks"] if row["awaited_row"] is None else row["awaited_row"]].append(index)
    places: dict[object, tuple[int, float]] = {}
    leaves = 0

    def place(node: object, column: int) -> None:
        nonlocal leaves
        for child in children.get(node, []):
            place(child, column + 1)
        if below := [places[child][1] for child in children.get(node, [])]:
            places[node] = column, sum(below) / len(below)
        else:
            places[node], leaves = (column, leaves), leaves + 1

    roots = [node for node in children if not isinstance(node, int)]
    for root in roots:
        place(root, 0)
    boxes = {}
    for root in roots:
        if any(rows[child]["awaits_culprit"] for child in children[root]):
            boxes[root] = f"rank {label(root, 24)}", charts.RED
        else:
            boxes[root] = (
                f"rank {label(root, 24)}<br>not known to be at fault" if root else "no rank missing",
                charts.GREY,
            )
    for index, row in enumerate(rows):
        boxes[index] = f"rank {label(row['waiting_ranks'], 24)}<br>in {label(row['operation'], 24)}", charts.BLUE
    arrows = [
        {"x": places[node][0], "y": places[node][1], "ax": places[child][0], "ay": places[child][1], "text": ""}
        | {"axref": "x", "ayref": "y", "arrowhead": 2, "arrowcolor": charts.GREY, "standoff": 62, "startstandoff": 30}
        for node, waiters in children.items()
        for child in waiters
    ]
    captions = [
        {"x": places[node][0], "y": places[node][1], "text": text, "showarrow": False, "bgcolor": colour}
        | {"font": {"color": "white", "size": 12}, "borderpad": 4}
        | ({"hovertext": charts.describe("waiting", rows[node])} if isinstance(node, int) else {})
        for node, (text, colour) in boxes.items()
    ]
    columns = max(column for column, _ in places.values())
    hidden = {"visible": False, "fixedrange": True}
    return charts.figure(
        [go.Scatter(x=[0], y=[0], mode="none", hoverinfo="skip")], "", height=40 + 52 * leaves,
        annotations=arrows + captions, xaxis=hidden | {"range": [-0.4, columns + 0.5]},
        yaxis=hidden | {"range": [leaves - 0.4, -0.6]},
    )  # fmt: skip
