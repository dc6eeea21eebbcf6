"""Prove an operator as far as this machine allows: against its definition, under torch.compile, and for both GPUs.

Triton decides at import whether to interpret, so `check_operators` runs this module as a process for each part.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from moescope.checks.case import Case, Draw
from moescope.checks.operator_cases import FUSED, cases
from moescope.planning.errors import CannotAnswer
from moescope.trainer.operators import libraries

# The limit on ‖result − definition‖ / ‖definition‖: a few roundings to the inputs' dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
SHARED_MEMORY = 227 * 1024  # For one program, on H100 and B200 alike.
PARTS = ("reference", "kernel", "sm_90", "sm_100")
CPU = torch.device("cpu")


class CheckResult(NamedTuple):
    operator: str
    check: str
    case: str
    passed: bool
    detail: str


def check_operators(names: Sequence[str], parts: Sequence[str] = PARTS) -> list[CheckResult]:
    if find_spec("triton") is None:
        raise CannotAnswer("Triton is not installed, so no kernel can be checked. Run `pip install triton`, on Linux.")
    for name in names:
        cases(name, Draw(CPU, torch.float32))
    results = []
    for part in parts:
        interpret = part == "kernel" and not torch.cuda.is_available()
        done = subprocess.run(
            [sys.executable, "-m", __spec__.name, part, *names],
            env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
            capture_output=True,
            text=True,
        )
        results += [CheckResult(*json.loads(line)) for line in done.stdout.splitlines() if line.startswith('["')]
        if done.returncode:
            last = " ".join(done.stderr.splitlines()[-3:])
            results.append(CheckResult(", ".join(names), part, "", False, f"exit status {done.returncode}: {last}"))
    return results


def evaluate(function: Callable[..., Any], inputs: Sequence[Any]) -> list[Tensor]:
    """The function's results, then the gradients of a fixed, uneven sum of the first."""
    results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else list(results)
    if wanted := [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]:
        first = results[0]
        upstream = torch.arange(first.numel(), device=first.device).mul_(7).remainder_(11).sub_(4).div(4)
        results += torch.autograd.grad(first, wanted, upstream.view(first.shape).to(first.dtype))
    return results


def error(case: Case, operator: Callable[..., Any]) -> float:
    """The largest relative error among results and gradients. Any NaN, or a wrong shape, makes it infinite."""
    wide = [
        x.detach().float().requires_grad_(x.requires_grad) if isinstance(x, Tensor) and x.is_floating_point() else x
        for x in case.inputs
    ]
    errors = []
    for got, expected in zip(evaluate(operator, case.inputs), evaluate(case.definition, wide), strict=True):
        got, expected = got.detach().double(), expected.detach().double()
        distance = (got - expected).norm() if got.shape == expected.shape else torch.tensor(torch.inf)
        errors.append(float((distance / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf, torch.inf)))
    return max(errors)


def parity(name: str, check: str, draw: Draw, compiler: str | None = None) -> Iterator[CheckResult]:
    for case in cases(name, draw):
        if compiler and not case.inputs[0].requires_grad:
            return  # Such an operator has no autograd of its own, and runs inside another's custom op.
        operator = torch.compile(case.operator, fullgraph=True, backend=compiler) if compiler else case.operator
        worst, limit = error(case, operator), 0 if case.exact else max(case.tolerance, TOLERANCE[draw.dtype])
        label = f"{case.label}, {str(case.inputs[0].dtype).removeprefix('torch.')}"
        yield CheckResult(name, check, label, worst <= limit, f"error {worst:.1e}, limit {limit:.1e}")
        if compiler:
            return


def compile_for(name: str, target: str, draw: Draw) -> Iterator[CheckResult]:
    """Run the cases with each launch turned into a compilation, so the variants are those a GPU would get."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moescope.trainer.operators import grids  # noqa: F401  It must see that this is no interpreter, to offer all tiles.

    capability, run = int(target.removeprefix("sm_")), triton.JITFunction.run
    kernels: dict[Any, Any] = {}

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        kernels.setdefault(kernel.hash, (f"{kernel.name}: {case.label}", kernel))

    def compile_each_tile(tuner: Any, *args: Any, **options: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for tile in tuner.prune_configs(options):
            tuner.fn.run(*args, **options, **tile.all_kwargs())

    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(triton.runtime.Autotuner, "run", compile_each_tile),
        mock.patch.multiple(libraries, INTERPRETED=True, generation=lambda _: capability // 10),
    ):
        for case in cases(name, draw):
            evaluate(case.operator, case.inputs)
    if not kernels:
        yield CheckResult(name, target, "", False, "the operator launched no Triton kernel")
    for label, kernel in kernels.values():
        with tempfile.TemporaryDirectory() as folder:
            (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, spilled = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
        instruction, shared = "wgmma" if capability == 90 else "tcgen05.mma", kernel.metadata.shared
        multiplies, tensor_cores = "tt.dot" in kernel.asm["ttir"], instruction in kernel.asm["ptx"]
        detail = f"{registers} registers, {spilled} bytes spilt, {shared // 1024} KiB shared"
        detail += f", {instruction}" if tensor_cores else ", no tensor cores" if multiplies else ""
        yield CheckResult(
            name, target, label, not spilled and shared <= SHARED_MEMORY and tensor_cores == multiplies, detail
        )


def _run(part: str, name: str) -> Iterator[CheckResult]:
    match part:
        case "reference":
            for dtype in (torch.float32, torch.bfloat16):
                yield from parity(name, part, Draw(CPU, dtype))
            yield from parity(name, "torch.compile", Draw(CPU, torch.float32), "aot_eager")
        case "kernel" if name in FUSED and not libraries.INTERPRETED:
            yield from parity(name, "gpu, compiled", Draw(torch.device("cuda"), torch.bfloat16), "inductor")
        case _ if name in FUSED:
            return
        case "kernel" if libraries.INTERPRETED:
            # The interpreter's arithmetic on bf16 is wrong, so fp16 stands in for it.
            for dtype in (torch.float32, torch.float16):
                yield from parity(name, "interpreter", Draw(CPU, dtype))
        case "kernel":
            for dtype in (torch.float32, torch.bfloat16):
                yield from parity(name, "gpu", Draw(torch.device("cuda"), dtype))
        case _:
            yield from compile_for(name, part, Draw(CPU, torch.bfloat16, tokens=256))


def main(part: str, *names: str) -> None:
    for name in names:
        try:
            for result in _run(part, name):
                print(json.dumps(result), flush=True)
        except Exception as fault:
            print(
                json.dumps(CheckResult(name, part, "", False, f"{type(fault).__name__}: {str(fault)[-600:]}")),
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
