"""Checks of the kernels that need a process started with TRITON_INTERPRET=1."""

import tempfile
from unittest import mock

import torch

from moescope.checks import operators as check
from moescope.checks.operator_cases import Draw
from moescope.trainer.operators import fp8_kernel, permute_kernel
from tests.trainer.operators.test_attention import ring_matches_whole


def offsets_pass_2_to_the_31():
    """The tensor is a sparse file, so only the rows that are touched take memory."""
    rows, width = 2**21 + 2, 1024
    with tempfile.NamedTemporaryFile() as file:
        x = torch.from_file(file.name, shared=True, size=rows * width, dtype=torch.float16).view(rows, width)
        x[-1] = 7
        assert permute_kernel.scatter(x, torch.tensor([rows - 1]), 1).eq(7).all()
        assert permute_kernel.gather(x, torch.tensor([[rows - 1, -1]])).eq(7).all()
        far_apart = x[1 :: 2**20]
        assert fp8_kernel.quantise(far_apart, 1, True).scales[2].eq(2**-6).all()


def a_fault_in_a_kernel_fails_the_check():
    scatter = permute_kernel.scatter  # The gather's backward.
    with mock.patch.object(permute_kernel, "scatter", lambda *args: scatter(*args).flip(-1)):
        assert not next(check.parity("permute", "interpreter", Draw(check.CPU, torch.float32))).passed


def main():
    ring_matches_whole(window=9, masked=True)
    offsets_pass_2_to_the_31()
    a_fault_in_a_kernel_fails_the_check()
