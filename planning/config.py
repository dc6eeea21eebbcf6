"""A run's settings. Each section is a dataclass, and `load_config` layers a preset, a TOML file and `--set`.

The code reads a key under its full name, as in `config.optimizer.clip_norm`, so a search for that name finds its uses.
"""

import difflib
import json
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_origin

from moescope.planning.architecture import Architecture
from moescope.planning.assumed import assumed_tables, is_config_json
from moescope.planning.config_values import checked, parse_value, read_toml
from moescope.planning.errors import InputError
from moescope.planning.families import FAMILIES, choose_family
from moescope.planning.hf_config import read_architecture
from moescope.planning.mesh import Mesh
from moescope.planning.pipeline_split import Split, split_layers
from moescope.planning.schedules import Part, ScheduleName, chunk_parts, chunk_ranks

PRESETS = Path(__file__).parent / "presets"
FINE_TUNING_LR = 2e-5  # With --init, in place of a preset's rate for training from scratch.

Recompute = Literal["none", "attention", "mlp", "full"]
Tables = dict[str, Any]  # {section: {key: value}}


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


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    model: Architecture
    train: TrainConfig
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    balance: BalanceConfig = BalanceConfig()
    parallel: ParallelConfig = ParallelConfig()
    record: RecordConfig = RecordConfig()
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        self._check_mesh()
        model, train = self.model, self.train
        if not isinstance(train.recompute, str) and len(train.recompute) != model.num_layers:
            raise InputError(
                f"train.recompute lists {len(train.recompute)} choices for the model's {model.num_layers} layers. "
                "Give one per layer, or a single word for all."
            )
        if len(self.optimizer.betas) != 2:
            raise InputError(f"optimizer.betas = {list(self.optimizer.betas)} must be two numbers, as in [0.9, 0.95].")

    @property
    def mesh(self) -> Mesh:
        parallel = self.parallel
        return Mesh(parallel.pp, parallel.dp, parallel.cp, parallel.ep, parallel.dp_replicate)

    @property
    def microbatches(self) -> int:
        """How many microbatches each rank runs in a step."""
        return self.train.global_batch // (self.train.micro_batch * self.mesh.data_ranks)

    @property
    def schedule(self) -> ScheduleName:
        """DualPipeV holds more activations than 1F1B, which pays only where there is a bubble or an all-to-all."""
        if self.parallel.schedule != "auto":
            return self.parallel.schedule
        pp, ep = self.parallel.pp, self.parallel.ep
        return "dualpipev" if pp * ep > 1 and self.model.num_layers >= 2 * pp else "1f1b"

    @property
    def tied_ends(self) -> bool:
        """Whether two stages each hold a copy of tied embeddings. DualPipeV has both ends on one."""
        return self.model.tie_embeddings and self.parallel.pp > 1 and self.schedule == "1f1b"

    @property
    def compiles(self) -> bool:
        """The launcher settles `auto` when it knows the device. Before that, a plan is taken to be for GPUs."""
        return self.train.device != "cpu" if self.train.compile == "auto" else self.train.compile

    @property
    def chunks(self) -> tuple[range, ...]:
        """The layers of each chunk of the pipeline."""
        return split_layers(self.parallel.split, self.model, self.train.seq_len, self.schedule, self.parallel.pp)

    def parts(self, stage: int) -> dict[int, list[Part]]:
        """The chunks of one pipeline stage, each with its parts in the order of the forward."""
        return chunk_parts(self.schedule, self.chunks, stage)

    def recompute(self, layer: int) -> Recompute:
        choice = self.train.recompute
        return choice if isinstance(choice, str) else choice[layer]

    def _check_mesh(self) -> None:
        model, train, mesh = self.model, self.train, self.mesh
        model.check_axes(mesh.pp, mesh.dp, mesh.cp, mesh.ep)
        if mesh.dp % mesh.replicas:
            raise InputError(
                f"parallel.dp_replicate = {mesh.replicas} does not divide parallel.dp = {mesh.dp}. "
                "The replicas are part of dp: set dp to the replicas times the shards of each."
            )
        if self.balance.forced and (not model.moe_layers or model.router != "topk"):
            raise InputError("balance.forced needs a model with experts and model.router = topk. Leave it out.")
        if mesh.ep > 1 and not model.moe_layers:
            raise InputError(f"parallel.ep = {mesh.ep}, but the model has no experts. Use parallel.dp instead.")
        if model.num_experts % mesh.ep:
            *some, last = (str(n) for n in range(1, model.num_experts + 1) if model.num_experts % n == 0)
            choices = f"{', '.join(some)} or {last}" if some else last
            raise InputError(
                f"parallel.ep = {mesh.ep} does not divide the model's {model.num_experts} experts. Use {choices}."
            )
        elsewhere = model.num_experts - model.num_experts // mesh.ep
        if self.parallel.spare_experts > elsewhere:
            raise InputError(
                f"parallel.spare_experts = {self.parallel.spare_experts}, but with parallel.ep = {mesh.ep} other ranks "
                f"hold only {elsewhere} experts to copy. Use at most {elsewhere}, or a larger parallel.ep."
            )
        if mesh.pp > model.num_layers or len(chunk_ranks(self.schedule, mesh.pp)) > model.num_layers:
            raise InputError(
                f"parallel.pp = {mesh.pp} with parallel.schedule = {self.schedule} cuts the model into more chunks "
                f"than its {model.num_layers} layers. 1f1b needs pp layers and dualpipev 2 × pp."
            )
        split, chunks = self.parallel.split, len(chunk_ranks(self.schedule, mesh.pp))
        if isinstance(split, tuple) and ((len(split), sum(split)) != (chunks, model.num_layers) or min(split) < 1):
            raise InputError(
                f"parallel.split = {list(split)} must share out the model's {model.num_layers} layers among the "
                f"{chunks} chunks of parallel.pp = {mesh.pp} with parallel.schedule = {self.schedule}."
            )
        if mesh.cp > 1 and train.seq_len % (2 * mesh.cp):
            raise InputError(
                f"parallel.cp = {mesh.cp} cuts a sequence into {2 * mesh.cp} blocks, which does not divide "
                f"train.seq_len = {train.seq_len}. Use a length that is a multiple of {2 * mesh.cp}."
            )
        if train.global_batch % (at_once := train.micro_batch * mesh.data_ranks):
            raise InputError(
                f"train.global_batch = {train.global_batch} is not a multiple of train.micro_batch × parallel.dp × "
                f"parallel.ep = {train.micro_batch} × {mesh.dp} × {mesh.ep}. Use a multiple of {at_once}."
            )


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_config(
    source: str | Path, overrides: Sequence[str] = (), model: Architecture | None = None, resumed: Config | None = None
) -> Config:
    """Read a preset, a TOML file or a config.json. Each layer below replaces the keys that it has of those above it.

    `model` is that of `--init`, and `resumed` the config of a run that goes on.
    """
    tables, stated = _read(source, overrides)  # The preset, and what the user's own file adds to it.
    if model is not None:
        stated.pop("model", None)
        tables = _merged(tables | {"model": asdict(model)}, {"optimizer": {"lr": FINE_TUNING_LR}})
    if resumed is not None:
        tables = _merged(tables, _kept_on_resume(resumed))
    tables = _merged(tables, stated)
    return from_tables(tables, overrides)


def override(config: Config, overrides: Sequence[str]) -> Config:
    return from_tables(to_dict(config), overrides)


def to_dict(config: Config) -> Tables:
    return json.loads(json.dumps(asdict(config)))


def from_dict(tables: Tables) -> Config:
    """The config that `to_dict` stored in a run. Where a release had no key yet, it gets the value that held then."""
    return from_tables(_merged({"model": {"scale_residual_init": False}, "parallel": {"split": "count"}}, tables))


def _kept_on_resume(config: Config) -> Tables:
    """Presets and defaults change between releases. A run keeps these as it had them, unless the user states them."""
    kept = {
        "model": {"init_std": config.model.init_std, "scale_residual_init": config.model.scale_residual_init},
        "train": {"compile": config.train.compile},
        "optimizer": asdict(config.optimizer),
        "balance": asdict(config.balance),
    }
    return kept | ({"parallel": {"split": "count"}} if config.parallel.split == "count" else {})


def _read(source: str | Path, overrides: Sequence[str]) -> tuple[Tables, Tables]:
    if is_config_json(source):
        return assumed_tables(read_architecture(source), overrides), {}
    if (name := str(source).lower()) in presets():
        return read_toml(PRESETS / f"{name}.toml"), {}
    if not Path(source).is_file():
        raise InputError(f"{source} is neither a TOML file nor a preset. The presets are {', '.join(presets())}.")
    stated = read_toml(Path(source))
    if (preset := stated.pop("preset", None)) is None:
        return {}, stated
    if not isinstance(preset, str) or preset.lower() not in presets():
        raise InputError(f"{source}: preset = {preset!r} is unknown. The presets are {', '.join(presets())}.")
    return read_toml(PRESETS / f"{preset.lower()}.toml"), stated


def _merged(tables: Tables, above: Tables) -> Tables:
    for section, table in above.items():
        if section in Config.__dataclass_fields__ and not isinstance(table, dict):
            raise InputError(f"{section} must be a table, written [{section}].")
    return tables | {name: tables[name] | table if name in tables else table for name, table in above.items()}


def _overridden(tables: Tables, overrides: Sequence[str]) -> Tables:
    """Apply each `--set SECTION.KEY=VALUE`."""
    for setting in overrides:
        key, equals, text = (part.strip() for part in setting.partition("="))
        section, dot, name = key.partition(".")
        if not equals or not dot:
            raise InputError(f"--set {setting} is not of the form SECTION.KEY=VALUE, as in --set train.steps=100.")
        if not isinstance(table := tables.setdefault(section, {}), dict):
            raise InputError(f"{section} must be a table, written [{section}].")
        parent, _, entry = name.partition(".")
        if entry and isinstance(table.get(parent, {}), dict) and get_origin(_keys().get(f"{section}.{parent}")) is dict:
            table[parent] = table.get(parent, {}) | {entry: parse_value(text)}  # As in data.weights.code=3.
        else:
            table[name] = text if _keys().get(key) is str and text[:1] not in ("'", '"') else parse_value(text)
    return tables


def from_tables(tables: Tables, overrides: Sequence[str] = ()) -> Config:
    """Apply `--set`, and check every key against its section's dataclass, which has the defaults."""
    tables = _overridden(tables, overrides)
    _refuse_unknown(Config, tables, "")
    model: Architecture = _section("model", *choose_family(tables.get("model", {})))
    tables = _merged({"balance": {"bias_rate": model.BIAS_RATE}}, tables)
    others = [section for section in fields(Config) if section.name != "model"]
    return Config(model=model, **{key.name: _section(key.name, key.type, tables.get(key.name, {})) for key in others})


def _section(section: str, kind: Any, table: Tables) -> Any:
    _refuse_unknown(kind, table, f"{section}.")
    values = {}
    for key in fields(kind):
        name = f"{section}.{key.name}"
        if key.name in table:
            values[key.name] = checked(name, table[key.name], key.type, key.metadata.get("bounds"))
        elif key.default is MISSING and key.default_factory is MISSING:
            raise InputError(f'{name} is not set. Set it, or begin the file with a preset, `preset = "NAME"`.')
    return kind(**values)


def _refuse_unknown(kind: Any, table: Tables, prefix: str) -> None:
    siblings = [key.name for key in fields(kind)]
    for name, value in table.items():
        if name in siblings:
            continue
        key = f"{name}.{next(iter(value))}" if not prefix and isinstance(value, dict) and value else prefix + name
        last_word = key.rpartition(".")[2].lower()
        if last_word in ("tp", "etp") or last_word.startswith("tensor_"):
            raise InputError(
                f"{key} is not a setting: this trainer has no tensor parallelism. Its axes are parallel.pp, dp, cp and "
                "ep, and it shards all weights over the last three. `moescope estimate --fit` finds a mesh."
            )
        close = [known for known in _keys() if known.endswith(f".{last_word}")]
        close = close or difflib.get_close_matches(key.lower(), _keys(), n=1, cutoff=0.8)
        advice = f"Did you mean {' or '.join(close)}?" if close else f"Use one of {', '.join(siblings)}."
        raise InputError(f"{key} is not a setting. {advice}")


def _keys() -> dict[str, Any]:
    """Every `section.key` with its type."""
    sections: list[tuple[str, Any]] = [(section.name, section.type) for section in fields(Config)]
    sections += [("model", family) for family in FAMILIES]
    return {f"{name}.{key.name}": key.type for name, section in sections for key in fields(section)}
