"""For every shared source, with no browser: a bold line holds its question's number, and evidence its finding's."""

import re
from html import unescape
from urllib.parse import urlencode

import numpy as np
import pytest

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.whatif import FIXABLE
from moescope.analysis.sources.source import Source
from moescope.dashboard import charts, markup
from moescope.dashboard.view import View
from moescope.planning.errors import CannotAnswer, InputError
from tests.dashboard.gestures import run_app
from tests.dashboard.headlines import expected, says
from tests.dashboard.inputs import shared_sources

VIEWS = (
    "overview", "replay", "training", "memory", "timeline", "timeline&from=1&to=200", "compare&tab=whatif&link=2",
    *(f"kernels&tab={tab}" for tab in ("ranking", "kernel", "ranges", "roofline")),
    *(f"pipeline&tab={tab}" for tab in ("schedule", "stages", "stages&by=layer", "communication", "stragglers")),
    "pipeline&tab=traffic&ep=4",
    *(f"experts&tab={tab}" for tab in ("load", "health", "batches", "domains", "pairs", "tokens", "cost", "rollout")),
)  # fmt: skip
# Those of moescope's questions. Advice may name another program's, or `--set` for the trainer.
FLAG = re.compile(r"--(step|rank|layer|ep|by|top|buckets|device|peak-\S+|match|force|names|capture|tokenizer|gpus)\b")


class Reader:
    """Opens views of one source, and keeps what they show."""

    def __init__(self, source, uploads, monkeypatch):
        self.source, self.uploads = source, uploads
        self.panels, self.bold, self.said = [], [], []
        show = View.show

        def spy(view, panel, **events):
            if report := show(view, panel, **events):
                self.panels.append((panel, report))
            return report

        def keep(name, texts):
            draw = getattr(markup, name)
            monkeypatch.setattr(markup, name, lambda text: texts.append(html := draw(text)) or html)

        monkeypatch.setattr(View, "show", spy)
        keep("statement", self.bold)
        keep("notes", self.said)
        keep("refusal", self.said)

    def open(self, view):
        self.panels.clear()
        self.bold.clear()
        run_app([self.source], self.uploads, f"{urlencode({'source': self.source.name})}&page={view}")
        return self.panels

    def flags(self):
        return [text for text in map(plain, self.said) if FLAG.search(text)]


def plain(html):
    return unescape(re.sub("<code>.*?</code>|<[^>]*>", "", html))


def check_headlines(reader):
    checked = set()
    for view in VIEWS:
        for panel, report in reader.open(view):
            headline, command = panel.state(report), panel.question.command
            if isinstance(figure := panel.figure(report), Exception):
                continue
            assert headline and markup.prose(headline) in "".join(reader.bold), (view, command)
            keys = [key[1:] for key in charts.take_legend(figure)] if figure else []
            assert len(set(keys)) == len(keys), f"two keys of {panel.title} look alike: {keys}"
            if command not in checked and (value := expected(command)) is not None:
                assert any(says(headline, tied) for tied in np.atleast_1d(value)), (command, headline, value)
            checked.add(command)
    assert reader.flags() == [] and not any("was not given" in text for text in reader.said)
    return checked


def check_evidence(reader):
    try:
        findings = diagnose(Source(reader.source)).findings
    except (CannotAnswer, InputError):
        findings = ()
    causes = [finding.cause for finding in findings]
    for place, finding in enumerate(findings):
        if (nth := causes[:place].count(finding.cause)) >= 2:  # The overview has two cards for a cause.
            continue
        (panel, report), *_ = reader.open(f"evidence&cause={finding.cause}&nth={nth}")
        drawn, figure = panel.figure(report), finding.ask.figure
        assert not isinstance(drawn, Exception) and report.table.num_rows, finding
        assert figure or not (finding.cost_ms and finding.cause in FIXABLE), finding
        if finding.ask.where.step is not None:
            assert panel.question.where.step == finding.ask.where.step
        if figure:
            assert figure.value > 0 and says(plain("".join(reader.bold)), figure.value), (finding, reader.bold)
            quoted = (figure.value * unit for unit in (1, 1e3, 100))  # Also as MB or ms, or in percent.
            is_quoted = any(says(finding.evidence, value) for value in quoted)
            assert is_quoted or figure.value == pytest.approx(finding.cost_ms, rel=1e-3), finding
        for trace in drawn.data if figure and drawn else ():
            assert trace.name != "the finding's" or trace.x == pytest.approx([figure.value])
    return causes


@pytest.mark.parametrize("source", shared_sources(always=("heavy_last_stage", "h100_after.sqlite")))
def test_each_headline_holds_the_number_of_its_question(source, tmp_path, monkeypatch):
    check_headlines(Reader(source, tmp_path, monkeypatch))


@pytest.mark.parametrize(
    "source",
    shared_sources(always=("uneven_sequences", "heavy_last_stage", "unlabelled_loader.sqlite", "host_frozen")),
)
def test_each_findings_evidence_page_shows_its_figure_of_its_steps(source, tmp_path, monkeypatch):
    check_evidence(Reader(source, tmp_path, monkeypatch))


def test_the_same_holds_for_a_run_of_our_trainer(sources, tmp_path, monkeypatch):
    reader = Reader(sources["work/run"], tmp_path, monkeypatch)
    assert len(check_headlines(reader)) >= 30
    assert "input_stall" in check_evidence(reader)
    run_app([sources["work/run"], sources["work/twin"]], tmp_path, "source=run&page=compare&other=twin")
    assert reader.flags() == []


@pytest.mark.parametrize(
    ("sentence", "value", "is_said"),
    [("takes 1,234.5 ms.", 1234.54, True), ("37.9 ms", 151.8, False), ("is 14%", 14.6, False), ("fp32", 32, False)],
)
def test_a_number_is_said_only_to_its_last_digit(sentence, value, is_said):
    assert says(sentence, value) == is_said
