"""Time what any PyTorch loop does around its model: loading, saving, backward's two ends, and a pipeline's schedule."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.frameworks.layout import mesh_of
from moescope.instrumentation.labels import StageLabels
from moescope.instrumentation.patching import loaded


def follow_loop(recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
    recorder.time(torch.utils.data.DataLoader, "__iter__", "data")
    recorder.time(torch_private.loader_iterator(), "__next__", "data")
    recorder.time(torch, "save", _saved_to_a_file)
    for name in ("save", "async_save"):
        recorder.time(loaded("torch.distributed.checkpoint"), name, "checkpoint")
    recorder.time(loaded("safetensors.torch"), "save_file", "checkpoint")
    recorder.time(loaded("transformers.modeling_utils", "PreTrainedModel"), "save_pretrained", "checkpoint")
    recorder.time(loaded("accelerate.accelerator", "Accelerator"), "save_state", "checkpoint")
    _Backward(recorder).install()
    for owner, name in torch_private.fsdp_reductions() if recorder.job.size > 1 else ():
        recorder.time(owner, name, "reduce_grads")
    if loaded("torch.distributed.pipelining"):
        _Pipeline(recorder, parts).install()


def _saved_to_a_file(call: Call) -> StageLabels | None:
    """Pickling a tensor saves it to memory."""
    target = call.args[1] if len(call.args) > 1 else call.kwargs.get("f")
    return None if isinstance(target, io.BytesIO) else (None, None, "checkpoint", None)


class _Backward:
    """Before the model's first node it is the loss's. After the last, it waits for the gradients' reduction."""

    def __init__(self, recorder: AttachedRecorder) -> None:
        self._recorder, self._stages = recorder, recorder.stages

    def install(self) -> None:
        self._recorder.interceptor.follow(torch.autograd, "backward", self._begin, self._end)

    def _begin(self, call: Call) -> Any:
        recorder, stages = self._recorder, self._stages
        if torch_private.in_backward() or not (recorder.state.is_working or recorder.graphs.capturing):
            return None
        outer, began = stages.labels, recorder.timeline.bookmark()
        if outer is None:
            stages.after_backward = (None, None, "reduce_grads", None) if recorder.job.size > 1 else None
        if (recorder.job.mesh["pp"] == 1) or outer:
            stages.switch((stages.backward_microbatch, None, "head", "b"))
        return outer, began, stages.backward_nodes

    def _end(self, call: Call) -> None:
        if call.state is None:
            return
        recorder, stages, (outer, began, nodes_before) = self._recorder, self._stages, call.state
        stages.after_backward = None
        if call.error is not None:
            stages.fail()
        elif outer:  # A loss that is taken in chunks runs a backward pass for each.
            stages.switch(outer)
        elif stages.backward_nodes == nodes_before:  # It was another model's.
            stages.discard()
            if began.mark is not None:
                recorder.timeline.relabel(began, began.part)
        else:
            stages.reset()


class _Pipeline:
    """torch.distributed.pipelining."""

    def __init__(self, recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
        self._recorder, self._parts = recorder, parts
        self._delayed: int | None = None  # The microbatch whose weights' gradients are being computed.
        self._places: dict[int, tuple[int | None, str]] = {}  # The layer and stage of each parameter, by its id.

    def install(self) -> None:
        recorder, (stage, schedule, schedules) = self._recorder, torch_private.pipeline_internals()
        recorder.interceptor.follow(stage, "forward_one_chunk", self._learn_mesh)
        recorder.interceptor.follow(stage, "backward_weight_one_chunk", self._begin_delayed, self._end_delayed)
        recorder.interceptor.follow(torch.autograd, "grad", self._enter_weights)
        recorder.time(stage, "perform_reduce_grad", "reduce_grads")
        recorder.time(schedule, "_compute_loss", lambda call: (recorder.stages.backward_microbatch, None, "head", "f"))
        recorder.time(
            schedules, "_wait_batch_p2p", lambda call: (None, None, "pipeline", None) if call.args[0] else None
        )

    def _learn_mesh(self, call: Call) -> None:
        job, layout = self._recorder.job, self._recorder.layout
        if layout.mesh is not None and "pp" not in layout.mesh:
            layout.mesh["pp"] = call.args[0].group_size if job.size > 1 else 1
            job.set_mesh(mesh_of(job.size, layout.mesh))
            self._recorder.describe("framework", layout.framework)  # So that run.json is written again.

    def _begin_delayed(self, call: Call) -> None:
        self._delayed = self._recorder.stages.backward_microbatch = call.args[1]

    def _end_delayed(self, call: Call) -> None:
        self._delayed = None
        self._recorder.stages.reset()

    def _enter_weights(self, call: Call) -> None:
        """A zero-bubble schedule asks autograd for the gradients of a few weights at a time."""
        if self._delayed is not None and not torch_private.in_backward():
            parameter = call.args[1][0].node.variable
            if id(parameter) not in self._places:
                self._find_places()
            layer, stage = self._places.get(id(parameter), (None, "head"))
            self._recorder.stages.switch((self._delayed, layer, stage, "w"))

    def _find_places(self) -> None:
        for part in self._parts:
            for name, parameter in part.named_parameters():
                self._places[id(parameter)] = (None, "embed" if "embed" in name else "head")
        layers = (one for chunk in self._recorder.layout.chunks for one in chunk.boundaries if one.opens_layer)
        for layer in layers:
            for name, parameter in layer.owner.named_parameters():
                stage = "aggregate" if "shared_expert" in name else "mlp" if "experts" in name else "attention"
                self._places[id(parameter)] = (layer.layer, stage)
