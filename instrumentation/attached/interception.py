"""Hooks that can be left in someone else's program: they never raise, and survive torch.compile and copying.

Compiled code cannot run a Python hook without breaking its graph, which `fullgraph=True` makes an error. So there an
observer's reader is traced with the model, and an opaque operator hands what it read to the handler.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moescope.instrumentation import torch_private
from moescope.instrumentation.frameworks.layout import Arguments, first_tensor, parameter_names
from moescope.instrumentation.patching import wrap

RESERVED_IDS = 64  # More than the hooks on any one module.

Tensors = Sequence[Tensor | None]
Reader = Callable[[Arguments, Any], Tensors]
Handler = Callable[[Tensors, bool], None]  # Gets what was read, and whether gradients were on.
Hook = Callable[..., Any]  # As a module calls it, with keyword arguments.

_handlers: dict[int, Handler] = {}  # An operator takes only tensors and numbers, so it finds its handler by a key.
_keys = itertools.count()


@torch.library.custom_op("moescope::observe", mutates_args=("order",))
def _observe(order: Tensor, key: Tensor, tensors: list[Tensor | None], has_gradients: bool) -> None:
    """Declared to change `order`, so that the compiler neither drops these calls nor reorders them."""
    if handler := _handlers.get(int(key)):
        handler(tensors, has_gradients)


@_observe.register_fake
def _(order: Tensor, key: Tensor, tensors: list[Tensor | None], has_gradients: bool) -> None:
    return None


class _ObserveGradient(torch.autograd.Function):
    """Compiled backward is one node, so a stage's beginning has to be part of it. The compiler removes the copy."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, order: Tensor, key: Tensor) -> Tensor:
        context.order, context.key = order, key
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _observe(context.order, context.key, [gradient], True)
        return gradient, None, None


@dataclass(slots=True)
class Call:
    """A call of a function that is followed. `state` is what its `begin` returned."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    state: Any = None
    result: Any = None
    error: BaseException | None = None


class Interceptor:
    """Installs hooks and wrappers, and undoes them all when `cleanup` closes.

    `without_hooks` is for a framework that refuses to make a CUDA graph of a module that has any.
    """

    def __init__(self, cleanup: ExitStack, on_fault: Callable[[Exception], None], without_hooks: bool) -> None:
        self._cleanup, self._on_fault, self._without_hooks = cleanup, on_fault, without_hooks
        self._orders = (torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu"))  # For forward and for backward.
        self._first_id, self._hook_counts = RemovableHandle.next_id, Counter[int]()
        RemovableHandle.next_id += RESERVED_IDS
        self._class_hooks: dict[type, dict[int, tuple[list[Hook], list[Hook]]]] = {}

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, made unable to end the job, and hidden from the compiler and from selective checkpointing."""

        def guarded(*args: Any) -> Any:
            modes = torch_private.leave_checkpoint_modes()
            try:
                return function(*args)
            except Exception as error:
                return self._on_fault(error)
            finally:
                torch_private.enter_modes(modes)

        return torch.compiler.disable(guarded)

    def follow(
        self, owner: Any, name: str, begin: Callable[[Call], Any] | None, end: Callable[[Call], object] | None = None
    ) -> None:
        """Call these around a function of a class, a Python module or an object that is never copied, if it has one."""
        guarded_begin, guarded_end = self.guard(begin or ignore), self.guard(end or ignore)

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            call = Call(args, kwargs)
            call.state = guarded_begin(call)
            try:
                call.result = original(*args, **kwargs)
            except BaseException as error:
                call.error = error
                guarded_end(call)
                call.error = None  # Its traceback holds this frame, which would hold it and all the model's tensors.
                raise
            guarded_end(call)
            return call.result

        if owner is not None and hasattr(owner, name):
            wrap(self._cleanup, owner, name, around)

    def follow_compiled(self, owner: Any, name: str, read: Callable[..., Tensors], handle: Handler) -> None:
        """Where compiled code calls a function, hand over what `read` takes of its arguments."""
        order, key = self._orders[0], self._key(handle)

        def traced(*args: Any, **kwargs: Any) -> None:
            if tensors := read(*args, **kwargs):
                _observe(order, key, [None if tensor is None else tensor.detach() for tensor in tensors], False)

        wrap(self._cleanup, owner, name, lambda original, /, *args, **kwargs: original(*args, **kwargs), traced)

    def observe(
        self, module: nn.Module, read: Reader, handle: Handler, when: Literal["before", "after", "finally"],
        keeps_tensors: bool = False,
    ) -> None:  # fmt: skip
        """Read each call of a module `before` it, `after` it, or `finally`, where a failure shows as no output."""

        def handle_eager(arguments: Arguments, output: Any, has_gradients: bool) -> None:
            handle(() if when == "finally" and output is None else read(arguments, output), has_gradients)

        def handle_compiled(tensors: Tensors, has_gradients: bool) -> None:  # The compiler reuses their memory.
            handle([t.clone() if keeps_tensors and t is not None else t for t in tensors], has_gradients)

        names, key = parameter_names(module), self._key(handle_compiled)
        hook = _Observer(names, read, self.guard(handle_eager), self._orders[0], key)
        self._add(module, hook, before=when == "before", prepend=when == "after", always=when == "finally")

    def around(
        self, owner: Any, method: str | None, enter: Handler, leave: Handler, innermost: bool = True,
        in_backward: tuple[Callable[[], None], Callable[[], None]] | None = None,
    ) -> None:  # fmt: skip
        """Give `enter` the arguments of a module's or a method's call, and `leave` its output, or None if it raised.

        Compiled code calls them only with `in_backward`, which it calls as backward reaches the inputs and the output.
        """
        edges = []
        for handle, on_gradient in zip((enter, leave), in_backward or (None, None), strict=True):
            keys = on_gradient and (self._key(handle), self._key(lambda *_, call=on_gradient: call()))
            edges.append(_Edge(self.guard(handle), self._orders, keys))
        if method is None:
            self._add(owner, _BeforeCall(edges[0]), before=True)
            self._add(owner, _AfterCall(edges[1]), before=False, prepend=innermost, always=True)
            return
        if method in vars(owner):
            self._cleanup.callback(setattr, owner, method, vars(owner)[method])
        else:
            self._cleanup.callback(delattr, owner, method)
        setattr(owner, method, _Wrapper(owner, method, *edges))

    def before_other_hooks(self, module: nn.Module, enter: Handler) -> None:
        self._add(module, _BeforeCall(_Edge(self.guard(enter), self._orders, None)), before=True, prepend=True)

    def _key(self, handler: Handler) -> Tensor:
        """A tensor, and so an input of the graph. A number would make each layer compile anew."""
        key = next(_keys)
        _handlers[key] = self.guard(handler)
        self._cleanup.callback(_handlers.pop, key)
        return torch.tensor(key, device="cpu")

    def _add(self, module: nn.Module, hook: Hook, before: bool, prepend: bool = False, always: bool = False) -> None:
        if self._without_hooks:
            hooks = self._hooks_in_class(module)[0 if before else 1]
            hooks.insert(0 if prepend else len(hooks), hook if before or always else _unless_failed(hook))
            return
        # Like modules' hooks get the same ids. A compiled graph checks them, and would else serve one layer.
        next_id, RemovableHandle.next_id = RemovableHandle.next_id, self._first_id + self._hook_counts[id(module)]
        try:
            if before:
                handle = module.register_forward_pre_hook(hook, prepend=prepend, with_kwargs=True)
            else:
                handle = module.register_forward_hook(hook, prepend=prepend, with_kwargs=True, always_call=always)
            self._cleanup.callback(handle.remove)
        finally:
            RemovableHandle.next_id = next_id
        self._hook_counts[id(module)] += 1

    def _hooks_in_class(self, module: nn.Module) -> tuple[list[Hook], list[Hook]]:
        """Hooks that the module's class calls. They also see a call that replays a graph and skips `forward`."""
        if (cls := type(module)) not in self._class_hooks:
            by_module = self._class_hooks[cls] = {}

            def call(original: Callable[..., Any], called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                before, after = by_module.get(id(called), ((), ()))
                for hook in before:
                    hook(called, args, kwargs)
                output = None
                try:
                    output = original(called, *args, **kwargs)
                    return output
                finally:
                    for hook in after:
                        hook(called, args, kwargs, output)

            wrap(self._cleanup, cls, "__call__", call)
        return self._class_hooks[cls].setdefault(id(module), ([], []))


def ignore(*_: object) -> None:
    return None


def _unless_failed(hook: Hook) -> Hook:
    return lambda module, args, kwargs, output: None if output is None else hook(module, args, kwargs, output)


class _NotCopied:
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not recorded, and one that was saved loads without moescope: its hooks do nothing."""
        return partial, (nullcontext().__exit__,)


class _Observer(_NotCopied):
    def __init__(self, names: tuple[str, ...], read: Reader, eager: Hook, order: Tensor, key: Tensor) -> None:
        self.names, self.read, self.eager, self.order, self.key = names, read, eager, order, key

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, output: Any = None) -> None:
        arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        has_gradients = torch.is_grad_enabled()
        if not torch.compiler.is_compiling():
            self.eager(arguments, output, has_gradients)
            return
        try:
            tensors = [None if tensor is None else tensor.detach() for tensor in self.read(arguments, output)]
        except Exception:
            tensors = []
        _observe(self.order, self.key, tensors, has_gradients)


class _Edge:
    """Where a call begins or ends. Returns what is to go on in the place of `values`, if anything."""

    def __init__(self, eager: Hook, orders: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor] | None) -> None:
        self.eager, self.orders, self.keys = eager, orders, keys

    def __call__(self, values: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.eager(values, torch.is_grad_enabled())
            return None
        if self.keys is None or values is None:
            return None
        tensor = first_tensor(values)
        is_plain = tensor is not None and type(tensor) is Tensor
        _observe(self.orders[0], self.keys[0], [tensor.detach() if is_plain else None], torch.is_grad_enabled())  # type: ignore[union-attr]
        if tensor is None or not (is_plain and tensor.requires_grad and type(values) in (Tensor, tuple)):
            return None
        observed = _ObserveGradient.apply(tensor, self.orders[1], self.keys[1])
        return observed if type(values) is Tensor else (observed, *values[1:])


class _BeforeCall(_NotCopied):
    def __init__(self, edge: _Edge) -> None:
        self.edge = edge

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        observed = self.edge(args)
        return None if observed is None else (observed, kwargs)


class _AfterCall(_NotCopied):
    def __init__(self, edge: _Edge) -> None:
        self.edge = edge

    def __call__(self, module: nn.Module, args: tuple[Any, ...], *kwargs_and_output: Any) -> Any:
        return self.edge(kwargs_and_output[-1])


class _Wrapper:
    def __init__(self, owner: Any, method: str, enter: _Edge, leave: _Edge) -> None:
        self.owner, self.method, self.enter, self.leave = owner, method, enter, leave
        self.original = getattr(owner, method)
        self.was_replaced = method in vars(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        observed = self.enter(args)
        if torch.compiler.is_compiling():
            output = self.original(*(args if observed is None else observed), **kwargs)
            observed = self.leave(output)
            return output if observed is None else observed
        try:
            output = self.original(*args, **kwargs)
        except BaseException:
            self.leave(None)
            raise
        self.leave(() if output is None else output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets the plain method, bound to the copy."""
        if self.was_replaced:
            return partial, (self.original,)
        return partial, (getattr(type(self.owner), self.method), self.owner)
