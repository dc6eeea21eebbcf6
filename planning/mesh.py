"""The four parallel axes, and a rank's coordinates on them."""

from dataclasses import dataclass
from typing import NamedTuple


class MeshCoordinates(NamedTuple):
    pp: int
    dp: int
    cp: int
    ep: int


@dataclass(frozen=True, slots=True)
class Mesh:
    """The sizes of the axes. Ranks are numbered with ep fastest, which keeps the all-to-all within a node."""

    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    replicas: int = 1  # dp is cut into this many runs of neighbours, and each run holds the whole state (HSDP).

    @property
    def size(self) -> int:
        return self.pp * self.dp * self.cp * self.ep

    @property
    def data_ranks(self) -> int:
        """How many ranks of a pipeline stage hold different sequences."""
        return self.dp * self.ep

    @property
    def stage_size(self) -> int:
        """The ranks of one pipeline stage."""
        return self.dp * self.cp * self.ep

    @property
    def dense_shards(self) -> int:
        """How many ranks share out one copy of a dense parameter and its optimizer state."""
        return self.stage_size // self.replicas

    @property
    def expert_shards(self) -> int:
        """The same for one ep rank's experts."""
        return self.dense_shards // self.ep

    def position(self, rank: int) -> MeshCoordinates:
        rest, ep = divmod(rank, self.ep)
        rest, cp = divmod(rest, self.cp)
        return MeshCoordinates(*divmod(rest, self.dp), cp, ep)
