"""Every operator against its definition: the reference, the kernel in Triton's interpreter, and both GPU builds."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from moescope.checks import operator_cases as cases
from moescope.checks import operators as check
from moescope.checks.operator_cases import FUSED, OPERATORS, Draw
from moescope.planning.errors import InputError
from tests.support import ROOT, absent


@pytest.fixture(autouse=True, scope="module")
def triton():
    if find_spec("triton") is None:
        absent("Triton is not installed")


def failures(findings):
    return [finding for finding in findings if not finding.passed]


@pytest.mark.parametrize("part", ["reference", "kernel"])
def test_results_and_gradients_match_the_definition(part):
    findings = check.check_operators(OPERATORS, [part])
    assert {finding.operator for finding in findings} >= set(OPERATORS) - set(FUSED if part == "kernel" else ())
    assert failures(findings) == []


@pytest.mark.parametrize(("target", "instruction"), [("sm_90", "wgmma"), ("sm_100", "tcgen05.mma")])
def test_every_kernel_compiles_without_spills_and_products_use_tensor_cores(target, instruction):
    findings = check.check_operators(OPERATORS, [target])
    assert failures(findings) == []
    details = {finding.case.split(":")[0]: finding.detail for finding in findings}
    sources = "".join(path.read_text() for path in (ROOT / "trainer/operators").glob("*_kernel.py"))
    written = re.findall(r"@triton\.jit.*\ndef (\w+)", sources)
    assert set(details) == {name for name in written if not name.startswith("_")}
    for product in ("fp8_gemm", "fp8_weight_grad", "attention_forward", "attention_backward_keys"):
        assert instruction in details[product]


def run_python(code, interpret):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_in_the_interpreter_ring_blocks_are_right_offsets_pass_2_to_the_31_and_a_planted_fault_fails():
    run_python("from tests.trainer.operators.interpreted import main; main()", interpret=True)


def compile_ragged_cases(dtype):
    for name in OPERATORS[len(FUSED) :]:
        details = [finding.detail for finding in check.compile_for(name, "sm_90", Draw(check.CPU, dtype))]
        if (name, dtype) == ("grouped-gemm", torch.float32):  # In fp32 it is a loop of PyTorch's matmuls.
            assert details == ["the operator launched no Triton kernel"]
        else:
            assert details and all("registers" in detail for detail in details), f"{name}: {details}"


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_variants_for_ragged_sizes_compile_too(dtype):
    """Triton specialises on sizes of 1 and on multiples of 16, so these are other programs. They may spill."""
    run_python(f"from tests.trainer.operators.test_kernels import *; compile_ragged_cases({dtype})", interpret=False)


@pytest.mark.parametrize(
    "broken",
    [
        lambda x: cases.swiglu(x) * 1.001,
        lambda x: cases.swiglu(x.detach()) + 0 * x[..., : x.shape[-1] // 2],
        lambda x: cases.swiglu(x) * torch.nan,
        lambda x: cases.swiglu(x)[None],
    ],
    ids=["value", "gradient", "nan", "shape"],
)
def test_the_check_sees_a_wrong_operator(broken):
    case = next(cases.cases("swiglu", Draw(check.CPU, torch.float32)))
    assert check.error(case, case.operator) < check.TOLERANCE[torch.float32] < check.error(case, broken)


def test_an_unknown_operator_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"gelu is not an operator.*rms-norm"):
        check.check_operators(["gelu"])
