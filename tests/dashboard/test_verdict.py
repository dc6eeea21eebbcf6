"""One verdict for the page, the report and the command, and the figures that stand under it."""

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from moescope.cli.main import app
from moescope.dashboard import markup
from moescope.planning.errors import CannotAnswer, InputError
from tests.dashboard.gestures import act, ask, bars, choose, hover_over, run_app, show, traces
from tests.dashboard.inputs import WIDE_SLOW_RANK, shared_sources

ALWAYS = ("law.parquet", "slow_worker", "gpu_error", "sglang.pt", "a100_megatron_tp8")


@pytest.mark.parametrize("source", shared_sources(ALWAYS))
def test_page_report_and_command_give_one_verdict(source, tmp_path, monkeypatch):
    banners, draw = [], markup.verdict
    monkeypatch.setattr(markup, "verdict", lambda *verdict: banners.append(verdict) or draw(*verdict))
    command = CliRunner().invoke(app, ["diagnose", str(source)])
    run_app([source], tmp_path, f"source={source.name}&page=overview")
    on_page = [banner for banner in banners if len(banner) == 3]
    reported = CliRunner().invoke(app, ["report", str(source), f"--out={tmp_path / 'report.html'}"])
    in_report = [banner for banner in banners if len(banner) == 3][len(on_page) :]
    if command.exit_code:
        assert isinstance(command.exception, CannotAnswer | InputError), command.exception
        assert len(on_page) == 1 or isinstance(command.exception, InputError)  # What cannot be opened has no page.
        assert {banner[:2] for banner in on_page + in_report} <= {("plain", "Not diagnosed.")}
        return
    assert reported.exit_code == 0, reported.exception
    answer = command.stdout.splitlines()[0]
    assert [f"{head} {rest}" for _, head, rest in on_page + in_report] == [answer, answer]
    assert (on_page[0][0] == "good") == (in_report[0][0] == "good") == answer.startswith("Healthy")


def test_nothing_is_green_that_was_not_checked_and_fine(page):
    for source, more, said in (
        ("work/killed", {}, "crash"),
        ("law.parquet", {}, "no stage times"),
        ("work/run", {"rank": 99}, "Not diagnosed"),
    ):
        show(page, source, "overview", **more)
        expect(page.locator(".ms-verdict")).to_contain_text(said)
        assert page.locator(".ms-good").count() == 0
    show(page, "h100_before.sqlite", "compare", tab="compare", other="h100_after.sqlite")
    assert page.locator(".ms-verdict").count() and page.locator(".ms-good").count() == 0


def test_the_figures_of_the_overview_are_of_one_set_of_steps_and_add_up(page, sources):
    show(page, "heavy_last_stage", "overview")
    tile = page.locator(".ms-tile", has_text="Step time")
    expect(tile).to_contain_text("mean of steps 3–18")
    expect(page.locator(".ms-tile", has_text="Mesh")).to_contain_text("8 ranks")
    assert set(page.locator(".ms-scope").all_inner_texts()) == {"steps 3–18"}
    step_ms = float(tile.locator("b").inner_text().replace(",", ""))
    assert step_ms == pytest.approx(2210, rel=0.005)  # As published.
    costs = {row["cause"]: row["cost_ms"] for row in ask("diagnose", sources["heavy_last_stage"])}
    measured, *gains, best = traces(page, 0)[0]["x"]
    assert gains == pytest.approx(list(costs.values())) and best + sum(gains) == pytest.approx(measured)
    assert [measured, sum(bars(page, 1))] == pytest.approx([step_ms] * 2, rel=1e-3)
    names = [text.strip() for text in page.locator(".js-plotly-plot").nth(1).locator(".ytick").all_text_contents()]
    assert bars(page, 1)[names.index("bubble")] == pytest.approx(costs["pipeline_bubble"])

    show(page, "heavy_last_stage", "pipeline", tab="schedule")
    choose(page, "Step", "7")
    assert page.locator(".ms-scope").all_inner_texts() == ["step 7", "step 7"]


def test_a_click_on_the_map_opens_that_rank_and_a_wide_timeline_opens_on_the_slow_one(page):
    def ranks_shown():
        lanes = page.locator(".js-plotly-plot").first.locator(".ytick").all_text_contents()
        return {int(lane.split()[1]) for lane in lanes}

    show(page, "work/wide", "overview")
    expect(page.locator(".ms-statement").last).to_contain_text(f"Rank {WIDE_SLOW_RANK} costs most")
    cells = page.locator(".js-plotly-plot").last.locator(".point")
    expect(cells).to_have_count(64)
    cells.nth(10).scroll_into_view_if_needed()
    box = cells.nth(10).bounding_box()
    centre = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    hover_over(page, centre, "rank 10")
    assert act(page, lambda: page.mouse.click(*centre))["page"] == "timeline"
    assert 10 in ranks_shown() and len(ranks_shown()) <= 8
    act(page, page.get_by_role("button", name="Select everything").click)
    assert WIDE_SLOW_RANK in ranks_shown() and len(ranks_shown()) <= 8


def test_a_finding_is_replayed_beside_the_measured_step(page):
    show(page, "work/wide", "overview")
    assert act(page, page.get_by_role("button", name="Replay without it").first.click)["cause"] == "slow_rank"
    lanes = page.locator(".js-plotly-plot").first.locator(".ytick").all_text_contents()
    ends = {"measured": 0, "replayed": 0}
    for trace in traces(page):
        for place, start, length in zip(trace["y"], trace["base"], trace["x"], strict=True):
            timeline = lanes[round(place)].split()[0]
            ends[timeline] = max(ends[timeline], start + length)
    assert 0.5 < ends["replayed"] / ends["measured"] < 0.65  # The planted rank took twice as long.
