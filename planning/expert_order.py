"""The order of a renumbered model's experts, as its config.json and its runs' run.json keep it.

    {"format": 1, "layers": {"3": "2 0 3 1"}}

Expert 0 of layer 3 is the original's expert 2. A layer that is left out has its original order. The ids are one string
a layer, because transformers writes a list with a line for each item, and prints the whole config as it loads.
"""

from pathlib import Path
from typing import Any

from moescope.planning.errors import InputError

CONFIG_KEY = "moescope_expert_order"  # transformers keeps it when it saves the model again.
FORMAT = 1

ExpertOrder = dict[int, list[int]]  # For each layer, the original id of each expert.


def parse_order(stored: Any, num_experts: int, file: str | Path) -> ExpertOrder:
    if not stored:
        return {}
    try:
        if stored["format"] != FORMAT:
            raise InputError(f"{file}: its order of experts has format {stored['format']!r}. Upgrade moescope.")
        order = {int(layer): [int(expert) for expert in ids.split()] for layer, ids in stored["layers"].items()}
        if any(sorted(ids) != list(range(num_experts)) for ids in order.values()):
            raise ValueError(f"a layer does not list each of {num_experts} experts once")
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file}: its order of experts is damaged ({error}). Copy the file again.") from None
    return order


def store_order(order: ExpertOrder) -> dict[str, Any]:
    """Empty if every layer has its original order."""
    layers = {str(layer): " ".join(map(str, ids)) for layer, ids in sorted(order.items()) if ids != sorted(ids)}
    return {"format": FORMAT, "layers": layers} if layers else {}


def translation(order: ExpertOrder, other: ExpertOrder, layer: int, num_experts: int) -> list[int]:
    """For each expert of a layer in one order, its id in the other."""
    unchanged = list(range(num_experts))
    other_id = {original: expert for expert, original in enumerate(other.get(layer, unchanged))}
    return [other_id[original] for original in order.get(layer, unchanged)]
