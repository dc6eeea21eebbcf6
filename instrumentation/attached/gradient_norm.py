"""The gradient norm before clipping: taken from the loop's own clipping, or else measured before the update."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.interception import Call, Tensors
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.background.shares import SQUARED_NORM
from moescope.instrumentation.frameworks.layout import all_modules, is_a


class GradientNorm:
    def __init__(self, recorder: AttachedRecorder, parts: Sequence[nn.Module]) -> None:
        self.can_measure = not any(is_a(module, "FullyShardedDataParallel") for module in all_modules(parts))
        self._recorder, self._parts = recorder, parts
        self._clipped: dict[int, Tensor] = {}  # Each norm, by the id of the first of its parameters.
        self._clipped_after: object = None  # The step and the backward pass.

    def install(self) -> None:
        recorder, interceptor = self._recorder, self._recorder.interceptor
        for module, name in torch_private.gradient_clippers():
            interceptor.follow(module, name, self._on_clipping)
            interceptor.follow_compiled(module, name, _read_compiled_clipping, self._on_compiled_clipping)
        for module, name in (*torch_private.gradient_norm_functions(), *torch_private.gradient_clippers()):
            recorder.time(module, name, "optimizer")
        interceptor.follow(nn.utils, "clip_grad_value_", lambda call: self.measure())

    def measure(self, scale: Tensor | None = None) -> None:
        """Unless it is known. Where a rank has only some of the gradients, that would take a collective."""
        found = self._recorder.state.found
        is_split = any(self._recorder.job.mesh.get(axis, 1) > 1 for axis in ("pp", "ep", "tp"))
        if is_split or not self.can_measure or "grad_norm" in found or SQUARED_NORM in found:
            return
        gradients = [parameter.grad for parameter in self._parameters() if parameter.grad is not None]
        if not gradients or any(gradient.is_sparse for gradient in gradients):
            return
        if all(type(gradient) is Tensor for gradient in gradients):
            norm = nn.utils.get_total_norm(gradients)
            found["grad_norm"] = norm if scale is None else norm / scale
        elif scale is None and all(isinstance(one, DTensor) and not _is_partial(one) for one in gradients):
            found[SQUARED_NORM] = _share_of_squares(gradients)

    def _parameters(self) -> Any:
        """Looked up each time, since sharding replaces them."""
        return (parameter for part in self._parts for parameter in part.parameters())

    def _on_clipping(self, call: Call) -> None:
        first, norm = _first_and_norm(*call.args, **call.kwargs)
        if first is None or any(first is parameter for parameter in self._parameters()):
            self._add(id(first), norm)

    def _on_compiled_clipping(self, tensors: Tensors, _: bool) -> None:
        first, norm = tensors
        assert first is not None and norm is not None
        if any(first.data_ptr() == parameter.data_ptr() for parameter in self._parameters()):
            self._add(first.data_ptr(), norm.clone())

    def _add(self, group: int, norm: Tensor) -> None:
        """A loop may clip its parameters in groups, or a second time to log the norm that is left."""
        recorder, found = self._recorder, self._recorder.state.found
        if self._clipped_after != (moment := (recorder.steps_ended, recorder.stages.backward_nodes)):
            self._clipped, self._clipped_after = {}, moment
        self._clipped.setdefault(group, norm)
        norms = list({id(one): one for one in self._clipped.values()}.values())
        if len(norms) == 1 and not isinstance(norms[0], DTensor):
            found["grad_norm"] = norms[0]
        else:
            found.pop("grad_norm", None)
            found[SQUARED_NORM] = _share_of_squares(norms)


def _first_and_norm(parameters: Any, max_norm: float, total_norm: Tensor, *_: Any, **__: Any) -> tuple[Any, Tensor]:
    """Of `clip_grads_with_norm_`. An iterator of parameters is the caller's to use up."""
    if isinstance(parameters, list | tuple):
        return (parameters[0] if parameters else total_norm), total_norm
    return (parameters if isinstance(parameters, Tensor) else None), total_norm


def _read_compiled_clipping(*args: Any, **kwargs: Any) -> Tensors:
    first, norm = _first_and_norm(*args, **kwargs)
    return [first, norm] if first is not None and type(norm) is Tensor else []


def _is_partial(tensor: DTensor) -> bool:
    return any(kind.is_partial() for kind in tensor.placements)


def _shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return prod(tensor.device_mesh.size(axis) for axis, kind in enumerate(tensor.placements) if not kind.is_replicate())


def _share_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    """What, averaged over the ranks, is the sum of their squares. The ranks' background threads take that mean."""
    by_shards: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_shards.setdefault(_shards(tensor), []).append(torch_private.local_part(tensor))
    squares = [shards * nn.utils.get_total_norm(local).float().square() for shards, local in by_shards.items()]
    return torch.stack(squares).sum()
