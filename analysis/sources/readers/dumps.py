"""Tell which other framework's routing dump a file is. Reading one needs numpy, so it is left to `convert`."""

import gzip
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Literal, cast

DumpKind = Literal["sglang", "router-trace", "tokens-per-expert", "megatron-job", "routed-experts"]
MEGATRON_JOB_FILE = "megatron.toml"  # Where a user states the sizes that Megatron's dumps leave out.
ROWS_FILE, ABOUT_FILE = "rows.parquet", "about.json"  # What a conversion leaves in its folder.

_RESPONSE_BYTES = 4 << 20  # A response's text comes before its routing.


def dump_kind(file: Path) -> DumpKind | None:
    if file.name == MEGATRON_JOB_FILE:
        return "megatron-job"
    try:
        with open_dump(file) as stream:
            head = start = stream.read(4096)
            if re.search(rb'"(choices|outputs|text|routed_experts)"', start):
                head += stream.read(_RESPONSE_BYTES)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return None
    if head.startswith(b"PK\x03\x04"):
        is_recording = re.search(rb"logical_count|forward_pass_id|last_physical_to_logical_map", start)
        return "sglang" if b"/data.pkl" in start and is_recording else None
    if head.startswith(b"\x93NUMPY"):
        return "routed-experts" if re.search(rb"'descr': '.[iu]\d'.*'shape': \(\d+, \d+, \d+\)", start) else None
    if not re.match(rb"(\xef\xbb\xbf)?\s*[{\[]", start):
        return None
    if re.search(rb'"top_indices"\s*:', start):
        return "router-trace"
    if re.search(rb'"tpe"\s*:\s*\[', start):
        return "tokens-per-expert"
    if re.search(rb'"logical_count"\s*:\s*\[', start):
        return "sglang"
    # The string is the base64 of a .npy file's first bytes.
    return "routed-experts" if b'"k05VTVBZ' in head and b'"routed_experts"' in head else None


def open_dump(file: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file)) if file.suffix == ".gz" else file.open("rb")


def convert(kind: DumpKind, files: Sequence[Path], job_file: Path | None, folder: Path) -> None:
    """Write all the files of one kind as one table, since a rank's file has no meaning without the others."""
    from moescope.analysis.sources.readers import megatron, sglang, vllm
    from moescope.analysis.sources.readers.dump_writer import DumpWriter

    folder.mkdir()
    with DumpWriter(folder / ROWS_FILE) as writer:
        match kind:
            case "sglang":
                sglang.read_recordings(files, writer)
            case "router-trace":
                megatron.read_router_traces(files, job_file, writer)
            case "tokens-per-expert":
                megatron.read_tokens_per_expert(files, job_file, writer)
            case "routed-experts":
                vllm.read_routed_experts(files, writer)
    (folder / ABOUT_FILE).write_text(json.dumps(writer.about()))
