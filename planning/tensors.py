"""A family's parameters as a table: our name for each, and the Hugging Face tensors that it is stacked from."""

Shape = tuple[int, ...]
Pieces = dict[str, Shape]  # Stacked along their first axis, in this order, they make one parameter of ours.
Tensors = dict[str, Pieces]


def stacked_shape(pieces: Pieces) -> Shape:
    first, *_ = pieces.values()
    return (sum(shape[0] for shape in pieces.values()), *first[1:])


def linear(name: str, inputs: int, outputs: dict[str, int], bias: bool = False) -> Tensors:
    """One projection of ours. `outputs` names each Hugging Face module that it holds, with its output features."""
    tensors: Tensors = {f"{name}.weight": {f"{module}.weight": (rows, inputs) for module, rows in outputs.items()}}
    if bias:
        tensors[f"{name}.bias"] = {f"{module}.bias": (rows,) for module, rows in outputs.items()}
    return tensors


def norm(name: str, module: str, width: int) -> Tensors:
    return {f"{name}.weight": {f"{module}.weight": (width,)}}


def gated_mlp(name: str, module: str, hidden_size: int, width: int, bias: bool = False) -> Tensors:
    gate_up = linear(f"{name}.gate_up", hidden_size, {f"{module}.gate_proj": width, f"{module}.up_proj": width}, bias)
    return gate_up | linear(f"{name}.down", width, {f"{module}.down_proj": hidden_size}, bias)
