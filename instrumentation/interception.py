"""Hooks that can be left in someone else's model: they never raise, and survive torch.compile and copying.

Compiled code cannot run a Python hook without breaking its graph, which `fullgraph=True` makes an error. So there an
observer's reader is traced with the model, and an opaque operator hands what it read to the handler.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moescope.instrumentation import torch_private
from moescope.instrumentation.frameworks.layout import Arguments, parameter_names

RESERVED_IDS = 64  # More than the hooks on any one module.

Tensors = Sequence[Tensor | None]
Reader = Callable[[Arguments, Any], Tensors]
Handler = Callable[[Tensors, bool], None]  # Gets what was read, and whether the call was one of training.

_handlers: dict[int, Handler] = {}  # An operator takes only tensors and numbers, so it finds its handler by a key.
_keys = itertools.count()


@torch.library.custom_op("moescope::observe", mutates_args=("order",))
def _observe(order: Tensor, key: Tensor, tensors: list[Tensor | None], training: bool) -> None:
    """Declared to change `order`, so that the compiler neither drops these calls nor reorders them."""
    if (handler := _handlers.get(int(key))) and not torch_private.in_backward():
        handler([None if tensor is None else tensor.clone() for tensor in tensors], training)  # Buffers are reused.


@_observe.register_fake
def _(order: Tensor, key: Tensor, tensors: list[Tensor | None], training: bool) -> None:
    return None


class Interceptor:
    """Installs hooks and wrappers, and undoes them all when `cleanup` closes."""

    def __init__(self, cleanup: ExitStack, device: torch.device, report: Callable[[str], None]) -> None:
        self.saw_compiled_code = False
        self._cleanup, self._on_gpu, self._report = cleanup, device.type == "cuda", report
        self._order = torch.zeros(1, device="cpu")
        self._first_id, self._hook_counts = RemovableHandle.next_id, Counter[int]()
        RemovableHandle.next_id += RESERVED_IDS

    def guard(self, function: Callable[..., Any]) -> Callable[..., None]:
        """The function, made unable to end the job or to disturb the capture of a CUDA graph."""

        def guarded(*args: Any) -> None:
            try:
                if self._on_gpu and torch.cuda.is_current_stream_capturing():
                    self._report("CUDA graphs replay without hooks, so their steps are not recorded. Turn them off.")
                else:
                    function(*args)
            except Exception as error:
                self._report(f"Part of a step was not recorded, and training goes on: {type(error).__name__}: {error}")

        return guarded

    def observe(
        self, module: nn.Module, read: Reader, handle: Handler, when: Literal["before", "after", "finally"]
    ) -> None:
        """Read each call of a module `before` it, `after` it, or `finally`, where a failure shows as no output."""

        def handle_compiled(tensors: Tensors, training: bool) -> None:
            self.saw_compiled_code = True
            handle(tensors, training)

        def handle_eager(arguments: Arguments, output: Any, training: bool) -> None:
            if not torch_private.in_backward():
                handle(() if when == "finally" and output is None else read(arguments, output), training)

        key = next(_keys)
        _handlers[key] = self.guard(handle_compiled)
        self._cleanup.callback(_handlers.pop, key)
        eager = torch.compiler.disable(self.guard(handle_eager))
        hook = _Observer(parameter_names(module), read, eager, self._order, torch.tensor(key, device="cpu"))
        if when == "before":
            self._register(module, module.register_forward_pre_hook, hook, with_kwargs=True)
        else:
            options = {"always_call": True} if when == "finally" else {"prepend": True}
            self._register(module, module.register_forward_hook, hook, with_kwargs=True, **options)

    def around(
        self,
        owner: Any,
        method: str | None,
        enter: Callable[[Any], None],
        leave: Callable[[Any], None],
        innermost: bool = True,
    ) -> None:
        """Give `enter` a call's arguments and `leave` its output, or None if it raised. Compiled code skips both."""
        enter, leave = torch.compiler.disable(self.guard(enter)), torch.compiler.disable(self.guard(leave))
        if method is not None:
            self.replace(owner, method, _Wrapper(owner, method, enter, leave))
            return
        self._register(owner, owner.register_forward_pre_hook, _EagerHook(enter))
        self._register(owner, owner.register_forward_hook, _EagerHook(leave), always_call=True, prepend=innermost)

    def before_other_hooks(self, module: nn.Module, enter: Callable[[Any], None]) -> None:
        hook = _EagerHook(torch.compiler.disable(self.guard(enter)))
        self._register(module, module.register_forward_pre_hook, hook, prepend=True)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        """Set an attribute of an object, a class or a Python module until the recorder closes."""
        if name in vars(owner):
            self._cleanup.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._cleanup.callback(delattr, owner, name)
        setattr(owner, name, replacement)

    def _register(
        self, module: nn.Module, register: Callable[..., RemovableHandle], hook: Any, **options: bool
    ) -> None:
        """Give like modules' hooks the same ids. A compiled graph checks them, and would else serve one layer."""
        next_id, RemovableHandle.next_id = RemovableHandle.next_id, self._first_id + self._hook_counts[id(module)]
        try:
            self._cleanup.callback(register(hook, **options).remove)
        finally:
            RemovableHandle.next_id = next_id
        self._hook_counts[id(module)] += 1


def _do_nothing(*args: Any) -> None:
    return None


class _NotCopied:
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, such as a reference policy, is not recorded."""
        return partial, (_do_nothing,)


class _Observer(_NotCopied):
    def __init__(
        self, names: tuple[str, ...], read: Reader, eager: Callable[..., None], order: Tensor, key: Tensor
    ) -> None:
        # The key is a tensor, and so an input of the graph. A number would make each layer compile anew.
        self.names, self.read, self.eager, self.order, self.key = names, read, eager, order, key

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: Arguments, output: Any = None) -> None:
        arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        training = module.training and torch.is_grad_enabled()
        if not torch.compiler.is_compiling():
            self.eager(arguments, output, training)
            return
        try:
            tensors = [None if tensor is None else tensor.detach() for tensor in self.read(arguments, output)]
        except Exception:
            tensors = []
        _observe(self.order, self.key, tensors, training)


class _EagerHook(_NotCopied):
    def __init__(self, function: Callable[[Any], None]) -> None:
        self.function = function

    def __call__(self, module: nn.Module, *args_and_output: Any) -> None:
        if not torch.compiler.is_compiling():
            self.function(args_and_output[-1])


class _Wrapper:
    def __init__(self, owner: Any, method: str, enter: Callable[[Any], None], leave: Callable[[Any], None]) -> None:
        self.owner, self.method, self.enter, self.leave = owner, method, enter, leave
        self.original = getattr(owner, method)
        self.was_replaced = method in vars(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.original(*args, **kwargs)
        self.enter(args)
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
