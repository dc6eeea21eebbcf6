"""Tell which other framework's routing dump a file is. `megatron`, `sglang` and `routed_experts` read them."""

import re
from pathlib import Path
from typing import Literal

from moescope.analysis.sources.readers.text import READ_ERRORS, open_unpacked

DumpKind = Literal["sglang", "router-trace", "tokens-per-expert", "megatron-job", "routed-experts"]
MEGATRON_JOB_FILE = "megatron.toml"  # Where a user states the sizes that Megatron's dumps leave out.

_RESPONSE_BYTES = 4 << 20  # A response's text comes before its routing.


def dump_kind(file: Path) -> DumpKind | None:
    if file.name == MEGATRON_JOB_FILE:
        return "megatron-job"
    try:
        with open_unpacked(file) as stream:
            head = start = stream.read(4096)
            if re.search(rb'"(choices|outputs|text|meta_info|routed_experts)"', start):
                head += stream.read(_RESPONSE_BYTES)
    except READ_ERRORS:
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
    return "routed-experts" if re.search(rb'"routed_experts"\s*:\s*["\[]', head) else None
