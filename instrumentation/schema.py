"""The run folder's format: `run.json`, and a folder of Parquet parts for each table. Free of torch.

A part holds consecutive steps, and is named for the first and for the rank that wrote it. A rank's newest part is
replaced by longer ones, and then sealed. Parts are put in place by a rename, and no row is in two of them.
"""

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from moescope.instrumentation.redaction import without_secrets

if TYPE_CHECKING:
    import numpy as np
    import pyarrow as pa

FORMAT = 2  # The run folder's version. Version 1 had fewer tables, columns and keys.
ROUTING_FORMAT = 1  # A routing file's version. Such a file can also be read by itself.
ROUTING_KEY = b"moescope"  # In a routing file's Parquet metadata.
STEPS_KEY = b"moescope_steps"  # In that of a part with several ranks' samples: each one's steps, and all their rows.

RUN_FILE = "run.json"
PROFILES = "profiles"
CHECKPOINTS = "checkpoints"
SNAPSHOTS = "snapshots"
SUPERSEDED = "superseded"  # A folder for each job whose steps were trained again, laid out as the run is.
BLOCKS = "load_blocks"  # A file for each long part of `load`, with its sums over steps 1-100, 101-200, ...
BLOCK_STEPS = 100
LOCK_FILE = ".lock"
LOCK_WAIT_S = 2  # A reader takes the lock for a moment, and the last job's ranks may still be closing.
TRIGGER_ROUTING = "trigger-routing"
TRIGGER_PROFILE = "trigger-profile"
MAX_RUN_FILE_BYTES = 256 << 20  # Each resume under a new placement adds well under 1 MB.
MAX_EXPERTS = 32767  # Ids are stored in 16 bits.
# While a run doubles its length, its ranks together take about this many samples at most.
SAMPLES_PER_DOUBLING = 1 << 15
MIN_DIGEST_TOKENS = 8  # A shorter sequence could be found from its digest by trying them all.

# The parts of a rank's step, which add up to its wall clock. `rank_steps` has a column of seconds for each.
STEP_PARTS = ("data", "compute", "comm", "optimizer", "checkpoint", "eval", "rollout", "untimed")

_TOKEN_COLUMNS = {
    "step": "INTEGER", "layer": "SMALLINT", "sample": "BIGINT", "position": "INTEGER", "expert_ids": "SMALLINT[]",
    "weights": "FLOAT[]", "rank": "INTEGER", "ep_group": "INTEGER", "microbatch": "INTEGER", "token_id": "INTEGER",
    "domain": "VARCHAR", "digest": "BIGINT", "prefix_digest": "BIGINT", "prompt_tokens": "INTEGER", "margin": "FLOAT",
}  # fmt: skip

# Types go by DuckDB's names, so that analysis can use them without loading pyarrow. docs/formats.md defines each.
TABLES: dict[str, dict[str, str]] = {
    "metrics": {
        "step": "INTEGER", "loss": "DOUBLE", "aux_loss": "DOUBLE", "grad_norm": "DOUBLE", "lr": "DOUBLE",
        "step_time_s": "DOUBLE", "tokens_per_s": "DOUBLE", "wall_s": "DOUBLE", "time": "DOUBLE",
        "checkpoint_s": "DOUBLE", "eval_s": "DOUBLE", "rollout_s": "DOUBLE",
    },
    "rank_steps": {
        "step": "INTEGER", "rank": "INTEGER", "end_ns": "BIGINT", "wall_s": "DOUBLE",
        **{f"{part}_s": "FLOAT" for part in STEP_PARTS},
        "gc_s": "FLOAT", "cpu_wait_s": "FLOAT", "tokens": "BIGINT", "padding_tokens": "BIGINT",
        "allocated_bytes": "BIGINT", "peak_bytes": "BIGINT", "rss_bytes": "BIGINT", "peak_rss_bytes": "BIGINT",
    },
    "load": {
        "step": "INTEGER", "layer": "SMALLINT", "expert": "SMALLINT", "assignments": "BIGINT", "tokens": "BIGINT",
        "padding": "BIGINT", "padding_tokens": "BIGINT",
    },
    "dispatch": {
        "step": "INTEGER", "microbatch": "INTEGER", "layer": "SMALLINT", "ep_group": "INTEGER", "rank": "INTEGER",
        "expert": "SMALLINT", "assignments": "INTEGER", "tokens": "INTEGER", "padding": "INTEGER",
        "padding_tokens": "INTEGER",
    },
    "copies": {
        "step": "INTEGER", "microbatch": "INTEGER", "layer": "SMALLINT", "ep_group": "INTEGER", "rank": "INTEGER",
        "expert": "SMALLINT", "assignments": "INTEGER",
    },
    "timing": {
        "step": "INTEGER", "microbatch": "INTEGER", "layer": "SMALLINT", "rank": "INTEGER", "stage": "VARCHAR",
        "phase": "VARCHAR", "start_ns": "BIGINT", "end_ns": "BIGINT", "blocked_ns": "BIGINT",
    },
    "routing": _TOKEN_COLUMNS,
    "padding_routing": _TOKEN_COLUMNS,
    "rollout": _TOKEN_COLUMNS,
    "faults": {
        "step": "INTEGER", "rank": "INTEGER", "layer": "SMALLINT", "kind": "VARCHAR", "stage": "VARCHAR",
        "tokens": "BIGINT", "of_tokens": "BIGINT",
    },
    "machine": {
        "step": "INTEGER", "rank": "INTEGER", "time": "DOUBLE", "sm_clock_mhz": "INTEGER",
        "max_sm_clock_mhz": "INTEGER", "memory_clock_mhz": "INTEGER", "power_w": "FLOAT", "power_limit_w": "FLOAT",
        "temperature_c": "SMALLINT", "throttle": "VARCHAR", "corrected_errors": "BIGINT",
        "uncorrected_errors": "BIGINT", "cpu_wait_pct": "FLOAT", "host_cpu_pct": "FLOAT",
    },
    "memory": {
        "step": "INTEGER", "rank": "INTEGER", "microbatch": "INTEGER", "layer": "SMALLINT", "stage": "VARCHAR",
        "phase": "VARCHAR", "end_ns": "BIGINT", "allocated_bytes": "BIGINT", "peak_bytes": "BIGINT",
        "reserved_bytes": "BIGINT",
    },
    "memory_holders": {
        "step": "INTEGER", "rank": "INTEGER", "holder": "VARCHAR", "tensors": "BIGINT", "bytes": "BIGINT",
    },
}  # fmt: skip

# What `live/` held when a job was over: a row for each rank of each job but the newest.
ENDINGS = "endings"
ENDINGS_COLUMNS = {
    "job": "INTEGER", "rank": "INTEGER", "time": "DOUBLE", "step": "INTEGER", "layer": "SMALLINT", "stage": "VARCHAR",
    "ended": "VARCHAR", "error": "VARCHAR", "stacks": "VARCHAR", "heartbeat": "VARCHAR", "flight_recorder": "VARCHAR",
}  # fmt: skip


class RecordingError(ValueError):
    """A run cannot be recorded, captured or opened as asked. The command line exits with status 2."""


@cache
def arrow_schema(table: str) -> "pa.Schema":
    import pyarrow as pa

    types = {
        "SMALLINT": pa.int16(),
        "INTEGER": pa.int32(),
        "BIGINT": pa.int64(),
        "FLOAT": pa.float32(),
        "DOUBLE": pa.float64(),
        "VARCHAR": pa.string(),
        "SMALLINT[]": pa.list_(pa.int16()),
        "FLOAT[]": pa.list_(pa.float32()),
    }
    columns = ENDINGS_COLUMNS if table == ENDINGS else TABLES[table]
    return pa.schema({column: types[kind] for column, kind in columns.items()})


def from_columns(table: str, columns: Iterable[Any]) -> "pa.Table":
    """Rows of one of TABLES, from its first columns in order. The rest are null."""
    import pyarrow as pa

    schema = arrow_schema(table)
    arrays = [pa.array(column, kind) for column, kind in zip(columns, schema.types, strict=False)]
    arrays += [pa.nulls(len(arrays[0]), kind) for kind in schema.types[len(arrays) :]]
    return pa.Table.from_arrays(arrays, schema=schema)


def routing_metadata(num_experts: int, top_k: int) -> dict[bytes, str]:
    return {ROUTING_KEY: json.dumps({"format": ROUTING_FORMAT, "num_experts": num_experts, "top_k": top_k})}


def sequence_digest(token_ids: "np.ndarray") -> int | None:
    """Equal for equal sequences, in any run. At 40 bits it is too short to tell a long text from its many guesses."""
    if len(token_ids) < MIN_DIGEST_TOKENS:
        return None
    return int.from_bytes(hashlib.blake2b(token_ids.astype("<i4").tobytes(), digest_size=5).digest())


def sample_interval(step: int, every: int, ranks: int) -> int:
    """`every`, until a long and wide run has so many samples that the interval doubles with the run's length."""
    doublings = (step // (every * max(SAMPLES_PER_DOUBLING // ranks, 1))).bit_length()
    return every << max(doublings - 1, 0)


def superseded_folder(run: Path, job: int) -> Path:
    return run / SUPERSEDED / f"job{job:05d}"


def part_name(first_step: int, rank: int) -> str:
    return f"step{first_step:08d}-rank{rank:05d}.parquet"


def part_origin(part: Path) -> tuple[int, int] | None:
    """The first step and the rank that a part's name states."""
    match = re.fullmatch(r"step(\d+)-rank(\d+)\.parquet", part.name)
    return (int(match[1]), int(match[2])) if match else None


def parts(run: Path, table: str) -> list[Path]:
    """A table's parts, by first step and then rank. A name that starts with a dot is a write in progress."""
    return sorted((run / table).glob("[!._]*.parquet"))


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Give a hidden path to write to, and rename it to `path` once all of it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.unlink(missing_ok=True)
        yield draft
        with open(draft, "rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file()


def read_run(run: Path) -> dict[str, Any]:
    path = run / RUN_FILE
    try:
        if path.stat().st_size > MAX_RUN_FILE_BYTES:
            raise ValueError(f"it is over {MAX_RUN_FILE_BYTES >> 20} MB")
        info = json.loads(path.read_bytes())
    except OSError as error:
        raise RecordingError(f"{path}: {error.strerror}. Name a folder that a run was recorded in.") from None
    except (ValueError, RecursionError) as error:
        raise RecordingError(f"{path} cannot be read: {error}. Copy it again from where the run was made.") from None
    if not isinstance(info, dict) or "format" not in info:
        raise RecordingError(f"{path} has no format number, so moescope did not write it. Name a moescope run.")
    if info["format"] not in range(1, FORMAT + 1):
        raise RecordingError(
            f"{path} has format {info['format']!r}, and this moescope reads 1 to {FORMAT}. Upgrade it."
        )
    return info


def write_run(run: Path, info: dict[str, Any]) -> None:
    with whole_file(run / RUN_FILE) as draft:
        draft.write_text(json.dumps(without_secrets({"format": FORMAT} | info), indent=2) + "\n")


def require_path(run: str | Path) -> None:
    """`Path` would make a local folder named `s3:` of a URL. Only its scheme is quoted, as it may hold a key."""
    if scheme := re.match(r"([a-zA-Z][a-zA-Z0-9+.-]+):/", str(run)):
        raise RecordingError(
            f"{scheme[1]}://... is a URL, and a run is written to a local or mounted folder. "
            "Name one, and copy it afterwards."
        )


def require_unused(run: Path) -> None:
    """Refuse a folder that already holds a run. A launcher calls this before it starts any rank."""
    require_path(run)
    if run.exists() and not run.is_dir():
        raise RecordingError(f"{run} is a file. Name a new folder for the run.")
    if is_run(run) or any(parts(run, table) for table in TABLES):
        raise RecordingError(f"{run} already holds a run, and a run is never overwritten. Resume it, or name another.")


def take_lock(run: Path, file: IO[bytes], exclusive: bool) -> None:
    """Lock the run's open lock file. The system releases it when the process ends, however it ends."""
    import fcntl

    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            return fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise RecordingError(
                    f"{run} is being written by another job. Stop that job, or name another run."
                ) from None
            time.sleep(0.05)
        except OSError as error:  # Some network file systems are mounted without locks.
            if exclusive:
                warn(f"{run} cannot be locked ({error.strerror}), so nothing keeps a second job out of it.")
            return None


@contextmanager
def locked(run: Path) -> Iterator[None]:
    with open(run / LOCK_FILE, "a+b") as file:
        take_lock(run, file, exclusive=True)
        yield


def require_idle(run: Path) -> None:
    """Refuse a run that a living job is writing."""
    if (run / LOCK_FILE).exists():
        with locked(run):
            pass


def warn(message: str) -> None:
    """Not `warnings.warn`, which a job's filters could hide or turn into an error that stops training."""
    logging.getLogger("moescope").warning("warning: %s", message)
