"""What the dashboard's tests share."""

import json

from tests.analysis.traces import GEMM, Process

MARKUP = "<img src=x onerror=window.hit=1><b>k</b>&lt;"
SCRIPT = "</script><script>window.hit=1</script>"
MARKDOWN = "![a](x.png) [b](y) `c` | **d** @e :red[f] $g$"
FORMULA = "=SUM(A1:A9)"
WIDE_SLOW_RANK = 41  # Of 64.
KINDS = ("work/run", "h800_deepseek_dualpipe.json.gz", "h100_after.sqlite", "law.parquet")
PAGES = ("overview", "replay", "training", "kernels", "timeline", "pipeline", "experts", "memory", "compare", "sql")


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


def marked_up_trace(file):
    """Its device, its kernels and their range are named in markup. The first kernel is the heaviest."""
    process = Process(rank=0, world_size=1).range(MARKUP, 0, 900)
    for index, name in enumerate([MARKUP, SCRIPT, MARKDOWN, FORMULA, GEMM]):
        process.kernel(name, 100 + 150 * index, 240 + 130 * index, launch=10 + index)
    file.write_text(json.dumps(process.document(gpu=MARKUP)))
    return file
