"""Each operator at a released model's widths: its error against the plain definition, and the time of both.

Times are of forward and backward together, in bf16, the median of several calls. One line of JSON per case.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moescope.checks.operator_cases import FUSED, OPERATORS, Draw, cases
from moescope.checks.operators import TOLERANCE, error


def milliseconds(function: Callable[..., Any], inputs: Sequence[Any], repeats: int) -> float:
    wanted = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    wait, seconds = torch.get_device_module(inputs[0].device).synchronize, []
    calls = 10 if inputs[0].is_cuda else 1  # In a row, so that the host's launches hide behind the GPU's work.
    for _ in range(1 + repeats):  # The first compiles and tunes.
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            results = function(*inputs)
            if wanted:
                first = results if isinstance(results, Tensor) else results[0]
                torch.autograd.grad(first, wanted, first.detach())
        wait()
        seconds.append((time.perf_counter() - start) / calls)
    return round(1e3 * statistics.median(seconds[1:]), 3)


def main() -> None:
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=OPERATORS, metavar="OPERATOR")
    draw = Draw(torch.device("cuda" if cuda else "cpu"), torch.bfloat16, tokens=4096 if cuda else 256)
    for name in parser.parse_args().names:
        for case in cases(name, draw):
            operator = case.operator
            if name in FUSED:
                operator = torch.compile(
                    operator, fullgraph=True, dynamic=False, backend="inductor" if cuda else "aot_eager"
                )
            worst, repeats = error(case, operator), 3 if cuda else 1
            row = {
                "operator": name,
                "case": case.label,
                "device": torch.cuda.get_device_name() if cuda else "CPU (references)",
                "error": float(f"{worst:.1e}"),
                "passed": worst <= max(case.tolerance, TOLERANCE[draw.dtype]),
                "time_ms": milliseconds(operator, case.inputs, repeats),
                "definition_ms": milliseconds(case.definition, case.inputs, repeats),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
