"""Megatron's training loop, its optimizers, and the waits of its schedules."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moescope.instrumentation.attached.forward_hooks import ForwardHooks
from moescope.instrumentation.attached.interception import Call
from moescope.instrumentation.attached.optimizer_hooks import OptimizerHooks
from moescope.instrumentation.attached.recorder import SKIPPED, AttachedRecorder
from moescope.instrumentation.frameworks.megatron_overlap import follow_overlap, follow_shared_experts
from moescope.instrumentation.patching import defining, loaded

LOSS = "lm loss"


def follow_megatron(recorder: AttachedRecorder, chunks: Sequence[ForwardHooks], optimizers: OptimizerHooks) -> None:
    _follow_optimizers(recorder, optimizers)
    _follow_waits(recorder)
    graphs = loaded("megatron.core.transformer.cuda_graphs")
    recorder.time(getattr(graphs, "TECudaGraphHelper", None), "create_cudagraphs", "compile")
    for name in ("create_fwd_graph", "create_bwd_graph"):  # Their warm-up passes are of made-up tokens.
        recorder.time(getattr(graphs, "_CudaGraphRunner", None), name, "compile")
    for hooks in chunks:
        follow_overlap(recorder, hooks)
        follow_shared_experts(recorder, hooks)
    if training := loaded("megatron.training.training"):
        _Loop(recorder, training).install()


def _follow_optimizers(recorder: AttachedRecorder, optimizers: OptimizerHooks) -> None:
    """Its optimizers clip inside `step`, and return whether they updated the weights, and the norm."""
    models = {id(chunk.entries[0].module) for chunk in recorder.layout.chunks}

    def is_ours(optimizer: Any) -> bool:
        chunks = getattr(optimizer, "model_chunks", None)
        return not chunks or any(id(module) in models for module in chunks[0].modules())

    def begin(call: Call) -> bool:
        return is_ours(call.args[0]) and optimizers.begin(call.args[0])

    def end(call: Call) -> None:
        if call.state:
            has_updated, norm, *_ = call.result if isinstance(call.result, tuple) else (True, None)
            if has_updated is False:
                recorder.state.found[SKIPPED] = 1
            if isinstance(norm, Tensor) or norm:  # Without clipping it returns 0.
                recorder.state.found["grad_norm"] = norm
            optimizers.end(call.args[0], is_last=True, error=call.error)

    def on_zero_grad(call: Call) -> None:
        if is_ours(call.args[0]):
            optimizers.drop_gradients()

    base = loaded("megatron.core.optimizer.optimizer", "MegatronOptimizer")
    for cls in defining(base, "step"):
        recorder.interceptor.follow(cls, "step", begin, end)
    for cls in defining(base, "zero_grad"):
        recorder.interceptor.follow(cls, "zero_grad", on_zero_grad)
    graphed = loaded("megatron.core.optimizer.optimizer_cuda_graph", "OptimizerCudaGraphWrapper")
    recorder.interceptor.follow(graphed, "__call__", begin, end)


def _follow_waits(recorder: AttachedRecorder) -> None:
    buckets = loaded("megatron.core.distributed.param_and_grad_buffer", "_ParamAndGradBucketGroup")
    recorder.time(buckets, "finish_grad_sync", "reduce_grads")
    recorder.time(buckets, "finish_param_sync", "gather_params")
    finalizing = loaded("megatron.core.distributed.finalize_model_grads")
    for name in list(vars(finalizing or object)):
        if name.startswith("_allreduce_") or name == "_update_router_expert_bias":
            recorder.time(finalizing, name, "reduce_grads")

    def time_requests(call: Call) -> None:
        """Where transfers overlap with compute, the schedule waits for them later."""
        if call.result and isinstance(requests := call.result[-1], dict):
            requests.update({name: _TimedRequest(recorder, request) for name, request in requests.items()})

    communicator = loaded("megatron.core.pipeline_parallel.p2p_communication", "P2PCommunicator")
    recorder.time(communicator, "_communicate", "pipeline")
    recorder.interceptor.follow(communicator, "_communicate", None, time_requests)

    layers = {id(moe): layer for chunk in recorder.layout.chunks for layer, moe in chunk.moe_modules.items()}

    def delayed_gradients(call: Call) -> Any:
        """Outside the overlap schedule, whose nodes are timed, a trainer may ask for them itself."""
        layer, stages = layers.get(id(call.args[0])), recorder.stages
        return None if layer is None or stages.labels else (stages.backward_microbatch, layer, "mlp", "w")

    recorder.time(loaded("megatron.core.transformer.moe.moe_layer", "MoELayer"), "backward_dw", delayed_gradients)


class _TimedRequest:
    def __init__(self, recorder: AttachedRecorder, request: Any) -> None:
        self._recorder, self._request = recorder, request

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        stages, waiting = self._recorder.stages, []
        self._recorder.attempt(lambda: waiting.append(self._recorder.interrupt((None, None, "pipeline", None))))
        result = self._request.wait(*args, **kwargs)
        self._recorder.attempt(stages.resume, *waiting or [None])
        return result


class _Loop:
    """`megatron.training.training`, whose `train` looks these functions up at every call."""

    def __init__(self, recorder: AttachedRecorder, training: Any) -> None:
        self._recorder, self._training = recorder, training
        self._is_testing = False

    def install(self) -> None:
        recorder, training, follow = self._recorder, self._training, self._recorder.interceptor.follow
        follow(training, "train_step", self._begin_step, self._end_step)
        recorder.time(training, "save_checkpoint", "checkpoint")
        recorder.time(training, "evaluate", "eval")
        follow(training, "evaluate", None, self._on_evaluation)
        follow(training, "evaluate_and_print_results", self._note_test_set)
        read_sizes = recorder.layout.read_sizes
        recorder.layout.read_sizes = lambda length: read_sizes(length) | self._flops()

    def _begin_step(self, call: Call) -> None:
        args = self._training.get_args()
        completed = getattr(args, "curr_iteration", None)
        is_first = not self._recorder.steps_ended
        self._recorder.begin_trainer_step(
            completed + 1 if completed is not None else args.iteration + 1 if is_first else None
        )

    def _end_step(self, call: Call) -> None:
        """It returns the losses, whether the update was skipped, three values about exiting, and the norm."""
        if call.error is None and call.result is not None:
            losses, skipped, *rest = call.result
            norm = rest[3] if len(rest) > 3 else rest[0] if rest else None
            figures = {"loss": losses.get(LOSS), "grad_norm": norm, SKIPPED: skipped or None}
            self._recorder.state.found |= {name: value for name, value in figures.items() if value is not None}
        self._recorder.end_trainer_step(call.error)

    def _note_test_set(self, call: Call) -> None:
        self._is_testing = "test set" in str(call.args[0] if call.args else call.kwargs.get("prefix"))

    def _on_evaluation(self, call: Call) -> None:
        losses = call.result[0] if call.result else None
        if losses and LOSS in losses and not self._is_testing:
            self._recorder.metrics(val_loss=losses[LOSS])

    def _flops(self) -> dict[str, float]:
        count, args = getattr(self._training, "num_floating_point_operations", None), self._training.get_args()
        if count is None or list(inspect.signature(count).parameters)[:2] != ["args", "batch_size"]:
            return {}
        return {"flops_per_token": count(args, 1) / args.seq_length}
