"""What becomes of open recorders when their process exits or forks."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moescope.instrumentation.patching import wrap

if TYPE_CHECKING:
    from moescope.instrumentation.recorder import Recorder

_recorders: list["Recorder"] = []
_exits: dict[int, tuple[int, SystemExit]] = {}  # By recorder: its last step when `sys.exit` was called, and with what.


def follow(recorder: "Recorder") -> None:
    """Python tells `atexit` nothing of the exit status, so `sys.exit` is watched."""

    def note_exit(original: Callable[..., Any], *code: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            _exits[id(recorder)] = (recorder.last_step, SystemExit(*code))
        original(*code)

    _recorders[:] = [*(other for other in _recorders if not other.has_ended), recorder]
    wrap(recorder.on_close, sys, "exit", note_exit)
    recorder.on_close.callback(_exits.pop, id(recorder), None)
    atexit.unregister(_close_all)  # The last to register runs first, and so before any tracker's own ending.
    atexit.register(_close_all)


def is_followed(recorder: "Recorder") -> bool:
    """False in a forked child, and once a later recorder has begun."""
    return recorder in _recorders


def end_earlier(run: Path, even_if_open: bool) -> None:
    """A loop that restarts inside its process may have left its last recorder behind."""
    for recorder in _recorders:
        if recorder.run == run and (even_if_open or not recorder.is_open):
            recorder.close("stopped")
            recorder.background.end()


def status_after(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):  # From 128 on, an exit status stands for a signal.
        failed = error.code not in (None, 0) and not (isinstance(error.code, int) and error.code >= 128)
        return "failed" if failed else "stopped"
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "stopped"


def _close_all() -> None:
    for recorder in reversed(_recorders):
        step, request = _exits.get(id(recorder), (None, SystemExit()))
        is_exiting_badly = step == recorder.last_step and request.code not in (None, 0)
        recorder.attempt(recorder.close_at_exit, request if is_exiting_badly else getattr(sys, "last_value", None))
        recorder.background.end()


def _leave_to_parent() -> None:
    for recorder in _recorders:
        recorder.close_in_forked_child()
    _recorders.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
