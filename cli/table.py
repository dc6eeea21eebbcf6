"""Lay out rows for a person or an agent to read. Only the names of kernels and ranges are ever cut."""

import io
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moescope.cli.control import CONTROL

_NAMES = ("kernel_name", "range_name", "name")
_LONGEST_NAME, _SHORTEST_NAME = 100, 40
_PIPE_WIDTH = 180
_LONGEST_CELL = 60  # With longer text, each row is printed as a record.
_GAP = 3


def render(columns: list[str], rows: list[tuple[Any, ...]], terminal: bool) -> str:
    screen_width = Console().width if terminal else _PIPE_WIDTH
    columns = [_cell(name) for name in columns]  # A query's PIVOT turns kernel names into headings.
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max([len(name), *(len(row[index]) for row in cells)]) for index, name in enumerate(columns)]
    is_text = [any(isinstance(row[index], str) for row in rows) for index in range(len(columns))]
    names = [index for index, name in enumerate(columns) if name in _NAMES]
    for index in names:
        available = screen_width - sum(widths) - _GAP * len(columns) + widths[index]
        widths[index] = min(widths[index], _LONGEST_NAME, max(available, _SHORTEST_NAME))
    if sum(widths) + _GAP * len(columns) > screen_width and rows:
        if any(width > _LONGEST_CELL for index, width in enumerate(widths) if index not in names):
            return "\n".join(_record(columns, row, screen_width, terminal) for row in cells)
        transposed = [max(map(len, line)) for line in (columns, *cells)]
        if sum(transposed) + _GAP * len(transposed) <= screen_width:
            header, *lines = zip(columns, *cells, strict=True)
            return _grid(
                list(header), [list(line) for line in lines], transposed, [True] + [False] * len(rows), terminal
            )
    return _grid(columns, cells, widths, is_text, terminal)


def _grid(columns: list[str], cells: list[list[str]], widths: list[int], left: list[bool], terminal: bool) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, width, is_left in zip(columns, widths, left, strict=True):
        table.add_column(Text(name), justify="left" if is_left else "right", no_wrap=True, max_width=width)
    for row in cells:
        table.add_row(*map(Text, row))
    return _printed(table, sum(widths) + _GAP * len(columns), terminal)


def _record(columns: list[str], row: list[str], screen_width: int, terminal: bool) -> str:
    """One line per column. Lines are left whole, so that a command in one can be copied."""
    width = max(map(len, columns)) + _GAP
    lines = (
        Text.assemble((name.ljust(width), "bold"), cell) for name, cell in zip(columns, row, strict=True) if cell != "-"
    )
    return _printed(Text("\n").join(lines), screen_width, terminal)


def _printed(shown: Table | Text, width: int, terminal: bool) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=width, force_terminal=terminal).print(shown, soft_wrap=isinstance(shown, Text))
    return "".join(line.rstrip() + "\n" for line in buffer.getvalue().splitlines())


def _cell(value: Any) -> str:
    match value:
        case None:
            return "-"
        case float():
            return f"{value:.3g}" if 0 < abs(value) < 0.01 else f"{value:,.3f}"
        case _:
            return CONTROL.sub(" ", str(value))
