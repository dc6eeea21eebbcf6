"""Refuses settings that do not go together, such as a mesh that does not divide the model or the batch."""

from typing import TYPE_CHECKING

from moescope.planning.errors import InputError
from moescope.planning.schedules import chunk_ranks

if TYPE_CHECKING:
    from moescope.planning.config import Config


def check_config(config: "Config") -> None:
    _check_mesh(config)
    model, train = config.model, config.train
    if not isinstance(train.recompute, str) and len(train.recompute) != model.num_layers:
        raise InputError(
            f"train.recompute lists {len(train.recompute)} choices for the model's {model.num_layers} layers. "
            "Give one per layer, or a single word for all."
        )
    if len(config.optimizer.betas) != 2:
        raise InputError(f"optimizer.betas = {list(config.optimizer.betas)} must be two numbers, as in [0.9, 0.95].")


def _check_mesh(config: "Config") -> None:
    model, train, mesh = config.model, config.train, config.mesh
    model.check_axes(mesh.pp, mesh.dp, mesh.cp, mesh.ep)
    if mesh.dp % mesh.replicas:
        raise InputError(
            f"parallel.dp_replicate = {mesh.replicas} does not divide parallel.dp = {mesh.dp}. "
            "The replicas are part of dp: set dp to the replicas times the shards of each."
        )
    if config.balance.forced and (not model.moe_layers or model.router != "topk"):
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
    if config.parallel.spare_experts > elsewhere:
        raise InputError(
            f"parallel.spare_experts = {config.parallel.spare_experts}, but with parallel.ep = {mesh.ep} other ranks "
            f"hold only {elsewhere} experts to copy. Use at most {elsewhere}, or a larger parallel.ep."
        )
    if mesh.pp > model.num_layers or len(chunk_ranks(config.schedule, mesh.pp)) > model.num_layers:
        raise InputError(
            f"parallel.pp = {mesh.pp} with parallel.schedule = {config.schedule} cuts the model into more chunks "
            f"than its {model.num_layers} layers. 1f1b needs pp layers and dualpipev 2 × pp."
        )
    split, chunks = config.parallel.split, len(chunk_ranks(config.schedule, mesh.pp))
    if isinstance(split, tuple) and ((len(split), sum(split)) != (chunks, model.num_layers) or min(split) < 1):
        raise InputError(
            f"parallel.split = {list(split)} must share out the model's {model.num_layers} layers among the "
            f"{chunks} chunks of parallel.pp = {mesh.pp} with parallel.schedule = {config.schedule}."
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
