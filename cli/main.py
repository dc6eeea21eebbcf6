"""The command table, and the one place where errors become exit statuses."""

import copy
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
from moescope.cli.progress import progress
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
COMMANDS: dict[str, list[Any]] = {
    "Start here": [
        improve.demo,
        train.train,
        train.profile,
        diagnose.diagnose,
        improve.whatif,
        timeline.diff,
        watch.watch,
        look.dashboard,
    ],
    "Ask about time": [
        timeline.summary,
        look.metrics,
        timeline.kernels,
        look.kernel,
        timeline.ranges,
        timeline.breakdown,
        timeline.stages,
        look.schedule,
        look.replay,
        timeline.stragglers,
        timeline.critical_path,
        timeline.roofline,
        estimate.memory,
        timeline.timeline,
        timeline.perfetto,
        timeline.sql,
    ],
    "Ask about routing": [*routing.QUESTIONS, diagnose.routing_cost],
    "Improve": [placement.placement, improve.validate, improve.optimize],
    "Models and data": [estimate.estimate, models.tokenize, models.evaluate, models.export],
    "Follow and share": [look.runs, look.waiting, watch.monitoring, look.report],
    "Set up and check": [machine.doctor, machine.cache],
}
for panel, commands in COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(checks.app, name="check", rich_help_panel="Set up and check")
app.add_typer(skills.app, name="skills", rich_help_panel="Set up and check")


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
    program = typer.main.get_command(_with_only(sys.argv[1:2]))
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


def _with_only(named: list[str]) -> typer.Typer:
    """The program with just the named command, if it is one. Typer takes 40 ms to build the options of all."""
    commands = [
        command
        for command in app.registered_commands
        if command.callback and typer.main.get_command_name(command.callback.__name__) in named
    ]
    if not commands:
        return app
    narrowed = copy.copy(app)
    narrowed.registered_commands, narrowed.registered_groups = commands, []
    return narrowed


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
    progress.clear()
    print(printable(message), file=sys.stderr)
    sys.exit(status)
