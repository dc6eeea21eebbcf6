"""The public captures against answers from an independent script, and against nsys's own reports."""

import csv
import io
import json
import re
import shutil
import subprocess
from collections import Counter

import pyarrow.parquet as pq
import pytest

from moescope.analysis.sources.derived.classes import UNCLASSIFIED, kernel_class
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.critical_path import critical_path
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.ranges import UNATTRIBUTED, range_times
from moescope.analysis.timeline.roofline import roofline
from moescope.analysis.timeline.stages import stage_times
from moescope.planning.errors import CannotAnswer
from tests.support import moescope, program

DEEPSEEK = "kineto/h800_deepseek_dualpipe.json.gz"
ON_GPU = [
    DEEPSEEK,
    *(f"kineto/{name}.json.gz" for name in ("a100_nccl", "b200_eager", "cuda_graph_decode", "h100_qwen_shapes")),
    *("kineto/mi250_train.json.gz", "kineto/old_categories.json.gz", "kineto/two_ranks"),
    *(f"nsight/h100_{name}.sqlite" for name in ("2gpu", "before", "after")),
]


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "traces/expected.json").read_text())


@pytest.mark.parametrize("name", ON_GPU)
def test_the_totals_of_ranges_are_the_sums_of_the_labelled_ones(shared, name):
    source = Source(shared / "traces" / name)
    totals = "SELECT name, instances, cpu_ns, kernels, gpu_ns FROM range_totals WHERE name IS NOT NULL"
    sums = "SELECT name, count(*), sum(end_ns - start_ns), sum(kernels), sum(gpu_ns) FROM ranges GROUP BY name"
    assert (
        source.query(
            ["range_totals", "ranges"], f"({totals} EXCEPT {sums}) UNION ALL ({sums} EXCEPT {totals})"
        ).num_rows
        == 0
    )


@pytest.mark.parametrize("name", ON_GPU)
def test_kernels_and_breakdown_are_the_expected_ones(shared, expected, name):
    source, wanted = Source(shared / "traces" / name), expected[name]
    kernels = heavy_kernels(source, top=0).rows
    assert len(kernels) == wanted["distinct_kernels"]
    assert sum(row["instances"] for row in kernels) == wanted["kernel_instances"]
    assert wanted["top_kernels"]
    for row, top in zip(kernels[: len(wanted["top_kernels"])], wanted["top_kernels"], strict=True):
        assert {key: row[key] for key in top} == pytest.approx(top, abs=1e-7)

    ranks = breakdown(source).rows
    for row, rank in zip(ranks, wanted["breakdown"], strict=True):
        assert {key: row[key] for key in rank} == pytest.approx(rank, abs=1e-7)
        assert row["idle_unknown_ms"] >= 0

    by_class = {row["class"]: row for row in heavy_kernels(source, top=0, by="class").rows}
    assert sum(row["instances"] for row in by_class.values()) == wanted["kernel_instances"]
    assert by_class.get(UNCLASSIFIED, {"share_pct": 0})["share_pct"] < 1


def test_a_capture_of_a_cpu_ranks_operators_and_has_no_breakdown(shared):
    source = Source(shared / "traces/kineto/cpu_only.json.gz")
    assert "not GPU kernels" in heavy_kernels(source).notes[0]
    with pytest.raises(CannotAnswer, match="no GPU kernels"):
        breakdown(source)


def test_deepseeks_ranges_and_stages_include_what_autograd_launched(shared, expected):
    source = Source(shared / "traces" / DEEPSEEK)
    ranges = {row["range_name"]: row for row in range_times(source, top=0).rows}
    stages = {(row["stage"], row["phase"]): row for row in stage_times(source).rows}
    for wanted in expected[DEEPSEEK]["ranges"]:
        assert {key: ranges[wanted["range_name"]][key] for key in wanted} == pytest.approx(wanted, abs=1e-7)
        stage, phase = wanted["range_name"].replace("attn", "attention").rstrip(")").lower().split("(")
        assert stages[stage, phase]["time_ms"] == pytest.approx(wanted["gpu_time_ms"])
    assert min(row["hidden_pct"] for (stage, _), row in stages.items() if stage in ("dispatch", "combine")) > 90
    assert heavy_kernels(source, by="class").rows[0]["class"] == "communication"
    assert round(heavy_kernels(source, by="class").rows[0]["share_pct"]) == 46


def test_the_critical_path_is_launches_where_the_gpu_idles_and_kernels_where_it_is_busy(shared):
    def shares(name):
        return {
            row["kind"]: row["share_pct"] for row in critical_path(Source(shared / "traces" / name), by="kind").rows
        }

    assert shares("kineto/b200_eager.json.gz")["launch"] > 86  # Its GPU is idle for 86% of the span.
    assert shares(DEEPSEEK)["launch"] < 10  # Its host spins in dispatch, waiting for the GPU, which is 99.6% busy.
    assert shares("nsight/h100_2gpu.sqlite")["copy"] > 90


def test_the_roofline_of_a_real_gemm_is_its_flops_over_its_time(shared):
    row = roofline(Source(shared / "traces/kineto/h100_qwen_shapes.json.gz")).rows[0]
    assert (row["name"], row["shapes"], row["instances"]) == ("aten::mm", "[[8944,1024],[1024,2816]]", 48)
    assert row["tflop_s"] == pytest.approx(48 * 2 * 8944 * 1024 * 2816 / row["time_ms"] / 1e9)
    assert row["bound"] == "compute" and 50 < row["compute_pct"] < 100


def test_ranges_agree_with_nsys(shared, tmp_path):
    copy = shutil.copy(shared / "traces/nsight/h100_before.sqlite", tmp_path)  # nsys writes into what it reads.
    command = [program("nsys"), "stats", "-q", "-r", "nvtx_kern_sum", "-f", "csv", copy]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    kernels, times = Counter(), Counter()
    for row in csv.DictReader(io.StringIO(printed[printed.index("NVTX Range") :])):
        if row["NVTX Range"]:
            name = re.sub(r", (seq|op_id) = .*", "", row["NVTX Range"]).split(":", 1)[1]  # After the domain.
            kernels[name] += int(row["Kern Inst"])
            times[name] += int(row["Total Time (ns)"])
    rows = [
        row for row in range_times(Source(copy), top=0).rows if row["kernels"] and row["range_name"] != UNATTRIBUTED
    ]
    assert len(kernels) > 20
    assert {row["range_name"]: row["kernels"] for row in rows} == kernels
    assert {row["range_name"]: round(row["gpu_time_ms"] * 1e6) for row in rows} == times


def test_the_captured_environment_reaches_no_cache_or_output(shared, tmp_path, monkeypatch):
    capture = shared / "traces/nsight/h100_after.sqlite"
    assert b"EXAMPLE_SECRET" in capture.read_bytes()
    monkeypatch.setenv("MOESCOPE_CACHE", str(tmp_path))
    columns = moescope("sql", capture)  # Converts every table.
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert sum(file.suffix == ".parquet" for file in files) > 10
    for file in files:
        held = str(pq.read_table(file).to_pydict()) if file.suffix == ".parquet" else file.read_text()
        assert "EXAMPLE_SECRET" not in held + columns.stdout + columns.stderr


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("void dpsk::ep::internode::cached_notify<false>(int, int)", "communication"),
        ("void deep_ep::intranode::dispatch<8, 768>(int4*, float*)", "communication"),
        ("void deep_ep::layout::get_dispatch_layout<256, 32, 8>(long const*)", "router"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)", "communication"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)", "communication"),
        ("rccl_main_kernel(ncclDevComm*)", "communication"),
        ("void fused_gemm<128>(AllReduceParams)", "gemm"),
        ("void cutlass::device_kernel<dpsk::grouped_gemm::cuda::m_grouped_fp8_ptp128c::GemmKernel>(P)", "grouped_gemm"),
        ("_matmul_ogs_NNT_bf16xbf16xmxfp4_16x128x256x1_swiglu", "grouped_gemm"),
        ("nvjet_tst_192x192_64x4_2x1_v_bz_coopB_bias_TNN", "gemm"),
        ("void cutlass::device_kernel<flash::FlashAttnBwd<flash::CollectiveMainloopBwd<2>>>(Params)", "attention"),
        ("void cuda::expand_to_fused_with_scales_impl(int4 const*)", "permute"),
        ("void cuda::per_token_cast_to_fp8_with_channels<__nv_bfloat16, 128>(void*)", "quantise"),
        ("void fbgemm_gpu::(anonymous namespace)::_compute_FP8_quantize_cuda_kernel<float>(float*)", "quantise"),
        ("void layer_norm::ln_fwd_kernel<layer_norm::Kernel_traits<__nv_bfloat16>>(FwdParams)", "norm"),
        ("void at::native::(anonymous namespace)::multi_tensor_apply_kernel<TensorListMetadata<4>>(int)", "optimizer"),
        ("void at::native::vectorized_elementwise_kernel<4, at::native::CUDAFunctor_add<float>>(int)", "elementwise"),
        ("void at::native::unrolled_elementwise_kernel<at::native::direct_copy_kernel_cuda(It&)>(int)", "copy"),
        ("my_own_kernel(float*)", UNCLASSIFIED),
    ],
)
def test_a_kernel_is_classed_by_its_own_name(name, wanted):
    assert kernel_class(name) == wanted
