"""Names stay text, and colours stay apart."""

import csv
import io
import itertools
import re
from html import unescape

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from moescope.analysis.report import Note
from moescope.dashboard import charts, text
from moescope.dashboard.panel import worded
from moescope.instrumentation.labels import GC_STAGE, LAYER_STAGES, OTHER_STAGES
from moescope.planning.errors import CannotAnswer
from tests.dashboard.inputs import FORMULA, MARKDOWN, MARKUP, marked_up_trace
from tests.support import moescope

GITHUB = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NAMES = st.text("ab <>&|`\\*_[]()!#~$@:/-", min_size=1).map(str.strip).filter(bool)


def cell(markdown):
    """What is inside the one cell of a table's one row."""
    (inside,) = re.findall("<td>(.*?)</td>", GITHUB.render(f"| h |\n| --- |\n| {markdown} |"))
    return inside.replace("\u200b", "")


@given(NAMES)
def test_any_name_is_one_code_span_in_a_markdown_table(name):
    assert unescape(re.fullmatch("<code>([^<]*)</code>", cell(text.code(name)))[1]) == name


@given(NAMES)
def test_any_note_makes_no_markdown_but_code(note):
    shown = re.sub("</?code>", "", cell(text.markdown(note)))
    assert "<" not in shown and re.sub("[` ]", "", unescape(shown)) == re.sub("[` ]", "", note)


@pytest.mark.parametrize("name", [FORMULA, "+1", "-1+2", "@x", "\t=1", "  =1", "\r=1"])
def test_no_cell_or_heading_of_a_csv_starts_a_formula(name):
    written = text.spreadsheet(pa.table({name: [name, "a;=1"], "change_ms": [-1.5, None]}))
    head, first, second = csv.reader(io.StringIO(written, newline=""))
    assert head[0] == first[0] == f"'{name}" and first[1] == "-1.5" and second == ["a;=1", ""]
    assert '"a;=1"' in written


def test_a_long_name_keeps_what_tells_it_apart_and_is_whole_on_hover():
    name = (
        "void at::native::(anonymous namespace)::layer_norm<c10::BFloat16, float>(int, float, "
        + "T const*, " * 20
        + ")"
    )
    assert text.shorten(name, 40) == "native::layer_norm<c10::BFloat16, float>"
    assert text.shorten(name, 30) == "layer_norm<BFloat16, float>" and text.shorten(name, 11) == "layer_norm…"
    assert unescape(re.sub("</?b>", "", text.hover(name, {})).replace("<br>", " ")) == name


@given(st.lists(st.text("ab<>, ", min_size=1, max_size=8).map(("void kernel<" + "float, " * 9).__add__), unique=True))
def test_different_names_never_get_one_label(names):
    assert len(set(text.distinct_names(names, 30))) == len(names)


def test_a_label_shows_where_its_name_differs():
    names = [
        f"void at::native::vectorized_elementwise_kernel<4, at::native::{op}Functor<float>>()" for op in ("Mul", "Add")
    ]
    assert ["Mul" in label for label in text.distinct_names(names, 30)] == [True, False]


def test_a_note_or_a_refusal_names_a_control_and_no_flag_that_the_page_lacks():
    note = Note("Read 4 steps.", "step", "Choose others with {}.")
    for message in (note, CannotAnswer(note)):
        assert worded(message, {"step": "“Step”"}) == "Read 4 steps. Choose others with “Step”."
        assert worded(message, {}) == "Read 4 steps."
    assert worded(FileNotFoundError(2, "It is gone"), {}).endswith("It is gone")


@given(st.sets(st.sampled_from([*charts.STAGES, "untimed", "layers", "a forward", "b forward", "c backward", *"xyz"])))
def test_no_two_stages_of_a_figure_share_a_colour(stages):
    colours = charts.stage_colours(stages)
    assert colours.keys() == stages and len(set(colours.values())) == len(stages)


def test_the_markdown_report_has_findings_first_and_names_as_text(tmp_path):
    moescope("report", marked_up_trace(tmp_path / "trace.json"), "--out", tmp_path / "report.md")
    page = GITHUB.render((tmp_path / "report.md").read_text())
    assert not re.search("<(img|a|script|b)\\b", page)
    assert {MARKUP, MARKDOWN} <= set(map(unescape, re.findall("<code>(.*?)</code>", page)))
    assert re.search("finding|Healthy", page).start() < page.index("<table>")
    assert ".html" in moescope("report", tmp_path / "trace.json", "--out", tmp_path / "report.pdf", status=2).stderr


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
EYES = {
    "typical": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def cielab(colour, eye):
    rgb = np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255
    seen = np.clip(np.array(eye) @ np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4), 0, 1)
    xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]) @ seen
    x, y, z = (np.cbrt(t) if t > 0.008856 else 7.787 * t + 16 / 116 for t in xyz / [0.9505, 1, 1.089])
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("eye", EYES)
def test_every_stage_has_a_colour_that_is_told_from_the_others_and_from_both_backgrounds(eye):
    assert {*LAYER_STAGES, *OTHER_STAGES, GC_STAGE} <= charts.STAGES.keys()
    colours = [cielab(colour, EYES[eye]) for colour in [*charts.STAGES.values(), "#FFFFFF", "#0E1117"]]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 12  # About 2 is just noticed.
