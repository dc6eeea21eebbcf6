"""One file to send: the findings first, and then the dashboard's own figures."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import NamedTuple

from plotly.offline import get_plotlyjs

from moescope.analysis.diagnosis.views import DiagnosisViews, Outline
from moescope.analysis.explore.extent import shown_ranks, typical_steps
from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import cache
from moescope.analysis.sources.source import CannotAnswer, InputError, Source
from moescope.dashboard import charts, markup
from moescope.dashboard.markup import Tile, Tone
from moescope.dashboard.panel import Panel, Question, worded
from moescope.dashboard.panels import (
    compare,
    evidence,
    experts,
    findings,
    kernels,
    memory,
    replay,
    roofline,
    routing_cost,
    runs,
    step,
    timeline,
    training,
)
from moescope.dashboard.terms import TERMS
from moescope.dashboard.text import code, markdown, number, shorten, spreadsheet

HTML_ROWS, MARKDOWN_ROWS = 50, 10
_OPTIONS = {option: f"--{option}" for option in ("step", "rank", "layer", "names")}  # All that `report` takes.
# Even if a name injected markup, the page could make no request.
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


class _Shown(NamedTuple):
    panel: Panel
    report: Report
    statement: str
    notes: list[str]


@dataclass(slots=True)
class _Document:
    title: str
    verdicts: list[tuple[Tone, str, str]] = field(default_factory=list)
    tiles: list[Tile] = field(default_factory=list)
    cards: list[tuple[findings.Card, str]] = field(default_factory=list)  # Each with its command.
    notes: list[str] = field(default_factory=list)
    panels: list[_Shown] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # What the source cannot show, and why.
    said: set[str] = field(default_factory=set)

    def unsaid(self, sentences: Iterable[str]) -> list[str]:
        """A report says each thing once."""
        new = [sentence for sentence in sentences if sentence and sentence not in self.said]
        self.said.update(new)
        return [worded(sentence, _OPTIONS) for sentence in new]


def write_report(out: Path, source: Source, after: Source | None = None, where: Selection = ALL) -> None:
    """With `after`, the two are compared, and the findings and figures are those of `after`."""
    suffix = out.suffix.lower()
    if suffix not in (".html", ".htm", ".md", ".markdown"):
        raise InputError(f"--out {out}: its ending chooses the form. Use .html for a page, or .md for Markdown.")
    document = _gather(source, after, where, brief=suffix.startswith(".m"))
    text = "\n".join(_markdown(document) if suffix.startswith(".m") else _html(document)) + "\n"
    cache.write_whole(out, lambda draft: draft.write_text(text, encoding="utf-8", errors="replace"))


def _gather(before: Source, after: Source | None, where: Selection, brief: bool) -> _Document:
    source = after or before
    named = f"A: {before.path} against B: {after.path}" if after else str(before.path)
    document = _Document(f"{named} {where}".strip())

    def answer(question: Question, title: str) -> Report | None:
        answered = question.answer()
        if isinstance(answered, InputError):
            raise answered
        if isinstance(answered, Report):
            return answered
        document.missing.append(f"{title}: {worded(answered, _OPTIONS)}")
        return None

    def add(panel: Panel) -> Report | None:
        if panel.title in [shown.panel.title for shown in document.panels]:  # Several findings may lead to one.
            return None
        if report := answer(panel.question, panel.title):
            statement = " ".join(document.unsaid([panel.state(report)]))
            document.panels.append(_Shown(panel, report, statement, document.unsaid(panel.notes(report))))
        return report

    if after:
        speed, loss = add(compare.speed(before, after, where)), add(compare.loss(before, after, where))
        document.verdicts.append(
            compare.speed_verdict(speed) if speed else ("plain", "Speed not compared.", document.missing[0])
        )
        if loss:
            document.verdicts.append(compare.loss_verdict(loss))
    diagnosed = DiagnosisViews(source, where)
    if found := answer(findings.question(diagnosed), "Findings"):
        outline = diagnosed.outline()
        tone, head, rest = findings.verdict(outline)
        document.verdicts.append((tone, f"B: {head}" if after else head, rest))
        document.cards = [(card, finding.ask.command(source.path)) for finding, card in findings.cards(outline)]
        document.said.add(found.headline)
        document.notes = document.unsaid(found.notes)
        document.tiles = findings.tiles(source, outline.summary, outline)
        for panel in _diagnosed_panels(diagnosed, outline, brief):
            add(panel)
    else:
        document.verdicts.append(("plain", "Not diagnosed.", document.missing.pop().removeprefix("Findings: ")))
    for panel in _panels(source, where, {"A": before, "B": after} if after else {"run": source}, brief):
        add(panel)
    if not document.panels and not document.cards:
        raise CannotAnswer(f"There is nothing to report. {document.verdicts[-1][2]}")
    return document


def _diagnosed_panels(diagnosed: DiagnosisViews, outline: Outline, brief: bool) -> Iterator[Panel]:
    source, where = diagnosed.source, diagnosed.where
    for finding, card in findings.cards(outline):
        if finding.cause == "hang":
            yield runs.waiting(source)
        elif finding.ask.figure and not brief:
            yield replace(evidence.shown(source, finding), title=f"{card.title}: the evidence")
        if finding.cause == "slow_rank" and source.has("machine"):
            yield step.machine(source, Selection(step=finding.ask.where.step), finding.rank)
    if outline.measured_ms is None:
        return
    if outline.gains and not brief:
        yield replay.waterfall(diagnosed, outline)
    yield replay.parts(source, where, outline)
    if outline.summary and outline.summary["ranks"] > 1 and not brief:
        yield replay.rank_map(source, where, outline)


def _panels(source: Source, where: Selection, compared: dict[str, Source], brief: bool) -> Iterator[Panel]:
    """Markdown has tables in place of figures, so it keeps to those that read well as a few rows."""
    steps = typical_steps(source) if where.step is None else []
    recent, one_step = findings.typical(where, steps), findings.typical(where, steps[-1:])
    if source.has("metrics"):
        yield training.wall_clock(source)
        yield from [] if brief else [training.life(source)]
    if source.on_gpu:
        yield step.breakdown(source, where, _few_ranks(source, where))
    yield kernels.ranking(source, where, top=15)
    yield step.stragglers(source, recent)
    if not brief:
        yield training.training(compared, where, (*training.MAIN, "step_time_s"))
        yield timeline.timeline(source, one_step)
        yield timeline.schedule(source, one_step, _few_ranks(source, one_step))
        yield step.overlap(source, recent)
        yield roofline.roofline(source, recent)
        yield experts.load(source, where)
    yield experts.balance(source, where)
    if source.has("rollout"):
        yield experts.rollout(source, where)
    if not brief:
        yield experts.health(source, where)
        yield routing_cost.by_layer(source, recent)
    if not brief or source.snapshots:
        yield memory.peaks(source, where)


def _few_ranks(source: Source, where: Selection) -> list[int] | None:
    with suppress(CannotAnswer):  # The panel's own question will say why.
        return shown_ranks(source, where)
    return None


def _html(document: _Document) -> Iterator[str]:
    title, style = escape(document.title), Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    yield '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>{title} · moescope</title><style>{style}</style><script>{get_plotlyjs()}</script></head>"
    yield f'<body class="report"><h1>{title}</h1>'
    yield from (markup.verdict(*verdict) for verdict in document.verdicts)
    for card, evidence_command in document.cards:
        yield f"<section>{markup.finding(*card)}<pre>{escape(evidence_command)}</pre></section>"
    yield markup.tiles(document.tiles) + markup.notes(document.notes)
    for index, (panel, report, statement, notes) in enumerate(document.panels):
        figure = panel.figure(report)
        if isinstance(figure, Exception):
            document.missing.append(f"{panel.title}: {worded(figure, _OPTIONS)}")
            continue
        heading, table = (
            markup.heading(panel.title, panel.about, panel.question.scope),
            _html_table(panel.question, report),
        )
        if figure is None:
            yield f"<section>{heading}{markup.statement(statement)}{table}{markup.notes(notes)}</section>"
            continue
        figure.update_layout(font_family="system-ui, sans-serif")
        above = markup.statement(statement) + markup.legend(charts.take_legend(figure))
        drawn = figure.to_html(
            {"displaylogo": False}, include_plotlyjs=False, full_html=False, div_id=f"figure-{index}"
        )
        yield f"<section>{heading}{above}{drawn}"
        yield markup.notes(notes)
        yield f"<details><summary>Table and command</summary>{table}</details></section>"
    if document.missing:
        yield f"<h2>What this source cannot show</h2>{markup.notes(document.missing)}"
    yield "</body></html>"


def _html_table(question: Question, report: Report) -> str:
    def cell(value: object) -> str:
        if not isinstance(value, str):
            return f"<td>{escape(number(value))}</td>"
        return f'<td class="name" title="{escape(value)}">{escape(shorten(value, 70))}</td>'

    table = report.table
    head = "".join(f'<th title="{escape(TERMS.get(name, ""))}">{escape(name)}</th>' for name in table.column_names)
    body = "".join(f"<tr>{''.join(map(cell, row.values()))}</tr>" for row in table.slice(0, HTML_ROWS).to_pylist())
    data = base64.b64encode(spreadsheet(table).encode()).decode()
    link = f'<a download="{escape(question.file_name(".csv"))}" href="data:text/csv;base64,{data}">'
    return (
        f'<div class="rows"><table><tr>{head}</tr>{body}</table></div><pre>{escape(question.command)}</pre>'
        f"{link}Download {counted(table.num_rows, 'row')} as CSV</a>"
    )


def _markdown(document: _Document) -> Iterator[str]:
    yield f"## moescope: {markdown(document.title)}\n"
    yield from (f"**{markdown(head)}** {markdown(rest)}\n" for _, head, rest in document.verdicts)
    for place, (card, evidence_command) in enumerate(document.cards, 1):
        title, cost, _, evidence, action = map(markdown, card)
        yield f"{place}. **{title}**: {cost}\n   - Evidence: {evidence}\n   - Action: {action}"
        yield f"   - See it: {code(evidence_command)}\n"
    if tiles := document.tiles:
        yield from _markdown_table([tile.label for tile in tiles], [[markdown(f"{t.value} {t.unit}") for t in tiles]])
    yield from (f"{markdown(note)}\n" for note in document.notes)
    for panel, report, statement, notes in document.panels:
        # More columns do not fit in a pull request. The command gives them all.
        table = report.table.select(report.table.column_names[:8])
        cells = [
            [code(shorten(value, 60)) if isinstance(value, str) else number(value) for value in row.values()]
            for row in table.slice(0, MARKDOWN_ROWS).to_pylist()
        ]
        yield f"<details><summary>{escape(panel.title)}</summary>\n"
        yield f"{markdown(statement)}\n"
        yield from _markdown_table([markdown(name) for name in table.column_names], cells)
        cut = f"The first {MARKDOWN_ROWS} of {table.num_rows:,} rows of" if table.num_rows > MARKDOWN_ROWS else "From"
        yield f"{cut} {code(panel.question.command)}. {' '.join(map(markdown, notes))}\n\n</details>\n"


def _markdown_table(head: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield from (f"| {' | '.join(cells)} |" for cells in [head, ["---"] * len(head), *rows])
    yield ""
