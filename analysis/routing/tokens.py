"""What experts specialise in: domains, and single tokens."""

import json
from math import log
from pathlib import Path
from typing import Literal

import pyarrow as pa

from moescope.analysis.report import Note, Report
from moescope.analysis.routing.counts import by_key
from moescope.analysis.routing.load import highest
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError

MAX_TOKENIZER_BYTES = 256 << 20


def specialization(
    source: Source,
    where: Selection = ALL,
    by: Literal["expert", "layer"] = "expert",
    top: int = 20,
    expert: int | None = None,
) -> Report:
    """The experts that most favour a domain, or for each layer how much its choice of expert tells of the domain.

    With `expert`, that one's domains.
    """
    _check_expert(source, layout.require_tokens(source, where, "domain").experts, expert)
    domains = source.query("routing", "SELECT DISTINCT domain FROM routing WHERE domain IS NOT NULL LIMIT 2", where)[0]
    if len(domains) < 2:
        raise CannotAnswer(f"{source.path}: all its tokens are of the domain {domains[0]}. Give a source with several.")
    shares = f"""
        SELECT layer, expert, domain, n AS assignments,
               n / sum(n) OVER (PARTITION BY layer) AS joint,
               sum(n) OVER (PARTITION BY layer, domain) / sum(n) OVER (PARTITION BY layer) AS prior,
               n / sum(n) OVER (PARTITION BY layer, expert) AS domain_share, domain_share / prior AS lift
        FROM ({by_key("domain")})"""
    if by == "layer" and expert is None:
        sql = f"""
            SELECT layer, count(DISTINCT domain) AS domains, sum(joint * log2(lift)) AS information_bits,
                   information_bits / nullif(-sum(joint * log2(prior)), 0) AS specialization
            FROM ({shares}) WHERE assignments > 0 GROUP BY layer ORDER BY layer"""
        table = source.query("routing", sql, where)
        row = highest(table, "information_bits")
        headline = "Layer {layer} is the most specialised: an expert tells {information_bits:.3f} bits of the domain."
    else:
        # Lift alone would put an expert with three tokens first, so it is weighed by the evidence.
        sql = f"""
            SELECT layer, expert, domain, assignments, domain_share, lift FROM ({shares})
            WHERE $expert IS NULL OR expert = $expert
            ORDER BY joint * ln(greatest(lift, 1e-9)) DESC, layer, expert, domain LIMIT $top"""
        table = source.query("routing", sql, where, expert=expert, top=top or None)
        row = next(iter(table.slice(0, 1).to_pylist()), None)
        headline = (
            "The clearest preference is that of expert {expert} in layer {layer}: {domain} is {domain_share:.0%} of "
            "its load, {lift:.2f} times chance."
        )
    if row is None:
        raise CannotAnswer(f"{source.path}: the selected experts took no token. Select others.")
    return source.answer(table, layout.token_notes(source), headline=headline.format(**row))


def _check_expert(source: Source, experts: int, expert: int | None) -> None:
    if expert is not None and not 0 <= expert < experts:
        raise InputError(f"--expert {expert} is out of range: {source.path} has experts 0 to {experts - 1}.")


def typical_tokens(
    source: Source, where: Selection = ALL, expert: int | None = None, top: int = 5, tokenizer: Path | None = None
) -> Report:
    """For each expert, the `top` tokens that it takes most beyond its share of all tokens."""
    _check_expert(source, layout.require_tokens(source, where, "token_id").experts, expert)
    table = source.query(
        "routing",
        """
        WITH seen AS (SELECT layer, token_id, count(*) AS occurrences,
                             sum(count(*)) OVER (PARTITION BY layer) AS tokens FROM routing GROUP BY layer, token_id),
             taken AS (SELECT layer, expert, token_id, count(*) AS assignments,
                              sum(count(*)) OVER (PARTITION BY layer, expert) AS load
                       FROM (SELECT layer, token_id, unnest(expert_ids) AS expert FROM routing)
                       WHERE $expert IS NULL OR expert = $expert GROUP BY layer, expert, token_id)
        SELECT layer, expert, token_id, assignments, assignments / occurrences AS share, share / (load / tokens) AS lift
        FROM taken JOIN seen USING (layer, token_id)
        QUALIFY row_number() OVER (PARTITION BY layer, expert ORDER BY assignments * ln(lift) DESC, token_id) <= $top
        ORDER BY layer, expert, assignments * ln(lift) DESC, token_id
        """,
        where,
        expert=expert,
        top=top or 2**31,
    )
    notes = layout.token_notes(source)
    if tokenizer is None and source.run and (source.path / "tokenizer.json").is_file():
        tokenizer = source.path
    texts = _vocabulary(tokenizer) if tokenizer else {}
    if not tokenizer and (config := source.config) and not config.data.path:  # The built-in corpus is in bytes.
        texts = {byte: repr(bytes([byte]))[1:] for byte in range(256)} | {256: repr("<|endoftext|>")}
    if not texts:
        notes.append(Note("Tokens are shown by id.", "tokenizer", "For their text, give {} a tokenizer.json."))
    column = pa.array([texts.get(token) for token in table["token_id"].to_pylist()], pa.string())
    headline = "The selected experts took no token."
    if row := max(table.to_pylist(), key=lambda row: row["assignments"] * log(row["lift"]), default=None):
        token = texts.get(row["token_id"], f"token {row['token_id']}")
        headline = (
            f"The clearest mark is {token} on expert {row['expert']} of layer {row['layer']}, which takes "
            f"{row['share']:.0%} of them, {row['lift']:.2f} times its share."
        )
    return source.answer(table.add_column(3, "token", column), notes, headline=headline)


def _vocabulary(path: Path) -> dict[int, str]:
    """Each id's text, quoted so that spaces show. The base install has no `tokenizers` to decode with."""
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        if file.stat().st_size > MAX_TOKENIZER_BYTES:
            raise ValueError(f"it is over {MAX_TOKENIZER_BYTES >> 20} MB")
        stated = json.loads(file.read_bytes())
        vocab = stated["model"]["vocab"]
        pieces = (
            {n: piece for piece, n in vocab.items()}
            if isinstance(vocab, dict)
            else dict(enumerate(v[0] for v in vocab))
        )
        if "ByteLevel" in json.dumps(stated.get("decoder")):
            # That format writes a printable byte as itself, and the others, in order, as U+0100 onwards.
            hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
            back = {256 + index: byte for index, byte in enumerate(hidden)}
            raw = {n: piece.translate(back).encode("latin-1", "replace") for n, piece in pieces.items()}
            pieces = {n: piece.decode(errors="backslashreplace") for n, piece in raw.items()}
        else:
            pieces = {n: piece.replace("▁", " ") for n, piece in pieces.items()}
        pieces |= {added["id"]: added["content"] for added in stated.get("added_tokens") or []}
        return {n: repr(piece) for n, piece in pieces.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{file} cannot be read as a tokenizer: {error}. Give a Hugging Face tokenizer.json."
        ) from None
