"""A run's settings: typed sections read from a preset or a TOML file, with `--set` overrides on top."""

import difflib
import json
import math
import tomllib
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from moescope.planning.architecture import Architecture
from moescope.planning.assumed import assumed_tables, is_config_json
from moescope.planning.errors import InputError
from moescope.planning.families import FAMILIES, choose_family
from moescope.planning.hf_config import read_architecture
from moescope.planning.mesh import Mesh
from moescope.planning.schedules import ScheduleName, chunk_ranks

PRESETS = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 1 << 20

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
    compile: bool = False
    compiler: Literal["inductor", "aot_eager"] = "inductor"  # aot_eager only traces, which is quick to check.
    recompute: Recompute | tuple[Recompute, ...] = "none"  # For all layers, or one choice per layer.
    checkpoint_every: int = _number(0)  # 0: only at the end, and when told to stop.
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
    bias_rate: float = _number(0.0)
    forced: bool = False  # For speed benchmarks only: even, made-up routing replaces the routers' choices.


@dataclass(frozen=True, slots=True, kw_only=True)
class ParallelConfig:
    pp: int = _number(1, minimum=1)
    dp: int = _number(1, minimum=1)
    dp_replicate: int = _number(1, minimum=1)  # HSDP: this many copies of the state, each sharded over the rest of dp.
    cp: int = _number(1, minimum=1)
    ep: int = _number(1, minimum=1)
    schedule: Literal["auto", "dualpipev", "1f1b"] = "auto"
    placement: str = ""
    spare_experts: int = _number(0)  # Copies of other ranks' experts that each rank holds in a layer.
    spare_every: int = _number(50)  # Steps between choices of the copies. 0: keep the first.
    timeout_s: int = _number(
        600, minimum=1, maximum=10**7
    )  # How long a rank waits for a peer that is alive but silent.


@dataclass(frozen=True, slots=True, kw_only=True)
class RecordConfig:
    routing_tokens: int = _number(65536)
    routing_every: int = _number(0)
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


def load_config(source: str | Path, overrides: Sequence[str] = (), model: Architecture | None = None) -> Config:
    """Read a preset, a TOML file or a config.json, then apply `KEY=VALUE` overrides. `model` replaces its [model]."""
    tables = assumed_tables(read_architecture(source), overrides) if is_config_json(source) else _read(source)
    if model is not None:
        tables["model"] = asdict(model)
    return _overridden(tables, overrides)


def override(config: Config, overrides: Sequence[str]) -> Config:
    return _overridden(to_dict(config), overrides)


def _overridden(tables: dict[str, Any], overrides: Sequence[str]) -> Config:
    for setting in overrides:
        key, equals, text = (part.strip() for part in setting.partition("="))
        section, dot, name = key.partition(".")
        if not equals or not dot:
            raise InputError(f"--set {setting} is not of the form SECTION.KEY=VALUE, as in --set train.steps=100.")
        if not isinstance(table := tables.setdefault(section, {}), dict):
            raise InputError(f"{section} must be a table, written [{section}].")
        parent, _, entry = name.partition(".")
        if entry and isinstance(table.get(parent, {}), dict) and get_origin(_keys().get(f"{section}.{parent}")) is dict:
            table[parent] = table.get(parent, {}) | {entry: _value(text)}
            continue
        table[name] = text if _keys().get(key) is str and text[:1] not in ("'", '"') else _value(text)
    return from_dict(tables)


def from_dict(tables: dict[str, Any]) -> Config:
    """Check and type the tables of a config file, or those that `to_dict` stored in a run."""
    return _section(Config, tables, "")


def to_dict(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(config)))


def _read(source: str | Path) -> dict[str, Any]:
    path = PRESETS / f"{name}.toml" if (name := str(source).lower()) in presets() else Path(source)
    if not path.is_file():
        raise InputError(f"{source} is neither a TOML file nor a preset. The presets are {', '.join(presets())}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{source} is over {MAX_FILE_BYTES >> 20} MiB, too large for a config. Name a TOML file.")
    raw = path.read_bytes()
    # Bytes that are not UTF-8 do no harm in a comment. Anywhere else they make a value that is refused by name.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    try:
        tables = tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {error}. Fix it, or start from a preset.") from None
    if (preset := tables.pop("preset", None)) is None:
        return tables
    if not isinstance(preset, str) or preset.lower() not in presets():
        raise InputError(f"{source}: preset = {preset!r} is unknown. The presets are {', '.join(presets())}.")
    base = _read(preset)
    return base | {
        name: base.get(name, {}) | table if isinstance(table, dict) else table for name, table in tables.items()
    }


def _value(text: str) -> Any:
    """What follows the `=` of an override: TOML, but a word needs no quotes, since shells strip them."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [_value(item.strip()) for item in text[1:-1].split(",")]
    try:
        return float(text)  # TOML wants digits on both sides of the point.
    except ValueError:
        return {"true": True, "false": False}.get(text.lower(), text)


def _keys() -> dict[str, Any]:
    """Every `section.key` with its type."""
    sections: list[tuple[str, Any]] = [(section.name, section.type) for section in fields(Config)]
    sections += [("model", family) for family in FAMILIES]
    return {f"{name}.{key.name}": key.type for name, section in sections for key in fields(section)}


def _section(kind: Any, table: Any, prefix: str) -> Any:
    if not isinstance(table, dict):
        raise InputError(f"{prefix[:-1]} must be a table, written [{prefix[:-1]}].")
    if kind is Architecture:
        kind, table = choose_family(table)
    known = {key.name: key for key in fields(kind)}
    for name in table:
        if name not in known:
            raise InputError(_unknown(prefix, name, table[name], list(known)))
    values = {}
    for name, key in known.items():
        if is_dataclass(key.type):
            values[name] = _section(key.type, table.get(name, {}), f"{name}.")
        elif name in table:
            values[name] = _checked(prefix + name, table[name], key.type, key.metadata.get("bounds"))
        elif key.default is MISSING and key.default_factory is MISSING:
            raise InputError(f'{prefix}{name} is not set. Set it, or begin the file with a preset, `preset = "NAME"`.')
    return kind(**values)


def _unknown(prefix: str, name: str, value: Any, siblings: list[str]) -> str:
    key = f"{name}.{next(iter(value))}" if not prefix and isinstance(value, dict) and value else prefix + name
    close = [known for known in _keys() if known.endswith("." + key.rpartition(".")[2].lower())]
    close = close or difflib.get_close_matches(key.lower(), _keys(), n=1, cutoff=0.8)
    advice = f"Did you mean {' or '.join(close)}?" if close else f"Use one of {', '.join(siblings)}."
    return f"{key} is not a setting. {advice}"


def _checked(key: str, value: Any, kind: Any, bounds: tuple[float, float] | None) -> Any:
    try:
        shown = json.dumps(value, default=str)[:200]
    except (ValueError, RecursionError):
        raise InputError(f"{key} has a value that is too long. It must be {_describe_type(kind)}.") from None
    if (typed := _typed(value, kind)) is MISSING:
        raise InputError(f"{key} = {shown} must be {_describe_type(kind)}.")
    if bounds is not None:
        minimum, maximum = bounds
        numbers = tuple(typed.values()) if isinstance(typed, dict) else typed
        for number in numbers if isinstance(numbers, tuple) else (numbers,):
            if not minimum <= number <= maximum:
                limit = f"at least {minimum}" if number < minimum else f"at most {maximum}"
                raise InputError(f"{key} = {shown} must be {limit}.")
    return typed


def _typed(value: Any, kind: Any) -> Any:
    """The value as that type, or MISSING."""
    origin, choices = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return next((typed for choice in choices if (typed := _typed(value, choice)) is not MISSING), MISSING)
    if origin is Literal:
        return value.lower() if isinstance(value, str) and value.lower() in choices else MISSING
    if origin is tuple:
        items = tuple(_typed(item, choices[0]) for item in value) if isinstance(value, list | tuple) else (MISSING,)
        return MISSING if MISSING in items else items
    if origin is dict and isinstance(value, dict):
        entries = {name: _typed(item, choices[1]) for name, item in value.items()}
        return MISSING if MISSING in entries.values() else entries
    if kind in (int, float) and type(value) in (int, float):
        return kind(value) if abs(value) < 1e300 and (kind is float or value == math.floor(value)) else MISSING
    return value if type(value) is kind else MISSING


def _describe_type(kind: Any) -> str:
    origin, choices = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(_describe_type(choice) for choice in choices if choice is not type(None))
    if origin is Literal:
        return f"one of {', '.join(choices)}"
    if origin is tuple:
        return f"a list, each item {_describe_type(choices[0])}"
    if origin is dict:
        return f"a table such as {{web = 3, code = 1}}, each value {_describe_type(choices[1])}"
    return {int: "a whole number", float: "a finite number", bool: "true or false", str: "a string"}[kind]
