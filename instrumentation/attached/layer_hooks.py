"""Switch an attached model's stage at each boundary inside its layers, and watch each layer's output."""

from functools import partial
from typing import Any

from moescope.instrumentation import torch_private
from moescope.instrumentation.attached.forward_hooks import ForwardHooks
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.attached.stage_tracker import WHOLE_LAYER
from moescope.instrumentation.frameworks.layout import StageBoundary, is_a


class LayerHooks:
    """The layers of one chunk."""

    def __init__(self, recorder: AttachedRecorder, passes: ForwardHooks) -> None:
        self._recorder, self._stages, self._passes, self._chunk = recorder, recorder.stages, passes, passes.chunk
        self._is_in_lone_head = False

    def install(self) -> None:
        interceptor = self._recorder.interceptor
        # A module may be both a layer and its experts. Hooks that are added first enclose the later ones.
        for boundary in sorted(self._chunk.boundaries, key=lambda boundary: not boundary.opens_layer):
            is_sharded = boundary.opens_layer and is_a(boundary.owner, "FSDPModule") and self._recorder.job.size > 1
            enter, leave = partial(self._enter, boundary, is_sharded), partial(self._leave, boundary)
            in_backward = (
                partial(self._enter_compiled_backward, *self._stage_before(boundary, is_sharded)),
                partial(self._enter_compiled_backward, boundary.layer, boundary.last),
            )
            changes_stage = boundary.opens_layer or {boundary.first, boundary.last, boundary.after} != {"attention"}
            interceptor.around(
                boundary.owner, boundary.method, enter, leave, True, in_backward if changes_stage else None
            )
            if is_sharded:
                interceptor.before_other_hooks(boundary.owner, partial(self._gather_params, boundary.layer))
        if self._chunk.head is not None:
            interceptor.around(self._chunk.head, None, self._enter_lone_head, self._leave_lone_head)

    def _microbatch(self, layer: int) -> int | None:
        current = self._passes.pass_of(layer)
        return current.microbatch if current else None

    def _gather_params(self, layer: int, *_: object) -> None:
        if (current := self._passes.current) and current.microbatch is not None:
            self._stages.switch((current.microbatch, layer, "gather_params", "f"))

    def _stage_before(self, boundary: StageBoundary, is_sharded: bool) -> tuple[int | None, str | None]:
        """The layer and stage that backward enters when it leaves the boundary's call."""
        if not boundary.opens_layer:
            return boundary.layer, boundary.before or boundary.first
        # FSDP puts a node of its own between two layers. After it, backward waits for the earlier layer's weights.
        return (None, "embed") if boundary.layer == 0 else (boundary.layer - 1, "gather_params" if is_sharded else None)

    def _enter_compiled_backward(self, layer: int | None, stage: str | None) -> None:
        self._passes.on_compiled_backward()
        self._stages.enter_backward(self._stages.backward_microbatch, layer, stage, "b")

    def _enter(self, boundary: StageBoundary, is_sharded: bool, inputs: Any, has_gradients: bool) -> None:
        layer, stages = boundary.layer, self._stages
        if is_recomputing := torch_private.in_backward():
            stages.recomputing.append(stages.labels)
        elif boundary.opens_layer and self._passes.current is None:
            training = boundary.owner.training and (has_gradients or self._recorder.timeline.clock.is_capturing())
            self._passes.lone_passes[layer] = self._passes.new_pass(layer, training)
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if microbatch is None and not is_recomputing:
            return
        if (boundary.before or boundary.opens_layer) and stages.is_detailed:
            made_earlier = inputs[:1] if boundary.opens_layer else inputs
            stages.claim(made_earlier, microbatch, *self._stage_before(boundary, is_sharded))
        stages.switch((microbatch, layer, boundary.first, "b" if is_recomputing else "f"))

    def _leave(self, boundary: StageBoundary, output: Any, _: bool) -> None:
        layer, stages = boundary.layer, self._stages
        is_recomputing = torch_private.in_backward()
        interrupted = stages.recomputing.pop() if is_recomputing and stages.recomputing else None
        microbatch = stages.backward_microbatch if is_recomputing else self._microbatch(layer)
        if microbatch is None and not is_recomputing:
            return
        if (is_detailed := stages.is_detailed) or boundary.opens_layer:
            stages.claim(output, microbatch, layer, boundary.last if is_detailed else WHOLE_LAYER)
        if boundary.opens_layer and not is_recomputing:
            self._passes.watch_output(layer, output)
        if is_recomputing and not stages.recomputing:
            stages.switch(interrupted)
        elif output is None:  # It raised. That is also how a recomputation stops early.
            stages.fail()
        elif boundary.after:
            stages.switch((microbatch, layer, boundary.after, "b" if is_recomputing else "f"))
        elif boundary.opens_layer and self._passes.current and self._chunk.has_head and layer == self._chunk.layers[-1]:
            stages.switch((microbatch, None, "head", "f"))
        else:
            stages.switch(None)

    def _enter_lone_head(self, *_: object) -> None:
        """A loss that is taken in chunks calls the head after the model has returned."""
        if self._passes.current is None and self._stages.labels is None and self._recorder.state.awaits_backward:
            self._stages.switch((self._stages.backward_microbatch, None, "head", "f"))
            self._is_in_lone_head = True

    def _leave_lone_head(self, output: Any, _: bool) -> None:
        if self._is_in_lone_head:
            self._is_in_lone_head = False
            self._stages.claim(output, self._stages.backward_microbatch, None, "head")
            self._stages.rest()
