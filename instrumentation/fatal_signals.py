"""Dump a rank's Python stacks when a signal ends it, which no Python handler could do from inside a collective.

When one rank dies, a launcher sends SIGTERM to the rest. The rank that leaves nothing here is the one that died first.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_watching: list[Path] = []  # Signal handlers belong to the process, so only its first recorder sets them.


@contextmanager
def stacks_on_fatal_signals(path: Path) -> Iterator[None]:
    """The process still dies as it would have. Handlers that the program has set are left alone."""
    if _watching or threading.current_thread() is not threading.main_thread():
        yield
        return
    takes_faults = not faulthandler.is_enabled()
    with open(path, "w") as file:
        _watching.append(path)
        if takes_faults:
            faulthandler.enable(file)
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, file, chain=True)
        try:
            yield
        finally:
            _release_sigterm()
            if takes_faults:
                faulthandler.disable()
    with suppress(OSError):
        if not path.stat().st_size:
            path.unlink()


def _release_sigterm() -> None:
    """Unregistering restores the default action, so a handler that the program has set since is put back."""
    if not _watching:
        return
    _watching.clear()
    handler = signal.getsignal(signal.SIGTERM)
    if handler in (None, signal.SIG_DFL):
        faulthandler.unregister(signal.SIGTERM)
    elif threading.current_thread() is threading.main_thread():
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)


os.register_at_fork(after_in_child=_release_sigterm)  # Terminating a data loader's worker must not dump stacks.
