"""The placement file: which experts each rank of an expert-parallel group holds, layer by layer.

    {"format": 1, "ep": 2, "layers": {"3": [[0, 3], [1, 2]]}}
    {"format": 2, "ep": 2, "spare": 1, "layers": {"3": [[0, 3, 1], [1, 2, 0]]}}

In format 2 each rank lists `spare` more experts, so some are on several ranks. moescope writes a rank's copies last.
A layer that the file leaves out keeps the default, in which each rank holds neighbouring experts.
"""

import json
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moescope.planning.config import Config
from moescope.planning.errors import InputError
from moescope.planning.files import write_text

FORMAT = 2  # A placement without copies is still written as 1, which every release reads.
MAX_BYTES = 16 << 20  # A hundred layers of a thousand experts take under 1 MB.
_SHAPE = 'Write {"ep": N, "layers": {"3": [[experts of rank 0], ...]}}, as `moescope placement --to FILE` does.'


@dataclass(frozen=True, slots=True)
class Placement:
    """`layers[layer][rank]` lists the experts that a rank holds, by the model's own ids, its `spare` copies too."""

    ep: int
    layers: dict[int, list[list[int]]] = field(default_factory=dict)
    spare: int = 0

    def held(self, layer: int, num_experts: int) -> list[list[int]]:
        """Each rank's experts in one layer, with its copies."""
        size = num_experts // self.ep
        return self.layers.get(layer) or [list(range(rank * size, (rank + 1) * size)) for rank in range(self.ep)]

    def experts(self, layer: int, num_experts: int) -> list[list[int]]:
        """The experts that are at home on each rank: those whose parameters and optimizer state it keeps."""
        held = self.held(layer, num_experts)
        homes = _homes(held, num_experts) if self.spare else held
        if homes is None:
            raise InputError(
                f"layer {layer} of the placement cannot give each rank {num_experts // self.ep} experts of its own and "
                f"{self.spare} copies, as the trainer needs. Make one with `moescope placement --spare {self.spare}`."
            )
        return homes

    def copies(self, layer: int, num_experts: int) -> list[list[int]]:
        """Each rank's copies of other ranks' experts."""
        pairs = zip(self.held(layer, num_experts), self.experts(layer, num_experts), strict=True)
        return [[expert for expert in held if expert not in homes] for held, homes in pairs]

    def ranks(self, layer: int, num_experts: int) -> list[int]:
        """The home of each expert of one layer."""
        home = {expert: rank for rank, homes in enumerate(self.experts(layer, num_experts)) for expert in homes}
        return [home[expert] for expert in range(num_experts)]

    def without_copies(self, num_experts: int) -> "Placement":
        return Placement(self.ep, {layer: self.experts(layer, num_experts) for layer in self.layers})

    def check(self, name: str | Path, *, ep: int, num_experts: int, moe_layers: Collection[int]) -> None:
        """Refuse a placement that was made for another mesh or model. `name` is what the message calls it."""
        again = f"Make one for this model with `moescope placement RUN --ep {ep} --to FILE`."
        if self.ep != ep:
            raise InputError(f"{name} places experts on ep = {self.ep} ranks, but ep is {ep}. {again}")
        for layer, ranks in self.layers.items():
            if layer not in moe_layers:
                raise InputError(f"{name} places layer {layer}, which is not one of the model's MoE layers. {again}")
            if (placed := sum(map(len, ranks)) - ep * self.spare) != num_experts:
                raise InputError(f"{name} places {placed} experts in layer {layer}, which has {num_experts}. {again}")

    def to_json(self) -> dict[str, Any]:
        header = {"format": FORMAT, "ep": self.ep, "spare": self.spare} if self.spare else {"format": 1, "ep": self.ep}
        return header | {"layers": {str(layer): self.layers[layer] for layer in sorted(self.layers)}}


def _homes(held: list[list[int]], num_experts: int) -> list[list[int]] | None:
    """Give each expert one of its ranks, and each rank equally many: those that it lists first, if that will do."""
    size = num_experts // len(held)
    home: dict[int, int] = {}
    for rank, experts in enumerate(held):
        for expert in experts[:size]:
            home.setdefault(expert, rank)
    at_home = Counter(home.values())
    for rank in range(len(held)):
        if not all(_take_one_more(rank, held, home) for _ in range(size - at_home[rank])):
            return None
    return [[expert for expert in experts if home[expert] == rank] for rank, experts in enumerate(held)]


def _take_one_more(start: int, held: list[list[int]], home: dict[int, int]) -> bool:
    """An augmenting path: a rank takes an expert from another, which takes another, until one had no home."""
    gives: dict[int, tuple[int, int] | None] = {start: None}  # The expert that a rank gives up, and to which rank.
    queue = deque([start])
    while queue:
        rank = queue.popleft()
        for expert in held[rank]:
            if expert not in home:
                move: tuple[int, int] | None = expert, rank
                while move is not None:
                    home[move[0]] = move[1]
                    move = gives[move[1]]
                return True
            if home[expert] not in gives:
                gives[home[expert]] = expert, rank
                queue.append(home[expert])
    return False


def parse_placement(data: Any, name: str | Path) -> Placement:
    """Check decoded JSON: in every layer, each expert is placed somewhere and the ranks hold equally many."""
    if not isinstance(data, dict) or not isinstance(data.get("layers"), dict) or "ep" not in data:
        raise InputError(f"{name} is not a placement. {_SHAPE}")
    if (version := data.get("format", FORMAT)) not in (1, FORMAT):
        way_out = "Upgrade moescope" if type(version) is int else f"Write it as the number {FORMAT}"
        raise InputError(f"{name} has format {version!r}, and this moescope reads 1 and {FORMAT}. {way_out}.")
    ep, spare = data["ep"], 0 if version == 1 else data.get("spare")
    if type(ep) is not int or ep < 1:
        raise InputError(f"{name}: ep = {ep!r} is not a positive whole number. {_SHAPE}")
    if spare is not None and (type(spare) is not int or spare < 0):
        raise InputError(f"{name}: spare = {spare!r} is not a number of copies. Give a whole number, or leave it out.")
    layers = {}
    for key, ranks in data["layers"].items():
        if not (key.isascii() and key.isdigit() and len(key) < 10) or int(key) in layers:
            raise InputError(f"{name}: {key!r} is not a layer's number, or repeats one. {_SHAPE}")
        if problem := _shape_problem(ranks, ep):
            raise InputError(f"{name}: layer {key} {problem}. {_SHAPE}")
        if spare is None:
            spare = _spare_slots(ranks)
        if problem := _experts_problem(ranks, spare):
            raise InputError(f"{name}: layer {key} {problem}. {_SHAPE}")
        layers[int(key)] = ranks
    return Placement(ep, layers, spare or 0)


def _shape_problem(ranks: Any, ep: int) -> str | None:
    if not isinstance(ranks, list) or not all(isinstance(held, list) for held in ranks):
        return "is not a list of experts for each rank"
    if len(ranks) != ep:
        return f"lists {len(ranks)} ranks, but ep is {ep}"
    if len(sizes := sorted({len(held) for held in ranks})) > 1 or sizes == [0]:
        return f"gives ranks {' or '.join(map(str, sizes))} experts, and each must hold equally many, at least one"
    wrong = [expert for held in ranks for expert in held if type(expert) is not int]
    return f"names expert {wrong[0]!r}, which is no whole number" if wrong else None


def _spare_slots(ranks: list[list[int]]) -> int:
    """The copies per rank, for a file that does not state them."""
    distinct = len({expert for held in ranks for expert in held})
    return (sum(map(len, ranks)) - distinct) // len(ranks)


def _experts_problem(ranks: list[list[int]], spare: int) -> str | None:
    if spare >= len(ranks[0]):
        return f"lists {len(ranks[0])} experts per rank, which leaves none beside spare = {spare} copies"
    num_experts = len(ranks) * (len(ranks[0]) - spare)
    times = Counter(expert for held in ranks for expert in held)
    if outside := [expert for expert in times if not 0 <= expert < num_experts]:
        return f"names expert {outside[0]}, outside 0 to {num_experts - 1}"
    if missing := [expert for expert in range(num_experts) if expert not in times]:
        repeated, count = times.most_common(1)[0]
        return f"places expert {repeated} {count} times, and expert {missing[0]} nowhere"
    for rank, held in enumerate(ranks):
        repeated, count = Counter(held).most_common(1)[0]
        if count > 1:
            return f"places expert {repeated} {count} times on rank {rank}, where one is enough"
    return None


def read_placement(path: str | Path) -> Placement:
    def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [(key.strip().lower(), value) for key, value in pairs]
        if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise ValueError(f"the key {repeated[0]!r} appears twice")
        return dict(pairs)

    def number(text: str) -> float:
        """Tools that keep ids in arrays of floats write 3.0."""
        return int(value) if (value := float(text)).is_integer() else value

    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MB")
        # Given bytes, json handles byte-order marks and UTF-16.
        data = json.loads(raw, object_pairs_hook=refuse_repeated_keys, parse_float=number)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Write one with `moescope placement --to FILE`.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a placement: {error}. {_SHAPE}") from None
    return parse_placement(data, path)


def with_placement(config: Config) -> tuple[Config, Placement]:
    """The placement that a config names. Its copies set `parallel.spare_experts`, unless that is above 0 already."""
    if not (path := config.parallel.placement):
        return config, Placement(config.mesh.ep)
    placement, model = read_placement(Path(path).expanduser()), config.model
    placement.check(path, ep=config.mesh.ep, num_experts=model.num_experts, moe_layers=model.moe_layers)
    placement.without_copies(model.num_experts)  # Refuses one that has no homes.
    parallel = replace(config.parallel, spare_experts=config.parallel.spare_experts or placement.spare)
    return replace(config, parallel=parallel), placement


def write_placement(placement: Placement, path: str | Path) -> None:
    """Write one layer per line, so that two placements can be compared with `diff`."""
    header = placement.to_json()
    lines = ",\n".join(f'  "{layer}": {json.dumps(ranks)}' for layer, ranks in header.pop("layers").items())
    write_text(Path(path), f'{json.dumps(header)[:-1]}, "layers": {{\n{lines}\n}}}}\n')
