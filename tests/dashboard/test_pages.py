"""The dashboard and the report in Chromium, and every tab against the command that it shows."""

import csv
import http.client
import io
import re
import shlex
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from benchmarks.browser import LAPTOP, drawn
from moescope.cli.main import app
from moescope.dashboard import server
from moescope.dashboard.view import View
from moescope.planning.errors import InputError
from tests.dashboard.gestures import (
    act,
    ask,
    bars,
    download,
    drag,
    go_to,
    hover_over,
    open_evidence,
    run_app,
    show,
    traces,
    watched_page,
)
from tests.dashboard.inputs import FORMULA, KINDS, MARKDOWN, MARKUP, PAGES, SCRIPT
from tests.support import moescope

FILLED = {
    "work/run": PAGES,
    "h800_deepseek_dualpipe.json.gz": ("overview", "kernels", "timeline", "pipeline", "sql"),
    "h100_after.sqlite": ("overview", "kernels", "timeline", "pipeline", "sql"),
    "law.parquet": ("overview", "experts", "sql"),
}


def first_of(sources, count):
    """The others are left to `make test-all`."""
    return [*sources[:count], *(pytest.param(source, marks=pytest.mark.exhaustive) for source in sources[count:])]


@pytest.mark.parametrize("source", first_of(KINDS, 2))
def test_every_page_draws_or_says_how_to_capture_what_it_needs(page, source):
    show(page, source, "sql")
    for name in PAGES:
        assert act(page, page.locator(f".st-key-to-{name} button").click)["page"] == name
        assert page.locator(".stException").all_inner_texts() == []
        if name == "replay":
            expect(page.locator(".js-plotly-plot, .ms-refusal").first).to_be_visible()
        elif name == "compare":
            expect(page.get_by_text("Compare two sources")).to_be_visible()
        elif name in FILLED[source]:
            expect(page.locator(".js-plotly-plot, .stDataFrame").first).to_be_visible()
        else:
            expect(page.locator(".ms-refusal")).to_contain_text(re.compile("To get|Ranks in a group"))
        assert "EXAMPLE_SECRET" not in page.content()


@pytest.mark.parametrize("source", first_of(KINDS[:3], 2))
def test_the_kernels_and_the_step_time_drawn_are_the_command_lines(page, sources, source):
    show(page, source, "kernels")
    times = [row["total_time_ms"] for row in ask("kernels", sources[source])]
    assert times and bars(page) == pytest.approx(times)
    show(page, source, "overview")
    shown = page.locator(".ms-tile", has_text=re.compile("Step time|Length")).locator("b").inner_text()
    assert float(shown.replace(",", "")) == pytest.approx(ask("whatif", sources[source])[0]["measured_ms"], rel=1e-3)


@pytest.mark.parametrize("source", ["work/run", "law.parquet"])
def test_the_heat_map_holds_the_command_lines_loads(page, sources, source):
    show(page, source, "experts")
    (heat,) = traces(page)
    cells = {
        (int(y), x): ratio
        for y, row in zip(heat["y"], heat["customdata"], strict=True)
        for x, ratio in zip(heat["x"], row, strict=True)
    }
    rows = ask("experts", sources[source], "--by=expert")
    assert cells == pytest.approx({(row["layer"], row["expert"]): row["load_ratio"] for row in rows}, rel=1e-6)
    hottest = max(rows, key=lambda row: row["load_ratio"])
    expect(page.locator(".ms-statement").first).to_contain_text(
        f"Expert {hottest['expert']} of layer {hottest['layer']}"
    )
    top_of_scale = page.locator(".js-plotly-plot").first.evaluate("chart => chart._fullData[0].zmax")
    assert 2**top_of_scale == pytest.approx(max(hottest["load_ratio"], 2))


def test_a_finding_leads_to_its_evidence_and_back(page):
    show(page, "work/run", "overview")
    open_evidence(page, "Input stall")
    (stall,) = (x for trace in traces(page) if trace["name"] == "the finding's" for x in trace["x"])
    assert stall >= 500 and not {"step", "rank"} & set(re.findall(r"[?&](\w+)=", page.url))  # What was planted.
    assert act(page, page.go_back)["page"] == "overview"


def test_the_timeline_zooms_down_to_kernels_and_its_url_restores_the_view(page, browser, address, sources):
    source = "h100_after.sqlite"
    show(page, source, "timeline")
    assert any("merged pieces" in text for trace in traces(page) for text in trace["hovertext"])
    whole = page.locator(".js-plotly-plot").first.evaluate("chart => chart._fullLayout.xaxis.range[1]")
    place = act(page, lambda: drag(page, 0.4, 0.6))
    assert [float(place["from"]), float(place["to"])] == pytest.approx([0.4 * whole, 0.6 * whole], rel=0.02)
    place = act(page, page.locator(".stButton", has_text="Zoom in").locator("button").click)
    seen = traces(page)
    assert not any("merged pieces" in text for trace in seen for text in trace["hovertext"])
    rows = ask("timeline", sources[source], "--from-ms", place["from"], "--to-ms", place["to"], "--limit=100000")
    assert sum(len(trace["x"]) for trace in seen) == len(rows) > 0
    assert "critical path" in {trace["name"] for trace in seen}

    colleague, faults = watched_page(browser.new_context(viewport=LAPTOP, color_scheme="dark"), address)
    assert "token" not in page.url and colleague.goto(page.url).status == 403
    colleague.get_by_label("Token").fill(address)
    faults.clear()  # The browser logged the refusal.
    colleague.get_by_role("button", name="Open").click()
    drawn(colleague)
    assert traces(colleague) == seen and faults == [] and colleague.url == page.url
    colleague.context.close()


def test_markup_in_names_stays_text_and_a_click_opens_the_kernel(page):
    for name in ("overview", "timeline", "kernels"):
        show(page, "work/marked.json", name)
        expect(page.get_by_test_id("stMain")).to_contain_text(MARKUP[:10])
        assert page.locator("[data-testid=stMain] img").count() == 0 and page.evaluate("window.hit") is None
    assert [text.strip() for text in page.locator(".ytick").all_text_contents()][:4] == [
        MARKUP,
        SCRIPT,
        MARKDOWN,
        FORMULA,
    ]

    page.get_by_text("Table and command").click()
    expect(page.locator(".stCode")).to_contain_text("moescope kernels")
    _, content = download(page, "CSV")
    names = [row["kernel_name"] for row in csv.DictReader(io.StringIO(content.decode()))]
    assert names[:4] == [MARKUP, SCRIPT, MARKDOWN, f"'{FORMULA}"]

    box = page.locator(".nsewdrag").bounding_box()
    first_bar = box["x"] + box["width"] / 2, box["y"] + box["height"] / 10
    hover_over(page, first_bar, MARKUP)
    assert act(page, lambda: page.mouse.click(*first_bar))["tab"] == "kernel"
    expect(page.locator(".stCode")).to_have_text(MARKUP)
    assert page.locator(".ytick").last.text_content().startswith(MARKUP[:30])  # Its caller.
    assert page.evaluate("window.hit") is None


def test_dashboards_that_start_together_get_a_port_each():
    with server._claim_port("127.0.0.1", None) as first, server._claim_port("127.0.0.1", None) as second:
        assert first.getsockname()[1] != second.getsockname()[1]
        with pytest.raises(InputError, match="already in use"):
            server._claim_port("127.0.0.1", first.getsockname()[1])


def test_a_url_opens_nothing_outside_the_sources(page, sources, tmp_path):
    outside = shutil.copy(sources["work/marked.json"], tmp_path / "outside.json")
    (sources["work/run"].parent / "link.json").symlink_to(outside)
    climbing = "work/" + "../" * 20 + str(outside)
    for source in (outside, climbing, "work/link.json"):
        show(page, source, "kernels")
        expect(page.locator(".ms-refusal")).to_contain_text("was not given")


def test_the_console_answers_and_touches_no_other_file(page, tmp_path):
    (tmp_path / "private.csv").write_text("word\nopen_sesame\n")
    show(page, "work/run", "sql")
    page.locator("textarea").fill("SELECT 'steps: ' || count(*) AS said FROM metrics")
    act(page, page.get_by_role("button", name="Run").click)
    expect(page.locator(".stDataFrame td").first).to_have_text("steps: 9")
    for query in (f"FROM '{tmp_path}/private.csv'", f"COPY (FROM metrics) TO '{tmp_path}/new.csv'"):
        show(page, "work/run", "sql", query=query)
        assert page.locator(".ms-refusal").count() == 1 and "open_sesame" not in page.content()
    assert not (tmp_path / "new.csv").exists()


def test_an_upload_is_opened(page, sources):
    show(page, "law.parquet", "kernels")
    page.get_by_role("button", name="Upload").click()
    file = {"name": "../my trace.json", "mimeType": "text/plain", "buffer": sources["work/marked.json"].read_bytes()}
    assert act(page, lambda: page.locator("input[type=file]").set_input_files(file))["source"].startswith("uploads/")
    go_to(page, "kernels")
    assert bars(page) == pytest.approx([0.14, 0.12, 0.1, 0.08, 0.06])


def test_the_server_answers_only_its_own_pages_and_asks_nobody(address, outbound):
    served = urlsplit(address)
    assert served.hostname == "127.0.0.1"
    right = served.query.removeprefix("token=")

    def handshake(host, origin, token=right):
        connection = http.client.HTTPConnection(served.netloc, timeout=60)
        headers = {"Host": host, "Origin": f"http://{origin}", "Connection": "Upgrade", "Upgrade": "websocket"}
        headers |= {"Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "bW9lc2NvcGUgdGVzdGluZw=="}
        headers["Cookie"] = f"moescope-token-{urlsplit(f'//{host}').port}={token}"
        connection.request("GET", "/_stcore/stream", headers=headers)
        status = connection.getresponse().status
        connection.close()
        return status

    assert handshake("localhost:9000", "localhost:9000") == 101  # As through an SSH tunnel.
    assert handshake(served.netloc, "other.invalid") == handshake("other.invalid", "other.invalid") == 403
    assert handshake(served.netloc, served.netloc, token="") == handshake(served.netloc, served.netloc, "0" * 48) == 403
    assert not outbound.exists()
    assert "Choose another --port" in moescope("dashboard", "--port", served.port, status=2).stderr


def test_nothing_is_served_without_the_token_and_a_browser_shows_it_once(browser, address):
    origin, _, token = address.partition("?token=")
    with browser.new_context() as context:
        for path in ("", "?token=", f"?token={token[:-1]}", "?token=é", "media/a.csv", "_stcore/host-config"):
            assert context.request.get(origin + path).status == 403
        assert context.request.put(origin + "_stcore/upload_file/a/b").status == 403
        assert "<b>" not in context.request.get(origin + '?page="><b>').text()
        assert context.request.get(f"{origin}?page=sql&token={token}").url == origin + "?page=sql"
        assert context.request.get(origin + "?page=kernels").status == 200


def test_a_report_renders_offline_with_markup_as_text(browser, sources, tmp_path):
    page, faults = watched_page(browser.new_context(viewport=LAPTOP, offline=True), "file:")
    for name, words in {
        "marked": [sources["work/marked.json"]],
        "both": [sources["work/run"], sources["work/twin"]],
        "hang": [sources["host_frozen"]],
        "unlike": [sources["work/short"], sources["work/marked.json"]],
    }.items():
        done = CliRunner().invoke(app, ["report", *map(str, words), f"--out={tmp_path / name}.html"])
        assert done.exit_code == 0, done.exception
    page.goto((tmp_path / "marked.html").as_uri())
    ranking = page.locator("section", has_text="Heaviest kernels")
    expect(ranking.locator(".ytick")).to_have_count(5)
    assert [text.strip() for text in ranking.locator(".ytick").all_text_contents()][:2] == [MARKUP, SCRIPT]
    assert ranking.locator("td.name").first.text_content() == MARKUP
    expect(page.locator(".ms-tile").first).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0 and page.evaluate("window.hit") is None

    page.goto((tmp_path / "both.html").as_uri())
    expect(page.locator(".ms-verdict")).to_contain_text(["No change beyond noise", "PASS", "finding"])
    expect(page.locator("section").first.locator(".ms-finding")).to_be_visible()
    expect(page.locator(".ms-finding h3", has_text="Input stall")).to_have_count(1)
    figures = page.locator(".plotly-graph-div").count()
    expect(page.locator(".js-plotly-plot:has(.main-svg .xy)")).to_have_count(figures)
    assert figures > 12

    page.goto((tmp_path / "hang.html").as_uri())
    expect(page.locator("section", has_text="Who waits for whom")).to_contain_text("waits for ranks 9, 14")
    page.goto((tmp_path / "unlike.html").as_uri())
    expect(page.locator(".ms-verdict").first).to_contain_text("are unlike")
    assert "--force" not in page.locator("body").inner_text()
    assert faults == []
    page.context.close()


TABS = {
    "kernels": [
        "",
        "by=class",
        "by=stage",
        "by=stream&match=m",
        "tab=kernel",
        "tab=ranges",
        "tab=roofline&device=H100",
    ],
    "timeline": ["", "from=1&to=5&colour=class"],
    "pipeline": ["tab=schedule", "tab=stages&by=layer", "tab=communication", "tab=stragglers", "tab=traffic&ep=4"],
    "overview": ["", "ep=4"],
    "experts": ["layer=1", "tab=health", "tab=batches", "tab=domains", "tab=pairs", "tab=tokens&expert=3", "tab=cost"],
    "training": ["with=work/twin&metrics=aux_loss&log=1&step=2-8"],
    "compare": ["tab=compare&other=work/twin", "tab=whatif&link=2", "tab=placement&search=1&spare=1"],
}


@pytest.mark.parametrize("source", first_of(KINDS, 1))
def test_the_command_under_each_figure_gives_its_table(roots, source, tmp_path, monkeypatch):
    shown, original = {}, View.show

    def spy(view, panel, **events):
        shown[panel.question.command] = report = original(view, panel, **events)
        return report

    monkeypatch.setattr(View, "show", spy)
    for name in PAGES:
        for more in TABS.get(name, [""]):
            run_app(roots, tmp_path, f"source={source}&page={name}&{more}")
    answered = {command: report for command, report in shown.items() if report}
    assert len(answered) >= (35 if source == "work/run" else 10)
    for command, report in answered.items():
        rows = ask(*shlex.split(command)[1:])
        assert len(rows) == report.table.num_rows, command
        for column in report.table.column_names:
            ours, theirs = (
                [value for row in side if (value := row[column]) is not None] for side in (report.rows, rows)
            )
            if ours and not isinstance(ours[0], str):  # Names may tie, and then their order is free.
                assert sorted(map(float, theirs)) == pytest.approx(sorted(map(float, ours))), (command, column)


@pytest.mark.parametrize(
    "odd",
    [
        "step=999&tab=x&top=-1&with=y&from=nan&to=1e400",
        *(
            pytest.param(odd, marks=pytest.mark.exhaustive)
            for odd in ("step=x", "rank=1&layer=0", "layer=77", "tab=kernel&kernel=z", "from=1e11&to=2e11")
        ),
    ],
)
def test_any_text_in_a_url_gives_a_page_and_no_exception(roots, tmp_path, odd):
    for name in PAGES:
        run_app(roots, tmp_path, f"source=work/run&page={name}&{odd}")
