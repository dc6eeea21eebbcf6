"""`estimate`, `memory` and `check model`: a model's predicted and measured memory, and its correctness."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moescope.analysis.report import Report
from moescope.analysis.selection import Selection
from moescope.cli.options import Format, TopOption
from moescope.cli.output import emit
from moescope.cli.progress import progress
from moescope.cli.question import OpenSource, question
from moescope.cli.train import SetOption


class MemoryBy(StrEnum):
    rank = "rank"
    stage = "stage"
    holder = "holder"
    time = "time"


ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A preset's name or a TOML file.")]

FIT_SUMMARY = ["pp", "dp", "cp", "ep", "schedule", "recompute", "peak_gb", "reserved_gb"]
FIT_SUMMARY += ["tokens_per_s", "low_tokens_per_s", "high_tokens_per_s"]


def _show_plan(report: Report, format: Format, out: Path | None, verbose: bool) -> None:
    """The table is a summary. CSV and JSON have every column, and a row for each rank."""
    from moescope.analysis.prediction.estimate import fold_ranks

    if format == Format.table and "rank" in report.table.column_names:
        report = fold_ranks(report)
    elif format == Format.table:
        notes = (*report.notes, "--format json gives each row's command, step time, bubble and exposed communication.")
        report = replace(report, table=report.table.select(FIT_SUMMARY), notes=notes)
    emit(report, format, out, verbose)


@question(select=(), show=_show_plan)
def estimate(
    config: Annotated[
        str, typer.Argument(metavar="CONFIG", help="A preset, a TOML file, a Hugging Face folder or its config.json.")
    ],
    overrides: SetOption = None,
    fit: Annotated[
        str | None, typer.Option(metavar="DEVICE", help="Rank the meshes that fit by predicted tokens/s, as on H100.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=2**17, metavar="N", help="With --fit: use N GPUs, not the config's mesh.")
    ] = None,
    imbalance: Annotated[
        float | None,
        typer.Option(min=1, max=1024, metavar="RATIO", help="The busiest ep rank gets this times its share of tokens."),
    ] = None,
    top: TopOption = 10,
) -> Report:
    """Predict each rank's peak memory before launch, or find the fastest meshes that fit."""
    from moescope.analysis.prediction.estimate import plan

    return plan(config, overrides or (), fit, gpus, imbalance, top)


@question()
def memory(
    source: OpenSource, where: Selection, by: Annotated[MemoryBy, typer.Option(help="What a row is.")] = MemoryBy.rank
) -> Report:
    """Show each rank's peak memory in a run, what holds it, and the estimate beside it."""
    from moescope.analysis.training.memory import memory

    return memory(source, where, by.value)


@question(select=())
def check_model(config: ConfigArgument, overrides: SetOption = None) -> Report:
    """Check a model's FLOP and memory counts, and that it is causal, compiles, learns and trains alike on each axis."""
    import pyarrow as pa

    from moescope.checks.model import check_model

    rows = []
    for check in check_model(config, overrides or ()):
        progress(f"Checked {check.check}")
        rows.append(check._asdict())
    failed = [row["check"] for row in rows if not row["passed"]]
    headline = f"{config} fails {', '.join(failed)}." if failed else f"{config} passes all {len(rows)} checks."
    return Report(pa.Table.from_pylist(rows), (), not failed, headline)
