"""A file for each model family: its config fields, shapes, FLOPs and Hugging Face names. None imports torch."""

from typing import Any

from moescope.planning.architecture import Architecture

FAMILIES: tuple[type[Architecture], ...] = (Architecture,)


def choose_family(table: dict[str, Any]) -> tuple[type[Architecture], dict[str, Any]]:
    """The class that a `[model]` table describes, and the keys to build it from."""
    return Architecture, table
