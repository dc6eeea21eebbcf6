"""Reword the command line's notes for a page: name a control in place of each flag, or drop the advice."""

import re
from collections.abc import Mapping

# The flags of questions. Those of other programs, and `--set` for a trainer, are advice that holds on a page too.
_FLAG = re.compile(
    r"(?<![\w-])--(step|rank|layer|ep|by|top|buckets|device|peak-tflops|peak-gb-s|match|force|pool|effort|spare|to|for"
    r"|names|operators|limit|from-ms|to-ms|fail-above|tolerance|gpus|fit|imbalance|experts|tokenizer|node-size)"
    r"(?![\w-])(?: (?:N|K|FILE|DEVICE)\b)?"
)
_ALTERNATIVE = re.compile(f", or {_FLAG.pattern}(?=[.;)])")
_COMMAND = re.compile(r"(`[^`]*`)")
_CLAUSE_END = re.compile(r"(?<=[.;]) ")

SIDEBAR = {"step": "Step", "rank": "Rank", "layer": "Layer"}


def without_flags(note: str, controls: Mapping[str, str]) -> str:
    """`controls` gives the title of each flag's control. Whole commands in backticks stay as they are."""
    note = _ALTERNATIVE.sub(lambda alternative: alternative[0] if alternative[1] in controls else "", note)
    kept = []
    for clause in _CLAUSE_END.split(note):
        parts = _COMMAND.split(clause)
        if all(flag in controls for part in parts[::2] for flag in _FLAG.findall(part)):
            parts[::2] = [_FLAG.sub(lambda flag: f"“{controls[flag[1]]}”", part) for part in parts[::2]]
            kept.append("".join(parts))
        elif not kept:  # The first clause states the fact, so keep it without the dashes.
            parts[::2] = [_FLAG.sub(lambda flag: flag[1], part) for part in parts[::2]]
            kept.append("".join(parts))
    text = " ".join(kept)
    return text[:-1] + "." if text.endswith(";") else text
