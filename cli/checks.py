"""`moescope check`: the verdicts that end the skills."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moescope.cli import estimate
from moescope.cli.estimate import ConfigArgument
from moescope.cli.models import CheckpointOption
from moescope.cli.options import Format, FormatOption, LayerOption, OutOption, RankOption, SourceArgument, StepOption
from moescope.cli.output import emit, open_source, say, selection
from moescope.cli.train import SetOption

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source

app = typer.Typer(help="Check a run, a capture or a config, and print PASS or FAIL.", no_args_is_help=True)

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
RanksOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="How many ranks there must be.")]


@app.command()
def setup(
    gpu: Annotated[bool, typer.Option("--gpu", help="A GPU must be usable.")] = False,
    nsys: Annotated[bool, typer.Option("--nsys", help="Nsight Systems must be usable.")] = False,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that this installation trains a model and reads the run back."""
    from moescope.instrumentation.nsys import find_nsys
    from moescope.workflows.doctor import doctor
    from moescope.workflows.verdicts.runs import check_setup

    also = ["train on a GPU", "run Triton kernels"] if gpu else []
    also += ["capture with Nsight Systems"] if nsys else []
    abilities = doctor(find_nsys())
    say(f"Checking {abilities.notes[0]}")
    _judge(check_setup(abilities, also), format, out)


@app.command()
def data(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of `moescope tokenize`.")],
    config: ConfigArgument,
    overrides: SetOption = None,
    max_epochs: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="How often training may see a sequence.")
    ] = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that token shards are sound, and suit a config."""
    from moescope.checks.data import check_data
    from moescope.planning.config import load_config

    _judge(check_data(folder, load_config(config, overrides or ()), max_epochs), format, out)


@app.command()
def fit(
    config: ConfigArgument,
    device: Annotated[str, typer.Option(metavar="NAME", help="The GPU, such as H100 or B200.")],
    overrides: SetOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a config is predicted to fit in a GPU's memory."""
    from moescope.planning.config import load_config
    from moescope.planning.devices import require_device
    from moescope.workflows.verdicts.runs import check_fit

    _judge(check_fit(load_config(config, overrides or ()), require_device(device)), format, out)


@app.command()
def run(
    run: RunArgument,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many steps there must be.")] = None,
    ranks: RanksOption = None,
    checkpoint: Annotated[bool, typer.Option("--checkpoint", help="The last step must have a valid one.")] = False,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a run finished, recorded each step, and learned."""
    from moescope.workflows.verdicts.runs import check_run, checkpoint_check

    source, checkpoint_checks = open_source(run), []
    if checkpoint:
        from moescope.trainer.checkpoint import newest_sound

        checkpoint_checks = [checkpoint_check(source, newest_sound(run))]
    _judge(chain(check_run(source, steps, ranks), checkpoint_checks), format, out)


@app.command()
def alive(run: RunArgument, format: FormatOption = Format.table, out: OutOption = None) -> None:
    """Check that a job runs or has ended in good order, and that `watch` has no alert."""
    from moescope.workflows.verdicts.runs import check_alive

    _judge(check_alive(run), format, out)


@app.command()
def export(
    run: RunArgument,
    folder: Annotated[Path, typer.Argument(metavar="HF_DIR", help="Its export.")],
    step: CheckpointOption = None,
    scores: Annotated[Path | None, typer.Option(metavar="PATH", help="lm-eval's --output_path for it.")] = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that transformers loads an export, and gets the run's logits from it."""
    from moescope.checks.export import check_export

    _judge(check_export(run, folder, step, scores), format, out)


@app.command()
def capture(
    source: SourceArgument,
    step: Annotated[int | None, typer.Option(min=1, metavar="N", help="The step that must be whole.")] = None,
    ranks: RanksOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a capture holds the whole of a step on every rank."""
    from moescope.workflows.verdicts.captures import check_capture

    _judge(check_capture(open_source(source), step, ranks), format, out)


@app.command()
def kernels(
    source: SourceArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help="What `moescope kernels --format csv` wrote.")],
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows it must have; 0 is all.")] = 20,
    step: StepOption = None,
    rank: RankOption = None,
    layer: LayerOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a CSV file holds a capture's heaviest kernels."""
    from moescope.workflows.verdicts.captures import check_kernels

    _judge(check_kernels(open_source(source), file, top, selection(step, rank, layer)), format, out)


@app.command()
def timeline(
    source: SourceArgument,
    max_waiting: Annotated[
        float | None, typer.Option(min=0, max=100, metavar="PCT", help="How much of the time compute may wait.")
    ] = None,
    step: StepOption = None,
    rank: RankOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that a timeline explains its steps, and that waiting stays within a budget."""
    from moescope.workflows.verdicts.captures import check_timeline

    opened = open_source(source)
    _judge_with_run_health(opened, step, check_timeline(opened, selection(step, rank), max_waiting), format, out)


@app.command()
def routing(
    source: SourceArgument,
    npz: Annotated[Path | None, typer.Option(metavar="DIR", help="What `routing --to-npz` wrote of it.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many MoE layers there must be.")] = None,
    step: StepOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that per-token routing is valid and complete, and that its export equals it."""
    from moescope.workflows.verdicts.routing import check_routing

    opened = open_source(source)
    _judge_with_run_health(opened, step, check_routing(opened, selection(step), npz, layers), format, out)


@app.command()
def memory(
    run: RunArgument,
    limit_gb: Annotated[
        float | None, typer.Option(min=0, metavar="GB", help="For each rank; by default 95% of its GPU's memory.")
    ] = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that each rank's measured peak is within its estimate and a limit."""
    from moescope.workflows.verdicts.runs import check_memory

    opened = open_source(run)
    _judge_with_run_health(opened, None, check_memory(opened, limit_gb), format, out)


@app.command()
def diagnosis(
    source: SourceArgument,
    max_share: Annotated[
        float, typer.Option(min=0, max=100, metavar="PCT", help="Accept a finding that costs this much of a step.")
    ] = 0,
    step: StepOption = None,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that `diagnose` finds nothing to fix."""
    from moescope.workflows.verdicts.diagnosis import check_diagnosis

    opened = open_source(source)
    _judge_with_run_health(opened, step, check_diagnosis(opened, selection(step), max_share), format, out)


@app.command()
def optimization(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `moescope optimize --out` wrote.")],
    min_gain: Annotated[
        float, typer.Option(min=0, max=100, metavar="PCT", help="How much shorter a step must have become.")
    ] = 0,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check that the config which `optimize` chose trains as the first did, and faster."""
    from moescope.workflows.verdicts.optimization import check_optimization

    _judge(check_optimization(folder, min_gain), format, out)


app.command("model")(estimate.check_model)


@app.command()
def operator(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An operator, such as swiglu.")],
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Check an operator's reference and kernel against its definition, and compile it for H100 and B200."""
    from moescope.checks.operators import check_operators

    _judge(((f"{row.check}: {row.case}", row.passed, row.detail) for row in check_operators([name])), format, out)


def _judge_with_run_health(
    source: "Source", step: str | None, checks: Iterable[tuple[str, bool, str]], format: Format, out: Path | None
) -> None:
    """Unless the verdict is on named steps, it also fails a run that has crashed, hung or lost parts."""
    from moescope.workflows.verdicts.runs import check_sound

    _judge(checks if step else chain(check_sound(source), checks), format, out)


def _judge(checks: Iterable[tuple[str, bool, str]], format: Format, out: Path | None) -> None:
    from moescope.workflows.verdicts import verdict

    emit(verdict(checks), format, out)
