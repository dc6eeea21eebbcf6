"""In Chromium: a control changes only what it seems to, drags zoom, uploads explain, and figures state their answer."""

import gzip

import pytest
from playwright.sync_api import expect

from benchmarks.browser import LAPTOP, drawn
from tests.dashboard.gestures import act, ask, choose, drag, go_to, open_tab, show, traces, upload

DEEPSEEK = "h800_deepseek_dualpipe.json.gz"


def x_range(page):
    return page.locator(".js-plotly-plot").first.evaluate("chart => chart._fullLayout.xaxis.range")


def button(page, title):
    """Ours, and not that of a chart's own toolbar."""
    return page.locator(".stButton", has_text=title).locator("button")


def sidebar(page, title):
    return page.get_by_role("textbox", name=title)


def type_in(page, title, text):
    sidebar(page, title).fill(text)
    return act(page, lambda: page.keyboard.press("Enter"))


def test_the_sidebars_step_holds_after_a_list_a_slider_or_a_zoom_was_used(page):
    def scope():
        return page.locator(".ms-scope").first.inner_text()

    show(page, "work/run", "timeline")
    choose(page, "Step", "5")
    expect(sidebar(page, "Step")).to_have_value("5")
    act(page, button(page, "Zoom in").click)
    assert "to" not in type_in(page, "Step", "6") and scope() == "step 6"
    go_to(page, "experts")
    act(page, lambda: page.get_by_role("slider").press("ArrowLeft"))
    expect(sidebar(page, "Step")).to_have_value("5")
    type_in(page, "Step", "2-4")
    assert scope() == "steps 2–4"
    act(page, page.get_by_role("button", name="Select everything").click)
    go_to(page, "training")
    expect(sidebar(page, "Step")).to_have_value(act(page, lambda: drag(page, 0.3, 0.7))["step"])
    type_in(page, "Step", "1-2")
    assert traces(page)[0]["x"] == [1, 2]


def test_the_sidebars_layer_holds_after_a_list_was_used_and_does_not_narrow_the_placement(page):
    show(page, "work/run", "experts", tab="domains")
    choose(page, "Layer", "1")
    expect(sidebar(page, "Layer")).to_have_value("1")
    type_in(page, "Layer", "0")
    expect(page.get_by_text("Domains in layer 0")).to_be_visible()
    go_to(page, "compare")
    open_tab(page, "Place the experts")
    act(page, page.get_by_role("button", name="Find a placement").click)
    expect(page.locator(".ms-scope")).to_have_text("all steps")


def test_zooming_out_ends_at_the_whole_and_panning_at_its_end(page):
    show(page, DEEPSEEK, "timeline")
    whole = x_range(page)
    show(page, DEEPSEEK, "timeline", **{"from": 0.7 * whole[1], "to": 0.95 * whole[1]})
    act(page, page.get_by_role("button", name="Later").click)
    assert x_range(page) == pytest.approx([0.75 * whole[1], whole[1]], rel=1e-3)
    expect(page.get_by_role("button", name="Later")).to_be_disabled()
    show(page, DEEPSEEK, "timeline", **{"from": 1, "to": whole[1] / 2})
    assert "to" not in act(page, button(page, "Zoom out").click) and x_range(page) == whole
    expect(button(page, "Zoom out")).to_be_disabled()


def test_a_page_opens_at_its_top_and_the_header_takes_no_click(page):
    main = page.get_by_test_id("stMain")
    show(page, "work/run", "overview")
    main.evaluate("main => main.scrollTo(0, 400)")
    under_header = "[300, 800, 1200].some(x => document.elementFromPoint(x, 25).closest('[data-testid=stHeader]'))"
    assert main.evaluate("main => main.scrollTop") == 400 and not page.evaluate(under_header)
    go_to(page, "timeline")
    assert main.evaluate("main => main.scrollTop") == 0 and main.evaluate("main => main.scrollHeight") > 1000


def test_a_plan_keeps_its_uploads_and_gives_the_whole_line(page, shared):
    def upload_config(model):
        config = shared / "models" / model / "config.json"
        act(page, lambda: page.locator("[data-testid=stMain] input[type=file]").set_input_files(config))
        return ask("estimate", config, "--fit=H100", "--gpus=32", "--top=8", "--set=train.seq_len=2048"), config

    def drawn_bars():
        return [x for trace in traces(page) if trace["name"] != "range" for x in trace["x"]]

    show(page, "work/run", "plan", gpus=32, length=2048, model="an-upload-of-another-day")
    expect(page.locator(".ms-refusal")).to_contain_text("Upload it again")
    for model in ("Mixtral-8x7B-v0.1", "Qwen3-30B-A3B-FP8"):
        expected, config = upload_config(model)
        assert drawn_bars() == pytest.approx([row["tokens_per_s"] for row in expected])
    go_to(page, "memory")
    go_to(page, "plan")
    assert drawn_bars() == pytest.approx([row["tokens_per_s"] for row in expected])
    line = page.locator(".stCode").inner_text().strip()
    assert line == expected[0]["command"].replace(str(config), "config.json") and "train.seq_len=2048" in line
    assert "qwen3" in page.locator(".ms-statement").inner_text().lower()


def test_the_placements_group_size_is_no_what_if_change(page):
    show(page, "work/run", "compare", tab="placement")
    choose(page, "Ranks in a group (ep)", "4")
    open_tab(page, "What if")
    expect(page.locator(".ms-tile", has_text="Predicted step")).to_contain_text("on 2 rank")


def test_a_search_filters_only_the_tab_that_shows_it(page, sources):
    show(page, "h100_after.sqlite", "kernels", match="elementwise")
    open_tab(page, "One kernel")
    expect(page.locator(".stCode")).to_have_text(ask("kernels", sources["h100_after.sqlite"])[0]["kernel_name"])


def test_the_slider_scrubs_single_steps_and_leaves_the_last(page):
    show(page, "work/run", "experts")
    slider, scope = page.get_by_role("slider"), page.locator(".ms-scope").first
    for key, step in (("ArrowLeft", 8), ("ArrowRight", 9), ("ArrowLeft", 8)):
        act(page, lambda key=key: slider.press(key))
        expect(scope).to_have_text(f"step {step}")
    act(page, lambda: slider.press("ArrowRight"))
    track = page.get_by_test_id("stSlider").bounding_box()
    thumb = page.get_by_test_id("stSliderThumbValue").bounding_box()
    y = thumb["y"] + thumb["height"] + 6

    def pull_to_the_start():
        page.mouse.move(thumb["x"] + thumb["width"] / 2, y)
        page.mouse.down()
        page.mouse.move(track["x"], y, steps=4)
        page.mouse.up()

    act(page, pull_to_the_start)
    expect(scope).to_have_text("step 1")
    act(page, page.get_by_role("button", name="All steps").click)
    expect(scope).to_have_text("all steps")


def test_a_typed_query_survives_another_page_and_source_and_shows_intervals_and_small_values(page):
    query = "SELECT INTERVAL 90 SECOND AS waited, unnest([5, 0.0000123])::DOUBLE AS small"
    show(page, "work/run", "sql")
    page.locator("textarea").fill(query)
    # As on a slow link: the server has taken the query, but the click is sent before its answer is read.
    page.evaluate("""() => {
        const send = WebSocket.prototype.send
        WebSocket.prototype.send = function (data) {
            WebSocket.prototype.send = send
            send.call(this, data)
            for (const until = Date.now() + 1000; Date.now() < until; );
            queueMicrotask(() => document.querySelector('.st-key-to-memory button').click())
        }
        document.querySelector('textarea').blur()
    }""")
    page.wait_for_url("**page=memory**")
    drawn(page)
    assert "query=" in page.url
    choose(page, "Source", "work/twin")
    go_to(page, "sql")
    expect(page.locator("textarea")).to_have_value(query)
    cells = page.locator(".stDataFrame td")
    expect(cells.first).to_have_text("00:01:30")
    assert float(cells.last.text_content()) == 0.0000123


def test_a_drag_over_captioned_bars_zooms_twice_and_again_after_a_return(page):
    show(page, DEEPSEEK, "timeline", **{"from": 35, "to": 52})
    act(page, lambda: drag(page, (38.2 - 35) / 17, (42.6 - 35) / 17))
    assert x_range(page) == pytest.approx([38.2, 42.6], abs=0.1)
    act(page, lambda: drag(page, 0.25, 0.75))
    assert x_range(page) == pytest.approx([39.3, 41.5], abs=0.1)
    go_to(page, "kernels")
    act(page, page.go_back)
    act(page, lambda: drag(page, 0.5, 0.95))
    assert x_range(page) == pytest.approx([40.4, 41.4], abs=0.1)


def test_typing_a_rank_keeps_the_timeline_at_its_moment(page):
    def starts_on(lane):
        lanes = [text.strip() for text in page.locator(".js-plotly-plot").first.locator(".ytick").all_text_contents()]
        bars = (bar for trace in traces(page) for bar in zip(trace["y"], trace["base"], strict=True))
        return sorted(start for place, start in bars if lanes[place] == lane)

    show(page, "heavy_last_stage", "timeline", **{"from": 300, "to": 900})
    before = starts_on("rank 7 · compute")
    type_in(page, "Rank", "7")
    assert before and starts_on("rank 7 · compute") == pytest.approx(before)


def test_zooming_past_the_end_of_the_shorter_run_keeps_the_longer(page):
    show(page, "work/run", "training", **{"with": "work/short"})
    place = act(page, lambda: drag(page, 0.7, 0.95))
    assert int(place["step"].partition("-")[0]) > 4  # Where the shorter one ends.
    assert traces(page)[0]["x"][-1] >= 8
    expect(page.get_by_text("has none of these steps")).to_be_visible()


def banner(page):
    return page.locator("[data-testid=stMain] .ms-verdict").first


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "the file is empty"),
        pytest.param(b"<!DOCTYPE html><html></html>", "a web page", marks=pytest.mark.exhaustive),
        pytest.param(b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer", marks=pytest.mark.exhaustive),
        (gzip.compress(b'{"traceEvents": []}')[:10] + b"\xff" * 40, "damaged"),
    ],
    ids=["empty", "web page", "LFS pointer", "damaged gzip"],
)
def test_a_refused_upload_shows_its_cause_in_plain_sight(page, content, cause):
    show(page, "law.parquet", "kernels")
    upload(page, **{"trace.json": content})
    expect(banner(page)).to_contain_text(cause)
    expect(page.locator("input[type=file]")).to_have_count(0)  # The box has closed.
    drawn(page)


def test_a_damaged_rank_among_several_uploads_is_named(page, sources):
    show(page, "law.parquet", "kernels")
    upload(page, **{"rank0.json": sources["work/marked.json"].read_bytes(), "rank1.json": b""})
    expect(banner(page)).to_contain_text("1 of 2 files were left out. rank1.json: the file is empty")
    drawn(page)
    go_to(page, "timeline")
    expect(page.get_by_text("rank1.json (the file is empty")).to_be_visible()


def test_host_time_on_the_critical_path_is_not_named_like_a_kernel(page):
    show(page, "h100_after.sqlite", "timeline")
    (host,) = (trace for trace in traces(page, 1) if trace["name"] == "the host")
    names = page.locator(".js-plotly-plot").nth(1).locator(".ytick").all_text_contents()
    assert host["y"] and all(names[place].startswith("host time before") for place in host["y"])


def test_different_kernels_have_different_labels(page):
    show(page, "h100_after.sqlite", "kernels", top=60)
    labels = page.locator(".ytick").all_text_contents()
    assert len(set(labels)) == len(labels) > 20


def test_the_roofline_keeps_colours_apart_and_shows_copies(page):
    show(page, "work/operators.json", "kernels", tab="roofline")
    expect(page.locator(".ms-statement").first).to_contain_text("aten::add")  # The first call takes longest.
    script = "chart => chart._fullData.filter(trace => trace.mode === 'markers').map(trace => trace.marker.color)"
    colours = page.locator(".js-plotly-plot").first.evaluate(script)
    assert len(set(colours)) == len(colours) == 9  # Eight names, and one colour for the other four.
    names = page.locator(".js-plotly-plot").nth(1).locator(".ytick").all_text_contents()
    assert len(names) == 21 and names[-1].startswith("aten::copy_")


def test_a_cpu_run_has_a_roofline_of_its_operators(page):
    show(page, "work/run", "kernels", tab="roofline", dot="operator", device="H100")
    expect(page.locator(".ms-statement").first).to_contain_text("aten::")
    expect(page.locator(".js-plotly-plot")).to_have_count(2)


def test_at_900_px_no_legend_takes_space_from_a_chart_and_no_note_names_a_flag(page):
    page.set_viewport_size({"width": 900, "height": 900})
    try:
        for source, name in ((DEEPSEEK, "overview"), (DEEPSEEK, "pipeline"), ("work/wide", "overview")):
            show(page, source, name)
            assert page.locator(".js-plotly-plot .legend").count() == 0
            page.wait_for_function("[...document.querySelectorAll('.js-plotly-plot')].every(c => c.clientWidth > 450)")
            assert page.locator(".ms-statement").count() > 0
            said = " ".join(page.locator(".ms-notes, .ms-refusal").all_inner_texts())
            assert said and not any(flag in said for flag in ("--step", "--ep", "--by", "--buckets"))
    finally:
        page.set_viewport_size(LAPTOP)
