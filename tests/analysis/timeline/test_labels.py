"""Other frameworks' captures read as stages: from their labels, or from the order of their kernels."""

import gzip
import json

import pytest

from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.stages import stage_times
from moescope.planning.errors import InputError
from tests.analysis.traces import ALL_REDUCE, FORMATS, GEMM, SEND_RECV, Process, write
from tests.support import ask

FLASH, FLASH_BACKWARD = "void flash::flash_fwd_kernel<128>()", "void flash::flash_bwd_kernel<128>()"
NORM, TOP_K, SWIGLU, GROUPED = "rms_norm_kernel", "topk_gating_kernel", "swiglu_kernel", "m_grouped_gemm_bf16"
DISPATCH, COMBINE = "void deep_ep::elastic::dispatch_impl<4>()", "void deep_ep::elastic::combine_impl<4>()"
LAYER = "megatron.core.transformer.transformer_layer"


@pytest.fixture(params=FORMATS)
def source(request, tmp_path):
    return lambda *processes: Source(write(tmp_path / "trace", request.param, *processes))


def labels(source, columns="stage, phase, layer"):
    rows = source.query("kernels", f"SELECT {columns} FROM kernels ORDER BY start_ns").to_pylist()
    return [tuple(row.values()) for row in rows]


def in_order(*launches):
    """Each launch is a kernel's name, or (name, thread, names of ranges around it, outermost first)."""
    job = Process()
    for index, launch in enumerate(launches):
        name, thread, *ranges = (launch, 0) if isinstance(launch, str) else launch
        at = 100 * index
        for depth, label in enumerate(ranges):
            job.range(label, at + depth, at + 50 - depth, thread)
        job.kernel(name, at + 60, at + 90, launch=at + 20, thread=thread)
    return job


@pytest.mark.parametrize(
    ("ranges", "wanted"),
    [
        (["layer_2f-layer_5b", "pre_dispatch_computation forward"], ("attention", "f", 2, None)),
        (["layer_2f-layer_5b", "moe_combine backward"], ("combine", "b", 5, None)),
        (["layer_5b", "mlp wgrad", "nvte_multi_tensor_gemm"], ("mlp", "w", 5, None)),
        ([f"{LAYER}._forward_attention.self_attention", "nvte_cublas_gemm"], ("attention", "f", None, None)),
        ([f"{LAYER}._run_mlp.mlp"], ("mlp", "f", None, None)),
        (["megatron.core.pipeline_parallel.p2p_communication.send_forward_recv_backward"], ("pipeline", *[None] * 3)),
        (["_GroupedLinear_wgrad"], ("mlp", "w", None, None)),
        (["PP:3I7", "nvte_unpermute"], ("dispatch", "b", None, 7)),
        (["PP:(0F4;7B2)OVERLAP_F_B", "mlp backward"], ("mlp", "b", None, 2)),
        (["Forward 6", "FSDP::all_gather (layers.9) [pg=4]"], ("gather_params", "f", 9, 6)),
        (["iteration_3_ga_step_1", "4: DeepseekV3Block", "mlp: MoE", "gate: Gate"], ("attention", "f", 4, 1)),
        (["4: Block", "shared_experts: MLP", "up_proj: Linear"], ("shared_experts", "f", 4, None)),
        (["step[DECODE bs=8]", "combine_a"], ("combine", "f", None, None)),
        (["{'Module': 'model.layers.7.self_attn.o_proj', 'Inputs': [[8, 64]]}"], ("attention", "f", 7, None)),
        (["Forward", "Qwen3MoeForCausalLM.model.layers.11.mlp.experts"], ("mlp", "f", 11, None)),
        (["DistributedDataParallel.forward", "core"], (None, None, None, None)),
    ],
)
def test_each_frameworks_labels_give_stage_phase_layer_and_microbatch(tmp_path, ranges, wanted):
    made = Source(write(tmp_path, "kineto", in_order(("some_kernel", 0, *ranges))))
    assert labels(made, "stage, phase, layer, microbatch, inferred") == [(*wanted, False)]


@pytest.mark.parametrize("name", ["nvte_multi_tensor_gemm", "FSDP::pre_backward (layers.2)", "## Call CompiledFxGraph"])
def test_a_librarys_range_on_autograds_thread_erases_nothing(source, name):
    job = in_order((GEMM, 1, name)).range("layer=3 stage=combine phase=b", -10, 90)
    assert labels(source(job)) == [("combine", "b", 3)]


def test_backward_has_the_labels_of_the_forward_operator_with_its_sequence_number(source):
    job = in_order((GEMM, 0, "M.layers.0.self_attn"), (GEMM, 0, "M.layers.1.mlp.experts"), *[(GEMM, 1)] * 3)
    for index, (name, sequence) in enumerate(
        [("aten::mm", 40), ("aten::mm", 41), ("MmBackward0", 41), ("MmBackward0", 40), ("MmBackward0", 7)]
    ):
        job.operator(name, 100 * index + 10, 100 * index + 30, int(index > 1), **{"Sequence number": sequence})
    job.operator("aten::detach", 211, 212, 1, **{"Sequence number": 40})  # Autograd's thread counts for itself.
    assert labels(source(job))[2:] == [("mlp", "b", 1), ("attention", "b", 0), (None, "b", None)]


def test_fsdps_ranges_give_global_layers_to_what_runs_between_them(source):
    job = in_order(
        ("before", 0),
        ("copy_in", 0, "FSDP::pre_forward (layers.12)"),
        ("a", 0, "FSDP::post_forward (layers.12.moe.experts)"),
        ("b", 0),
        ("free", 0, "FSDP::post_forward (layers.12)"),
        ("head", 0),
    )
    assert labels(source(job), "layer") == [(None,), (12,), (12,), (12,), (None,), (None,)]


def layer(going=SEND_RECV, returning=SEND_RECV, experts=GROUPED):
    """A layer's kernels forward, each with its stage."""
    attention = [(name, "attention") for name in (NORM, GEMM, FLASH, GEMM, NORM, GEMM, TOP_K)]
    return [*attention, (going, "dispatch"), *[(n, "mlp") for n in (experts, SWIGLU, experts)], (returning, "combine")]


@pytest.mark.parametrize(
    ("going", "returning", "experts", "autograd_thread"),
    [(SEND_RECV, SEND_RECV, GROUPED, 1), (DISPATCH, COMBINE, GEMM, 1), (SEND_RECV, SEND_RECV, GEMM, 0)],
)
def test_without_labels_stages_phases_and_layers_are_inferred(tmp_path, going, returning, experts, autograd_thread):
    forward = [(name, stage, "f", number) for number in range(3) for name, stage in layer(going, returning, experts)]
    swapped = {going: returning, returning: going, FLASH: FLASH_BACKWARD, TOP_K: "scatter_kernel"}
    backward = [(swapped.get(name, name), stage, "b", number) for name, stage, _, number in reversed(forward)]
    head = [("mystery", None, None, None), ("cross_entropy_kernel", "head", None, None)]
    wanted = 2 * [*forward, *head, *backward, ("fused_adam_kernel", "optimizer", None, None)]
    job = in_order(*((name, autograd_thread if phase == "b" else 0) for name, _, phase, _ in wanted))
    made = Source(write(tmp_path, "kineto", job))
    assert labels(made, "name, stage, phase, layer") == wanted
    assert any("inferred" in note for note in stage_times(made).notes)


def test_megatrons_moe_block_is_parted_into_its_exchanges_and_experts(source):
    block = f"{LAYER}._run_mlp.mlp"
    job = in_order(
        (FLASH, 0, f"{LAYER}._forward_attention.self_attention"),
        (SEND_RECV, 0, block),
        (GEMM, 0, block, "nvte_multi_tensor_gemm"),
        (SEND_RECV, 0, block),
    )
    assert labels(source(job)) == [(stage, "f", 0) for stage in ("attention", "dispatch", "mlp", "combine")]


def test_what_cannot_be_told_stays_unknown(tmp_path):
    """Sequence parallelism has all-to-alls and GEMMs, and no experts. Gradients are reduced beside the layers."""
    job = in_order(*2 * [NORM, GEMM, SEND_RECV, GEMM, SEND_RECV, FLASH, SEND_RECV, GEMM, NORM, GEMM, SWIGLU, GEMM])
    job.kernel(ALL_REDUCE, 9000, 9010, launch=725, stream=20)
    found = labels(Source(write(tmp_path, "kineto", job)), "stage")
    assert set(found) == {("attention",), ("dense_mlp",), (None,)} and found[-1] == (None,)


def test_deepseeks_stages_are_found_without_its_annotations(shared, tmp_path):
    labelled = shared / "traces/kineto/h800_deepseek_dualpipe.json.gz"
    events = json.loads(gzip.decompress(labelled.read_bytes()))["traceEvents"]
    (tmp_path / "bare.json").write_text(json.dumps([e for e in events if e.get("cat") != "user_annotation"]))
    stated, inferred = (
        labels(Source(path), "stage, phase, end_ns - start_ns") for path in (labelled, tmp_path / "bare.json")
    )
    pairs, total = list(zip(stated, inferred, strict=True)), sum(ns for _, _, ns in stated)
    assert sum(ours[2] for ours, theirs in pairs if ours[0] == theirs[0]) > 0.85 * total
    wrong_way = [ours[2] for ours, theirs in pairs if theirs[1] and (ours[1] == "f") != (theirs[1] == "f")]
    assert sum(wrong_way) < 0.02 * total


def test_an_eager_inference_step_shows_its_36_layers(shared):
    rows = stage_times(Source(shared / "traces/kineto/b200_eager.json.gz")).rows
    for stage in ("attention", "mlp"):
        assert [row["layer"] for row in rows if row["stage"] == stage] == list(range(36))


NAMES = r"""
[ranges]
'block(?P<layer>\d+)/ffn' = { stage = "mlp", phase = "b" }
[kernels]
'acme_' = "communication"
"""


def test_a_users_names_are_read_and_a_change_to_them_shows(tmp_path):
    folder = write(tmp_path / "trace", "kineto", in_order(("acme_swap", 0, "block4/ffn")))
    assert "100% of kernel time is unclassified" in " ".join(heavy_kernels(Source(folder)).notes)
    for stage in ("mlp", "combine"):
        (folder / "moescope-names.toml").write_text(NAMES.replace("mlp", stage))
        assert labels(Source(folder), "stage, phase, layer, class") == [(stage, "b", 4, "communication")]
    assert "unclassified" not in " ".join(heavy_kernels(Source(folder)).notes)
    (tmp_path / "other.toml").write_text(NAMES.replace("mlp", "dispatch"))
    assert ask("kernels", folder, "--by", "stage", "--names", tmp_path / "other.toml")["rows"][0]["stage"] == "dispatch"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[ranges]", "[range]", "not one of its tables"),
        ("[ranges]", "[ranges", "not TOML"),
        ("<layer>", "<block>", "names a group `block`"),
        (r"\d+)", r"\d+", "no regular expression"),
        ('"b"', '"backward"', "has the phase"),
        ('"communication"', '"comm"', "no class of kernels"),
    ],
)
def test_a_mistake_in_the_names_is_explained(tmp_path, old, new, cause):
    folder = write(tmp_path, "kineto", in_order(GEMM))
    (folder / "moescope-names.toml").write_text(NAMES.replace(old, new))
    with pytest.raises(InputError, match=f"moescope-names.toml: .*{cause}"):
        heavy_kernels(Source(folder))


def test_small_processes_that_are_attributed_together_lend_each_other_nothing(source):
    """They have the same correlation ids and times, and differ in what they label."""
    labelled = Process(100, 0, 0).range("step=7", 0, 90).range("layer=2 stage=mlp phase=f", 10, 20)
    labelled.call("cudaStreamSynchronize", 1, 2).kernel(GEMM, 30, 40, launch=15).kernel(GROUPED, 60, 70, launch=50)
    profiled = Process(200, 1, 1).range("ProfilerStep#3", 0, 90).operator("FSDP::pre_forward (layers.5)", 3, 4)
    profiled.kernel(GEMM, 30, 40, launch=15).kernel(GROUPED, 60, 70, launch=50)
    bare = Process(300, 2, 2).kernel(GEMM, 30, 40, launch=15).kernel(GEMM, 60, 70)
    columns = "rank, step, layer, sync_end_ns IS NOT NULL, launch IS NOT NULL, name = $grouped AND stage IS NOT NULL"
    found = source(labelled, profiled, bare).query(
        "kernels", f"SELECT {columns} FROM kernels ORDER BY rank, start_ns", grouped=GROUPED
    )
    assert [tuple(row.values()) for row in found.to_pylist()] == [
        (0, 7, 2, True, True, False),
        (0, 7, None, True, True, False),  # Its job labels every stage, so none is inferred.
        (1, 3, 5, False, True, False),
        (1, 3, 5, False, True, True),
        (2, None, None, False, True, False),
        (2, None, None, False, False, False),
    ]
