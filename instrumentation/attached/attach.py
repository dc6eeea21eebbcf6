"""`attach`: record a Megatron-Core, TorchTitan or transformers job with one line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from moescope.instrumentation.attached.forward_hooks import ForwardHooks
from moescope.instrumentation.attached.layer_hooks import LayerHooks
from moescope.instrumentation.attached.loop_hooks import follow_loop
from moescope.instrumentation.attached.optimizer_hooks import OptimizerHooks
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.attached.router_hooks import RouterHooks
from moescope.instrumentation.frameworks.deepspeed import follow_deepspeed
from moescope.instrumentation.frameworks.layout import ModelLayout, all_modules, comes_from, is_a, mesh_of
from moescope.instrumentation.frameworks.torchtitan_loop import follow_torchtitan
from moescope.instrumentation.frameworks.transformers_trainer import follow_trainer
from moescope.instrumentation.job import rank_and_size
from moescope.instrumentation.patching import loaded
from moescope.instrumentation.redaction import as_fields
from moescope.instrumentation.schema import RecordingError

_BY_HAND = "Make a Recorder, and give `recorder.route(layer, expert_ids, weights)` each router's choice."


def attach(model: Any, run: str | Path, *, evaluation: bool = False, **options: Any) -> AttachedRecorder:
    """Record a job's routing, stages and metrics as it trains. Every rank calls this. `options` go to the Recorder.

    `model` is a module, the list of its chunks, or a transformers Trainer. With `evaluation`, passes in eval mode or
    without gradients are counted too, and each is a step.
    """
    trainer = None
    if is_a(model, "Trainer") and comes_from(model, "transformers"):
        trainer, model = model, model.model
    parts = [model] if isinstance(model, nn.Module) else list(model) if isinstance(model, list | tuple) else []
    if not parts or not all(isinstance(part, nn.Module) for part in parts):
        raise RecordingError(
            f"attach was given a {type(model).__name__}. Give the model, the list of its chunks, or a Trainer."
        )
    name, (rank, size) = type(parts[0]).__name__, rank_and_size(options.get("alone", False))
    try:
        layout = _describe(parts)
    except RecordingError as error:
        raise RecordingError(f"{error} {_BY_HAND}") from None
    if not layout.num_experts and not (size > 1 and loaded("torch.distributed.pipelining")):  # A stage may be dense.
        raise RecordingError(f"{name} has no router of Megatron-Core, TorchTitan or transformers 5. {_BY_HAND}")

    num_layers = max((layer for chunk in layout.chunks for layer in chunk.layers), default=0) + 1
    found = {"num_layers": num_layers, "num_experts": layout.num_experts, "top_k": layout.top_k}
    options = found | {"expert_groups": layout.expert_groups, "device": _device(parts)} | options
    options["info"] = {"program": name, "framework": layout.framework} | layout.info | as_fields(options.get("info"))
    if options.get("mesh") or size == 1:
        layout.mesh = None
    else:
        options["mesh"] = _find_mesh(layout, rank, size)
    if layout.framework == "transformers":  # Its tensor parallelism leaves every rank all the tokens.
        layout.token_replicas = max(layout.token_replicas, (options.get("mesh") or {}).get("tp", 1))

    recorder = AttachedRecorder(run, layout, evaluation=evaluation, **options)
    recorder.attempt(_install, recorder, parts, trainer)
    return recorder


def _install(recorder: AttachedRecorder, parts: Sequence[nn.Module], trainer: Any) -> None:
    layout = recorder.layout
    for note in layout.notes:
        recorder.note(note)
    chunks = [ForwardHooks(recorder, chunk) for chunk in layout.chunks]
    for index, passes in enumerate(chunks):
        passes.install()
        RouterHooks(recorder, passes, index).install()
        LayerHooks(recorder, passes).install()
    optimizers = OptimizerHooks(recorder, parts)
    optimizers.install()
    follow_loop(recorder, parts)
    match layout.framework:
        case "Megatron-Core":
            from moescope.instrumentation.frameworks.megatron_loop import follow_megatron

            follow_megatron(recorder, chunks, optimizers)
        case "TorchTitan":
            follow_torchtitan(recorder, parts)
        case _:
            follow_trainer(recorder, parts[0], trainer)
            follow_deepspeed(recorder, parts[0], optimizers)
    torch.compiler.reset()  # Code that was compiled earlier does not look for new hooks.


def _describe(parts: Sequence[nn.Module]) -> ModelLayout:
    modules = list(all_modules(parts))
    if any(comes_from(module, "megatron") or _is_megatron_router(module) for module in modules):
        from moescope.instrumentation.frameworks import megatron

        return megatron.describe(parts)
    if any(comes_from(module, "torchtitan") or is_a(module, "TokenChoiceTopKRouter") for module in modules):
        from moescope.instrumentation.frameworks import torchtitan

        return torchtitan.describe(parts)
    from moescope.instrumentation.frameworks import transformers

    return transformers.describe(parts)


def _is_megatron_router(module: nn.Module) -> bool:
    return is_a(module, "TopKRouter") and hasattr(module, "topk")


def _find_mesh(layout: ModelLayout, rank: int, size: int) -> dict[str, int]:
    mesh = mesh_of(size, layout.mesh or {})
    ep, tp = mesh.get("ep", 1), mesh.get("tp", 1)
    first = rank // (ep * tp) * ep * tp + rank % tp
    is_usual = layout.ep_ranks in (None, list(range(first, first + ep * tp, tp)))
    if not is_usual or layout.pp_rank not in (None, rank * mesh.get("pp", 1) // size):
        raise RecordingError(
            f"This job's {size} ranks are not numbered as moescope needs, with tp fastest, then ep, then dp, and pp "
            "slowest. That is each framework's default order. In Megatron, leave out --use-tp-pp-dp-mapping."
        )
    return mesh


def _device(parts: Sequence[nn.Module]) -> torch.device | None:
    """The model's GPU. Its weights may be offloaded or not yet moved, so without one the Recorder chooses."""
    devices = (parameter.device for part in parts for parameter in part.parameters())
    return next((device for device in devices if device.type == "cuda"), None)
