"""run.json as a typed value, parsed and checked once when a run is opened."""

from functools import cached_property
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from moescope.instrumentation import schema
from moescope.planning.errors import InputError

if TYPE_CHECKING:  # They load every model family, which a question about a trace does not need.
    from moescope.planning.config import Config
    from moescope.planning.placement import Placement

MAX_LAYERS = 4096
LAST_STEP = 2**31 - 1

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_Step = Annotated[int, msgspec.Meta(ge=0, le=LAST_STEP)]

PlacementSpan = tuple[int, int, "Placement"]  # The first and the last step under one placement.


class RankDevice(msgspec.Struct, frozen=True):
    rank: int | None = None
    node: int | None = None
    memory_bytes: float | None = None
    host_memory_bytes: float | None = None  # The node's memory, or its cgroup's limit if that is lower.


class RouterSizes(msgspec.Struct, frozen=True):
    num_experts: Annotated[int, msgspec.Meta(ge=0, le=schema.MAX_EXPERTS)] = 0  # 0 for a dense model.
    num_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)] = 0
    top_k: Annotated[int, msgspec.Meta(ge=0)] = 0
    expert_groups: _Size = 1  # Above 1, a token's experts come from only some of this many groups of neighbours.

    def __post_init__(self) -> None:
        if self.num_experts and not self.num_layers:
            raise ValueError("it has experts and no layers")


class ModelSizes(msgspec.Struct, frozen=True):
    """What `attach` found out about the model. A run of our trainer has its config instead."""

    hidden_size: int | None = None
    activation_bytes: int | None = None  # Of one element, as the experts get it.
    parameters: int | None = None
    flops_per_token: float | None = None  # Forward and backward, without recomputation.


class Sampling(msgspec.Struct, frozen=True):
    """What the recorder was set to record. 0 and None stand for never."""

    timing_every: int = 0
    memory_step: int | None = None


class Job(msgspec.Struct, frozen=True):
    """One start of the run, also if all its steps were trained again. Times are epoch seconds, None in version 1."""

    job: int  # Counts from 1.
    first_step: _Step | None = None  # None if it did not get to a step.
    last_step: _Step | None = None  # None while it runs.
    ranks: int | None = None
    process_started: float | None = None  # Of rank 0.
    started: float | None = None  # Where its first step's `wall_s` begins.
    ended: float | None = None  # For a job that was killed, its last heartbeat. None for the newest until it closes.
    status: str | None = None  # As it closed, or `killed` if the next job found it unclosed.


class Segment(msgspec.Struct, frozen=True):
    """The steps that one job trained. A resume begins a new segment, which may have another mesh."""

    first_step: _Step
    mesh: dict[str, _Size]  # Each axis with its size. Empty where it is not known.
    last_step: _Step | None = None  # None for the newest.
    placement: dict[str, Any] | None = None
    job: int | None = None  # None in version 1.
    absent_from: dict[int, _Step] = {}  # By rank, the first step that it recorded nothing of, as after DDP's join.

    @property
    def ranks(self) -> int | None:
        return prod(self.mesh.values()) if self.mesh else None

    def pipeline_stage(self, rank: int) -> int:
        return rank * self.mesh.get("pp", 1) // (self.ranks or 1)

    def ep_group(self, rank: int) -> int:
        tp = self.mesh.get("tp", 1)  # It counts fastest, and each of its indices has an all-to-all of its own.
        return rank // (self.mesh.get("ep", 1) * tp) * tp + rank % tp


UNKNOWN_SEGMENT = Segment(first_step=1, mesh={})


class Run(msgspec.Struct, frozen=True, dict=True):
    folder: Path
    info: dict[str, Any]  # The whole file. A trainer may add any key, in any shape.
    status: str | None = None  # As the job last wrote it. A job that was killed could not.
    last_step: _Step | None = None
    device: str | None = None
    devices: tuple[RankDevice, ...] = ()  # Of the newest segment.
    routing: RouterSizes = RouterSizes()
    record: Sampling = Sampling()
    sizes: ModelSizes = ModelSizes()
    jobs: tuple[Job, ...] = ()  # Empty in version 1.
    segments: tuple[Segment, ...] = (UNKNOWN_SEGMENT,)
    recording_notes: tuple[str, ...] = ()  # What `attach` could not record, and why.

    @property
    def ranks(self) -> int:
        """How many its newest job had."""
        return len(self.devices) or self.segments[-1].ranks or 1

    @cached_property
    def config(self) -> "Config | None":
        """The config, if our trainer made the run. Another trainer may have stored anything under that name."""
        from moescope.planning.config import from_dict

        stored = self.info.get("config")
        try:
            return from_dict(stored) if isinstance(stored, dict) else None
        except InputError:
            return None

    @cached_property
    def placements(self) -> list[PlacementSpan]:
        """Where the experts lived in each segment."""
        from moescope.planning.placement import parse_placement

        file = self.folder / schema.RUN_FILE
        if not all(segment.mesh for segment in self.segments):
            raise InputError(f"{file}: its list of segments is damaged. Copy the run again.")
        spans = []
        for segment in self.segments:
            stated = {"ep": segment.mesh.get("ep", 1), "layers": segment.placement or {}}
            spans.append((segment.first_step, segment.last_step or LAST_STEP, parse_placement(stated, file)))
        return spans

    def segment_at(self, step: int) -> Segment:
        begun = [segment for segment in self.segments if segment.first_step <= step]
        return begun[-1] if begun else self.segments[0]


def load_run(folder: Path) -> Run:
    try:
        info = schema.read_run(folder)
        stated = {key: value for key, value in info.items() if value not in (None, [])}
        return msgspec.convert(stated | {"folder": folder, "info": info}, Run, str_keys=True)
    except schema.RecordingError as error:
        raise InputError(str(error)) from None
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / schema.RUN_FILE} is damaged ({error}). Copy the run again.") from None
