"""The grammar of range names, shared by the code that writes ranges and the code that reads them.

A label is `key=value` pairs joined by spaces. Ranges nest, and an inner one inherits what the outer ones state:

    rank=3 pp=1/2 dp=0/1 cp=0/1 ep=1/2
      step=7
        microbatch=2
          layer=5 stage=mlp phase=b
          layer=5 stage=combine phase=b wait=1
        stage=optimizer

This module imports nothing heavy, so that analysis can use it on a laptop without torch.
"""

import re
from dataclasses import dataclass, fields
from typing import Final

LAYER_STAGES = ("attention", "dispatch", "mlp", "combine", "aggregate")
OTHER_STAGES = ("data", "embed", "head", "pipeline", "gather_params", "reduce_grads", "optimizer", "checkpoint")
COMM_STAGES = ("dispatch", "combine", "pipeline", "gather_params", "reduce_grads")
GC_STAGE = "gc"  # A pause of Python's garbage collector. It lies inside whichever stage it interrupted.
PHASES = ("f", "b", "w")  # Forward, backward for the inputs, backward for the weights.
AXES = ("pp", "dp", "cp", "ep")
ALL_AXES = (*AXES, "tp")  # Other trainers also split tensors.

# A stage's microbatch, layer, name and phase. A plain tuple, since a step makes thousands.
StageLabels = tuple[int | None, int | None, str, str | None]
STAGE: Final = 2  # The index of the stage's name in it.

# Nsight Systems records while the range of this name is open.
CAPTURE = "moescope_capture"

_PAIR = re.compile(
    r"(?P<count>rank|step|microbatch|layer|wait)=\d{1,9}"
    r"|(?P<axis>pp|dp|cp|ep|tp)=\d{1,9}/\d{1,9}"
    r"|stage=[a-z_]+|phase=[fbw]",
    re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Label:
    """What a range says about the work inside it. `str(label)` is the range's name."""

    rank: int | None = None
    pp: tuple[int, int] | None = None  # (index, size), like the three below.
    dp: tuple[int, int] | None = None
    cp: tuple[int, int] | None = None
    ep: tuple[int, int] | None = None
    step: int | None = None
    microbatch: int | None = None
    layer: int | None = None
    stage: str | None = None
    phase: str | None = None
    wait: int | None = None  # 1 where compute is blocked on the stage, which was issued earlier.
    tp: tuple[int, int] | None = None

    def __str__(self) -> str:
        stated = ((field.name, getattr(self, field.name)) for field in fields(self))
        return " ".join(
            f"{key}={value[0]}/{value[1]}" if key in ALL_AXES else f"{key}={value}"
            for key, value in stated
            if value is not None
        )


def parse(name: str) -> Label | None:
    """Read a range's name back, or return None if it is not in this grammar."""
    stated: dict = {}
    for pair in name.split(" "):
        match = _PAIR.fullmatch(pair)
        if match is None:
            return None
        key, value = pair.split("=")
        if match["axis"]:
            stated[key] = tuple(map(int, value.split("/")))
        else:
            stated[key] = int(value) if match["count"] else value
    return Label(**stated)
