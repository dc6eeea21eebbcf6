"""Look up what a range's or kernel's name means: in the user's TOML file first, then in the built-in tables.

docs/captures.md describes the file.
"""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moescope.analysis.sources.derived import classes, dialects
from moescope.analysis.sources.derived.dialects import COUNTS, Meaning, Rule
from moescope.instrumentation.labels import PHASES
from moescope.planning.errors import InputError

_CLASSES = (classes.COMMUNICATION, *classes.CLASSES)


@dataclass(slots=True)
class NameRules:
    range_rules: list[Rule] = field(default_factory=list)
    kernel_rules: list[tuple[re.Pattern[str], str]] = field(default_factory=list)
    by_timing: dict[str, bool] = field(default_factory=dict)  # Whether each of these kernels communicates.
    _meanings: dict[tuple[str, frozenset[str | None]], Meaning] = field(default_factory=dict)

    def meanings(self, names: list[str]) -> list[Meaning]:
        """What each of a process's names means."""
        rules = [*self.range_rules, *dialects.RULES]
        others = frozenset({rule.only_with for rule in rules}.intersection(names))
        for name in names:
            if (name, others) not in self._meanings:
                self._meanings[name, others] = dialects.meaning(name, rules, others)
        return [self._meanings[name, others] for name in names]

    def stated_class(self, name: str) -> str | None:
        return next((kind for pattern, kind in self.kernel_rules if pattern.search(name)), None)

    def kernel_class(self, name: str) -> str:
        if stated := self.stated_class(name):
            return stated
        if name in self.by_timing:
            return classes.COMMUNICATION if self.by_timing[name] else classes.local_class(name)
        return classes.kernel_class(name)


def load(file: Path) -> NameRules:
    try:
        stated = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file}: the file of names cannot be read ({error.strerror}). Check its path.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"{file}: this is not TOML ({error}). Put each pattern in single quotes.") from None
    for section, entries in stated.items():
        if section not in ("ranges", "kernels") or not isinstance(entries, dict):
            raise InputError(f"{file}: `{section}` is not one of its tables. Use [ranges] and [kernels].")
    vocabulary = NameRules()
    for pattern, entry in stated.get("ranges", {}).items():
        vocabulary.range_rules.append(_range_rule(file, pattern, entry))
    for pattern, kind in stated.get("kernels", {}).items():
        if kind not in _CLASSES:
            raise InputError(f"{file}: '{pattern}' = {kind!r} is no class of kernels. Use {', '.join(_CLASSES)}.")
        vocabulary.kernel_rules.append((_compile(file, pattern), kind))
    return vocabulary


def _range_rule(file: Path, pattern: str, entry: Any) -> Rule:
    entry = {"stage": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict) or set(entry) - {"stage", "phase"}:
        raise InputError(f"{file}: '{pattern}' takes a stage and a phase. Write {{ stage = 'mlp', phase = 'f' }}.")
    stage, phase = entry.get("stage"), entry.get("phase")
    if stage is not None and not (isinstance(stage, str) and re.fullmatch("[a-z_]+", stage)):
        raise InputError(f"{file}: '{pattern}' has the stage {stage!r}. Use lower-case letters, as in 'dispatch'.")
    if phase is not None and phase not in PHASES:
        raise InputError(f"{file}: '{pattern}' has the phase {phase!r}. Use {', '.join(PHASES)}.")
    compiled = _compile(file, pattern)
    if unknown := set(compiled.groupindex) - {*COUNTS, "phase"}:
        raise InputError(f"{file}: '{pattern}' names a group `{min(unknown)}`. Use {', '.join(COUNTS)} or phase.")
    return Rule(pattern, Meaning(stage=stage, phase=phase))


def _compile(file: Path, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(f"{file}: '{pattern}' is no regular expression ({error}). Escape with a backslash.") from None
