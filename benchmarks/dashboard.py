"""How long each view of the dashboard takes to draw in Chromium, and how much it sends.

python -m benchmarks.dashboard SOURCE... [--converted] [--repeats N]

The sources that the docs report are a capture of a million kernels and `python -m benchmarks.synthetic FOLDER`.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from urllib.parse import urlencode

from playwright.sync_api import Browser

from benchmarks.browser import CHROMIUM, LAPTOP, chromium, dashboard, drawn, visit
from benchmarks.synthetic import write_run

LIMIT_S, LIMIT_MB = 2, 5
VIEWS = {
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
LOADING = "(loading the application, once)"


def tour(browser: Browser, small: Path, source: Path) -> dict[str, tuple[float, float]]:
    """Seconds and megabytes for each view that draws something, from a new server.

    The small run is seen first, which has the browser fetch its scripts and the server import its modules.
    """
    taken, sizes = {}, []
    with dashboard(small, source) as address, browser.new_context(viewport=LAPTOP) as context:
        page = context.new_page()
        network = context.new_cdp_session(page)
        network.send("Network.enable")
        network.on("Network.loadingFinished", lambda loaded: sizes.append(loaded["encodedDataLength"]))
        page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: sizes.append(len(frame))))
        began = time.perf_counter()
        page.goto(address)
        drawn(page)
        seconds = time.perf_counter() - began
        visit(page, f"source={small.name}&page=sql")
        taken[LOADING] = seconds, sum(sizes) / 1e6
        for name, more in ((name, more) for name, tabs in VIEWS.items() for more in tabs):
            sizes.clear()
            began = time.perf_counter()
            visit(page, f"{urlencode({'source': source.name, 'page': name})}&{more}")
            seconds = time.perf_counter() - began
            if page.locator(".stException").count():
                sys.exit(f"{name} {more}: {page.locator('.stException').first.inner_text()}")
            if page.locator(".js-plotly-plot, .stDataFrame").count():
                taken[f"{name} {more}"] = seconds, sum(sizes) / 1e6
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
            print(f"{source.name}, the median of {options.repeats}\n  {'view':<34}   first    again     sent")
            for view in first:
                seconds, megabytes = map(median, zip(*first[view], strict=True))
                later = median(seconds for seconds, _ in again[view])
                miss = view != LOADING and (seconds > LIMIT_S or megabytes > LIMIT_MB)
                missed += miss
                print(
                    f"  {view:<34}{seconds:6.2f} s {later:6.2f} s {megabytes:5.2f} MB{'  MISSED' if miss else ''}",
                    flush=True,
                )
    print(f"FAIL: {missed} view(s) past {LIMIT_S} s or {LIMIT_MB} MB" if missed else "PASS")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
