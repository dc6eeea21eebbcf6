"""A question together with the command that asks it, and the figure that shows its answer."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection, Spans
from moescope.analysis.sources.source import CannotAnswer, InputError, Source

Refusal = CannotAnswer | InputError
_FLAGS = {"start_ms": "from_ms", "end_ms": "to_ms", "changes": "set"}


@dataclass(frozen=True, slots=True)
class Question:
    command: str
    sources: tuple[Source, ...]
    call: Callable[[], Report]
    where: Selection | None = None
    # Its answer comes at once from a diagnosis that is held, but only after seconds from one that must be made again.
    needs_diagnosis: bool = False

    @property
    def scope(self) -> str:
        """Which steps, ranks and layers the answer is of, in words."""
        if self.where is None:
            return ""
        words = [_in_words(column, spans) for column, spans in self.where.spans().items()]
        if self.where.step is None:
            words.insert(0, "all steps" if any(source.run for source in self.sources) else "the whole source")
        return ", ".join(words)

    def answer(self) -> Report | Refusal:
        """A refusal is returned and not raised, so that a page can show it in the figure's place."""
        try:
            return self.call()
        except (CannotAnswer, InputError) as refusal:
            return refusal
        except OSError as error:
            return InputError(f"{error.filename or self.command}: {error.strerror or error}.")


@dataclass(frozen=True, slots=True)
class Panel:
    """`about` explains its terms, and `state` sums up its answer in a sentence. With no `draw`, the table is shown."""

    title: str
    about: str
    question: Question
    draw: Callable[[Report], go.Figure] | None = None
    state: Callable[[Report], str] | None = None

    def statement(self, report: Report) -> str:
        return self.state(report) if self.state and report.table.num_rows else ""

    def figure(self, report: Report) -> go.Figure | CannotAnswer | None:
        if not report.table.num_rows and self.draw:
            return CannotAnswer("Nothing of this kind lies in the selection. Widen it.")
        try:
            return self.draw(report) if self.draw else None
        except CannotAnswer as refusal:
            return refusal


def _in_words(column: str, spans: Spans) -> str:
    texts = [str(low) if low == high else f"{low}–{high}" for low, high in spans]
    one = len(spans) == 1 and spans[0][0] == spans[0][1]
    return f"{column if one else column + 's'} {', '.join(texts if len(texts) <= 8 else [*texts[:2], '…', texts[-1]])}"


def steps_in_words(steps: str) -> str:
    return _in_words("step", Selection(step=steps).spans()["step"])


def ask(name: str, function: Callable[..., Report], *arguments: Source | Selection, **options: Any) -> Question:
    """The call and the command are made from the same arguments, so that they cannot drift apart."""
    sources = tuple(argument for argument in arguments if isinstance(argument, Source))
    where = next((argument for argument in arguments if isinstance(argument, Selection)), None)
    return Question(command(name, *arguments, **options), sources, lambda: function(*arguments, **options), where)


def command(name: str, *arguments: Source | Selection | str, **options: Any) -> str:
    """A tuple is one option with commas, and a list is the option repeated."""
    words, texts = ["moescope", name], []
    for argument in arguments:
        match argument:
            case Source():
                words.append(str(argument.path))
            case Selection():
                options = {"step": argument.step, "rank": argument.rank, "layer": argument.layer} | options
            case _:
                texts.append(argument)
    for key, given in options.items():
        flag = "--" + _FLAGS.get(key, key).replace("_", "-")
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False and value != "":
                words += [flag, ",".join(value) if isinstance(value, tuple) else str(value)]
    if any(text.startswith("-") for text in texts):
        words.append("--")
    return shlex.join([*words, *texts])


def highest(report: Report, column: str) -> dict[str, Any]:
    """The row with the highest value in a column."""
    return report.table.sort_by([(column, "descending")]).slice(0, 1).to_pylist()[0]
