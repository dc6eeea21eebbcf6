"""The command table, and the one place where errors become exit statuses."""

import sys

import typer

from moescope.analysis.sources import startup
from moescope.cli import checks, diagnose, estimate, improve, look, machine, models, routing, skills, timeline, train
from moescope.instrumentation.schema import RecordingError
from moescope.planning.errors import CannotAnswer, InputError

TRAIN_EXTRA = {"torch", "triton", "nvtx", "safetensors", "tokenizers"}

app = typer.Typer(
    help="Train Mixture-of-Experts models, and see where their time and their tokens go.",
    no_args_is_help=True,
    add_completion=False,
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
app.command(rich_help_panel="Improve")(routing.placement)
app.command(rich_help_panel="Improve")(improve.whatif)
app.command(rich_help_panel="Improve")(timeline.diff)
app.command(rich_help_panel="Improve")(improve.validate)
app.command(rich_help_panel="Improve")(improve.optimize)
app.add_typer(checks.app, name="check", rich_help_panel="Improve")
app.command(rich_help_panel="Look")(look.dashboard)
app.command(rich_help_panel="Look")(look.report)
app.add_typer(skills.app, name="skills", rich_help_panel="Look")


def main() -> None:
    if sys.argv[1:2] in (["kernels"], ["ranges"], ["breakdown"]):
        startup.trim()
    try:
        app(prog_name="moescope")
    except (InputError, RecordingError) as error:
        _leave(2, f"error: {error}")
    except CannotAnswer as error:
        _leave(3, f"cannot answer: {error}")
    except OSError as error:
        _leave(2, f"error: {error.filename}: {error.strerror}." if error.filename else f"error: {error}")
    except ModuleNotFoundError as error:
        if error.name not in TRAIN_EXTRA:
            raise
        _leave(2, f"error: this command needs {error.name}. Add the `train` extra: pip install 'moescope[train]'")


def _leave(status: int, message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(status)
