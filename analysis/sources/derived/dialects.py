"""Read step, layer, stage and mesh position from range names: ours, DeepSeek's, PithTrain's and the profiler's."""

import re
from functools import lru_cache

from moescope.instrumentation.labels import LAYER_STAGES, Label, parse

NOTHING = Label()
_DEEPSEEK = re.compile(r"(attn|dispatch|mlp|combine)\(([FBW])\)")
_PITHTRAIN_STAGE = re.compile(r"layer(\d{1,6})\.stage([1-5])_([fbw])", re.ASCII)
_PITHTRAIN_RANK = re.compile(r"(rank=\d+); ([^;]+);.*")
_STEP = re.compile(r"ProfilerStep#(\d{1,9})|(?i:(?:train[ _])?(?:step|iter|iteration))[ _#:]*(\d{1,9})", re.ASCII)
_PIPELINE = re.compile(r"(send|recv)[_-](forward|backward)|(forward|backward)[_-](send|recv)|pipeline[_ ](send|recv)")


@lru_cache(maxsize=1 << 16)
def label(name: str, own_steps: bool = False) -> Label:
    """With `own_steps`, only our grammar states a step: the profiler counts its own from where it started."""
    if ours := parse(name):
        return ours
    if match := _DEEPSEEK.fullmatch(name):
        return Label(stage=match[1].replace("attn", "attention"), phase=match[2].lower())
    if match := _PITHTRAIN_STAGE.fullmatch(name):
        return Label(layer=int(match[1]), stage=LAYER_STAGES[int(match[2]) - 1], phase=match[3])
    if match := _PITHTRAIN_RANK.fullmatch(name):
        return parse(f"{match[1]} {match[2]}") or parse(match[1]) or NOTHING
    if (match := _STEP.fullmatch(name)) and not own_steps:
        return Label(step=int(match[1] or match[2]))
    return Label(stage="pipeline") if _PIPELINE.search(name) else NOTHING
