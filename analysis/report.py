"""What every question returns."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow as pa


class Note(str):
    """A fact, and advice that names one of the question's options. It reads as the command line words it.

    In `advice`, `{}` stands for the option: Note("Only step 7 is shown.", "step", "Choose another with {}."). A note or
    an error that names no option is a plain string.
    """

    fact: str
    option: str
    advice: str

    def __new__(cls, fact: str, option: str, advice: str) -> Note:
        note = super().__new__(cls, f"{fact} {advice.replace('{}', f'--{option}')}")
        note.fact, note.option, note.advice = fact, option, advice
        return note

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.fact, self.option, self.advice

    def naming(self, controls: Mapping[str, str]) -> str:
        """The note for a reader who has these controls, by option. Advice that needs another one is left out."""
        if self.option not in controls:
            return self.fact
        return f"{self.fact} {self.advice.replace('{}', controls[self.option])}"


@dataclass(frozen=True, slots=True)
class Report:
    """An answer as a sentence and a table, with what a reader must know to trust it."""

    table: pa.Table
    notes: tuple[str, ...] = ()  # The one that matters most comes first.
    passed: bool | None = None  # The verdict, where the question is a gate.
    headline: str = ""  # The answer in a sentence, worked out from the whole selection.

    @property
    def rows(self) -> list[dict[str, Any]]:
        return self.table.to_pylist()


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """A number with its noun: "1 rank", "1,024 ranks"."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
