"""Commands that ask where tokens go."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import TopOption
from moescope.cli.output import open_source
from moescope.cli.question import OpenSource, question

if TYPE_CHECKING:
    from moescope.analysis.sources.source import Source
    from moescope.planning.placement import Placement

EpOption = Annotated[
    int | None, typer.Option("--ep", min=1, metavar="N", help="Ranks that share the experts; by default, as recorded.")
]
BucketsOption = Annotated[
    int,
    typer.Option("--buckets", min=0, metavar="N", help="Pool steps into about this many rows per layer; 0 is none."),
]
PoolOption = Annotated[
    int, typer.Option("--pool", min=1, metavar="N", help="Join this many batches into one, as a larger mesh would.")
]
PlacementOption = Annotated[
    Path | None, typer.Option("--placement", metavar="FILE", help="Use this placement, not the recorded one.")
]
NodeOption = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default as recorded, or else 8.")]
BY = "What a row is."


@question()
def experts(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["layer", "expert", "rank", "step", "domain"], typer.Option(help=BY)] = "layer",
    buckets: BucketsOption = 200,
    ep: EpOption = None,
) -> Report:
    """How evenly tokens are spread over each layer's experts."""
    from moescope.analysis.routing.load import expert_load

    return expert_load(source, where, by, buckets, ep)


@question()
def health(
    source: OpenSource,
    where: Selection,
    buckets: BucketsOption = 20,
) -> Report:
    """Imbalance, dead and hot experts, entropy and router confidence over time."""
    from moescope.analysis.routing.health import health

    return health(source, where, buckets)


@question()
def collapse(
    source: OpenSource,
    where: Selection,
) -> Report:
    """Which layers collapsed onto a few experts, and at which step each began to."""
    from moescope.analysis.routing.health import collapse

    return collapse(source, where)


@question()
def batches(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["layer", "step", "batch"], typer.Option(help=BY)] = "layer",
    ep: EpOption = None,
    placement: PlacementOption = None,
    pool: PoolOption = 1,
    top: TopOption = 20,
) -> Report:
    """The imbalance of single dispatch batches, which a step's total hides."""
    from moescope.analysis.routing.batches import batch_imbalance

    return batch_imbalance(source, where, by, ep, _read_placement(placement), pool, top)


@question()
def capacity(
    source: OpenSource,
    where: Selection,
    factor: Annotated[
        list[float] | None,
        typer.Option(metavar="X", help="A capacity factor; may be repeated.", show_default="1, 1.25 and 2"),
    ] = None,
    pool: PoolOption = 1,
) -> Report:
    """The assignments that a capacity factor would drop."""
    from moescope.analysis.routing.batches import capacity_drops

    return capacity_drops(source, where, factor or (1.0, 1.25, 2.0), pool)


@question()
def specialization(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["expert", "layer"], typer.Option(help=BY)] = "expert",
    top: TopOption = 20,
    expert: Annotated[int | None, typer.Option(metavar="N", help="Only this expert's domains.")] = None,
) -> Report:
    """Which experts favour which domain."""
    from moescope.analysis.routing.tokens import specialization

    return specialization(source, where, by, top, expert)


@question()
def typical_tokens(
    source: OpenSource,
    where: Selection,
    expert: Annotated[int | None, typer.Option(metavar="N", help="Only this expert.")] = None,
    top: Annotated[int, typer.Option(min=0, metavar="N", help="Tokens per expert; 0 is all.")] = 5,
    tokenizer: Annotated[Path | None, typer.Option(metavar="FILE", help="A tokenizer.json, for the text.")] = None,
) -> Report:
    """The tokens that each expert takes most beyond its share."""
    from moescope.analysis.routing.tokens import typical_tokens

    return typical_tokens(source, where, expert, top, tokenizer)


@question()
def coactivation(
    source: OpenSource,
    where: Selection,
    top: TopOption = 20,
) -> Report:
    """Which experts of a layer fire together."""
    from moescope.analysis.routing.pairs import coactivation

    return coactivation(source, where, top)


@question()
def paths(
    source: OpenSource,
    where: Selection,
    top: TopOption = 20,
) -> Report:
    """Which expert of the next layer an expert's tokens go on to."""
    from moescope.analysis.routing.pairs import paths

    return paths(source, where, top)


@question()
def churn(
    a: Annotated["Source", typer.Argument(metavar="A", help="A run or routing files.")],
    where: Selection,
    b: Annotated[
        Path | None, typer.Argument(metavar="[B]", help="Another with the same text. Without it, A's own rollout.")
    ] = None,
    by: Annotated[Literal["layer", "step", "part"], typer.Option(help=f"{BY} A part is prompt or response.")] = "layer",
    other_step: Annotated[str | None, typer.Option(metavar="N", help="B's steps, if they are not A's.")] = None,
) -> Report:
    """How the routing of the same tokens differs: rollout against training, or two runs or checkpoints."""
    from moescope.analysis.routing.churn import churn

    return churn(a, open_source(b) if b else None, where, other_step, by)


@question()
def traffic(
    source: OpenSource,
    where: Selection,
    by: Annotated[Literal["pair", "link"], typer.Option(help=BY)] = "pair",
    ep: EpOption = None,
    ranks_per_node: NodeOption = None,
    placement: PlacementOption = None,
) -> Report:
    """What the all-to-all carries between ranks and nodes, with and without de-duplication."""
    from moescope.analysis.routing.traffic import traffic

    return traffic(source, where, ep, ranks_per_node, _read_placement(placement), by)


@question()
def routing(
    source: OpenSource,
    where: Selection,
    to_npz: Annotated[Path | None, typer.Option(metavar="DIR", help="Write one .npz per step here.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Make each token's weights sum to 1.")] = False,
) -> Report:
    """List the steps that have per-token routing, or export them."""
    from moescope.analysis.routing.export import export_npz, recorded_tokens

    return export_npz(source, to_npz, where, normalize) if to_npz else recorded_tokens(source, where)


def _read_placement(file: Path | None) -> "Placement | None":
    from moescope.planning.placement import read_placement

    return read_placement(file) if file else None


QUESTIONS = (
    experts,
    health,
    collapse,
    batches,
    capacity,
    specialization,
    typical_tokens,
    coactivation,
    paths,
    churn,
    traffic,
    routing,
)
