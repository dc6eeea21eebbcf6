"""Sees all that the host asks of the device: ATen operators, Triton kernels, collectives, copies and reads."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
import triton
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.standin import device, streams
from tests.standin.device import Memory, mark_host, on_host, replace
from tests.standin.streams import Block, Event, Race, Stream, current_stream, use_stream

NO_KERNEL = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view",
    "set_", "resize_", "detach_", "is_same_size", "promote_types",
}  # fmt: skip
# The host must wait for the device to learn these operators' results, or the sizes of them.
SYNCING = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "_unique2", "unique_consecutive", "equal"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# For each collective, the names of its first arguments, which are tensors, and those of them that it writes.
COLLECTIVES = {
    "all_to_all_single": (("output", "input"), ("output",)),
    "all_reduce": (("tensor",), ("tensor",)),
    "broadcast": (("tensor",), ("tensor",)),
    "all_gather": (("tensor_list", "tensor"), ("tensor_list",)),
    "all_gather_into_tensor": (("output_tensor", "input_tensor"), ("output_tensor",)),
    "all_gather_single": (("output_tensor", "input_tensor"), ("output_tensor",)),
    "reduce_scatter_tensor": (("output", "input"), ("output",)),
    "reduce_scatter_single": (("output", "input"), ("output",)),
}


def tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Work(dist.Work):
    """An asynchronous collective. As in NCCL's process group, its tensors live until a stream has waited for it."""

    def __init__(self, done: Event, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._done, self._tensors = done, tensors

    def wait(self, timeout: object = None) -> bool:
        current_stream().wait_event(self._done)
        self._tensors = ()
        return True


class Launches(TorchDispatchMode):
    """The two forms say what a kernel, a collective and a read do, and what to note of them."""

    backend: str

    def __init__(self) -> None:
        super().__init__()
        self.nccl = Stream()
        self.checks_order = True

    def note(self, kind: str, name: str) -> None:
        """`kind` is aten, triton, nccl or copy for a launch, and otherwise host_sync or event."""

    def run_kernel(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> list[Tensor]:
        """Returns the tensors that it wrote."""
        raise NotImplementedError

    def run_collective(self, call: Callable[[], Any]) -> None:
        raise NotImplementedError

    def run_transfer(self, sends: bool, tensor: Tensor, options: dict[str, Any]) -> None:
        raise NotImplementedError

    def install(self, capability: tuple[int, int] = (9, 0)) -> None:
        """Entering the mode then adds the ATen operators of the thread."""
        device.install(self.backend, self._copy, capability)
        Event.on_record = lambda: self.note("event", "cudaEventRecord")
        Event.on_sync = lambda name: self.note("host_sync", name)
        Tensor.record_stream = _record_stream
        triton.JITFunction.run = lambda kernel, *args, **options: self._kernel(kernel, args, options)
        triton.runtime.Autotuner.run = _run_first_tile
        for name, (arguments, written) in COLLECTIVES.items():
            if hasattr(dist, name):
                replace(dist, name)(self._collective(name, arguments, written))
        self._replace_transfers()
        Tensor.tolist = FakeTensor.tolist = lambda tensor: self.read(tensor.cpu())
        replace(Tensor, "numpy")(self._numpy)

    def read(self, host: Tensor) -> Any:
        """A host tensor's values as lists."""
        _require_arrived(host)
        return torch._C.TensorBase.tolist(host)

    def unseen(self) -> AbstractContextManager[Any]:
        """For the stand-in's own work."""
        return _disable_current_modes()

    def launch(self, kind: str, name: str, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        self.note(kind, name)
        if not self.checks_order:
            return
        read_blocks, written_blocks = self._blocks(reads), self._blocks(writes)
        access = current_stream().launch(name)
        for block in read_blocks | written_blocks:
            block.use(access, writes=block in written_blocks)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace == "moescope":
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if operator.namespace not in ("aten", "fsdp"):
            return operator(*args, **kwargs)
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # A DTensor comes back as its local tensor.
        inputs = tensors_in(args, kwargs)
        if name == "lift_fresh" or (inputs and all(map(on_host, inputs))):  # The first wraps Python's numbers.
            return _run_on_host(operator, args, kwargs)
        with self:
            if (decomposed := self._decomposed(operator, args, kwargs)) is not NotImplemented:
                return decomposed
        if operator.is_view:
            return operator(*args, **kwargs)
        self._await(inputs)
        results = operator(*args, **kwargs)
        outputs = tensors_in(results)
        if any(tensor.is_meta for tensor in inputs + outputs):
            return results
        if name in NO_KERNEL:
            self._blocks(outputs)
        elif any(tensor.numel() for tensor in inputs + outputs):
            self._launch_operator(operator, args, kwargs, inputs, outputs)
        return results

    def _decomposed(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Inside a custom operator, `matmul` or `contiguous` arrive whole, and may launch several kernels or none."""
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), composite):
            return operator._op_dk(composite, *args, **kwargs)
        return NotImplemented

    def _launch_operator(
        self, operator: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        name, schema = operator.overloadpacket.__name__, operator._schema.arguments
        given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        changed = [given.get(entry.name) for entry in schema if entry.alias_info and entry.alias_info.is_write]
        crosses = any(on_host(tensor) and tensor.dim() for tensor in inputs)
        if crosses and name != "copy_" and (name not in INDEXING or on_host(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
        reads = [] if name.startswith("new_") or name.endswith("_like") else inputs
        self.launch("aten", name, reads, tensors_in(changed) + outputs)
        by_mask = name in INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if name in SYNCING or by_mask or (crosses and not given.get("non_blocking")):
            current_stream().synchronize()
        elif name == "copy_" and on_host(args[0]):
            args[0].untyped_storage().filled_by = current_stream().launch("a non-blocking copy")

    def _blocks(self, tensors: Sequence[Tensor]) -> set[Block]:
        blocks = set()
        for tensor in tensors if self.checks_order else ():
            storage = tensor.untyped_storage()
            if on_host(tensor) or not tensor.numel():
                continue
            if "block" not in storage.__dict__:
                storage.block = Block(storage.nbytes(), current_stream())
                storage.release = weakref.finalize(storage, self._free, storage.block)
                storage.release.atexit = False
                Memory.add(storage.block.size)
            blocks.add(storage.block)
        return blocks

    def _free(self, block: Block) -> None:
        Memory.add(-block.size)
        block.free()

    def _await(self, tensors: Sequence[Tensor]) -> None:
        """A receive is posted without stopping the host, so its values may be yet to come."""
        for tensor in tensors:
            if torch._C._has_storage(tensor) and (work := tensor.untyped_storage().__dict__.pop("receiving", None)):
                work.wait()

    def _copy(self, tensor: Tensor, to_host: bool, blocking: bool) -> Tensor:
        self._await([tensor])
        with self.unseen():
            copy = tensor.clone()
        if to_host:
            self.launch("copy", "Memcpy DtoH", [tensor], [])
            mark_host(copy).untyped_storage().filled_by = current_stream().launch("a copy to the host")
        else:
            self.launch("copy", "Memcpy HtoD", [], [copy])
        if blocking:
            current_stream().synchronize()
            copy.untyped_storage().__dict__.pop("filled_by", None)
        return copy

    def _numpy(self, numpy: Any, tensor: Tensor, **options: Any) -> Any:
        if not on_host(tensor) and "block" in tensor.untyped_storage().__dict__ and device.called_by_us(depth=1):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        _require_arrived(tensor)
        with self.unseen():
            return numpy(tensor, **options)

    def _kernel(self, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        tensors = tensors_in(args, options) if self.checks_order else []
        if any(on_host(tensor) for tensor in tensors):
            raise ValueError(f"{kernel.fn.__name__}: a pointer argument cannot be accessed from Triton (cpu tensor?)")
        self._await(tensors)
        self.launch("triton", kernel.fn.__name__, tensors, self.run_kernel(kernel, args, options))

    def _collective(self, name: str, arguments: Sequence[str], written: Sequence[str]) -> Callable[..., Any]:
        def collective(call: Any, *args: Any, **options: Any) -> Work | None:
            given = dict(zip(arguments, args, strict=False)) | options
            tensors = [tensor for argument in arguments for tensor in _listed(given[argument])]
            if on_host(tensors[0]):
                return call(*args, **options)
            asynchronous = options.pop("async_op", False)
            self._await(tensors)
            self.run_collective(lambda: call(*args, **options))
            writes = [tensor for argument in written for tensor in _listed(given[argument])]
            return self._communicate(name, tensors, writes, asynchronous)

        return collective

    def _communicate(self, name: str, tensors: list[Tensor], writes: list[Tensor], asynchronous: bool) -> Work | None:
        """NCCL runs a synchronous call on the caller's stream, and an asynchronous one on a stream of its own."""
        if not asynchronous:
            self.launch("nccl", name, tensors, writes)
            return None
        self.nccl.wait_stream(current_stream())
        with use_stream(self.nccl):
            self.launch("nccl", name, tensors, writes)
        return Work(self.nccl.record_event(), tensors)

    def _replace_transfers(self) -> None:
        def transfer(sends: bool, tensor: Tensor, **options: Any) -> Work:
            self._await([tensor])
            self.run_transfer(sends, tensor, options)
            work = self._communicate("send" if sends else "recv", [tensor], [] if sends else [tensor], True)
            assert work is not None
            return work

        def batch(operations: list[dist.P2POp]) -> list[Work]:
            works = []
            for operation in operations:
                sends = operation.op is dist.isend
                peer = {"group_dst" if sends else "group_src": operation.group_peer}
                works.append(transfer(sends, operation.tensor, group=operation.group, tag=operation.tag, **peer))
            return works

        dist.send = lambda tensor, **options: transfer(True, tensor, **options).wait()
        dist.recv = lambda tensor, **options: transfer(False, tensor, **options).wait()
        dist.batch_isend_irecv = batch


def _run_first_tile(tuner: Any, *args: Any, **options: Any) -> None:
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    tuner.fn.run(*args, **options, **tuner.prune_configs(options)[0].all_kwargs())


def _run_on_host(operator: Any, args: Any, kwargs: Any) -> Any:
    for tensor in [] if operator.is_view else tensors_in(args, kwargs):
        _require_arrived(tensor)
    with _disable_current_modes():
        results = operator(*args, **kwargs)
    for tensor in tensors_in(results):
        mark_host(tensor)
    return results


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _record_stream(tensor: Tensor, stream: streams.Stream) -> None:
    if on_host(tensor):
        raise NotImplementedError("record_stream takes no CPU tensor")
    if block := tensor.untyped_storage().__dict__.get("block"):
        block.recorded.add(stream)


def _require_arrived(host: Tensor) -> None:
    if torch._C._has_storage(host) and (copy := host.untyped_storage().__dict__.get("filled_by")):
        if not copy.has_ended():
            raise Race(f"the host reads a tensor with no synchronize after {copy}")
        del host.untyped_storage().filled_by
