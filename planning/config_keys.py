"""Every config key outside `[model]`, with its default: a dataclass for each section.

The code reads a key under its full name, as in `config.optimizer.clip_norm`, so a search for that name finds its uses.
"""

from dataclasses import MISSING, dataclass, field
from typing import Any, Literal

from moescope.planning.pipeline_split import Split

Recompute = Literal["none", "attention", "mlp", "full"]


def _number(default: Any = MISSING, minimum: float = 0, maximum: float = 2**62) -> Any:
    """A field whose numbers must lie within these bounds."""
    return field(default=default, metadata={"bounds": (minimum, maximum)})


@dataclass(frozen=True, slots=True, kw_only=True)
class DataConfig:
    path: str = ""  # A folder of `moescope tokenize`. Empty: the built-in corpus.
    mask_documents: bool = False
    # Each domain's share of the sequences. Empty: in proportion to their sizes.
    weights: dict[str, float] = field(default_factory=dict, hash=False, metadata={"bounds": (0, 2**62)})
    eval_path: str = ""  # Shards for the held-out loss. Empty: part of the training corpus is held out.


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainConfig:
    steps: int = _number(minimum=1, maximum=99_999_999)
    seq_len: int = _number(minimum=1)
    global_batch: int = _number(minimum=1)  # Sequences per step, over all ranks.
    micro_batch: int = _number(1, minimum=1)
    seed: int = _number(0)
    precision: Literal["fp32", "bf16", "fp8"] = "fp32"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    compile: bool | Literal["auto"] = "auto"  # torch.compile for the stages. auto: on a GPU.
    compiler: Literal["inductor", "aot_eager"] = "inductor"  # aot_eager only traces, which is quick to check.
    recompute: Recompute | tuple[Recompute, ...] = "none"  # For all layers, or one choice per layer.
    checkpoint_every: int = _number(0)  # Steps. There is always one at the end, and when told to stop.
    checkpoint_minutes: float = _number(30.0)  # The longest time between two. 0: no limit.
    keep_checkpoints: int = _number(2)  # 0: all.
    eval_every: int = _number(0)  # Steps between measurements of the held-out loss. 0: none.
    eval_batches: int = _number(4, minimum=1, maximum=10_000)  # Global batches in each.


@dataclass(frozen=True, slots=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "muon"] = "adamw"
    lr: float = _number(3e-4)
    betas: tuple[float, ...] = _number((0.9, 0.95), maximum=0.999999)
    eps: float = _number(1e-8, minimum=1e-30)
    momentum: float = _number(0.95, maximum=0.999999)  # Muon's.
    weight_decay: float = _number(0.1)
    clip_norm: float = _number(1.0)  # 0: no clipping.
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    warmup_steps: int = _number(0)
    decay_fraction: float = _number(0.2, maximum=1)  # The last part of the steps, over which wsd decays.
    min_lr_ratio: float = _number(0.1, maximum=1)


@dataclass(frozen=True, slots=True, kw_only=True)
class BalanceConfig:
    weight: float = _number(0.0)
    scope: Literal["microbatch", "sequence", "global", "previous"] = "microbatch"
    z_loss: float = _number(0.0)
    bias_rate: float = _number(0.0)  # Loss-free balancing. A family that is built on it has a default of its own.
    forced: bool = False  # For speed benchmarks only: even, made-up routing replaces the routers' choices.


@dataclass(frozen=True, slots=True, kw_only=True)
class ParallelConfig:
    pp: int = _number(1, minimum=1)
    dp: int = _number(1, minimum=1)
    dp_replicate: int = _number(1, minimum=1)  # HSDP: this many copies of the state, each sharded over the rest of dp.
    cp: int = _number(1, minimum=1)
    ep: int = _number(1, minimum=1)
    schedule: Literal["auto", "dualpipev", "1f1b"] = "auto"
    split: Split = "cost"  # The layers of each chunk: by FLOPs, in equal counts, or as listed.
    placement: str = ""  # A file of `moescope placement`.
    spare_experts: int = _number(0)  # Copies of other ranks' experts that each rank holds in a layer.
    spare_every: int = _number(50)  # Steps between choices of the copies. 0: keep the first.
    timeout_s: int = _number(600, minimum=1, maximum=10**7)  # For a peer that is alive but silent.
    nccl_max_sms: int = _number(0, maximum=64)  # The most SMs that a collective may take from compute. 0: NCCL's own.


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordConfig:
    routing_tokens: int = _number(65536)
    routing_every: int = _number(0)
    token_ids: bool | Literal["auto"] = "auto"  # They give away the text. auto: only of the built-in corpus.
    timing_every: int = _number(100)
    memory_step: int = _number(2)  # 0: none.
    memory_snapshot: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class LogConfig:
    tensorboard: bool = False
    wandb_project: str = ""
