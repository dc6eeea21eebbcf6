"""Routing as Megatron, SGLang and vLLM dump it, and the rows in it that no router gave."""

import base64
import gzip
import io
import json
import lzma
import pickle
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import torch

from moescope.analysis.routing.batches import batch_imbalance
from moescope.analysis.routing.health import collapse
from moescope.analysis.routing.load import expert_load
from moescope.analysis.routing.traffic import traffic
from moescope.analysis.selection import Selection
from moescope.analysis.sources.readers.pickled import load_pickle, load_torch_archive
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from tests.routing_files import column, tokens, write_routing
from tests.support import SHARED, absent, moescope


def loads(path):
    """Each layer's assignments by expert, and the notes as one text."""
    report = expert_load(Source(path), by="expert")
    by_layer = {}
    for row in report.rows:
        by_layer.setdefault(row["layer"], []).append(row["assignments"])
    return by_layer, " ".join(report.notes)


def write_lines(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def random_choices(shape, experts, top_k, seed=0):
    return np.random.default_rng(seed).random((*shape, experts)).argsort(-1)[..., :top_k]


def test_sglangs_real_counts_equal_what_torch_reads():
    if not (file := SHARED / "counts" / "sglang.pt").exists():
        absent(f"{file} is not there")
    expected = torch.load(file, weights_only=True)["logical_count"]
    found, notes = loads(file.parent)
    assert found == {layer: expected[layer].tolist() for layer in range(3, 61)}
    assert "sglang_all_zero.pt, in which nothing was recorded" in notes
    assert "nothing was recorded" in moescope("experts", file.with_name("sglang_all_zero.pt"), status=3).stderr


def test_sglangs_buffered_passes_are_steps_and_its_unused_buffer_is_not(tmp_path):
    counts = torch.zeros(5, 2, 4, dtype=torch.int32)
    counts[0, 1], counts[1, 1] = torch.tensor([6, 0, 1, 1]), torch.tensor([1, 1, 6, 0])
    torch.save({"rank": 0, "logical_count": counts}, tmp_path / "recorder.pt")
    (row,) = batch_imbalance(Source(tmp_path), ep=2).rows
    assert (row["layer"], row["batches"], row["rank_imbalance"], row["step_max_vio"]) == (1, 2, 1.5, 2)
    assert column(expert_load(Source(tmp_path)), "tokens") == [None]


@pytest.mark.parametrize("per_token", [False, True])
def test_sglangs_slots_become_experts_and_tensor_parallel_ranks_count_once(tmp_path, per_token):
    slot_to_expert = torch.tensor([[0, 1, 2, 0], [0, 1, 2, 0]])
    for rank, slots in enumerate([[[3, 1], [2, 0]], [[3, 1], [2, 0]], [[1, 2], [1, 3]]]):
        ids = torch.full((2, 2, 8), -1, dtype=torch.int32)
        ids[1, :, :2] = torch.tensor(slots)
        counts = torch.stack([torch.zeros(4, dtype=torch.int64), torch.tensor(slots).flatten().bincount(minlength=4)])
        record = {"forward_pass_id": 7, "rank": rank, "gatherer_key": "primary", "global_physical_count": counts}
        if per_token:
            record |= {"topk_ids_of_layer": ids, "input_ids": [5, 6], "positions": [0, 1], "extend_seq_lens": [2]}
        torch.save({"records": [record], "last_physical_to_logical_map": slot_to_expert}, tmp_path / f"r_{rank}.pt")
    assert loads(tmp_path)[0] == {1: [3, 3, 2]}
    assert column(expert_load(Source(tmp_path), Selection(rank=2), "expert"), "assignments") == [1, 2, 1]


class Planted:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_no_code_runs_from_a_pickle_or_an_archive(tmp_path):
    (tmp_path / "plain").write_bytes(pickle.dumps({"entries": [Planted()]}))
    with pytest.raises(InputError, match="runs no code"):
        load_pickle(tmp_path / "plain")
    torch.save({"logical_count": Planted()}, tmp_path / "recorder.pt")
    with pytest.raises(InputError, match=r"recorder\.pt .* runs no code"):
        loads(tmp_path / "recorder.pt")


def test_views_are_rebuilt_and_a_short_storage_is_refused(tmp_path):
    view = torch.arange(24).reshape(4, 6).T[1:, ::2]
    torch.save({"logical_count": view}, tmp_path / "a.pt")
    assert load_torch_archive(tmp_path / "a.pt")["logical_count"].tolist() == view.tolist()
    with zipfile.ZipFile(tmp_path / "a.pt") as whole, zipfile.ZipFile(tmp_path / "b.pt", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[:96] if name.endswith("data/0") else whole.read(name))
    with pytest.raises(InputError, match=r"b\.pt cannot be read"):
        loads(tmp_path / "b.pt")


def call(rank, layer, ids, step=0, **more):
    head = {"step": step, "stage": "pre_dispatch", "block": "decoder", "layer": layer, "rank": rank}
    return head | {"num_tokens": len(ids), "topk": 2} | more | {"top_indices": ids}


def test_a_router_trace_counts_recomputed_calls_once_and_survives_a_cut_line(tmp_path):
    first, second = [[0, 1], [0, 2]], [[0, 3], [1, 2]]
    calls = [call(0, 0, ids, logit_shape=[2, 6]) for ids in (first, first, second, second)]
    write_lines(file := tmp_path / "router_trace_rank0.jsonl", [*calls, call(0, 0, first, block="mtp", mtp_idx=0)])
    file.write_text(file.read_text() + json.dumps(call(0, 0, first, step=1))[:-9])
    found, notes = loads(file)
    assert found == {0: [3, 2, 2, 1, 0, 0], 1: [2, 1, 1, 0, 0, 0]}
    assert "2 router calls" in notes and "cut short" in notes
    batches = Source(file).query("dispatch", "SELECT DISTINCT step, microbatch FROM dispatch ORDER BY ALL")
    assert batches.to_pydict() == {"step": [1, 1], "microbatch": [0, 1]}


def test_a_collapsed_routers_identical_calls_are_not_taken_for_recomputation(tmp_path):
    write_lines(tmp_path / "router_trace_rank0.jsonl", [call(0, 0, [[0, 1], [0, 1]])] * 2)
    assert loads(tmp_path)[0] == {0: [4, 4]}


def test_layers_of_different_pipeline_stages_are_not_pooled(tmp_path):
    for rank in range(4):
        layers = [1] if rank < 2 else [0, 1]  # The first layer of all is dense.
        write_lines(tmp_path / f"router_trace_rank{rank}.jsonl", [call(rank, n, [[rank // 2, 2]]) for n in layers])
    found, notes = loads(tmp_path)
    assert found == {1: [2, 0, 2], 2: [0, 2, 2], 3: [0, 2, 2]} and "read as 2 stages" in notes
    (tmp_path / "megatron.toml").write_text("pp = 4\nnum_experts = 4\n")
    found, notes = loads(tmp_path)
    assert list(found) == [1, 3, 4, 5, 6, 7] and found[7] == [0, 1, 1, 0] and "read as" not in notes


def test_under_expert_tensor_parallelism_neighbouring_ranks_hold_the_same_experts(tmp_path):
    """Ranks 0 and 1 hold experts 0 and 1, and ranks 2 and 3 the others. Each rank's token takes its own two."""
    for rank, ids in enumerate([[0, 1], [0, 1], [2, 3], [2, 3]]):
        write_lines(tmp_path / f"router_trace_rank{rank}.jsonl", [call(rank, 0, [ids])])
    (tmp_path / "megatron.toml").write_text("pp = 1\nep = 2\nexpert_tp = 2\n")
    assert column(traffic(Source(tmp_path)), "assignments") == [4, 0, 0, 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{broken}", "line 2 cannot be read"),
        (json.dumps(call(0, 0, [[0, 1], [2]])), "line 2 cannot be read"),
        (json.dumps(call(0, 0, [[0, 40000]])), "line 2 has the expert id 40000"),
        (json.dumps({"top_indices": [[0, 1]]}), "it has no 'step'"),
    ],
)
def test_a_damaged_line_is_refused_by_its_number(tmp_path, line, message):
    (tmp_path / "trace.jsonl").write_text(f"{json.dumps(call(0, 0, [[0, 1]]))}\n{line}\n")
    with pytest.raises(InputError, match=message):
        loads(tmp_path)


def test_tokens_per_expert_logs_join_the_ranks_local_experts(tmp_path):
    logs = tmp_path / "tokens_per_expert"
    for rank in range(4):
        twice = [[rank, 10], [rank, 10], [1, 20], [1, 20]]  # Two microbatches, each recomputed.
        write_lines(logs / f"rank{rank}.jsonl", [{"iter": 100, "block": "decoder", "layer": 2, "tpe": twice}])
    found, notes = loads(tmp_path)
    assert found == {2: [1, 30, 2, 30, 3, 30, 4, 30]} and "one expert-parallel group of 8 experts" in notes
    (logs / "megatron.toml").write_text("num_experts = 4")
    assert loads(tmp_path)[0] == {2: [4, 60, 6, 60]}
    (logs / "rank2.jsonl").unlink()
    found, notes = loads(tmp_path)
    assert found == {2: [1, 30, 2, 30]} and "Left out 1 line " in notes
    with pytest.raises(CannotAnswer, match="every rank's file"):
        loads(logs / "rank1.jsonl")
    (logs / "megatron.toml").write_text("experts = 4")
    with pytest.raises(InputError, match=r"megatron\.toml .* unknown field `experts`.* num_experts"):
        loads(tmp_path)


@pytest.mark.parametrize(("dtype", "experts"), [("uint8", 16), ("uint8", 256), ("uint16", 300), ("int32", 16)])
def test_vllms_arrays_leave_out_dense_layers_and_unfilled_rows(tmp_path, dtype, experts):
    ids = random_choices((600, 3), experts, 4)
    expected = {layer: np.bincount(ids[:-2, layer].ravel(), minlength=experts).tolist() for layer in (1, 2)}
    ids[:, 0], ids[-1], ids[-2, :, 2:] = 0, -1, -1
    np.save(tmp_path / "first.npy", ids[:300].astype(dtype))
    np.save(packed := io.BytesIO(), ids[300:].astype(dtype))
    choice = {"text": "word " * 2000, "routed_experts": base64.b64encode(packed.getvalue()).decode()}
    (tmp_path / "response.json").write_text(json.dumps({"choices": [choice]}))
    found, notes = loads(tmp_path)
    assert {layer: found[layer] for layer in (1, 2)} == expected and 0 not in found
    assert "no router can give" in notes


@pytest.mark.parametrize("wrong", [[2, 2], [0, 255], [65535, 1], [-1, -1]])
@pytest.mark.parametrize("top_k", [2, 9])
def test_a_row_that_no_router_gives_counts_in_no_table(tmp_path, wrong, top_k):
    source = Source(write_routing(tmp_path / "r.parquet", tokens([0, 1], wrong, [1, 3]), experts=10, top_k=top_k))
    report = expert_load(source)
    assert (report.rows[0]["tokens"], report.rows[0]["assignments"]) == (2, 4)
    assert "Left out 1 row " in report.notes[0] and "row 1 " in report.notes[0]
    assert source.query("routing", "SELECT position FROM routing")["position"].to_pylist() == [0, 2]
    assert source.query("dispatch", "SELECT sum(assignments) FROM dispatch")[0][0].as_py() == 4


def test_a_wrapped_minus_one_does_not_raise_an_npzs_number_of_experts(tmp_path):
    np.savez(tmp_path / "routing.npz", expert_ids=np.array([[[0, 1], [0, 0], [2, -1], [3, 1]]]).astype(np.uint8))
    assert loads(tmp_path)[0] == {0: [1, 2, 0, 1]}


def sglang_response(ids, prompt_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(ids) + 1 - prompt_tokens}
    return {"text": "x", "meta_info": counts | {"routed_experts": base64.b64encode(ids.astype("<i4")).decode()}}


@pytest.mark.parametrize(("layers", "experts", "k"), [(4, 16, 2), (6, 8, 1), (48, 128, 8), (27, 64, 6), (4, 256, 4)])
def test_the_shape_of_sglangs_bare_routed_experts_is_worked_out(tmp_path, layers, experts, k):
    ids = np.ascontiguousarray(random_choices((300, layers), experts, k))
    ids[:, 0] = 0
    write_lines(tmp_path / "replies.jsonl", [sglang_response(ids[:199], 150), sglang_response(ids[199:], 30)])
    expected = {layer: np.bincount(ids[:, layer].ravel(), minlength=experts).tolist() for layer in range(1, layers)}
    assert loads(tmp_path)[0] == expected
    prompts = Source(tmp_path).query("routing", "SELECT DISTINCT sample, prompt_tokens FROM routing ORDER BY 1")
    assert prompts["prompt_tokens"].to_pylist() == [150, 30]


@pytest.mark.parametrize("form", ["choices", "lists"])
def test_several_choices_under_one_usage_and_plain_lists_keep_their_shape(tmp_path, form):
    random = np.random.default_rng(0)
    routed = [random.random((9 + new, 6, 64)).argsort()[..., :4].astype("<i4") for new in (21, 30, 17)]
    packed = [ids.tolist() if form == "lists" else base64.b64encode(ids.tobytes()).decode() for ids in routed]
    usage = {"prompt_tokens": 10, "completion_tokens": 68}
    (tmp_path / "r.json").write_text(json.dumps({"choices": [{"routed_experts": p} for p in packed], "usage": usage}))
    sql = "SELECT expert_ids FROM routing ORDER BY sample, position, layer"
    read = Source(tmp_path / "r.json").query("routing", sql)[0].to_pylist()
    assert read == np.concatenate(routed).reshape(-1, 4).tolist()


def test_bare_routed_experts_of_unknown_shape_are_refused(tmp_path):
    response = sglang_response(random_choices((2, 2), 256, 8), 2)
    write_lines(tmp_path / "short.json", [response])
    with pytest.raises(CannotAnswer, match="too few tokens"):
        loads(tmp_path / "short.json")
    write_lines(tmp_path / "bare.json", [{"routed_experts": response["meta_info"]["routed_experts"]}])
    with pytest.raises(InputError, match=r"bare\.json.*prompt_tokens"):
        loads(tmp_path / "bare.json")


@pytest.mark.parametrize("tp", [1, 2, 8])
def test_sglangs_totals_under_plain_tensor_parallelism_count_each_token_once(tmp_path, tp):
    counts = np.random.default_rng(0).integers(0, 500, (3, 2, 16))
    torch.save({"rank": 0, "logical_count": torch.tensor(counts * tp)}, tmp_path / "recorder.pt")
    found, notes = loads(tmp_path)
    assert found == dict(enumerate(counts.sum(0).tolist())) and (f"sums {tp} ranks" in notes) == (tp > 1)


@pytest.mark.parametrize("multiple", [16, 32, 256])
def test_megatrons_counts_padded_for_fp8_are_work_and_not_balance(tmp_path, multiple):
    true = np.random.default_rng(0).integers(0, 4 * multiple, (200, 8))
    padded = -(-true // multiple) * multiple
    write_lines(tmp_path / "rank0.jsonl", [{"iter": 1, "block": "decoder", "layer": 0, "tpe": padded.tolist()}])
    found, notes = loads(tmp_path)
    assert found[0] == pytest.approx(true.sum(0), rel=0.04) and f"padded to multiples of {multiple}" in notes
    assert sum(column(batch_imbalance(Source(tmp_path), by="batch", top=0), "assignments")) == padded.sum()
    write_lines(tmp_path / "rank0.jsonl", [{"iter": 1, "layer": 0, "tpe": np.minimum(padded, multiple).tolist()}])
    with pytest.raises(CannotAnswer, match="do not show the load"):
        loads(tmp_path)


def write_steps(folder, *steps):
    for step, ids in enumerate(steps, 1):
        np.savez(folder / f"step-{step}.npz", expert_ids=ids, num_experts=16)
    return Source(folder)


def test_filler_among_varied_tokens_counts_in_no_table_and_is_not_called_a_collapse(tmp_path):
    ids = random_choices((2, 2000), 16, 2)
    is_real = np.ones(2000, bool)
    is_real[103:1900] = is_real[1950:1957] = False  # The short stretch is known by the long one.
    ids[:, ~is_real] = [0, 1]
    source = write_steps(tmp_path, ids)
    found, notes = loads(tmp_path)
    assert found == {layer: np.bincount(ids[layer, is_real].ravel(), minlength=16).tolist() for layer in (0, 1)}
    assert "1,804 tokens" in notes and "position 103" in notes and "left out as filler" in notes
    assert source.query("dispatch", "SELECT sum(assignments) FROM dispatch")[0][0].as_py() == int(is_real.sum()) * 4
    assert column(collapse(source), "collapsed") == [False, False]
    assert "router_collapse" not in moescope("diagnose", tmp_path).stdout


def test_a_real_collapse_is_still_called_one(tmp_path):
    healthy = random_choices((2, 200), 16, 2)
    one_layer, both = healthy.copy(), np.tile([3, 7], (2, 200, 1))
    one_layer[1] = [3, 7]
    report = collapse(write_steps(tmp_path, healthy, one_layer, one_layer, one_layer))
    assert column(report, "collapsed") == [False, True] and "filler" not in " ".join(report.notes)
    report = collapse(write_steps(tmp_path, healthy, both, both, both))
    assert column(report, "collapsed") == [True, True] and "filler or a collapse" in report.notes[1]


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress, lambda raw: pa.compress(raw, "zstd", asbytes=True)])
def test_a_dump_may_be_compressed_under_any_name_and_one_that_is_cut_short_is_named(tmp_path, pack):
    calls = [call(0, 0, ids.tolist(), step=step) for step, ids in enumerate(random_choices((400, 50), 8, 2))]
    packed = pack("".join(json.dumps(line) + "\n" for line in calls).encode())
    (file := tmp_path / "router_trace_rank0").write_bytes(packed)
    (row,) = expert_load(Source(file)).rows
    assert (row["tokens"], row["assignments"]) == (400 * 50, 400 * 50 * 2)
    file.write_bytes(packed[:-20])
    with pytest.raises(InputError, match="router_trace_rank0 cannot be read"):
        expert_load(Source(file))
