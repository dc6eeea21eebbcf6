"""The arguments and options that all questions share, declared once."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ForwardRef, get_args

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import (
    SOURCE,
    Format,
    FormatOption,
    LayerOption,
    OutOption,
    RankOption,
    StepOption,
    VerboseOption,
)
from moescope.cli.output import emit, open_source
from moescope.cli.progress import progress

if TYPE_CHECKING:  # Importing it loads DuckDB, which `--help` and a stored answer do without.
    from moescope.analysis.sources.source import Source

OpenSource = Annotated["Source", SOURCE]
SourceA = Annotated["Source", typer.Argument(metavar="A", help="The source before a change.")]
SourceB = Annotated["Source", typer.Argument(metavar="B", help="The source after it.")]

NamesOption = Annotated[
    Path | None,
    typer.Option(
        "--names", metavar="FILE", exists=True, dir_okay=False, help="A TOML file that maps range names to stages."
    ),
]
CaptureOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Of several captures in one folder, the N-th in time; by default the last."),
]
_SELECTORS = {"step": StepOption, "rank": RankOption, "layer": LayerOption}

Printer = Callable[[Report, Format, Path | None, bool], None]


def question(
    select: Sequence[str] = ("step", "rank", "layer"), captures: bool = False, keep: bool = False, show: Printer = emit
) -> Callable[[Callable[..., Report]], Callable[..., None]]:
    """Make a command from a function that returns a Report. It gains --format, --out and --verbose.

    A parameter of type Source is given as a path, and `where` as the options in `select`. A question that reads
    `captures` also takes --names and --capture. With `keep`, the answer follows from the files and options alone,
    and is cached.
    """

    def decorate(ask: Callable[..., Report]) -> Callable[..., None]:
        parameters = dict(inspect.signature(ask, eval_str=True).parameters)
        selectors = select if parameters.pop("where", None) else ()
        sources = [name for name, parameter in parameters.items() if _is_source(parameter)]
        for name in sources:
            argument = get_args(parameters[name].annotation)[1]
            parameters[name] = parameters[name].replace(annotation=Annotated[Path, argument])
        shared = [_option(name, _SELECTORS[name]) for name in selectors]
        if captures:
            shared += [_option("names", NamesOption), _option("capture", CaptureOption)]
        shared += [_option("format", FormatOption, Format.table), _option("out", OutOption)]
        shared += [_option("verbose", VerboseOption, False)]

        @functools.wraps(ask)
        def command(
            format: Format,
            out: Path | None,
            verbose: bool,
            names: Path | None = None,
            capture: int | None = None,
            **options: Any,
        ) -> None:
            if selectors:
                options["where"] = Selection(**{name: options.pop(name) for name in selectors})

            def answer() -> Report:
                return ask(**options | {name: open_source(options[name], names, capture) for name in sources})

            if keep:
                from moescope.analysis.sources.answers import cached_report

                files = [options[name] for name in sources] + ([names] if names else [])
                report = cached_report(files, (ask.__name__, options, capture), answer, slow_s=0)
            else:
                report = answer()
            progress.clear()
            show(report, format, out, verbose)

        # Typer reads a command's options from these two.
        declared = [*parameters.values(), *shared]
        command.__signature__ = inspect.Signature(declared)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in declared}
        return command

    return decorate


def _is_source(parameter: inspect.Parameter) -> bool:
    return get_args(parameter.annotation)[:1] == (ForwardRef("Source"),)


def _option(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
