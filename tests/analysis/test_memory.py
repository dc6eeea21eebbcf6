import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from moescope.analysis.prediction.estimate import rank_estimates
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.training.memory import memory
from moescope.instrumentation import schema
from moescope.planning.config import from_dict
from moescope.planning.errors import CannotAnswer
from tests.support import ask, moescope
from tests.trainer.jobs import train

WIDE = "train.micro_batch=8 train.global_batch=32"  # Here activations hold most of the peak, and elsewhere weights.
FEW_EXPERTS = "model.num_layers=3 model.num_experts=2 model.top_k=1 model.expert_width=1024"  # They hold most of it.
MESHES = [
    ("tiny-qwen3", "train.global_batch=2"),
    ("tiny-deepseek-v2", f"{WIDE} parallel.ep=2 train.recompute=mlp"),
    ("tiny-gpt-oss", f"{WIDE} parallel.pp=2"),
    ("tiny-dense", "train.global_batch=3 parallel.dp=3 optimizer.name=muon"),
    ("tiny-qwen3", "train.global_batch=2 parallel.cp=2 parallel.ep=2 train.precision=bf16"),
    ("tiny-mixtral", f"train.global_batch=4 parallel.dp=4 train.precision=bf16 {FEW_EXPERTS}"),
]
MORE_MESHES = [
    ("tiny-qwen3.5", WIDE),
    ("tiny-qwen3.5", f"{WIDE} parallel.cp=2"),
    ("tiny-deepseek-v3", f"{WIDE} parallel.cp=2"),
    ("tiny-mixtral", f"{WIDE} parallel.ep=2"),
    ("tiny-qwen3", "parallel.ep=4"),
    ("tiny-mixtral", f"train.global_batch=6 parallel.dp=3 parallel.ep=2 {FEW_EXPERTS}"),
    ("tiny-mixtral", f"train.global_batch=2 parallel.ep=2 train.precision=bf16 {FEW_EXPERTS}"),
    ("tiny-qwen3", "train.global_batch=12 parallel.pp=2 parallel.ep=2"),
    ("tiny-qwen3", f"{WIDE} train.recompute=full"),
    ("tiny-qwen3", f"{WIDE} parallel.pp=2 parallel.schedule=1f1b train.recompute=attention"),
    ("tiny-qwen3", f"{WIDE} parallel.cp=2"),
    ("tiny-qwen3", "train.global_batch=2 train.precision=fp8"),
    ("tiny-qwen3", "train.micro_batch=8 train.global_batch=8 model.vocab_size=30000"),
    ("tiny-deepseek-v2", "train.global_batch=10 parallel.pp=4"),
    ("tiny-deepseek-v2", f"{WIDE} model.attention=diff model.router=dynmoe"),
    ("tiny-deepseek-v2", f"{WIDE} model.attention=moba model.router=moe++"),
    ("tiny-gpt-oss", "train.global_batch=4 parallel.dp=2 parallel.cp=2 train.precision=bf16"),
]


def stored_bytes(run, rank):
    """The bytes of parameters and of optimizer state in a rank's own file of the checkpoint."""
    (file,) = run.path.glob(f"checkpoints/*/rank-{rank:05d}.safetensors")
    tensors = load_file(file)
    state = {
        name: tensor.nbytes
        for name, tensor in tensors.items()
        if name.endswith((":exp_avg", ":exp_avg_sq", ":momentum"))
    }
    return sum(tensors[name].nbytes for name in {name.partition(":")[0] for name in state}), sum(state.values())


@pytest.mark.parametrize(
    ("preset", "settings"), [*MESHES, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in MORE_MESHES)]
)
def test_the_estimate_is_exact_for_the_state_and_within_a_tenth_of_the_peak(tmp_path, preset, settings):
    run = train(tmp_path / "run", settings, preset, base="train.steps=2 train.device=cpu")
    rows, measured = rank_estimates(from_dict(run.info["config"])).rows, run.rows("memory")
    assert sum(row["rank_params"] for row in rows) == rows[0]["model_params"] == run.info["model"]["parameters"]
    for row in rows:
        assert (round(row["parameters_gb"] * 1e9), round(row["optimizer_gb"] * 1e9)) == stored_bytes(run, row["rank"])
        peak = max(stage["peak_bytes"] for stage in measured if stage["rank"] == row["rank"])
        print(f"rank {row['rank']}: {row['peak_gb'] * 1e9 / peak - 1:+.1%}")
        assert row["peak_gb"] * 1e9 == pytest.approx(peak, rel=0.1)
    assert [row["estimate_gb"] for row in memory(Source(run.path)).rows] == [row["peak_gb"] for row in rows]


@pytest.fixture
def by_hand(tmp_path):
    """Another trainer's step on a GPU, in GB: rank 0 peaks in layer 1's mlp, and rank 1 runs out of memory."""
    stages = [
        (0, None, "start", None, 10, 10), (0, 0, "mlp", "f", 13, 14), (0, 1, "mlp", "f", 17, 20),
        (0, 1, "mlp", "b", 13, 19), (0, None, "end", None, 10, 13),
        (1, None, "start", None, 10, 10), (1, None, "out_of_memory", None, 70, 79),
    ]  # fmt: skip
    tables = {
        "memory": [
            (2, rank, 0, layer, stage, phase, 10**6 * at, allocated * 10**9, peak * 10**9, 80 * 10**9)
            for at, (rank, layer, stage, phase, allocated, peak) in enumerate(stages)
        ],
        "memory_holders": [
            (2, 0, holder, 2, size * 10**9)
            for holder, size in (("before the step", 8), ("layer=0 stage=mlp", 3), ("layer=1 stage=mlp", 9))
        ]
        + [(2, 1, "before the step", 1, 79 * 10**9)],
    }
    schema.write_run(tmp_path, {"format": 1, "status": "failed", "device": "NVIDIA H100"})
    for table, rows in tables.items():
        (tmp_path / table).mkdir()
        pq.write_table(schema.from_columns(table, zip(*rows, strict=True)), tmp_path / table / schema.part_name(1, 0))
    return tmp_path


def pick(rows, *columns):
    return [tuple(row[column] for column in columns) for row in rows]


def test_memory_gives_each_ranks_peak_and_where_it_fell(by_hand):
    answer = ask("memory", by_hand)
    assert pick(answer["rows"], "rank", "peak_gb", "stage", "layer", "estimate_gb", "out_of_memory") == [
        (0, 20, "mlp", 1, None, False),
        (1, 79, "out_of_memory", None, None, True),
    ]
    assert "There is no estimate" in answer["notes"][0]
    assert "Rank 1 ran out of memory in step 2" in answer["notes"][1]


def test_memory_by_stage_holder_and_time(by_hand):
    source, first = Source(by_hand), Selection(rank=0)
    stages = memory(source, first, "stage").rows[:2]
    assert pick(stages, "stage", "phase", "instances", "peak_gb", "kept_gb") == [
        ("mlp", "f", 2, 20, 7),
        ("mlp", "b", 1, 19, -4),
    ]
    assert pick(memory(source, Selection(layer=1), "stage").rows, "phase", "kept_gb") == [("f", 4), ("b", -4)]
    holders = memory(source, first, "holder").rows
    assert pick(holders, "holder", "tensors", "size_gb", "share_pct") == [
        ("stage=mlp", 4, 12, 60),
        ("before the step", 2, 8, 40),
    ]
    assert pick(memory(source, first, "time").rows[:3], "time_ms", "allocated_gb") == [(0, 10), (1, 13), (2, 17)]
    with pytest.raises(CannotAnswer, match="selects nothing"):
        memory(source, Selection(layer=5), "stage")


def test_a_run_without_a_memory_step_says_how_to_get_one(tmp_path):
    schema.write_run(tmp_path, {"format": 1, "status": "finished"})
    assert "record.memory_step" in moescope("memory", tmp_path, status=3).stderr
