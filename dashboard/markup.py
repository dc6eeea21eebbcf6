"""The HTML that the pages and the report share. Every value is escaped here, and none passes through Markdown."""

from collections.abc import Iterable
from html import escape
from typing import Literal, NamedTuple

from moescope.dashboard.text import prose

Tone = Literal["good", "bad", "plain"]


class Tile(NamedTuple):
    label: str
    value: str
    unit: str = ""
    meaning: str = ""


class LegendEntry(NamedTuple):
    """`name` is already escaped, as Plotly needs it too."""

    name: str
    colour: str
    line: str | None = None  # Its dash, if it is a line.


def heading(title: str, about: str, scope: str = "") -> str:
    shown = f' <span class="ms-scope">{escape(scope)}</span>' if scope else ""
    return f'<div class="ms-heading"><h3>{escape(title)}{shown}</h3><p>{prose(about)}</p></div>'


def statement(sentence: str) -> str:
    return f'<p class="ms-statement">{prose(sentence)}</p>' if sentence else ""


def legend(keys: Iterable[LegendEntry]) -> str:
    entries = []
    for key in keys:
        border = {"solid": "solid", "dot": "dotted"}.get(key.line or "", "dashed")
        swatch = (
            f"border-top:3px {border} {key.colour};height:0;width:1.3rem" if key.line else f"background:{key.colour}"
        )
        entries.append(f'<span><i style="{swatch}"></i>{key.name}</span>')
    return f'<div class="ms-legend">{"".join(entries)}</div>' if entries else ""


def tiles(shown: Iterable[Tile]) -> str:
    cells = (
        f'<div class="ms-tile"><span>{escape(tile.label)}</span>'
        f'<div class="ms-value{" ms-long" if len(tile.value) > 12 else ""}">'
        f"<b>{escape(tile.value)}</b> {escape(tile.unit)}</div>"
        f"<small>{escape(tile.meaning)}</small></div>"
        for tile in shown
    )
    return f'<div class="ms-tiles">{"".join(cells)}</div>'


def verdict(tone: Tone, head: str, rest: str = "") -> str:
    """The mark says what the colour says, for those who cannot tell the colours apart."""
    mark = {"good": "✓", "bad": "!", "plain": "i"}[tone]
    return f'<div class="ms-verdict ms-{tone}"><i>{mark}</i><div><b>{prose(head)}</b> {prose(rest)}</div></div>'


def finding(title: str, cost: str, meaning: str, evidence: str, action: str) -> str:
    return (
        f'<div class="ms-finding"><h3>{escape(title)} <span>{escape(cost)}</span></h3>'
        f'<p class="ms-meaning">{prose(meaning)}</p>'
        f"<dl><dt>Evidence</dt><dd>{prose(evidence)}</dd><dt>Action</dt><dd>{prose(action)}</dd></dl></div>"
    )


def _status(status: str) -> str:
    tone = {"running": "live", "finished": "plain", "stopped": "plain", "unknown": "plain"}.get(status, "bad")
    return f'<i class="ms-status ms-{tone}">{escape(status)}</i>'


def standing(status: str | None, sentences: str) -> str:
    return f'<div class="ms-standing">{_status(status) if status else ""} <span>{prose(sentences)}</span></div>'


def run_row(name: str, status: str, progress: str, finding: str) -> str:
    return (
        f'<div class="ms-run"><b>{escape(name)}</b> {_status(status)} '
        f"<small>{escape(progress)}</small><p>{prose(finding)}</p></div>"
    )


def notes(sentences: Iterable[str]) -> str:
    return f'<div class="ms-notes">{"".join(f"<p>{prose(note)}</p>" for note in sentences)}</div>'


def columns(table: str, typed: Iterable[tuple[str, str]]) -> str:
    lines = "".join(f"<div>{escape(name)}<span>{escape(kind.lower())}</span></div>" for name, kind in typed)
    return f'<details class="ms-columns"><summary>{escape(table)}</summary>{lines}</details>'


def refusal(reason: Exception | str) -> str:
    return f'<div class="ms-refusal">{prose(str(reason))}</div>'
