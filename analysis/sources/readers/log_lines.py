"""Find the lines that matter in what Megatron or TorchTitan printed, and take their figures.

Launchers put colours, ranks and times before a line, so no pattern is tied to its start.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from moescope.analysis.sources.database import literal
from moescope.analysis.sources.readers.text import TextFile
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    import duckdb
    import pyarrow as pa

FILE_SHIFT = 40  # A line's position holds its file's index above this bit.
BLOCK_BYTES = 1 << 20

_NUMBER = r" *([-+\d.,eEnaif]+)"  # Also nan and inf.
_STAMP = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?"
# The trainer's own stamp is finer than one that a launcher puts before it, and may be in another time zone.
_OWN_STAMPS = ("split(split(line, '] iteration')[1], '[')[-1]", "right(split(line, ' - ')[1], 23)")
_STAMPS = (rf"({_STAMP})(?:\] +iteration| - )", f"datetime: ({_STAMP})", f"({_STAMP})")
_COMPACT_STAMP = r"\b(\d{8} \d\d:\d\d:\d\d)"
_MEGATRON = r"iteration +(\d+)/ *\d+ \|"
_TITAN = r"step: *(\d+) [^:]{0,24}loss:"

# Each kind of line that is no step, with its `detail` in the first group. The first that matches counts.
EVENTS = {
    "validation": rf"(?:validation loss at iteration \d+ (?:on validation set )?\| [a-z ]*loss value:|"
    rf"validate step: *\d+ [^:]{{0,24}}loss:){_NUMBER}",
    "eval_ms": r"\bevaluate \.+: \([\d.]+, ([\d.]+)\)",
    "checkpoint_ms": r"\bsave-checkpoint[a-z-]*(?: \.+: \([\d.]+,|:) ([\d.]+)",
    "checkpoint_s": r"(?:Finished (?:saving|staging) the checkpoint[a-z ()]*|checkpoint completed )in (\d+\.\d+)",
    "checkpoint": r"(saving checkpoint at iteration) +\d+",
    "memory_mb": r"\(after \d+ iterations\) memory \(MB\) \| allocated: [\d.]+ \| max allocated: ([\d.]+)",
    "training": r"(?:Training starts at step (\d+)|\[before the start of training step\] datetime: \d)",
    "finished": r"(\[after training is done\] datetime: \d|INFO\W.*Training completed\W*$)",
    "stopped": r"(\[exiting program[^\]]*\] datetime: \d)",
    "launch": r"((?:setup|initializ|built)[^\]]*\] datetime: \d|torchtitan version: \d|INFO - Starting job: )",
    "initialized": r"time to initialize megatron \(seconds\): ([\d.]+)",
    "loaded": r"successfully loaded checkpoint from .* at iteration (\d+)",
    "mesh": r"(?:using world size: |Building (?:\d-D )?device mesh with )((?:\d|\[|parallelism).{0,250})",
    "size": r" ((?:seq_length|train_iters|expert_model_parallel_size) \.+ \d+)",
    "sizes": r"Trainer is initialized with (.{0,200}total steps \d+)",
    "device": r"[A-Z]+ capacity: (.{1,60}) with [\d.]+GiB memory",
    "out_of_memory": r"((?:(?:CUDA|HIP|XPU)(?: error:|\]:)? |Cuda failure (?:2 )?')out of memory.*"
    r"|Detected \d+ oom.kill event.*)",
    "timeout": r"((?:\[E\d+ \d\d:.*)?Watchdog caught collective operation timeout: Work.*"
    r"|Received a dump signal due to a collective timeout from rank \d+"
    r"|Timed out waiting \d+ms for \w+ operation.*|DeepEP (?:error: [a-zA-Z ]*)?timeout.*)",
    "killed": r"(CANCELLED AT \d.*|failed \(exitcode: -9\) local_rank: \d+|got signal: \d+)",
    "traceback": r"(Traceback \(most recent call last\):)",
    "error": r"\b([A-Za-z_.]+(?:Error|Exception): .*|failed \(exitcode: -?\d+\) local_rank: \d+"
    r"|ProcessGroupNCCL's watchdog got stuck for \d+ seconds)",
    "root_cause": r"(Root Cause \(first observed failure\))",
    "exited": r" rank +: (\d+) \(local_rank: \d",
}
_ANY_EVENT = "|".join(EVENTS.values())
# What makes a text a trainer's log. Each begins with plain letters, which Python searches for quickly.
_SIGNS = (
    _MEGATRON, _TITAN, r"Training starts at step \d", r"using world size: \d", r"\]: Traceback \(most",
    r"out of memory\. Tried to allocate \d", r"Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=\d",
)  # fmt: skip
# The best source of a rank first. torchrun's own prefix is the rank on the node, and stands before PyTorch's.
_RANKS = (
    r"collective timeout from rank (\d+)", r".*\[rank(\d+)\]:", r"\brank-(\d+)/", r"\b[Rr]ank (\d+)[\]:,]",
    r"\[default(\d+)\]", r"^ *(\d+): ",
)  # fmt: skip

# The text around each figure in Megatron's line, and in TorchTitan's. Regular expressions take twice as long.
_FIGURES: dict[str, tuple[list[str], list[str]]] = {
    "step": (["iteration {}/"], ["step:{} "]),
    "loss": (["| lm loss:{}|", "| lm_loss:{}|", "| loss:{}|"], ["loss:{} "]),
    "aux_loss": (["load_balancing_loss:{}|"], []),
    "grad_norm": (["grad norm:{}|"], ["grad_norm:{} "]),
    "lr": (["learning rate:{}|"], []),
    "printed_ms": (["per iteration (ms):{}|", "per iteration (ms):{}/"], []),  # Primus adds a running mean.
    "printed_s": (["per iteration (s):{}|"], []),
    "batch": (["global batch size:{}|"], []),
    "nan_steps": (["nan iterations:{}|"], []),
    "rate": ([], ["ps:{} "]),
    "mfu_pct": ([], ["mfu:{}%"]),
    "memory_gib": ([], ["memory:{}GiB"]),
    "memory_pct": ([], ["GiB({}%"]),
}
TABLE = f"""
    CREATE TABLE lines (position BIGINT, kind VARCHAR, time DOUBLE, rank INTEGER, detail VARCHAR,
                        has_milliseconds BOOLEAN, wall_s DOUBLE, tokens DOUBLE,
                        {", ".join(f"{name} DOUBLE" for name in _FIGURES)})"""

# A progress bar ends its lines in a carriage return. DuckDB takes only valid text, and no figure needs more than ASCII.
_PLAIN = bytes.maketrans(b"\r\0" + bytes(range(128, 256)), b"\n " + b"?" * 128)
_NO_BREAK_SPACE = "\xa0".encode()  # In a log that was copied from a web page.


def is_log(file: Path, most_mb: int | None = None) -> bool:
    for block in islice(TextFile(file, BLOCK_BYTES), most_mb):
        if block[:1024].decode(errors="replace").count("\ufffd") > 256:  # Weights, or other binary data.
            return False
        if any(re.search(sign.encode(), block) for sign in _SIGNS):
            return True
    return False


def read_lines(db: duckdb.DuckDBPyConnection, files: Sequence[Path]) -> None:
    """Fill the table `lines`, in the files' order."""
    import pyarrow as pa

    failures: list[Exception] = []  # DuckDB would wrap them in its own.

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for index, file in enumerate(files):
                yield from _batches(file, index << FILE_SHIFT)
        except (InputError, OSError) as error:
            failures.append(error)

    columns = pa.schema({"position": pa.int64(), "line": pa.string()})
    db.register("text", pa.RecordBatchReader.from_batches(columns, batches()))
    db.execute(f"INSERT INTO lines BY NAME {_parse()}")
    if failures:
        raise failures[0]


def _batches(file: Path, position: int) -> Iterator[pa.RecordBatch]:
    import numpy as np
    import pyarrow as pa

    def batch(text: bytes, ends: np.ndarray) -> pa.RecordBatch:
        offsets = pa.py_buffer(np.append(0, ends).astype(np.int32))
        lines = pa.StringArray.from_buffers(len(ends), offsets, pa.py_buffer(text))
        return pa.record_batch({"position": np.arange(position, position + len(ends)), "line": lines})

    rest = b""
    for block in TextFile(file, BLOCK_BYTES):
        is_plain = block.isascii() and b"\r" not in block and b"\0" not in block
        text = rest + (block if is_plain else block.replace(_NO_BREAK_SPACE, b" ").translate(_PLAIN))
        ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1
        yield batch(text, ends)
        position += len(ends)
        rest = text[ends[-1] if len(ends) else 0 :][-BLOCK_BYTES:]
    # A line without its end may have been cut in the middle of a number.
    if not re.search(f"{_MEGATRON}|{_TITAN}".encode(), rest) or re.search(rb"nan iterations.*\||mfu.*[%A]", rest):
        yield batch(rest, np.array([len(rest)]))


def _parse() -> str:
    def group(pattern: str) -> str:
        return f"regexp_extract(line, {literal(pattern)}, 1)"

    def between(form: str) -> str:
        before, after = map(literal, form.split("{}"))
        if form.endswith(" "):  # Spaces also pad the number, and commas group its digits.
            return f"try_cast(replace(split(ltrim(split(line, {before})[2]), ' ')[1], ',', '') AS DOUBLE)"
        return f"try_cast(split(split(line, {before})[2], {after})[1] AS DOUBLE)"

    def figure(forms: list[str]) -> str:
        return f"coalesce({', '.join([*map(between, forms), 'NULL'])})"

    def matches(pattern: str) -> str:
        return f"regexp_matches(line, {literal(pattern)})"

    kinds = " ".join(f"WHEN {matches(pattern)} THEN '{kind}'" for kind, pattern in EVENTS.items())
    details = " ".join(f"WHEN '{kind}' THEN {group(pattern)}" for kind, pattern in EVENTS.items())
    figures = ", ".join(
        f"CASE WHEN is_megatron THEN {figure(megatron)} WHEN is_titan THEN {figure(titan)} END AS {name}"
        for name, (megatron, titan) in _FIGURES.items()
    )
    stamps = [f"try_cast(replace({text}, ',', '.') AS TIMESTAMP)" for text in [*_OWN_STAMPS, *map(group, _STAMPS)]]
    stamps.append(f"try_strptime({group(_COMPACT_STAMP)}, '%Y%m%d %H:%M:%S')")
    ranks = ", ".join(f"try_cast({group(rank)} AS INTEGER)" for rank in _RANKS)
    return f"""
        SELECT position, kind, epoch(coalesce({", ".join(stamps)})) AS time, {figures},
               is_titan AND contains(line, ' - INFO - ') AS has_milliseconds,
               CASE WHEN kind <> 'step' THEN coalesce({ranks}) END AS rank,
               CASE WHEN kind <> 'step' THEN CASE kind {details} END END AS detail
        FROM (SELECT *, CASE WHEN is_megatron OR is_titan THEN 'step'
                             WHEN {matches(_ANY_EVENT)} THEN CASE {kinds} END END AS kind
              FROM (SELECT *, contains(line, '| elapsed time per iteration') AS is_megatron,
                           contains(line, 'GiB(') AND contains(line, 'mfu: ') AS is_titan FROM text))
        WHERE kind IS NOT NULL"""
