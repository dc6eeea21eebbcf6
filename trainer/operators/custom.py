"""Makes a function a custom op: torch.compile calls it without tracing it, and a profile shows its name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from moescope.instrumentation import torch_private

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("moescope", "FRAGMENT")


def custom_op(name: str, fake: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    """`fake` takes the same arguments, and returns empty results with the right shapes, dtypes and strides.

    The op has no gradient. It must return new tensors, and change only the arguments named in `mutates`.
    torch.library.custom_op would do as well, but its first call imports the compiler, which takes seconds.
    """

    def register(function: Function) -> Function:
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        _LIBRARY.define(name + schema, tags=torch.Tag.pt2_compliant_tag)
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"moescope::{name}", fake, lib=_LIBRARY)
        operator = getattr(torch.ops.moescope, name).default

        def call(*args: Any) -> Any:
            # The dispatcher costs the host about as much as a launch, so it is skipped unless something traces it.
            if torch.compiler.is_compiling() or torch.is_grad_enabled() or torch_private.operators_are_watched():
                return operator(*args)
            return function(*args)

        return cast(Function, call)

    return register
