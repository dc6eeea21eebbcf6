"""Rank 0's metrics and expert balance, sent on to TensorBoard and Weights & Biases from the writer's thread."""

import importlib.util
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.instrumentation import schema
from moescope.instrumentation.schema import RecordingError

WANDB_ID_FILE = "wandb-id"  # A resume finds the same id there, and a new run in the same place does not.


def require_installed(tensorboard: bool | str | Path, wandb_project: str | None) -> None:
    for wanted, package in ((tensorboard, "tensorboard"), (wandb_project, "wandb")):
        if wanted and importlib.util.find_spec(package) is None:
            raise RecordingError(f"the recorder is to log to {package}, which is missing. Run: pip install {package}")


class Trackers:
    """A tracker that fails warns once, and stops neither training nor recording."""

    def __init__(
        self, run: Path, first_step: int, config: Any, tensorboard: bool | str | Path, wandb_project: str | None
    ) -> None:
        self._tensorboard: Any = None
        self._wandb: Any = None
        self._warned: set[str] = set()
        if tensorboard:
            with self._warning("TensorBoard"):
                from torch.utils.tensorboard import SummaryWriter

                folder = run / "tensorboard" if tensorboard is True else tensorboard
                self._tensorboard = SummaryWriter(str(folder), purge_step=first_step)
        if wandb_project:
            with self._warning("Weights & Biases"):
                self._wandb = _start_wandb(run, wandb_project, config)

    def log(self, metrics: Mapping[str, float | None], load: pa.Table | None) -> None:
        if self._tensorboard is None and self._wandb is None:
            return
        figures = {name: value for name, value in metrics.items() if value is not None}
        figures |= _balance(load) if load else {}
        step = figures.pop("step")
        if self._tensorboard is not None:
            with self._warning("TensorBoard"):
                for name, value in figures.items():
                    self._tensorboard.add_scalar(name, value, step)
        if self._wandb is not None:
            with self._warning("Weights & Biases"):
                self._wandb.log({"step": step} | figures)

    def close(self, failed: bool) -> None:
        if self._tensorboard is not None:
            with self._warning("TensorBoard"):
                self._tensorboard.close()
        if self._wandb is not None:
            with self._warning("Weights & Biases"):
                self._wandb.finish(exit_code=1 if failed else 0)

    @contextmanager
    def _warning(self, tracker: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if tracker not in self._warned:
                self._warned.add(tracker)
                schema.warn(f"{tracker} failed: {error}. Training goes on, and the run folder has every figure.")


def _start_wandb(run: Path, project: str, config: Any) -> Any:
    import wandb

    id_file = run / WANDB_ID_FILE
    if not id_file.exists():
        id_file.write_text(secrets.token_hex(8))
    tracked = wandb.init(
        project=project,
        name=run.name,
        id=id_file.read_text(),
        resume="allow",
        reinit="create_new",  # The program may have a W&B run of its own, whose steps this must not move.
        config=config if isinstance(config, dict) else None,
        allow_val_change=True,
    )
    # W&B drops a row whose own step is below one that it has, as are those that a resume trains again. So the training
    # step is a metric, and the axis of all others.
    tracked.define_metric("step")
    tracked.define_metric("*", step_metric="step")
    return tracked


def _balance(load: pa.Table) -> dict[str, float]:
    """The worst layer's figures, as `moescope experts` defines them, and each layer's max_vio."""
    layers = np.unique(load["layer"].to_numpy())
    assignments = load["assignments"].to_numpy().reshape(len(layers), -1)
    routed = assignments.sum(axis=1) > 0
    if not routed.any():
        return {}
    layers, assignments, experts = layers[routed], assignments[routed], assignments.shape[1]
    shares = assignments / assignments.sum(axis=1, keepdims=True)
    max_vio = shares.max(axis=1) * experts - 1
    entropy = -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=1) / np.log(max(experts, 2))
    return {
        "balance/max_vio": float(max_vio.max()),
        "balance/entropy": float(entropy.min()),
        "balance/dead_experts": int((assignments == 0).sum(axis=1).max()),
    } | {f"max_vio/layer_{layer}": float(value) for layer, value in zip(layers, max_vio, strict=True)}
