"""Driving a page as a person does, and reading back what was drawn."""

import json
import sys
from contextlib import suppress
from urllib.parse import parse_qs, urlencode, urlsplit

from playwright.sync_api import expect
from streamlit.testing.v1 import AppTest
from typer.testing import CliRunner

from benchmarks.browser import drawn, visit
from moescope.cli.main import app


def watched_page(context, address):
    """A page, and the list of what goes wrong in it. A request that leaves `address` is stopped, and counts."""
    origin = address.partition("?")[0]
    page, faults = context.new_page(), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.route(lambda url: not url.startswith(origin), lambda route: (faults.append(route.request.url), route.abort()))
    return page, faults


def show(page, source, name, **more):
    visit(page, urlencode({"source": source, "page": name} | more))


def act(page, action):
    """Do what changes the URL, and wait for the view that it leads to."""
    before = page.url
    action()
    page.wait_for_function("before => location.href !== before", arg=before)
    drawn(page)
    return {key: values[0] for key, values in parse_qs(urlsplit(page.url).query).items()}


def traces(page, chart=0):
    """What Plotly drew, read back from the browser."""
    script = """chart => JSON.parse(JSON.stringify(
        chart._fullData.map(({name, x, y, z, base, hovertext, customdata}) =>
            ({name, x, y, z, base, hovertext, customdata})),
        (_, value) => ArrayBuffer.isView(value) ? [...value] : value))"""
    return page.locator(".js-plotly-plot").nth(chart).evaluate(script)


def bars(page, chart=0):
    """A ranking's values, from the top down."""
    return [
        x for _, x in sorted(pair for trace in traces(page, chart) for pair in zip(trace["y"], trace["x"], strict=True))
    ]


def ask(*words):
    done = CliRunner().invoke(app, [str(words[0]), "--format=json", *map(str, words[1:])])
    assert done.exit_code in (0, 1) and done.stdout, (words, done.exception, done.output)
    return json.loads(done.stdout)["rows"]


def drag(page, start, end):
    """Across the first chart, between two shares of its width."""
    box = page.locator(".nsewdrag").first.bounding_box()
    y = box["y"] + box["height"] / 2
    page.mouse.move(box["x"] + start * box["width"], y)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], y, steps=4)
    page.mouse.up()


def hover_over(page, point, text):
    """A chart that is laid out again drops its tooltip, so the mouse keeps moving until the text is there."""
    tooltip = expect(page.locator(".hovertext"))
    for _ in range(60):
        page.mouse.move(point[0] + 1, point[1])
        page.mouse.move(*point)
        with suppress(AssertionError):
            return tooltip.to_contain_text(text, timeout=1000)
    return tooltip.to_contain_text(text)


def open_evidence(page, title):
    """Of the finding with this title, wherever it ranks."""
    card = page.get_by_test_id("stVerticalBlock").filter(has=page.locator(".ms-finding h3", has_text=title)).last
    return act(page, card.get_by_role("button", name="See the evidence").click)


def go_to(page, name):
    return act(page, page.locator(f".st-key-to-{name} button").click)


def open_tab(page, title):
    return act(page, page.get_by_test_id("stButtonGroup").get_by_text(title, exact=True).click)


def choose(page, title, option):
    page.get_by_role("combobox", name=title).click()
    return act(page, page.get_by_role("option", name=option, exact=True).click)


def download(page, name):
    """The file's name and content. A table's own toolbar has a button with CSV in its name too."""
    button = page.get_by_test_id("stDownloadButton").get_by_role("button", name=name)
    expect(button).to_be_visible()
    drawn(page)
    # While its expander slides open, the button can move away between the mouse's press and its release.
    page.wait_for_function("!document.getAnimations().some(one => one.effect.target.matches('details'))")
    with page.expect_download() as started:
        button.click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def upload(page, **contents):
    page.get_by_role("button", name="Upload").click()
    files = [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in contents.items()]
    page.locator("input[type=file]").set_input_files(files)


def run_app(roots, uploads, query):
    def script(uploads, roots):
        from moescope.dashboard.app import main

        main(uploads, roots)

    test = AppTest.from_function(script, args=(uploads, roots), default_timeout=300)
    test.query_params.update(parse_qs(query))
    main = sys.modules["__main__"]
    try:
        test.run()
    finally:  # Streamlit leaves its script there, and multiprocessing would start later tests' processes from it.
        sys.modules["__main__"] = main
    assert not test.exception, (query, test.exception[0].message, *test.exception[0].stack_trace)
