"""Dump a rank's Python stacks when a signal ends it, which no Python handler could do from inside a collective.

When one rank dies, a launcher sends SIGTERM to the rest. The rank that leaves nothing here is the one that died first.
"""

import faulthandler
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

from moescope.instrumentation.patching import wrap

STDERR = 2

_watching: list["FatalSignals"] = []  # Signal handlers belong to the process, so only its first recorder sets them.


class FatalSignals:
    """The process still dies as it would have. A handler that the program has set for SIGTERM is left alone."""

    def __init__(self) -> None:
        self._file: IO[str] | None = None
        self._programs_file: Any = None  # Where the program has asked faulthandler to write, if it has.
        self._copied_to: Any = None
        self._copier: subprocess.Popen[bytes] | None = None
        self._patches, self._enable = ExitStack(), faulthandler.enable
        self._is_released = False

    def watch(self, path: Path) -> None:
        if _watching or self._is_released:
            return
        self._path, self._file = path, open(path, "a")  # noqa: SIM115 It is written when the process dies.
        _watching.append(self)
        if faulthandler.is_enabled():
            self._programs_file = STDERR
            self.follow_program()
        else:
            self._enable(self._file)
        wrap(self._patches, faulthandler, "enable", self._note_programs_file)  # As torchrun's `@record` calls it.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, self._file, chain=True)

    def follow_program(self) -> None:
        """faulthandler writes to one file. So that the program keeps its dump, a `tee` that outlives it copies that."""
        if self not in _watching or (target := self._programs_file) is self._copied_to:
            return
        self._copied_to, earlier = target, self._copier
        self._copier = subprocess.Popen(
            ["tee", "-a", self._path], stdin=subprocess.PIPE, stdout=target, start_new_session=True
        )
        self._enable(self._copier.stdin)  # type: ignore[arg-type]
        _end(earlier)

    def release(self) -> None:
        """Unregistering restores the default action, so a handler that the program has set since is put back."""
        self._is_released = True
        if self not in _watching:
            return
        _watching.clear()
        self._patches.close()
        faulthandler.disable()
        if self._programs_file is not None:
            with suppress(OSError, ValueError):
                self._enable(self._programs_file)
        handler = signal.getsignal(signal.SIGTERM)
        if handler in (None, signal.SIG_DFL):
            faulthandler.unregister(signal.SIGTERM)
        elif threading.current_thread() is threading.main_thread():
            faulthandler.unregister(signal.SIGTERM)
            signal.signal(signal.SIGTERM, handler)

    def close(self, remove_if_empty: bool) -> None:
        self.release()
        _end(self._copier)
        with suppress(OSError):
            if self._file and remove_if_empty and not self._path.stat().st_size:
                self._path.unlink()

    def _note_programs_file(self, enable: Callable[..., None], file: Any = STDERR, *args: Any, **kwargs: Any) -> None:
        enable(file, *args, **kwargs)
        self._programs_file, self._copied_to = file, None


def _end(copier: subprocess.Popen[bytes] | None) -> None:
    if copier and copier.stdin:
        copier.kill()  # A forked child may hold its pipe open.
        copier.stdin.close()
        copier.wait()


def _release_in_child() -> None:
    for signals in list(_watching):  # Terminating a data loader's worker must not dump stacks.
        signals.release()


os.register_at_fork(after_in_child=_release_in_child)
