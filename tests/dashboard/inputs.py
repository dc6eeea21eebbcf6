"""What the dashboard's tests share."""

import itertools
import json

import pytest

from moescope.analysis.sources.catalog import catalog
from tests.analysis.live.support import make_run, write_rows
from tests.analysis.traces import GEMM, Process
from tests.support import SHARED

MARKUP = "<img src=x onerror=window.hit=1><b>k</b>&lt;"
SCRIPT = "</script><script>window.hit=1</script>"
MARKDOWN = "![a](x.png) [b](y) `c` | **d** @e :red[f] $g$"
FORMULA = "=SUM(A1:A9)"
WIDE_SLOW_RANK = 41  # Of 64.
KINDS = ("work/run", "h800_deepseek_dualpipe.json.gz", "h100_after.sqlite", "law.parquet")
PAGES = ("overview", "replay", "training", "kernels", "timeline", "pipeline", "experts", "memory", "compare", "sql")


def shared_sources(always):
    """As a test's parameters. Only those that are named run in `make test`."""
    patterns = ("traces/*/*", "jobs/*/", "retimed/*/", "captures/*", "hangs/*/", "counts/*.pt", "routing/*/*.parquet")
    found = [source for pattern in patterns for source in SHARED.glob(pattern)]
    found += [case for case in SHARED.glob("cases/*") if not (case / "config.json").exists()]
    found = [source for source in found if source.suffix != ".md" and source.parent.name != "licences"]
    # As the dashboard lists them: a folder of one file is that file, and one of several captures is each of those.
    listed = [path for source in found for path in catalog([source]).values()]
    found = [path for path in listed if path.parent not in listed]
    assert not found or set(always) <= {source.name for source in found}
    return [
        pytest.param(
            source,
            id=source.relative_to(SHARED).as_posix(),
            marks=() if source.name in always else pytest.mark.exhaustive,
        )
        for source in sorted(found)
    ]


def operator_trace(file):
    """24 calls of 12 operators, each shorter than the one before, and last and shortest a copy."""
    names = ("add", "sub", "mul", "div", "neg", "exp", "pow", "sqrt", "silu", "gelu", "relu", "tanh")
    calls = [(name, size) for size in (2000, 1000) for name in names] + [("copy_", 1000)]
    process = Process(rank=0, world_size=1)
    for index, (name, size) in enumerate(calls):
        start, inputs = 1000 * index, {"Input Dims": [[size, 1000]], "Input type": ["float"]}
        process.operator(f"aten::{name}", start, start + 20, **inputs)
        process.kernel(f"{name}_kernel", start + 30, start + 330 - 10 * index, launch=start + 10)
    file.write_text(json.dumps(process.document()))
    return file


def add_readings(run):
    """The slow rank's GPU runs at half its clock."""
    for rank in range(64):
        clock = {"sm_clock_mhz": 990, "temperature_c": 88} if rank == WIDE_SLOW_RANK else {}
        reading = {"rank": rank, "sm_clock_mhz": 1980, "temperature_c": 61} | clock
        write_rows(run, "machine", [reading | {"step": step} for step in range(1, 20)], rank)


def rl_run(folder):
    """Four sequences of 8 tokens of prompt and 8 of response. In layer 1, training routes 2 of a response otherwise."""
    run = make_run(folder, ranks=1, status="finished", routing={"num_layers": 2, "num_experts": 8, "top_k": 1})
    for table in ("rollout", "routing"):
        rows = [
            {"step": 1, "layer": layer, "sample": sample, "position": position, "digest": 100 + sample}
            | {"prompt_tokens": 8, "weights": [1.0]}
            | {"expert_ids": [(sample + position + (table == "routing" and layer == 1 and position >= 14)) % 8]}
            for layer, sample, position in itertools.product(range(2), range(4), range(16))
        ]
        write_rows(run, table, rows)
    return run


def marked_up_trace(file):
    """Its device, its kernels and their range are named in markup. The first kernel is the heaviest."""
    process = Process(rank=0, world_size=1).range(MARKUP, 0, 900)
    for index, name in enumerate([MARKUP, SCRIPT, MARKDOWN, FORMULA, GEMM]):
        process.kernel(name, 100 + 150 * index, 240 + 130 * index, launch=10 + index)
    file.write_text(json.dumps(process.document(gpu=MARKUP)))
    return file
