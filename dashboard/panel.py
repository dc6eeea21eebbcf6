"""A question together with the command that asks it, and the figure that shows its answer."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import plotly.graph_objects as go
import pyarrow as pa
import pyarrow.compute as pc

from moescope.analysis.report import Note, Report
from moescope.analysis.selection import Selection, Spans
from moescope.analysis.sources.source import CannotAnswer, InputError, Source
from moescope.analysis.timeline.delay import few_ranks_note

Refusal = CannotAnswer | InputError
# Where no step is selected, these questions are not of all that the source holds.
_UNSELECTED = dict.fromkeys(
    ("kernels", "kernel", "ranges", "breakdown", "roofline", "timeline", "perfetto"), "the whole capture"
) | dict.fromkeys(
    ("stages", "stragglers", "critical-path", "schedule", "replay", "diagnose", "whatif", "diff"), "the steady part"
)
_FLAGS = {"start_ms": "from_ms", "end_ms": "to_ms", "changes": "set"}


@dataclass(frozen=True, slots=True)
class Question:
    command: str
    sources: tuple[Source, ...]
    call: Callable[[], Report]
    where: Selection | None = None

    @property
    def scope(self) -> str:
        """Which steps, ranks and layers the answer is of, in words."""
        if self.where is None:
            return ""
        words = [_in_words(column, spans) for column, spans in self.where.spans().items()]
        if self.where.step is None:
            words.insert(0, _UNSELECTED.get(self.command.split()[1], "all steps"))
        return ", ".join(words)

    def file_name(self, ending: str) -> str:
        """For a download: the source, the question and its options, as in run-stages-step-7-by-rank.csv."""
        _, name, *words = shlex.split(self.command)
        options = words[next((place for place, word in enumerate(words) if word.startswith("--")), len(words)) :]
        sources = [source.path.resolve().name.partition(".")[0] for source in self.sources]
        return re.sub(r"[^\w.]+", "-", " ".join([*sources, name, *options]))[:120].strip("-") + ending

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
    """`about` explains its terms. With no `draw`, the table is shown.

    The line above it is the answer's own headline, or one that analysis gives through `state`. It is never worked out
    here, where only a part of the answer may be drawn.
    """

    title: str
    about: str
    question: Question
    draw: Callable[[Report], go.Figure] | None = None
    state: Callable[[Report], str] = lambda report: report.headline
    ranks: Sequence[int] | None = None  # Of a wide job, the few to draw.

    def notes(self, report: Report) -> tuple[str, ...]:
        if self.ranks is None or (count := len(report.table["rank"].unique())) <= len(self.ranks):
            return report.notes
        return few_ranks_note(self.ranks, count), *report.notes

    def figure(self, report: Report) -> go.Figure | CannotAnswer | None:
        if self.ranks is not None:
            report = replace(report, table=report.table.filter(pc.is_in(report.table["rank"], pa.array(self.ranks))))
        if not report.table.num_rows and self.draw:
            return CannotAnswer("Nothing of this kind lies in the selection. Widen it.")
        try:
            return self.draw(report) if self.draw else None
        except CannotAnswer as refusal:
            return refusal


def worded(message: str | Exception, controls: Mapping[str, str]) -> str:
    """A note or a refusal for a reader who has these controls, by option."""
    text = message.args[0] if isinstance(message, Refusal) else message
    return text.naming(controls) if isinstance(text, Note) else str(text)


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
