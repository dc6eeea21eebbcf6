"""Operators' costs against counts worked by hand."""

import pytest

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.roofline import roofline
from moescope.planning.errors import CannotAnswer
from tests.analysis.traces import GEMM, Process, write

HEADS = [8192, 16, 64]  # Packed tokens, heads and width.
PAIR = 2 * 16 * (64 + 64)  # The FLOPs of one query with one key.


def priced(folder, operator, dims, scalars=(), us=1000, kernel=GEMM):
    types = ["c10::BFloat16" if len(shape) > 1 else "int" for shape in dims]
    shapes = {"Input Dims": dims, "Input type": types, "Concrete Inputs": list(scalars)}
    job = Process().operator(operator, 0, 10, **shapes).kernel(kernel, 20, 20 + us, launch=5)
    return roofline(Source(write(folder, "kineto", job)))


@pytest.mark.parametrize(
    ("operator", "dims", "scalars", "flops"),
    [
        (
            "aten::_flash_attention_forward", [HEADS] * 3 + [[5], [5]], [""] * 5 + ["2048", "2048", "0.", "True"],
            4 * 2048**2 / 2 * PAIR,
        ),
        (
            "flash_attn::_flash_attn_varlen_backward", [HEADS] * 5 + [[16, 8192]] + [HEADS] * 3 + [[3], [3]],
            [""] * 11 + ["4096", "4096", "0.", "0.1", "False", "-1", "-1"], 2.5 * 2 * 4096**2 * PAIR,
        ),
        (
            "flash_attn::_flash_attn_forward", [[1, *HEADS]] * 3, ["", "", "", "0.", "0.1", "True", "127", "0"],
            sum(min(query + 1, 128) for query in range(8192)) * PAIR,
        ),
        ("FusedAttnFunc", [[], [3], [3], *[[4096, 2, 16, 64]] * 3], [], 2 * 4096**2 / 2 * PAIR),
        ("_GroupedLinear", [[4000, 512], [], *[[768, 512]] * 8], [], 2 * 4000 * 512 * 768),
        ("_GroupedLinear", [[4000, 512], [8, 512, 768], [8]], [], 2 * 4000 * 512 * 768),
        ("_Linear", [[768, 512], [2000, 2, 512], [768]], [], 2 * 4000 * 512 * 768),
        ("_Linear", [[768, 512], [4000, 512]], [], 2 * 4000 * 512 * 768),
        ("_LayerNormLinear", [[4000, 512], [512], [], [768, 512]], [], 2 * 4000 * 512 * 768),
        ("aten::_grouped_mm", [[4000, 512], [8, 512, 768], [8]], [], 2 * 4000 * 512 * 768),
    ],
)  # fmt: skip
def test_an_operator_has_the_flops_of_its_definition(tmp_path, operator, dims, scalars, flops):
    (row,) = priced(tmp_path, operator, dims, scalars).rows
    assert row["tflop_s"] * 1e9 == pytest.approx(flops, rel=0.01) and row["peak_tflop_s"] == 989.5


def test_an_operator_that_quantises_inside_is_held_against_the_fp8_peak(tmp_path):
    (row,) = priced(tmp_path, "_Linear", [[768, 512], [4000, 512]], kernel="sm90_xmma_gemm_e4m3bf16").rows
    assert (row["precision"], row["peak_tflop_s"]) == ("fp8", 1979)


def test_a_row_past_the_peak_says_so_and_names_no_bound(tmp_path):
    report = priced(tmp_path, "aten::_grouped_mm", [[40_000, 512], [8, 512, 768], [8]], us=5)
    assert (report.rows[0]["over_peak"], report.rows[0]["bound"]) == (True, None)
    assert any("pass the peak" in note for note in report.notes)


def test_shapes_of_unknown_operators_are_not_asked_for_again(tmp_path):
    with pytest.raises(CannotAnswer, match="no cost is known for its operators, such as MyOp"):
        priced(tmp_path, "MyOp", [[4, 4]])


def test_the_shared_cases_are_priced(shared):
    (row,) = roofline(Source(shared / "cases/packed_attention.json.gz")).rows
    assert (round(row["tflop_s"]), row["bound"]) == (550, "compute")
    rows = roofline(Source(shared / "cases/transformer_engine_operators.json.gz")).rows
    assert {row["name"]: round(row["tflop_s"]) for row in rows} == {"_GroupedLinear": 515, "FusedAttnFunc": 344}
