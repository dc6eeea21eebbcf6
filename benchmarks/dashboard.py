"""How soon each view of the dashboard shows something in Chromium, how long all of it takes, and how much it sends.

python -m benchmarks.dashboard SOURCE... [--converted] [--repeats N]

The docs report a capture of a million kernels (benchmarks.timeline), `python -m benchmarks.synthetic FOLDER`, and a run
of 1,024 ranks (benchmarks.width).
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlencode

from playwright.sync_api import Browser

from benchmarks.browser import CHROMIUM, LAPTOP, chromium, dashboard, drawn, visit
from benchmarks.synthetic import write_run

LIMIT_S, LIMIT_MB = 2, 5
VIEWS = {
    "runs": [""],
    "overview": [""],
    "replay": [""],
    "training": [""],
    "kernels": ["", "tab=kernel", "tab=ranges", "tab=roofline"],
    "timeline": ["", "from=100&to=110"],
    "pipeline": ["tab=schedule", "tab=stages", "tab=communication", "tab=stragglers", "tab=traffic"],
    "experts": ["", "tab=health", "tab=batches", "tab=domains", "tab=pairs", "tab=tokens", "tab=cost"],
    "memory": [""],
    "compare": ["tab=whatif&link=2"],
    "sql": [""],
}
# When the line under the title appears, and when the first figures of an answer do.
_WATCH = """() => {
    const began = performance.now(), marks = {standing: '.ms-standing', answer: '.ms-tile, .ms-statement, .stDataFrame'}
    window.seen = {}
    window.watcher?.disconnect()
    window.watcher = new MutationObserver(() => {
        for (const [mark, selector] of Object.entries(marks))
            if (document.querySelector(selector)) window.seen[mark] ??= (performance.now() - began) / 1e3
    })
    window.watcher.observe(document.body, {childList: true, subtree: true})
}"""


class Sample(NamedTuple):
    standing_s: float  # Until it says what the source is and how its job stands, and shows progress.
    answer_s: float
    whole_s: float
    sent_mb: float


def tour(browser: Browser, small: Path, source: Path) -> dict[str, Sample]:
    """Each view that draws something, from a new server.

    The small run is seen first, which has the browser fetch its scripts and the server import its modules.
    """
    taken, sizes = {}, []
    with dashboard(small, source) as address, browser.new_context(viewport=LAPTOP) as context:
        page = context.new_page()
        page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: sizes.append(len(frame))))
        page.goto(address)
        drawn(page)
        visit(page, f"source={small.name}&page=sql")
        for name, more in ((name, more) for name, tabs in VIEWS.items() for more in tabs):
            visit(page, "source=none&page=sql")  # An empty page, so that nothing of the last view counts.
            sizes.clear()
            page.evaluate(_WATCH)
            began = time.perf_counter()
            visit(page, f"{urlencode({'source': source.name, 'page': name})}&{more}")
            seconds, seen = time.perf_counter() - began, page.evaluate("window.seen")
            if page.locator(".stException").count():
                sys.exit(f"{name} {more}: {page.locator('.stException').first.inner_text()}")
            if page.locator(".js-plotly-plot, .stDataFrame, .ms-run").count():
                taken[f"{name} {more}"] = Sample(
                    min(seen.values()), seen.get("answer", seconds), seconds, sum(sizes) / 1e6
                )
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--converted", action="store_true", help="the cache is warm: leave out the untimed first tour")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    program = next(filter(None, map(shutil.which, CHROMIUM)), None) or sys.exit("Chromium is not on PATH.")
    missed = 0
    with chromium(program) as browser, tempfile.TemporaryDirectory() as folder:
        small = write_run(Path(folder, "small"), steps=4, layers=2, experts=16)
        for source in options.sources:
            if not options.converted:
                tour(browser, small, source)
            first, again = defaultdict(list), defaultdict(list)
            for _ in range(options.repeats):
                # Conversions are kept by content and name, and answers by path: in a new folder no answer is known.
                link = Path(tempfile.mkdtemp(dir=folder), source.name)
                link.symlink_to(source.resolve())
                for samples in (first, again):
                    for view, sample in tour(browser, small, link).items():
                        samples[view].append(sample)
            print(f"{source.name}, the median of {options.repeats}")
            print(f"  {'view':<30}  standing  an answer     whole     again     sent")
            for view in first:
                sample = Sample(*map(median, zip(*first[view], strict=True)))
                later_s = median(sample.whole_s for sample in again[view])
                miss = max(sample.standing_s, later_s) > LIMIT_S or sample.sent_mb > LIMIT_MB
                missed += miss
                times = "".join(f"{seconds:8.2f} s" for seconds in (*sample[:3], later_s))
                print(f"  {view:<30}{times} {sample.sent_mb:5.2f} MB{'  MISSED' if miss else ''}", flush=True)
    print(f"FAIL: {missed} past {LIMIT_S} s or {LIMIT_MB} MB" if missed else "PASS")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
