"""How the routing of the same tokens differs: between rollout and training, or between two checkpoints or runs."""

from dataclasses import replace
from typing import Any, Literal

import duckdb
import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report, counted
from moescope.analysis.routing.matching import Matcher, Sequences
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources import layout
from moescope.analysis.sources.columns import numbers
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

MATCHING_LAYERS = 8  # The first ones, whose routing depends most on the token itself.
# A margin is the lead of the last chosen expert over the next, in standard deviations of the token's scores.
NEAR_TIE_MARGIN = 0.05
NEAR_TIE_WEIGHT = 0.02  # Without margins: the share by which the weights of the two last choices may differ.
ROUNDING_PCT = 90  # With fewer near ties than this among the first differences, rounding does not explain them.

# Ids come in no fixed order, so a token's first and last choices are found by weight.
_CHOICES = """
    SELECT *, expert_ids[list_position(weights, list_max(weights))] AS first_choice, list_min(weights) AS last_weight,
           expert_ids[list_position(weights, last_weight)] AS last_choice,
           hash(list_sort(expert_ids)) AS choices FROM {}"""
_COMPARED = f"""
    CREATE TEMP TABLE compared AS
    SELECT token, a.step, layers.layer,
           CASE WHEN a.choices = b.choices THEN len(a.expert_ids)
                ELSE len(list_intersect(a.expert_ids, b.expert_ids)) END AS kept,
           greatest(len(a.expert_ids), len(b.expert_ids)) AS slots, kept < slots AS changed,
           a.first_choice != b.first_choice AS top_changed,
           coalesce(a.position - a_start >= a.prompt_tokens, b.position - b_start >= b.prompt_tokens) AS is_response,
           CASE WHEN coalesce(a.margin, b.margin) IS NOT NULL THEN greatest(a.margin, b.margin) < {NEAR_TIE_MARGIN}
                WHEN a.last_weight + b.last_weight > 0
                THEN kept = slots - 1 AND abs(a.last_weight / b.last_weight - 1) < {NEAR_TIE_WEIGHT}
                     AND a.last_choice NOT IN b.expert_ids AND b.last_choice NOT IN a.expert_ids END AS is_near_tie
    FROM pairs JOIN ({_CHOICES.format("a")}) a ON (a.step, a.sample, a.position) = (a_step, a_sample, a_position)
    JOIN layers ON a.layer = a_layer
    JOIN ({_CHOICES.format("b")}) b
    ON (b.step, b.sample, b.position, b.layer) = (b_step, b_sample, b_position, b_layer)"""
# A token that took another expert has another hidden state from there on, so only its first difference can be a tie.
_FIGURES = """
    SELECT {0}, count(DISTINCT token) AS tokens, 100 * avg(changed::INT) AS changed_pct,
           100 * avg(top_changed::INT) AS top_changed_pct, 100 * (1 - sum(kept) / nullif(sum(slots), 0)) AS moved_pct,
           100 * avg(changed::INT) FILTER (NOT is_response) AS prompt_changed_pct,
           100 * avg(changed::INT) FILTER (is_response) AS response_changed_pct,
           100 * count(*) FILTER (layer = first_changed) / tokens AS {1},
           100 * avg(is_near_tie::INT) FILTER (layer = first_changed) AS near_tie_pct
    FROM (SELECT *, min(layer) FILTER (changed) OVER (PARTITION BY token) AS first_changed,
                 CASE WHEN is_response THEN 'response' WHEN NOT is_response THEN 'prompt' END AS part FROM compared)
    GROUP BY ALL ORDER BY 1"""


class _Side:
    """One of the two records, as a view named `view` of these rows."""

    def __init__(self, db: duckdb.DuckDBPyConnection, view: str, name: str, source: Source, rows: str) -> None:
        self.db, self.view, self.name, self.source = db, view, name, source
        db.execute(f"CREATE TEMP VIEW {view} AS {rows}")
        self.layers = [layer for (layer,) in db.sql(f"SELECT DISTINCT layer FROM {view} ORDER BY 1").fetchall()]
        self.tokens = db.sql(
            f"""SELECT step, sample, position, max(token_id) AS token_id, max(digest) AS digest,
                       max(prefix_digest) AS prefix_digest, count(*) > count(DISTINCT layer) AS is_doubled
                FROM {view} GROUP BY ALL ORDER BY sample, step, position"""
        ).to_arrow_table()
        for token in self.tokens.filter(self.tokens["is_doubled"]).slice(0, 1).to_pylist():
            raise CannotAnswer(
                f"{name} holds position {token['position']} of sample {token['sample']} twice in step {token['step']}. "
                "Give each sequence a sample number of its own."
            )

    def sequences(self, layers: list[int], slots: int) -> Sequences:
        self.db.register("listed", self.tokens.append_column("token", pa.array(np.arange(len(self.tokens)))))
        experts = np.full((len(self.tokens), len(layers[:MATCHING_LAYERS]), slots), -1, np.int16)
        for index, layer in enumerate(layers[:MATCHING_LAYERS]):
            rows = self.db.sql(
                f"""SELECT token, expert_ids[:{slots}] AS ids
                    FROM {self.view} JOIN listed USING (step, sample, position) WHERE layer = {layer}"""
            ).to_arrow_table()
            ids = rows["ids"].combine_chunks()
            token, slot = np.nonzero(np.arange(slots) < ids.value_lengths().to_numpy()[:, None])
            experts[numbers(rows, "token")[token], index, slot] = ids.flatten().to_numpy()
        return Sequences(self.tokens, experts)


def churn(
    a: Source,
    b: Source | None = None,
    where: Selection = ALL,
    other_step: int | str | None = None,
    by: Literal["layer", "step", "part"] = "layer",
) -> Report:
    """Without B, A's rollout against its training. `other_step` selects B's steps, where they are not A's."""
    is_alone, b = b is None, b or a
    is_own_rollout = a.path.resolve() == b.path.resolve() and other_step is None and _has_rollout_and_training(a)
    if is_alone and other_step is None and not is_own_rollout:
        hint = "`attach` to a loop that calls generate() and trains on it, or name a second source"
        raise a.lacks("rollout and training of the same sequences", hint)
    _require_one_model(a, b)
    # Which rank routed a token depends on the mesh, so --rank narrows A alone. Layers are selected once paired.
    rows_a = _rows(a, replace(where, layer=None), is_own_rollout)
    rows_b = _rows(b, Selection(where.step if other_step is None else other_step))
    if (renumbered := layout.expert_id_sql(b, a, "id")) != "id":
        rows_b = f"SELECT * REPLACE (list_transform(expert_ids, lambda id: {renumbered}) AS expert_ids) FROM ({rows_b})"
    names = ("the rollout", "training") if is_own_rollout else (a.path.name, b.path.name)
    with a.open([]) as db:
        first, second = _Side(db, "a", names[0], a, rows_a), _Side(db, "b", names[1], b, rows_b)
        matcher, layers_a, layers_b = _match(first, second)
        model_layers = layers_b if (bool(b.run), layers_b) > (bool(a.run), layers_a) else layers_a
        layers = [row for row in zip(model_layers, layers_a, layers_b, strict=True) if where.holds("layer", row[0])]
        if not layers:
            raise CannotAnswer(f"{a.path}: {where} selects nothing. Both hold layers {spans_text(model_layers)}.")
        db.register("pairs", _pairs(first, second, matcher))
        db.register("layers", pa.table(list(map(list, zip(*layers, strict=True))), ["layer", "a_layer", "b_layer"]))
        db.execute(_COMPARED)
        table, parts, whole = (
            db.sql(_FIGURES.format(key, "first_changed_pct" if key == "layer" else "any_layer_pct")).to_arrow_table()
            for key in (by, "part", "'all' AS whole")
        )
    [figures] = whole.to_pylist()
    notes = [*_left_out(first, second, matcher), *_cause(figures, matcher)]
    if layers_a != layers_b:
        notes.append(f"Layers {spans_text(layers_a)} of {first.name} are {spans_text(layers_b)} of {second.name}.")
    if renumbered != "id":
        notes.append(f"The experts of {second.name} are in another order, and are compared under their ids in A.")
    if matcher.by_routing:
        notes.append(f"{counted(matcher.by_routing, 'token')} had no id or digest, and were matched by their routing.")
    return a.answer(table, [*notes, *b.contents.notes], headline=_headline(figures, parts.to_pylist()))


def _has_rollout_and_training(source: Source) -> bool:
    """Under evaluation, generate()'s passes are in `routing` too, but without digests."""
    trained = "SELECT 1 FROM routing WHERE digest IS NOT NULL LIMIT 1"
    return source.has("rollout") and source.has("routing") and len(source.query("routing", trained)) > 0


def _rows(source: Source, where: Selection, of_rollout: bool = False) -> str:
    """The selected rows of a source's training, or of its rollout if that is asked for or is all that it has."""
    has_both = _has_rollout_and_training(source)
    table = "rollout" if of_rollout or (source.has("rollout") and not has_both) else "routing"
    source.require(table, layout.PER_TOKEN)
    source.query(table, f"SELECT 1 FROM {table} LIMIT 1", where)  # Refuses a selection that it lacks.
    trained = " AND digest IS NOT NULL" if has_both and table == "routing" else ""
    return f"FROM ({source.definition(table)}) WHERE {where.condition()}{trained}"


def _require_one_model(a: Source, b: Source) -> None:
    fewer, more = sorted((a, b), key=lambda source: layout.sizes(source).experts)
    counts = layout.sizes(fewer).experts, layout.sizes(more).experts
    if counts[0] != counts[1] and (fewer.run or not all(file.inferred for file in fewer.routing_files)):
        raise CannotAnswer(f"{fewer.path} has {counts[0]} experts and {more.path} {counts[1]}. Compare one model's.")


def _match(first: _Side, second: _Side) -> tuple[Matcher, list[int], list[int]]:
    """The matched tokens, and the layers of each side that are the same ones.

    A run has the model's numbers, but an engine may count only the layers with experts. So layers are paired by number
    or in order, whichever agrees better.
    """
    a, b = first.source, second.source
    shared, count = sorted({*first.layers} & {*second.layers}), min(len(first.layers), len(second.layers))
    pairings = [(shared, shared)] if shared else []
    if not (a.run and b.run) and first.layers[:count] != second.layers[:count]:
        pairings.append((first.layers[:count], second.layers[:count]))
    slots = max(layout.sizes(a).top_k, layout.sizes(b).top_k)
    tried = []
    for layers_a, layers_b in pairings:
        matcher = Matcher(first.sequences(layers_a, slots), second.sequences(layers_b, slots))
        tried += [] if matcher.a.free.all() else [(matcher, layers_a, layers_b)]
    if not tried:
        raise CannotAnswer(
            f"{a.path} and {b.path} share no token for certain: they hold different tokens or layers, or have no "
            "token ids and too little routing in common to tell. Record both on the same sequences."
        )
    return max(tried, key=lambda match: _above_chance(match[0]))


def _pairs(first: _Side, second: _Side, matcher: Matcher) -> pa.Table:
    """A row for each matched token: its place on each side, and the position at which its prompt starts there."""
    in_a = np.flatnonzero(matcher.partner >= 0)
    columns = {"token": in_a}
    for side, sequences, rows in ((first, matcher.a, in_a), (second, matcher.b, matcher.partner[in_a])):
        columns |= {f"{side.view}_{key}": side.tokens[key].take(rows) for key in ("step", "sample", "position")}
        # A run's positions may count left padding. An engine's count from the prompt's first token.
        columns[f"{side.view}_start"] = sequences.low[sequences.of_token[rows]] * bool(side.source.run)
    return pa.table(columns)


def _above_chance(matcher: Matcher) -> float:
    matched = np.flatnonzero(matcher.partner >= 0)
    return float((matcher.agreement(matched, matcher.partner[matched]) - matcher.chance).sum())


def _left_out(first: _Side, second: _Side, matcher: Matcher) -> list[str]:
    counts = [
        f"{side.free.sum():,} of the {len(side.free):,} tokens of {name}"
        + (f" ({counted(whole, 'whole sequence')})" if (whole := len(side.untouched())) else "")
        for name, side in ((first.name, matcher.a), (second.name, matcher.b))
        if side.free.any()
    ]
    return [f"Left out, for want of a certain match: {' and '.join(counts)}."] if counts else []


def _cause(figures: dict[str, Any], matcher: Matcher) -> list[str]:
    near_ties = figures["near_tie_pct"]
    if not figures["any_layer_pct"]:
        return []
    if _above_chance(matcher) < 0.1 * (1 - matcher.chance) * figures["tokens"]:
        return ["They agree hardly more than by chance, as different models would, or a renumbered one."]
    if near_ties is None:
        return ["Near ties cannot be told from real differences. That needs a run's margins, or weights on both sides."]
    found = f"{near_ties:.0f}% of the tokens that differ first do so at a near tie"
    if near_ties >= ROUNDING_PCT:
        return [f"{found}, as rounding gives."]
    return [f"{found}, too few for bf16's rounding. Look for a coarser type on one side, stale weights or a bug."]


def _headline(figures: dict[str, Any], parts: list[dict[str, Any]]) -> str:
    tokens = counted(figures["tokens"], "matched token")
    if not figures["any_layer_pct"]:
        return f"None of {tokens} takes other experts in any layer."
    apart = " and ".join(f"{row['any_layer_pct']:.3g}% in {row['part']}s" for row in parts if row["part"])
    return f"{figures['any_layer_pct']:.3g}% of {tokens} take other experts in some layer{apart and f': {apart}'}."
