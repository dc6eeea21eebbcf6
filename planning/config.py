"""A run's `Config`, and `load_config`, which layers a preset, a TOML file and `--set` over the keys' defaults."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from moescope.planning.architecture import Architecture
from moescope.planning.assumed import assumed_tables, is_config_json
from moescope.planning.config_checks import check_config
from moescope.planning.config_keys import (
    BalanceConfig,
    DataConfig,
    LogConfig,
    OptimizerConfig,
    ParallelConfig,
    Recompute,
    RecordConfig,
    TrainConfig,
)
from moescope.planning.config_values import from_table, parse_value, read_toml, refuse_unknown
from moescope.planning.errors import InputError
from moescope.planning.families import FAMILIES, choose_family
from moescope.planning.hf_config import read_architecture
from moescope.planning.mesh import Mesh
from moescope.planning.pipeline_split import split_layers
from moescope.planning.schedules import Part, ScheduleName, chunk_parts

PRESETS = Path(__file__).parent / "presets"
FINE_TUNING_LR = 2e-5  # With --init, in place of a preset's rate for training from scratch.

Tables = dict[str, Any]  # {section: {key: value}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    model: Architecture
    train: TrainConfig
    data: DataConfig
    optimizer: OptimizerConfig
    balance: BalanceConfig
    parallel: ParallelConfig
    record: RecordConfig
    log: LogConfig

    def __post_init__(self) -> None:
        check_config(self)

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


# Every `section.key` with its type.
_SECTIONS: list[tuple[str, Any]] = [(section.name, section.type) for section in fields(Config)]
_SECTIONS += [("model", family) for family in FAMILIES]
KEYS = {f"{name}.{key.name}": key.type for name, section in _SECTIONS for key in fields(section)}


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
        # Without its path a run would go on with the built-in corpus, and prune the checkpoints from before that.
        "data": {"path": config.data.path, "mask_documents": config.data.mask_documents},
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
    _require_tables(above)
    return tables | {name: tables[name] | table if name in tables else table for name, table in above.items()}


def _require_tables(tables: Tables) -> None:
    for section, table in tables.items():
        if section in Config.__dataclass_fields__ and not isinstance(table, dict):
            raise InputError(f"{section} must be a table, written [{section}].")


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
        if entry and isinstance(table.get(parent, {}), dict) and get_origin(KEYS.get(f"{section}.{parent}")) is dict:
            table[parent] = table.get(parent, {}) | {entry: parse_value(text)}  # As in data.weights.code=3.
        else:
            table[name] = text if KEYS.get(key) is str and text[:1] not in ("'", '"') else parse_value(text)
    return tables


def from_tables(tables: Tables, overrides: Sequence[str] = ()) -> Config:
    """Apply `--set`, and make each table its section's dataclass. A key that it lacks gets the field's default."""
    tables = _overridden(tables, overrides)
    refuse_unknown(Config, tables, "", KEYS)
    _require_tables(tables)
    family, model_table = choose_family(tables.get("model", {}))
    balance_table = {"bias_rate": family.BIAS_RATE} | tables.get("balance", {})
    return Config(
        model=from_table("model", family, model_table, KEYS),
        train=from_table("train", TrainConfig, tables.get("train", {}), KEYS),
        data=from_table("data", DataConfig, tables.get("data", {}), KEYS),
        optimizer=from_table("optimizer", OptimizerConfig, tables.get("optimizer", {}), KEYS),
        balance=from_table("balance", BalanceConfig, balance_table, KEYS),
        parallel=from_table("parallel", ParallelConfig, tables.get("parallel", {}), KEYS),
        record=from_table("record", RecordConfig, tables.get("record", {}), KEYS),
        log=from_table("log", LogConfig, tables.get("log", {}), KEYS),
    )
