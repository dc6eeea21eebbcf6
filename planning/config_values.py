"""Turns the text of a config into values, checks each against its field's type, and refuses unknown keys."""

import difflib
import json
import math
import tomllib
from collections.abc import Collection
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from moescope.planning.errors import InputError

MAX_FILE_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is missing. Name a TOML file.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, too large for a config. Name a TOML file.")
    raw = path.read_bytes()
    # Bytes that are not UTF-8 do no harm in a comment. Anywhere else they make a value that is refused by name.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    try:
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Fix it, or start from a preset.") from None


def parse_value(text: str) -> Any:
    """What follows the `=` of an override: TOML, but a word needs no quotes, since shells strip them."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [parse_value(item.strip()) for item in text[1:-1].split(",")]
    try:
        return float(text)  # TOML wants digits on both sides of the point.
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text)


def from_table(section: str, kind: Any, table: dict[str, Any], all_keys: Collection[str]) -> Any:
    """The dataclass `kind`, with a table's values. `all_keys` are those to suggest in place of an unknown one."""
    refuse_unknown(kind, table, f"{section}.", all_keys)
    values = {}
    for key in fields(kind):
        name = f"{section}.{key.name}"
        if key.name in table:
            values[key.name] = _checked(name, table[key.name], key.type, key.metadata.get("bounds"))
        elif key.default is MISSING and key.default_factory is MISSING:
            raise InputError(f'{name} is not set. Set it, or begin the file with a preset, `preset = "NAME"`.')
    return kind(**values)


def refuse_unknown(kind: Any, table: dict[str, Any], prefix: str, all_keys: Collection[str]) -> None:
    siblings = [key.name for key in fields(kind)]
    for name, value in table.items():
        if name in siblings:
            continue
        key = f"{name}.{next(iter(value))}" if not prefix and isinstance(value, dict) and value else prefix + name
        last_word = key.rpartition(".")[2].lower()
        if last_word in ("tp", "etp") or last_word.startswith("tensor_"):
            raise InputError(
                f"{key} is not a setting: this trainer has no tensor parallelism. Its axes are parallel.pp, dp, cp and "
                "ep, and it shards all weights over the last three. `moescope estimate --fit` finds a mesh."
            )
        close = [known for known in all_keys if known.endswith(f".{last_word}")]
        close = close or difflib.get_close_matches(key.lower(), all_keys, n=1, cutoff=0.8)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"Use one of {', '.join(siblings)}."
        raise InputError(f"{key} is not a setting. {advice}")


def _checked(key: str, value: Any, kind: Any, bounds: tuple[float, float] | None) -> Any:
    try:
        shown = json.dumps(value, default=str)[:200]
    except (ValueError, RecursionError):
        raise InputError(f"{key} has a value that is too long. It must be {_describe_type(kind)}.") from None
    if (typed := _typed(value, kind)) is MISSING:
        raise InputError(f"{key} = {shown} must be {_describe_type(kind)}.")
    if bounds is not None:
        minimum, maximum = bounds
        numbers = tuple(typed.values()) if isinstance(typed, dict) else typed
        for number in numbers if isinstance(numbers, tuple) else (numbers,):
            if not minimum <= number <= maximum:
                limit = f"at least {minimum}" if number < minimum else f"at most {maximum}"
                raise InputError(f"{key} = {shown} must be {limit}.")
    return typed


def _typed(value: Any, kind: Any) -> Any:
    """The value as that type, or MISSING."""
    origin, choices = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return next((typed for choice in choices if (typed := _typed(value, choice)) is not MISSING), MISSING)
    if origin is Literal:
        return value.lower() if isinstance(value, str) and value.lower() in choices else MISSING
    if origin is tuple:
        items = tuple(_typed(item, choices[0]) for item in value) if isinstance(value, list | tuple) else (MISSING,)
        return MISSING if MISSING in items else items
    if origin is dict and isinstance(value, dict):
        entries = {name: _typed(item, choices[1]) for name, item in value.items()}
        return MISSING if MISSING in entries.values() else entries
    if kind in (int, float) and type(value) in (int, float):
        return kind(value) if abs(value) < 1e300 and (kind is float or value == math.floor(value)) else MISSING
    return value if type(value) is kind else MISSING


def _describe_type(kind: Any) -> str:
    origin, choices = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(_describe_type(choice) for choice in choices if choice is not type(None))
    if origin is Literal:
        return f"one of {', '.join(choices)}"
    if origin is tuple:
        return f"a list, each item {_describe_type(choices[0])}"
    if origin is dict:
        return f"a table such as {{web = 3, code = 1}}, each value {_describe_type(choices[1])}"
    return {int: "a whole number", float: "a finite number", bool: "true or false", str: "a string"}[kind]
