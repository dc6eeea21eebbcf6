"""`moescope check`: the verdicts that end the skills."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.cli import estimate
from moescope.cli.estimate import ConfigArgument
from moescope.cli.models import CheckpointOption
from moescope.cli.output import say
from moescope.cli.question import OpenSource, question
from moescope.cli.train import SetOption

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source

app = typer.Typer(help="Check a run, a capture or a config, and print PASS or FAIL.", no_args_is_help=True)

RUN = typer.Argument(metavar="RUN", help="A run folder.")
RunArgument = Annotated[Path, RUN]
OpenRun = Annotated["Source", RUN]
RanksOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="How many ranks there must be.")]


@app.command()
@question()
def setup(
    gpu: Annotated[bool, typer.Option("--gpu", help="A GPU must be usable.")] = False,
    nsys: Annotated[bool, typer.Option("--nsys", help="Nsight Systems must be usable.")] = False,
) -> Report:
    """Check that this installation trains a model and reads the run back."""
    from moescope.instrumentation.nsys import find_nsys
    from moescope.workflows.doctor import doctor
    from moescope.workflows.verdicts.runs import check_setup

    also = ["train on a GPU", "run Triton kernels"] if gpu else []
    also += ["capture with Nsight Systems"] if nsys else []
    abilities = doctor(find_nsys())
    say(f"Checking {abilities.notes[0]}")
    return _judge(check_setup(abilities, also))


@app.command()
@question()
def data(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder of `moescope tokenize`.")],
    config: ConfigArgument,
    overrides: SetOption = None,
    max_epochs: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="How often training may see a sequence.")
    ] = None,
) -> Report:
    """Check that token shards are sound, and suit a config."""
    from moescope.checks.data import check_data
    from moescope.planning.config import load_config

    return _judge(check_data(folder, load_config(config, overrides or ()), max_epochs))


@app.command()
@question()
def fit(
    config: ConfigArgument,
    device: Annotated[str, typer.Option(metavar="NAME", help="The GPU, such as H100 or B200.")],
    overrides: SetOption = None,
) -> Report:
    """Check that a config is predicted to fit in a GPU's memory."""
    from moescope.planning.config import load_config
    from moescope.planning.devices import require_device
    from moescope.workflows.verdicts.runs import check_fit

    return _judge(check_fit(load_config(config, overrides or ()), require_device(device)))


@app.command()
@question()
def run(
    run: OpenRun,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many steps there must be.")] = None,
    ranks: RanksOption = None,
    checkpoint: Annotated[bool, typer.Option("--checkpoint", help="The last step must have a valid one.")] = False,
) -> Report:
    """Check that a run finished, recorded each step, and learned."""
    from moescope.workflows.verdicts.runs import check_run, checkpoint_check

    checkpoint_checks = []
    if checkpoint:
        from moescope.trainer.checkpoint_index import newest_sound

        checkpoint_checks = [checkpoint_check(run, newest_sound(run.path))]
    return _judge(chain(check_run(run, steps, ranks), checkpoint_checks))


@app.command()
@question()
def alive(run: RunArgument) -> Report:
    """Check that a job runs or has ended in good order, and that `watch` has no alert."""
    from moescope.workflows.verdicts.runs import check_alive

    return _judge(check_alive(run))


@app.command()
@question()
def export(
    run: RunArgument,
    folder: Annotated[Path, typer.Argument(metavar="HF_DIR", help="Its export.")],
    step: CheckpointOption = None,
    scores: Annotated[Path | None, typer.Option(metavar="PATH", help="lm-eval's --output_path for it.")] = None,
) -> Report:
    """Check that transformers loads an export, and gets the run's logits from it."""
    from moescope.checks.export import check_export

    return _judge(check_export(run, folder, step, scores))


@app.command()
@question()
def capture(
    source: OpenSource,
    step: Annotated[int | None, typer.Option(min=1, metavar="N", help="The step that must be whole.")] = None,
    ranks: RanksOption = None,
) -> Report:
    """Check that a capture holds the whole of a step on every rank."""
    from moescope.workflows.verdicts.captures import check_capture

    return _judge(check_capture(source, step, ranks))


@app.command()
@question()
def kernels(
    source: OpenSource,
    where: Selection,
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help="What `moescope kernels --format csv` wrote.")],
    top: Annotated[int, typer.Option(min=0, metavar="N", help="How many rows it must have; 0 is all.")] = 20,
) -> Report:
    """Check that a CSV file holds a capture's heaviest kernels."""
    from moescope.workflows.verdicts.captures import check_kernels

    return _judge(check_kernels(source, file, top, where))


@app.command()
@question(select=["step", "rank"])
def timeline(
    source: OpenSource,
    where: Selection,
    max_waiting: Annotated[
        float | None, typer.Option(min=0, max=100, metavar="PCT", help="How much of the time compute may wait.")
    ] = None,
) -> Report:
    """Check that a timeline explains its steps, and that waiting stays within a budget."""
    from moescope.workflows.verdicts.captures import check_timeline

    return _judge_with_run_health(source, where, check_timeline(source, where, max_waiting))


@app.command()
@question(select=["step"])
def routing(
    source: OpenSource,
    where: Selection,
    npz: Annotated[Path | None, typer.Option(metavar="DIR", help="What `routing --to-npz` wrote of it.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, metavar="N", help="How many MoE layers there must be.")] = None,
) -> Report:
    """Check that per-token routing is valid and complete, and that its export equals it."""
    from moescope.workflows.verdicts.routing import check_routing

    return _judge_with_run_health(source, where, check_routing(source, where, npz, layers))


@app.command()
@question()
def memory(
    run: OpenRun,
    limit_gb: Annotated[
        float | None, typer.Option(min=0, metavar="GB", help="For each rank; by default 95% of its GPU's memory.")
    ] = None,
) -> Report:
    """Check that each rank's measured peak is within its estimate and a limit."""
    from moescope.workflows.verdicts.runs import check_memory

    return _judge_with_run_health(run, ALL, check_memory(run, limit_gb))


@app.command()
@question(select=["step"])
def diagnosis(
    source: OpenSource,
    where: Selection,
    max_share: Annotated[
        float, typer.Option(min=0, max=100, metavar="PCT", help="Accept a finding that costs this much of a step.")
    ] = 0,
) -> Report:
    """Check that `diagnose` finds nothing to fix."""
    from moescope.workflows.verdicts.diagnosis import check_diagnosis

    return _judge_with_run_health(source, where, check_diagnosis(source, where, max_share))


@app.command()
@question()
def optimization(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `moescope optimize --out` wrote.")],
    min_gain: Annotated[
        float, typer.Option(min=0, max=100, metavar="PCT", help="How much shorter a step must have become.")
    ] = 0,
) -> Report:
    """Check that the config which `optimize` chose trains as the first did, and faster."""
    from moescope.workflows.verdicts.optimization import check_optimization

    return _judge(check_optimization(folder, min_gain))


app.command("model")(estimate.check_model)


@app.command()
@question()
def operator(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An operator, such as swiglu.")],
) -> Report:
    """Check an operator's reference and kernel against its definition, and compile it for H100 and B200."""
    from moescope.checks.operators import check_operators

    return _judge((f"{row.check}: {row.case}", row.passed, row.detail) for row in check_operators([name]))


def _judge_with_run_health(source: "Source", where: Selection, checks: Iterable[tuple[str, bool, str]]) -> Report:
    """Unless the verdict is on named steps, it also fails a run that has crashed, hung or lost parts."""
    from moescope.workflows.verdicts.runs import check_sound

    return _judge(checks if "step" in where.spans() else chain(check_sound(source), checks))


def _judge(checks: Iterable[tuple[str, bool, str]]) -> Report:
    from moescope.workflows.verdicts import verdict

    return verdict(checks)
