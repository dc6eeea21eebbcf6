"""The command table, and the one place where errors become exit statuses."""

import functools
import sys
from typing import Annotated, Any

import typer

from moescope.analysis.sources import startup
from moescope.cli import (
    checks,
    diagnose,
    estimate,
    improve,
    look,
    machine,
    models,
    placement,
    routing,
    skills,
    timeline,
    train,
    watch,
)
from moescope.cli.output import printable
from moescope.instrumentation.schema import RecordingError
from moescope.planning.errors import CannotAnswer, InputError

TRAIN_EXTRA = {"torch", "triton", "nvtx", "safetensors", "tokenizers"}
# These load torch or Streamlit, or start training, and need pandas, BLAS threads and malloc left as they are.
UNTRIMMED_COMMANDS = {"train", "profile", "demo", "optimize", "evaluate", "export", "dashboard"}
UNTRIMMED_CHECKS = {"setup", "data", "export", "model", "operator"}
LARGEST_OPTION = 10**12

app = typer.Typer(
    help="Train Mixture-of-Experts models, and see where their time and their tokens go.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(rich_help_panel="Run")(improve.demo)
app.command(rich_help_panel="Run")(train.train)
app.command(rich_help_panel="Run")(train.profile)
app.command(rich_help_panel="Run")(models.tokenize)
app.command(rich_help_panel="Run")(models.export)
app.command(rich_help_panel="Run")(models.evaluate)
app.command(rich_help_panel="Run")(estimate.estimate)
app.command(rich_help_panel="Run")(machine.doctor)
app.command(rich_help_panel="Run")(machine.cache)
app.command(rich_help_panel="Ask about time")(timeline.summary)
app.command(rich_help_panel="Ask about time")(look.metrics)
app.command(rich_help_panel="Ask about time")(timeline.kernels)
app.command(rich_help_panel="Ask about time")(look.kernel)
app.command(rich_help_panel="Ask about time")(timeline.ranges)
app.command(rich_help_panel="Ask about time")(timeline.breakdown)
app.command(rich_help_panel="Ask about time")(timeline.stages)
app.command(rich_help_panel="Ask about time")(look.schedule)
app.command(rich_help_panel="Ask about time")(look.replay)
app.command(rich_help_panel="Ask about time")(timeline.stragglers)
app.command(rich_help_panel="Ask about time")(timeline.critical_path)
app.command(rich_help_panel="Ask about time")(timeline.roofline)
app.command(rich_help_panel="Ask about time")(estimate.memory)
app.command(rich_help_panel="Ask about time")(timeline.timeline)
app.command(rich_help_panel="Ask about time")(timeline.perfetto)
app.command(rich_help_panel="Ask about time")(timeline.sql)
for question in routing.QUESTIONS:
    app.command(rich_help_panel="Ask about routing")(question)
app.command(rich_help_panel="Ask about routing")(diagnose.routing_cost)
app.command(rich_help_panel="Improve")(diagnose.diagnose)
app.command(rich_help_panel="Improve")(placement.placement)
app.command(rich_help_panel="Improve")(placement.renumber)
app.command(rich_help_panel="Improve")(improve.whatif)
app.command(rich_help_panel="Improve")(timeline.diff)
app.command(rich_help_panel="Improve")(improve.validate)
app.command(rich_help_panel="Improve")(improve.optimize)
app.add_typer(checks.app, name="check", rich_help_panel="Improve")
app.command(rich_help_panel="Look")(watch.watch)
app.command(rich_help_panel="Look")(watch.monitoring)
app.command(rich_help_panel="Look")(look.runs)
app.command(rich_help_panel="Look")(look.waiting)
app.command(rich_help_panel="Look")(look.dashboard)
app.command(rich_help_panel="Look")(look.report)
app.add_typer(skills.app, name="skills", rich_help_panel="Look")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"moescope {version('moescope')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if can_trim_startup(sys.argv[1:]):
        startup.trim()
    program = typer.main.get_command(app)
    _add_range_checks(program)
    try:
        program(prog_name="moescope")
    except (InputError, RecordingError) as error:
        _exit_with(2, f"error: {error}")
    except CannotAnswer as error:
        _exit_with(3, f"cannot answer: {error}")
    except OSError as error:
        _exit_with(2, f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        _exit_with(2, f"error: this command needs {error.name}. Add the `train` extra: pip install 'moescope[train]'")


def can_trim_startup(arguments: list[str]) -> bool:
    if arguments[:1] == ["check"]:
        return UNTRIMMED_CHECKS.isdisjoint(arguments[1:2]) and "--checkpoint" not in arguments  # That needs torch.
    return UNTRIMMED_COMMANDS.isdisjoint(arguments[:1])


def _add_range_checks(command: Any) -> None:
    """Refuse nan, inf and huge values in every numeric option. Python parses them, and nan passes any min or max."""
    for subcommand in getattr(command, "commands", {}).values():
        _add_range_checks(subcommand)
    if (run := command.callback) is None:
        return
    flags = {option.name: option.opts[0] for option in command.params}

    @functools.wraps(run)
    def checked(**options: Any) -> Any:
        for name, value in options.items():
            if isinstance(value, int | float) and not abs(value) <= LARGEST_OPTION:
                raise InputError(
                    f"{flags[name]} {value!s:.30} is out of range. Give a number up to {LARGEST_OPTION:.0e}."
                )
        return run(**options)

    command.callback = checked


def _exit_with(status: int, message: str) -> None:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
