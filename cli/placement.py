"""`placement`, and the writing of a model with its experts renumbered."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.output import say
from moescope.cli.progress import progress
from moescope.cli.question import OpenSource, question
from moescope.cli.routing import NodeOption, PoolOption
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    from moescope.planning.architecture import Architecture
    from moescope.planning.expert_order import ExpertOrder
    from moescope.planning.placement import Placement
    from moescope.workflows.model_folder import ModelFolder


@question()
def placement(
    source: OpenSource,
    where: Selection,
    ep: Annotated[int, typer.Option("--ep", min=1, metavar="N", help="Ranks that share the experts.")],
    spare: Annotated[int, typer.Option(min=0, metavar="K", help="Give each rank K copies of others' experts.")] = 0,
    target: Annotated[
        Literal["moescope", "sglang", "huggingface"],
        typer.Option("--for", help="What is to load it. huggingface renumbers --model's experts, for any framework."),
    ] = "moescope",
    to: Annotated[Path | None, typer.Option(metavar="PATH", help="Write the placement or the model here.")] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="CONFIG", help="A Hugging Face model, or for sizes alone a preset or TOML."),
    ] = None,
    ranks_per_node: NodeOption = None,
    pool: PoolOption = 1,
    effort: Annotated[float, typer.Option(min=0, max=1000, metavar="X", help="Scales the time spent searching.")] = 1.0,
) -> Report:
    """Assign experts and their copies to ranks so that batches wait less, and say whether that is worth applying."""
    from moescope.analysis.routing.placement import propose
    from moescope.analysis.sources import layout
    from moescope.planning.hub import model_folder
    from moescope.planning.placement import write_placement
    from moescope.planning.sglang import write_for_sglang
    from moescope.workflows.model_folder import ModelFolder
    from moescope.workflows.renumber import fit_order, require_room

    if target == "huggingface":
        if spare or not model:
            raise InputError("--for huggingface renumbers a model. Name its folder with --model, and give no --spare.")
        folder = ModelFolder(model_folder(model, trainable=False))
        if to:
            require_room(folder, to)
        proposal, order = fit_order(source, where, folder, ep, pool, effort, ranks_per_node)
        if to:
            _write_model(folder, order, to, proposal.placement)
        return proposal.report
    if to and target == "sglang" and to.suffix != ".json":
        raise InputError(f"--to {to}: SGLang tells the format from the name. End it in .json.")
    arch = _architecture(model) if model else None
    proposal = propose(source, where, ep, pool, effort, spare, target, ranks_per_node, arch)
    if to and target == "sglang":
        sizes = layout.sizes(source)
        layers = max(sizes.layers, arch.num_layers if arch else 0)
        write_for_sglang(proposal.placement, to, layers, sizes.experts)
        flags = f"--ep-size {ep} --ep-num-redundant-experts {ep * spare} --init-expert-location {to}"
        say(f"Wrote {to}, for a model of {layers} layers. Serve with it: {flags}")
    elif to:
        write_placement(proposal.placement, to)
        ours = f"Train with it: --set parallel.ep={ep} --set parallel.placement={to}"
        theirs = f"For another trainer than moescope's: moescope export MODEL --placement {to} --to DIR"
        say(f"Wrote {to}. {ours}" if source.config or spare else f"Wrote {to}. {ours}. {theirs}")
    return proposal.report


def export_renumbered(model: Path, to: Path, placement: Path | None) -> None:
    """Write the same model with its experts in a placement's order, or else back in their original one."""
    from moescope.planning.placement import read_placement
    from moescope.workflows.model_folder import ModelFolder
    from moescope.workflows.renumber import order_for

    folder = ModelFolder(model)
    if not (placement or folder.order):
        raise InputError(f"{model}: its config.json holds no order of experts, so there is nothing to undo.")
    _write_model(folder, order_for(read_placement(placement), folder) if placement else {}, to)


def _write_model(model: "ModelFolder", order: "ExpertOrder", to: Path, fitted: "Placement | None" = None) -> None:
    from moescope.workflows.renumber import renumber

    # A scheduler ends a job with SIGTERM, which would otherwise leave the unfinished folder behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    warnings = renumber(model, order, to, progress, fitted)
    say(f"Wrote {to}. Load it in place of {model.path}.")
    for warning in warnings:
        say(f"warning: {warning}")


def _architecture(name: str) -> "Architecture":
    from moescope.planning.config import load_config
    from moescope.planning.hf_config import read_architecture

    return read_architecture(name) if Path(name).is_dir() or name.endswith(".json") else load_config(name).model
