"""A config.json says nothing of training. These are the settings that it gets until `--set` changes them."""

from collections.abc import Sequence
from dataclasses import asdict
from math import lcm, prod
from pathlib import Path
from typing import Any

from moescope.planning.architecture import Architecture

SEQ_LEN = 4096
SEQUENCES_PER_GPU, LEAST_BATCH = 16, 1024  # Labs' batches grow with their clusters.


def is_config_json(source: str | Path) -> bool:
    return Path(source).suffix.lower() == ".json"


def assumed_tables(model: Architecture, overrides: Sequence[str], gpus: int | None = None) -> dict[str, Any]:
    """A config file's tables. The batch suits so many GPUs, or else the mesh that `overrides` will set."""
    stated = {key.strip(): text for key, _, text in (setting.partition("=") for setting in overrides)}
    mesh_size = prod(_size(stated.get(f"parallel.{axis}", "")) for axis in ("pp", "dp", "cp", "ep"))
    ranks = gpus or mesh_size
    at_once = lcm(ranks, mesh_size) * _size(stated.get("train.micro_batch", ""))
    batch = -(-max(SEQUENCES_PER_GPU * ranks, LEAST_BATCH) // at_once) * at_once
    train = {"steps": 10000, "seq_len": SEQ_LEN, "global_batch": batch, "precision": "bf16", "checkpoint_every": 500}
    # Beside a balancing bias, DeepSeek-V3's paper keeps only a faint loss against extremes within a sequence.
    balance = {"weight": 0.0001, "scope": "sequence"} if model.BIAS_RATE else {"weight": 0.001}
    return {"model": asdict(model), "train": train, "optimizer": {"warmup_steps": 200}, "balance": balance}


def _size(text: str) -> int:
    """1 for anything but a size, which the config then refuses by name."""
    return max(int(text), 1) if text.strip().isdecimal() and len(text) < 7 else 1
