"""`tokenize`, `export` and `evaluate`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moescope.analysis.report import Report, counted
from moescope.cli.options import Format, FormatOption
from moescope.cli.output import emit, say
from moescope.cli.placement import export_renumbered
from moescope.cli.question import question
from moescope.planning.errors import InputError

if TYPE_CHECKING:
    import torch


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"


class DeviceKind(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


CheckpointOption = Annotated[
    int | None, typer.Option("--step", min=1, metavar="N", help="The checkpoint of this step, not the newest.")
]
TextKeyOption = Annotated[str, typer.Option(metavar="KEY", help="Where a JSONL or Parquet record keeps its text.")]


def tokenize(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="[DOMAIN=]PATH...", help="Text, JSONL or Parquet files, compressed or not, or folders."),
    ],
    out: Annotated[Path, typer.Option("--out", "--to", metavar="DIR", help="A new folder, for data.path to name.")],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME", help="`bytes`, a tokenizer.json, its folder, or a model on the Hub.")
    ] = "bytes",
    end_token: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="What ends a document, if not the tokenizer's own end token.")
    ] = None,
    text_key: TextKeyOption = "text",
    domain_key: Annotated[str, typer.Option(metavar="KEY", help="Where a record keeps its domain.")] = "domain",
    format: FormatOption = Format.table,
) -> None:
    """Turn text into token shards to train on."""
    from moescope.trainer.data.vocabulary import load_vocabulary
    from moescope.trainer.tokenize import tokenize

    manifest = tokenize(sources, out, load_vocabulary(tokenizer, end_token), text_key, domain_key)
    rows: dict[str, dict[str, Any]] = {}
    for shard in manifest.shards:
        row = rows.setdefault(shard.domain, {"domain": shard.domain, "documents": 0, "tokens": 0})
        row["documents"] += shard.documents
        row["tokens"] += shard.tokens
    tokens = sum(row["tokens"] for row in rows.values())
    headline = f"{out} has {counted(tokens, 'token')} in {counted(len(rows), 'domain')}."
    note = f"Train on it with --set data.path={out}, and a model.vocab_size of at least {manifest.vocab_size}."
    emit(_report(list(rows.values()), headline, note), format)


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run with a checkpoint, or a model to renumber.")],
    to: Annotated[Path, typer.Option("--to", metavar="HF_DIR", help="A new folder.")],
    step: CheckpointOption = None,
    precision: Annotated[Precision, typer.Option(help="The type of the stored weights.")] = Precision.fp32,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="The tokenizer to put in, if not that of the run's data.")
    ] = None,
    drop_balance_bias: Annotated[
        bool, typer.Option("--drop-balance-bias", help="Export without the loss-free bias, which changes routing.")
    ] = False,
    placement: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Renumber a Hugging Face model so that this is its default.")
    ] = None,
    original_order: Annotated[bool, typer.Option("--original-order", help="Undo a model's renumbering.")] = False,
) -> None:
    """Write a run's checkpoint as a Hugging Face folder, or such a folder with its experts renumbered."""
    if placement or original_order:
        if (placement and original_order) or step or tokenizer or drop_balance_bias or precision != Precision.fp32:
            raise InputError("Renumbering changes nothing else. Give --placement or --original-order, and only --to.")
        export_renumbered(run, to, placement)
        return
    from moescope.trainer.export import export

    exported = export(run, to, step, _dtype(precision), tokenizer, drop_balance_bias)
    say(f"Exported step {exported} of {run} to {to}.")


@question(select=())
def evaluate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run, a Hugging Face folder, or OWNER/MODEL on the Hub.")
    ],
    data: Annotated[
        list[str],
        typer.Option(
            "--data",
            "--tokens",
            metavar="[DOMAIN=]PATH",
            help="Text, JSONL or Parquet, or a folder of them, repeated for each domain. "
            "Or shards, or a .npy of token ids, [sequences, length].",
        ),
    ],
    seq_len: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Cut shards or text into this length, not the run's own.")
    ] = None,
    max_sequences: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score only this many, equally from each domain.")
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(metavar="NAME", help="For text, if not the model's own.")] = None,
    text_key: TextKeyOption = "text",
    step: CheckpointOption = None,
    precision: Annotated[Precision, typer.Option(help="The type to compute in.")] = Precision.fp32,
    device: Annotated[DeviceKind | None, typer.Option(help="By default a GPU, if there is one.")] = None,
    record: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Record the tokens' routing in this new folder.")
    ] = None,
) -> Report:
    """Give a model's mean next-token cross-entropy on shards, text or an array of tokens."""
    from moescope.trainer.evaluate import evaluate

    row = evaluate(
        model,
        data,
        step,
        _dtype(precision),
        device and device.value,
        record,
        seq_len,
        max_sequences,
        tokenizer,
        text_key,
    )
    domains, notes = row.pop("domains"), []
    if len(domains) > 1:
        notes.append(f"Loss by domain: {', '.join(f'{domain} {loss:.4f}' for domain, loss in domains.items())}.")
    if record:
        notes.append(f"{record} has the routing, for `moescope experts`, `specialization`, `traffic` and `placement`.")
    headline = f"The mean loss is {row['loss']:.4f}, on {counted(row['tokens'], 'token')}."
    return _report([row], headline, *notes)


def _dtype(precision: Precision) -> "torch.dtype":
    import torch

    return torch.float32 if precision == Precision.fp32 else torch.bfloat16


def _report(rows: list[dict[str, Any]], headline: str, *notes: str) -> Report:
    import pyarrow as pa

    return Report(pa.Table.from_pylist(rows), notes, headline=headline)
