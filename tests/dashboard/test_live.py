"""In Chromium: a page that is left open follows its job, and a hang shows who waits for whom."""

import re

import pytest
from playwright.sync_api import expect

from benchmarks.browser import drawn
from tests.analysis.live.support import make_run, write_beat, write_rows
from tests.dashboard.gestures import act, drag, open_evidence, show, traces

SLOW_BEATS = {"interval_s": 600}  # A busy machine must not make the job look dead.


def running(folder):
    run = make_run(folder)
    write_rows(run, "metrics", [{"step": step, "loss": 10 / step, "step_time_s": 1.0} for step in range(1, 9)])
    for rank in (0, 1):
        write_beat(run, rank, **SLOW_BEATS)
    return run


@pytest.mark.parametrize(
    ("name", "status", "beat", "said"),
    [
        ("overview", "killed", {"age_s": 1e5}, "crash"),
        ("training", "stalled", {"still_s": 900}, "has stalled"),
        pytest.param("training", "killed", {"age_s": 1e5}, "was killed", marks=pytest.mark.exhaustive),
        ("sql", "killed", {"age_s": 1e5}, None),
    ],
)
def test_an_open_page_follows_its_jobs_status_and_says_when_it_was_read(page, sources, name, status, beat, said):
    run = running(sources["work/run"].parent / f"{name}-{status}")
    show(page, f"work/{run.name}", name)
    standing = page.locator(".ms-standing")
    expect(standing).to_have_text(re.compile(r"running .* Read at \d\d:\d\d:\d\d UTC\."))
    before = standing.inner_text()[-13:]
    for rank in (0, 1):
        write_beat(run, rank, **SLOW_BEATS | beat)
    expect(standing.locator(".ms-status")).to_have_text(status)
    assert standing.inner_text()[-13:] != before
    if said:
        expect(page.locator(".ms-verdict.ms-bad")).to_contain_text(said)
    drawn(page)
    assert "running" not in page.get_by_test_id("stMain").inner_text()


def test_a_live_run_grows(page, sources):
    from moescope.instrumentation import Recorder

    def train(steps):
        for step in steps:
            with recorder.step(step):
                recorder.metrics(loss=10 / step)
        assert recorder.flush()

    with Recorder(sources["work/run"].parent / "live", num_layers=1, num_experts=0, top_k=0) as recorder:
        train(range(1, 4))
        show(page, "work/live", "training")
        assert traces(page)[0]["y"] == pytest.approx([10, 5, 10 / 3])
        train(range(4, 11))
        page.wait_for_function("document.querySelector('.js-plotly-plot')?._fullData?.[0].x.length === 10")
        assert traces(page)[0]["y"] == pytest.approx([10 / step for step in range(1, 11)])
    expect(page.get_by_text("Follow")).to_be_hidden()
    drawn(page)
    assert act(page, lambda: drag(page, 0.3, 0.7))["step"] in ("3-8", "3-7", "4-8")


def test_all_jobs_lists_a_hang_that_has_only_dumps_and_shows_who_waits_for_whom(page):
    waits = "The job waits for ranks 9, 14, with 14 ranks held up."  # As NVIDIA's analyser names them.
    show(page, "host_frozen", "runs")
    expect(page.locator(".ms-statement").first).to_have_text(waits)
    expect(page.locator(".ms-run", has_text="host_frozen")).to_contain_text("stalled")
    expect(page.locator(".ms-run", has_text="work/wide")).to_contain_text("Slow rank (rank 41)")
    statuses = page.locator(".ms-run .ms-status").all_inner_texts()
    assert statuses.index("killed") < statuses.index("finished")
    row = page.locator("[class*=st-key-run-]", has_text="host_frozen")
    assert act(page, row.get_by_role("button", name="Open").click)["page"] == "overview"
    expect(page.locator(".ms-statement")).to_have_text(waits)
    open_evidence(page, "Hang (rank 9)")
    expect(page.locator(".ms-statement")).to_have_text(waits)
