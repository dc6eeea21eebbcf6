"""Read the fields of a Hugging Face config.json so that none goes unnoticed."""

import json
from typing import Any

from moescope.planning.errors import InputError

# Our key: their field, and transformers' default for it. A type in its place means that the field is required.
FieldTable = dict[str, tuple[str, Any]]


class HfFields:
    """A JSON object whose fields are removed as they are read."""

    def __init__(self, values: object, name: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{name or 'it'} is not a JSON object.")
        self.unread = dict(values)
        self.prefix = f"{name}." if name else ""

    def take(self, name: str, default: Any) -> Any:
        value = self.unread.pop(name, None)
        kind = default if isinstance(default, type) else type(default)
        if value is None and kind is default:
            raise InputError(f"{self.prefix}{name} is missing. Add it.")
        if value is None:
            return default
        if type(value) is int and abs(value) > 2**53:
            raise InputError(f"{self.prefix}{name} is too large. Correct it.")
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise InputError(f"{self.prefix}{name} = {json.dumps(value)} is not of type {kind.__name__}.")
        return kind(value)

    def take_all(self, table: FieldTable) -> dict[str, Any]:
        return {key: self.take(name, default) for key, (name, default) in table.items()}

    def take_nullable(self, name: str, default: int) -> int:
        """A size that null switches off, which gives 0, though its absence means `default`."""
        return self.take(name, 0 if name in self.unread else default)

    def take_layers(self, kind: str, other: str, default: tuple[int, ...], num_layers: int) -> tuple[int, ...]:
        """The layers that `layer_types` says are of this kind. All the rest must be of the other."""
        kinds = self.take("layer_types", [kind if layer in default else other for layer in range(num_layers)])
        if len(kinds) != num_layers or any(named not in (kind, other) for named in kinds):
            raise InputError(f'layer_types must give "{kind}" or "{other}" for each layer.')
        return tuple(layer for layer, named in enumerate(kinds) if named == kind)

    def only(self, name: str, allowed: Any, why: str = "") -> None:
        """Accept a field at the one value that we implement."""
        if (value := self.unread.pop(name, None)) not in (None, allowed):
            raise InputError(
                f"{self.prefix}{name} = {json.dumps(value)} is not implemented, only {json.dumps(allowed)}.{why}"
            )

    def drop(self, *names: str) -> None:
        self.unread = {name: value for name, value in self.unread.items() if name not in names}

    def finish(self) -> None:
        """Refuse what is left, unless it is null, false, 0 or empty: a feature that is switched off changes nothing."""
        if names := [self.prefix + name for name, value in self.unread.items() if value]:
            raise InputError(
                f"not implemented: {', '.join(names)}. Remove a field only if the model computes the same without it."
            )
