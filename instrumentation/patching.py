"""Replacing another library's function for as long as a recorder is open."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

Around = Callable[..., Any]  # Gets the original, and then the call's arguments.


def wrap(cleanup: ExitStack, owner: Any, name: str, around: Around, traced: Callable[..., None] | None = None) -> None:
    """Put `around` in front of a function of a class or a module. Compiled code calls only `traced` before it."""
    original, is_own, is_undone = getattr(owner, name), name in vars(owner), False
    if isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod):
        return

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_undone:
            return original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return around(original, *args, **kwargs)
        if traced:
            traced(*args, **kwargs)
        return original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_undone
        is_undone = True
        if vars(owner).get(name) is not wrapper:  # Someone has wrapped it since, and calls this one.
            return
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)

    setattr(owner, name, wrapper)
    cleanup.callback(undo)


def loaded(module: str, name: str | None = None) -> Any:
    """A module that the program has imported, or one of its names. What it has not imported cannot be in use."""
    found = sys.modules.get(module)
    return found if found is None or name is None else vars(found).get(name)


def called_from(function: str, file: str) -> bool:
    """Whether a function whose name and file hold these words is on this thread's stack."""
    frame = inspect.currentframe()
    while frame and not (function in frame.f_code.co_name and file in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


def defining(base: type | None, method: str) -> list[type]:
    """The class and those of its subclasses that have the method as their own."""
    classes: list[Any] = [base] if base else []
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
    return [cls for cls in classes if method in vars(cls)]
