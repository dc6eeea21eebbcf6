"""A question together with the command that asks it, and the figure that shows its answer."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import CannotAnswer, InputError, Source

Refusal = CannotAnswer | InputError
_FLAGS = {"start_ms": "from_ms", "end_ms": "to_ms", "changes": "set"}


@dataclass(frozen=True, slots=True)
class Question:
    command: str
    sources: tuple[Source, ...]
    call: Callable[[], Report]

    def answer(self) -> Report | Refusal:
        """That a source cannot answer is an answer too, which a page shows in the figure's place."""
        try:
            return self.call()
        except (CannotAnswer, InputError) as refusal:
            return refusal
        except OSError as error:
            return InputError(f"{error.filename or self.sources[0].path}: {error.strerror or error}.")


@dataclass(frozen=True, slots=True)
class Panel:
    """`about` explains its terms. With no `draw`, the table itself is shown."""

    title: str
    about: str
    question: Question
    draw: Callable[[Report], go.Figure] | None = None

    def figure(self, report: Report) -> go.Figure | CannotAnswer | None:
        if not report.table.num_rows and self.draw:
            return CannotAnswer("Nothing of this kind lies in the selection. Widen it.")
        try:
            return self.draw(report) if self.draw else None
        except CannotAnswer as refusal:
            return refusal


def ask(name: str, function: Callable[..., Report], *arguments: Source | Selection, **options: Any) -> Question:
    """The call and the command are made from the same arguments, so that they cannot drift apart."""
    sources = tuple(each for each in arguments if isinstance(each, Source))
    return Question(command(name, *arguments, **options), sources, lambda: function(*arguments, **options))


def command(name: str, *arguments: Source | Selection | str, **options: Any) -> str:
    """A tuple is one option with commas, and a list is the option repeated."""
    words, texts = ["moescope", name], [each for each in arguments if isinstance(each, str)]
    words += [str(each.path) for each in arguments if isinstance(each, Source)]
    for where in (each for each in arguments if isinstance(each, Selection)):
        options = {"step": where.step, "rank": where.rank, "layer": where.layer} | options
    for key, value in options.items():
        flag = "--" + _FLAGS.get(key, key).replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            if each is True:
                words.append(flag)
            elif each is not None and each is not False and each != "":
                words += [flag, ",".join(each) if isinstance(each, tuple) else str(each)]
    return shlex.join([*words, *["--"] * any(text.startswith("-") for text in texts), *texts])
