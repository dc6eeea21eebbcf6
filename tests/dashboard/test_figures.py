"""In Chromium: a figure shows what its sentence says, of a wide job, a whole run, the machines and a rollout."""

import pytest
from playwright.sync_api import expect

from benchmarks.browser import drawn
from tests.analysis.training.logs import Megatron, write_snapshot
from tests.dashboard.gestures import act, ask, bars, choose, go_to, open_evidence, open_tab, show, traces, upload
from tests.dashboard.headlines import says
from tests.dashboard.inputs import WIDE_SLOW_RANK


def statement(page, place=0):
    return page.locator(".ms-statement").nth(place).inner_text()


def lanes(page):
    return [text.strip() for text in page.locator(".js-plotly-plot").first.locator(".ytick").all_text_contents()]


def legend(page):
    keys = page.locator(".ms-legend").first.locator("span")
    return dict(keys.evaluate_all("keys => keys.map(key => [key.textContent, key.firstChild.style.background])"))


def test_a_wide_job_opens_on_the_ranks_that_delayed_the_step_and_says_why(page):
    show(page, "uneven_sequences", "timeline", step=24)
    assert {"rank 61 · critical path", "rank 29 · critical path"} <= set(lanes(page)) and len(lanes(page)) <= 32
    assert "ranks 61 and 29 hold" in statement(page)
    colours = legend(page)
    assert {"layers forward", "layers backward"} <= colours.keys() and len(set(colours.values())) == len(colours)
    choose(page, "Step", "9")
    assert "against a usual" in statement(page) and "more of layers" in statement(page)
    assert "rank 42 · critical path" in lanes(page) and "rank 61 · critical path" not in lanes(page)


def test_a_bold_line_is_of_the_whole_selection_and_not_of_the_bars(page, sources):
    show(page, "uneven_sequences", "pipeline", tab="schedule", step=24)
    waits = dict.fromkeys(range(64), 0)
    for row in ask("schedule", sources["uneven_sequences"], "--step=24"):
        waits[row["rank"]] += (row["end_ms"] - row["start_ms"]) * (row["phase"] in ("bubble", "wait"))
    longest = max(waits, key=waits.get)
    assert len(lanes(page)) <= 8 and f"rank {longest} waits longest" in statement(page)
    assert says(statement(page), waits[longest])

    show(page, "h100_after.sqlite", "timeline", **{"from": 0.001, "to": 1e4})
    assert any("merged pieces" in text for trace in traces(page) for text in trace["hovertext"])
    (row,) = ask("sql", sources["h100_after.sqlite"], "SELECT max(end_ns - start_ns) / 1e6 AS ms FROM activity")
    assert says(statement(page), row["ms"])

    show(page, "work/wide", "overview", rank=5)
    assert statement(page, -1).startswith("Rank 5 costs most") and "slower" not in statement(page, -1)


def test_a_change_of_nothing_is_predicted_to_save_nothing(page):
    show(page, "work/wide", "compare", tab="whatif")
    measured, predicted = bars(page)
    assert predicted == pytest.approx(measured) and statement(page).count(f"{measured:,.1f}") == 2


def test_traffic_is_of_the_recorded_mesh_and_says_so_of_any_other(page):
    show(page, "work/run", "pipeline", tab="traffic")
    assert traces(page)[0]["x"] == [0, 1] and statement(page).startswith("Dispatch sent")
    choose(page, "Ranks in a group (ep)", "4")
    assert "not how it ran" in statement(page)
    show(page, "law.parquet", "pipeline", tab="traffic")
    expect(page.locator(".ms-refusal")).to_contain_text("“Ranks in a group”")


def test_stages_by_layer_says_that_there_are_none(page):
    show(page, "work/marked.json", "pipeline", tab="stages", by="layer")
    expect(page.locator(".ms-refusal")).to_contain_text("labels")
    assert page.locator(".js-plotly-plot").count() == 0


def test_a_bubbles_evidence_is_its_figure_of_its_steps(page, sources):
    show(page, "heavy_last_stage", "overview")
    open_evidence(page, "Pipeline bubble")
    (cost_ms,) = (
        row["cost_ms"] for row in ask("diagnose", sources["heavy_last_stage"]) if row["cause"] == "pipeline_bubble"
    )
    (marked,) = (trace for trace in traces(page) if trace["name"] == "the finding's")
    assert marked["x"] == pytest.approx([cost_ms]) and says(statement(page), cost_ms)
    assert set(page.locator(".ms-scope").all_inner_texts()) == {"steps 3–18"}


def test_a_slow_ranks_evidence_has_its_machines_readings(page):
    show(page, "work/wide", "overview")
    open_evidence(page, "Slow rank")
    assert statement(page, 1).startswith(f"Rank {WIDE_SLOW_RANK} has the lowest GPU clock: 990 MHz")
    own, peers, *_ = traces(page, 1)
    assert (own["x"], own["y"], set(peers["y"])) == ([WIDE_SLOW_RANK], [990], {1980})


def test_one_experts_domains_can_be_looked_up(page, sources):
    show(page, "work/run", "experts", tab="tokens", layer=1)
    choose(page, "Expert", "3")
    rows = ask("specialization", sources["work/run"], "--layer=1", "--expert=3")
    assert bars(page) == pytest.approx(sorted((row["lift"] for row in rows), reverse=True)) and len(rows) > 1


def test_a_rollout_is_set_against_its_training(page):
    show(page, "work/rl", "experts")
    open_tab(page, "Rollout")
    by_name = {trace["name"]: trace["y"] for trace in traces(page)}
    assert by_name["prompts"] == [0, 0] and by_name["responses"] == pytest.approx([0, 25])  # As planted.
    assert "25% in responses" in statement(page)


def test_an_uploaded_log_shows_the_life_of_its_run_with_its_restart_and_slow_steps(page, tmp_path):
    log = Megatron().launch().train(100).train(10, seconds=12).train(90).wait(600).launch(loaded=150).train(200)
    show(page, "law.parquet", "kernels")
    place = act(page, lambda: upload(page, **{"job.out": log.write(tmp_path / "job.out").read_bytes()}))
    assert place["page"] == "overview" and place["source"].endswith("job.out")
    go_to(page, "training")
    *parts, reached = traces(page, 1)
    minutes = (
        page.locator(".js-plotly-plot")
        .nth(1)
        .evaluate("""chart => chart._fullData.filter(trace => trace.width)
        .map(trace => trace.y.reduce((sum, share, place) => sum + share * trace.width[place] / 100, 0))""")
    )
    seconds = {part["name"]: 60 * total for part, total in zip(parts, minutes, strict=True)}
    planted = {"slow steps": 100, "time between jobs": 600, "steps redone after a restart": 100}
    assert {name: seconds[name] for name in planted} == pytest.approx(planted, rel=0.05)
    steps = [step for step in reached["y"] if step is not None]
    assert steps[-1] == 350 and steps != sorted(steps) and "It had 1 restart." in statement(page, 1)


def test_an_uploaded_snapshot_shows_its_peak_and_no_error_begins_with_its_temporary_folder(page, tmp_path):
    snapshot = write_snapshot(tmp_path / "s.pickle", [[(20, 10)], [(4, 40), (26, None)]])
    show(page, "law.parquet", "kernels")
    act(page, lambda: upload(page, **{"rank0.pickle": snapshot.read_bytes()}))
    go_to(page, "memory")
    assert "24.00 GB" in statement(page) and bars(page, 2) == [20, 4]
    go_to(page, "kernels")
    assert page.locator(".ms-refusal").inner_text().startswith("rank0.pickle has no")


def test_one_dump_of_sixteen_blames_nobody(page, sources):
    show(page, "law.parquet", "kernels")
    act(page, lambda: upload(page, _dump_0=(sources["host_frozen"] / "_dump_0").read_bytes()))
    drawn(page)
    assert statement(page).startswith("Too few ranks left a record")
    expect(page.locator(".ms-finding h3")).not_to_contain_text("rank")
