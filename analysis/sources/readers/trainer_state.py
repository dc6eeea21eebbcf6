"""Read transformers' `trainer_state.json` into the same lines as a printed log gives."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moescope.analysis.sources.readers.text import TextFile, decode
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    import duckdb

Line = dict[str, Any]


def is_trainer_state(file: Path) -> bool:
    head = next(iter(TextFile(file, block_bytes=4096)), b"")
    return bool(re.match(rb'\s*\{.*"log_history"\s*:\s*\[', head, re.DOTALL))


def read_state(db: duckdb.DuckDBPyConnection, files: list[Path]) -> None:
    """Fill the table `lines`. Each checkpoint has a copy of the history so far, so the longest is read."""
    import pyarrow as pa

    file = max(files, key=lambda file: file.stat().st_size)
    try:
        state = json.loads(decode(b"".join(TextFile(file))))  # It may hold NaN, which stricter parsers refuse.
        lines = [line | {"position": position} for position, line in enumerate(_lines(state))]
        db.register("state", pa.Table.from_pylist(lines, db.sql("FROM lines").to_arrow_table().schema))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{file} is no whole trainer_state.json ({error}). Copy it again.") from None
    db.execute("INSERT INTO lines FROM state")


def _lines(state: dict[str, Any]) -> Iterator[Line]:
    """A clock is there only where the trainer counted tokens: each entry then has the seconds since its job began."""
    history = state["log_history"]
    yield {"kind": "training", "detail": "1"}
    before = {"step": 0, "train_runtime": 0.0, "num_input_tokens_seen": 0}
    for entry in history:
        step = entry["step"]
        if "loss" in entry:
            line = {"kind": "step", "step": step, "lr": entry.get("learning_rate")}
            line |= {name: _number(entry.get(name)) for name in ("loss", "grad_norm", "aux_loss")}
            if "train_runtime" in entry and step > before["step"]:
                if entry["train_runtime"] < before["train_runtime"]:  # A resumed job's clock starts anew.
                    yield {"kind": "training", "detail": str(before["step"] + 1)}
                    before = before | {"train_runtime": 0.0}
                tokens = entry.get("num_input_tokens_seen", 0) - before.get("num_input_tokens_seen", 0)
                line["wall_s"] = entry["train_runtime"] - before["train_runtime"]
                line["tokens"] = tokens / (step - before["step"]) or None
                before = entry
            yield line
            if state.get("save_steps") and step % state["save_steps"] == 0:
                yield {"kind": "checkpoint"}
        elif eval_s := _eval_s(entry):
            yield {"kind": "eval_ms", "detail": str(1e3 * eval_s)}
            yield {"kind": "validation", "detail": str(entry.get("eval_loss"))}
        elif "train_loss" in entry:
            yield {"kind": "mean_step_s", "detail": str(_mean_step_s(history[: history.index(entry)], entry))}
            yield {"kind": "finished"}
    if state["global_step"] >= state.get("max_steps", 0) > 0:
        yield {"kind": "finished"}


def _eval_s(entry: Line) -> float:
    """With several evaluation sets, each has an entry, and its name in the keys."""
    return sum(value for key, value in entry.items() if re.fullmatch(r"eval_(.*_)?runtime", key))


def _number(value: object) -> float | None:
    """DeepSpeed's norm has been stored as text, such as `tensor(1.5)`."""
    return float(value) if isinstance(value, int | float) else None


def _mean_step_s(history: list[Line], last: Line) -> float | None:
    """The last job's time over its steps, without evaluation. None if it may have trained only some of them."""
    steps, runtime = last["step"], last["train_runtime"]
    logged = [entry for entry in history if "loss" in entry]
    spans = zip([0, *(entry["step"] for entry in logged)], logged, strict=False)
    loss_sum = sum(entry["loss"] * (entry["step"] - start) for start, entry in spans)
    # After a resume, older versions count all steps in the rate and only their own in the loss. Newer ones do neither.
    has_all_steps = (last["train_steps_per_second"] + 0.001) * (runtime + 0.0001) >= steps  # Both are rounded.
    has_all_losses = not abs(last["train_loss"] * steps) < 0.99 * abs(loss_sum)
    if not (has_all_steps and has_all_losses and steps and math.isfinite(runtime)):
        return None
    return (runtime - sum(map(_eval_s, history))) / steps
