"""Every private PyTorch API that moescope uses, each because there is no public one for its job.

They may change in any release. tests/instrumentation/test_torch_private.py names any that vanish, and fails when one is
used outside this file. Each is looked up when it is called, so that the loss of one breaks only its own feature.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Tensors and autograd


def in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread, as it is during a recomputed forward."""
    return torch._C._current_graph_task_id() != -1


@contextmanager
def autograd_in_operator() -> Iterator[None]:
    """Let a custom operator's body use autograd, which the dispatcher switches off before it gets there."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def run_operator_body(operator: Any, *args: Any, **options: Any) -> Any:
    """Call a custom operator's Python function, so that a dispatch mode sees the operators inside it."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **options)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, have autograd call this when the pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_clippers() -> list[tuple[object, str]]:
    """Both names of the function that scales gradients by their norm. `clip_grad_norm_` calls the private one."""
    return [(torch.nn.utils, "clip_grads_with_norm_"), (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")]


def gradient_norm_functions() -> list[tuple[object, str]]:
    return [(torch.nn.utils, "get_total_norm"), (torch.nn.utils.clip_grad, "_get_total_norm")]


def leave_checkpoint_modes() -> list[Any]:
    """Step out of selective checkpointing, which fails if a recomputation runs other operators than its forward did."""
    modes: list[Any] = []
    while torch._C._len_torch_dispatch_stack():
        if type(_python_dispatch._get_current_dispatch_mode()).__module__ != "torch.utils.checkpoint":
            break
        modes.append(_python_dispatch._pop_mode())
    return modes


def enter_modes(modes: list[Any]) -> None:
    for mode in reversed(modes):
        _python_dispatch._push_mode(mode)


def local_part(tensor: Any) -> Tensor:
    """A DTensor's shard on this rank, with nothing added to autograd's graph. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def loader_iterator() -> type:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def tensor_version(tensor: Tensor) -> int:
    """A counter that every in-place change raises."""
    return tensor._version


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def profiler_is_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def stream_waits_config() -> Any:
    """The profiler's `experimental_config` that records which stream waited for which."""
    return torch.profiler._ExperimentalConfig(enable_cuda_sync_events=True)


def operators_are_watched() -> bool:
    """Whether the profiler or a dispatch mode would see an operator that this thread called now."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0


def apply_function(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply` without its preparations for torch.func, which take the host as long as a launch."""
    if torch.compiler.is_compiling():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def run_backward(outputs: tuple[Any, ...], gradients: tuple[Tensor, ...]) -> None:
    """torch.autograd.backward without its checks in Python, which the engine repeats."""
    torch.autograd.graph._engine_run_backward(
        outputs, gradients, False, False, (), allow_unreachable=True, accumulate_grad=True
    )


# The compiler


def import_compiler() -> None:
    """It takes over a second, so a launcher does it once, before it forks the ranks."""
    import torch._dynamo  # noqa: F401


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Have one compiled graph serve every size of this dimension."""
    torch._dynamo.mark_dynamic(tensor, dim)


# CUDA's allocator


def record_memory_history(max_entries: int) -> None:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=max_entries)


def memory_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()


# Process groups and FSDP2


def group_by_name(name: Any) -> dist.ProcessGroup:
    """The inverse of `ProcessGroup.group_name`."""
    return dist.distributed_c10d._resolve_process_group(name)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def process_groups() -> dict[dist.ProcessGroup, str]:
    """Every group that this rank is in, with its name."""
    return dict(dist.distributed_c10d._world.pg_names)


def operations_issued(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def flight_recorder_dumps() -> dict[str, bytes]:
    """As JSON, by backend, with the finished entries too. Only a build with NCCL has the second."""
    dumps = {"gloo": torch._C._distributed_c10d._dump_fr_trace_json(True, False)}  # type: ignore[attr-defined]
    if dist.is_nccl_available():
        dumps["nccl"] = torch._C._distributed_c10d._dump_nccl_trace_json(True, False)  # type: ignore[attr-defined]
    return dumps


def fsdp_reductions() -> list[tuple[type, str]]:
    """The methods in which FSDP2 reduces a unit's gradients, and waits for all of them."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state

    return [
        (_fsdp_param_group.FSDPParamGroup, "post_backward"),
        (_fsdp_state.FSDPState, "_root_post_backward_final_callback"),
    ]


def pipeline_internals() -> tuple[type, type, Any]:
    """The base classes of torch.distributed.pipelining's stages and schedules, and the latter's module."""
    from torch.distributed.pipelining import schedules, stage

    return stage._PipelineStageBase, schedules._PipelineSchedule, schedules


def fsdp_initialize(root: Any) -> None:
    """What FSDP does at the root module's first forward."""
    root._get_fsdp_state()._lazy_init()


def fsdp_reduce_gradients(unit: Any) -> None:
    """What FSDP does after a unit's backward: reduce its gradients and free its whole parameters."""
    unit._get_fsdp_state()._fsdp_param_group.post_backward()


def fsdp_finish_backward(root: Any) -> None:
    """What FSDP does after the whole backward: wait for the reductions."""
    root._get_fsdp_state()._root_post_backward_final_callback()


# Operators


# The public scaled_dot_product_attention neither returns the log-sum-exp nor takes it back, and a ring needs both.


def cpu_attention(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **options)


def cpu_attention_backward(*args: Any, **options: Any) -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, **options)
