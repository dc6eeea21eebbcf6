"""Show what a slow command is doing: on one bar in a terminal, and in a log on a line now and then."""

import atexit
import sys
import time
from typing import TYPE_CHECKING

from moescope.cli.control import CONTROL

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_EVERY_S = 10


class ProgressBar:
    """Call it with each message. The bar appears with the first, and `clear` takes it away."""

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._logged_at = time.monotonic()

    def __call__(self, message: str) -> None:
        message = CONTROL.sub(" ", message)
        if sys.stderr.isatty():
            self._bar = self._bar or _start_bar()
            self._bar.update(self._bar.task_ids[0], description=message, refresh=True)
        elif time.monotonic() - self._logged_at >= LOG_EVERY_S:
            self._logged_at = time.monotonic()
            print(message, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _start_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(bar_width=20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    bar.start()
    atexit.register(bar.stop)  # After Ctrl-C too, the cursor has to come back.
    return bar


progress = ProgressBar()  # A process has one terminal, and so one bar.
