"""Start a dashboard and drive it in Chromium, for its benchmark and its tests."""

import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

CHROMIUM = ("chromium", "chromium-browser", "google-chrome")
LAPTOP = {"width": 1440, "height": 900}
_QUIET = (
    "--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic",
    "--no-first-run",
)  # fmt: skip
# The script has run to its end for this very URL, and the browser has drawn all that it sent.
_DRAWN = """() => {
    const entries = query => JSON.stringify([...new URLSearchParams(query)].sort())
    const end = document.querySelector('[data-drawn]')
    return (end && entries(end.dataset.drawn) === entries(location.search) || document.querySelector('.stException'))
        && document.querySelector('.stApp').dataset.testScriptState === 'notRunning'
        && !document.querySelector('[data-stale=true], [data-testid=stSkeleton]')
        && [...document.querySelectorAll('[data-testid=stPlotlyChart]')].every(c => c.querySelector('.main-svg .xy'))
}"""


@contextmanager
def dashboard(
    *arguments: object, cwd: Path | None = None, python: tuple[str, ...] = ("-m", "moescope.cli")
) -> Iterator[str]:
    """Gives the address of `moescope dashboard ARGUMENTS`, and stops it as Ctrl-C would."""
    with tempfile.NamedTemporaryFile("w") as log:
        command = [sys.executable, *python, "dashboard", "--no-browser", *map(str, arguments)]
        server = subprocess.Popen(command, cwd=cwd, stdout=log, stderr=log)
        try:
            while not (address := re.search(r"dashboard is at (\S+)", output := Path(log.name).read_text())):
                if server.poll() is not None:
                    raise RuntimeError(f"the dashboard ended with status {server.returncode}:\n{output}")
                time.sleep(0.1)
            yield address[1]
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(20)
            finally:
                server.kill()
                print(Path(log.name).read_text(), file=sys.stderr)


@contextmanager
def chromium(program: str) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=list(_QUIET))
        yield browser
        browser.close()


def drawn(page: Page, timeout_s: float = 180) -> None:
    page.wait_for_function(_DRAWN, timeout=timeout_s * 1e3, polling=25)


def visit(page: Page, query: str) -> None:
    """Go to a view as the Back button does, without loading the application again."""
    page.evaluate("q => { history.pushState({}, '', '?' + q); dispatchEvent(new PopStateEvent('popstate')) }", query)
    drawn(page)
