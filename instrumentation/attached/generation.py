"""Follow transformers' `generate`: its time is a rollout, and its routing is kept for the passes that train on it."""

from typing import Any

import torch
from torch import Tensor, nn

from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.recorder import AttachedRecorder
from moescope.instrumentation.background.rollouts import Rollout, RolloutPass
from moescope.instrumentation.frameworks.layout import RouterChoice, Tokens
from moescope.instrumentation.patching import defining, loaded

FOLLOWED_TOKENS = 1 << 17  # Of one call. A larger batch has only its first sequences followed.
USUAL_NEW_TOKENS = 1024  # Where the call does not say.


class Generation:
    def __init__(self, recorder: AttachedRecorder) -> None:
        self.is_open = False
        self.passes = 0  # In the call that is open.
        self._recorder = recorder
        self._rollout: Rollout | None = None
        self._new_tokens, self._rows, self._numbered = USUAL_NEW_TOKENS, 0, 0
        self._choices: list[tuple[int, RouterChoice, Tensor | None]] = []

    def install(self, model: nn.Module) -> None:
        self._module_ids = {id(module) for module in model.modules()}
        mixin = loaded("transformers.generation.utils", "GenerationMixin")
        for cls in defining(mixin, "generate"):
            self._recorder.interceptor.follow(cls, "generate", self._begin, self._end)
        self._recorder.time(mixin, "generate_batch", "rollout")

    def add_choice(self, layer: int, choice: RouterChoice, scores: Tensor | None) -> None:
        if self._rollout is not None:
            self._choices.append((layer, choice, scores))

    def end_pass(self, tokens: Tokens) -> None:
        """All its layers go to the host together, since decoding is bound by launches."""
        choices, self._choices = self._choices, []
        self.passes += self.is_open
        if self._rollout is None or not choices or tokens.token_ids is None:
            return
        routing, (sequences, length) = self._recorder.routing, tokens.token_ids.shape
        if not self._rollout.passes:
            self._rows = min(max(FOLLOWED_TOKENS // (length + self._new_tokens), 1), sequences)

        def stacked(tensors: list[Any]) -> Any:
            if any(tensor is None for tensor in tensors):
                return None
            whole = torch.stack([tensor.to(tensors[0].device).reshape(sequences, length, -1) for tensor in tensors])
            return whole[:, : self._rows]

        ids, weights, scores = zip(*((one.expert_ids, one.weights, scores) for _, one, scores in choices), strict=True)
        is_kept = routing.by_token
        copied = routing.copy_choice(
            stacked(list(ids)), stacked(list(weights)) if is_kept else None, stacked(list(scores)) if is_kept else None
        )
        cached = 0 if tokens.cached is None else routing.to_host(tokens.cached)
        real = None if tokens.mask is None or self._rollout.passes else routing.to_host(tokens.mask[: self._rows])
        layers = tuple(layer for layer, _, _ in choices)
        self._rollout.passes.append(
            RolloutPass(cached, routing.to_host(tokens.token_ids[: self._rows]), real, layers, *copied)
        )

    def _begin(self, call: Call) -> Any:
        """A draft model's or a reward model's generation is a rollout too, but its routing is not this model's."""
        recorder, model = self._recorder, call.args[0]
        is_evaluating = recorder.timeline.part == "eval"
        interruption = recorder.interrupt((None, None, "rollout", None))
        if self.is_open or id(model) not in self._module_ids:
            return interruption, False
        self.is_open, self.passes = True, 0

        def setting(name: str) -> Any:
            configs = (call.kwargs.get("generation_config"), model.generation_config)
            values = (call.kwargs.get(name), *(getattr(config, name, None) for config in configs))
            return next((value for value in values if value is not None), None)

        self._new_tokens = setting("max_new_tokens") or USUAL_NEW_TOKENS
        ends = torch.as_tensor([] if setting("eos_token_id") is None else setting("eos_token_id"), device="cpu")
        if (setting("num_beams") or 1) == 1 and not is_evaluating:  # Beam search reorders its sequences.
            self._rollout = Rollout(0, tuple(ends.flatten().tolist()), [])
        return interruption, True

    def _end(self, call: Call) -> None:
        interruption, is_ours = call.state or (None, False)
        self._recorder.stages.resume(interruption, call.error)
        if is_ours:
            rollout, self._rollout, self._choices = self._rollout, None, []
            self.is_open, self.passes = False, 0
            if rollout and rollout.passes and call.error is None:
                self._recorder.add_rollout(rollout._replace(first_sample=self._numbered))
                self._numbered += self._rows
