"""How the routing of the same tokens differs between two checkpoints or runs."""

from dataclasses import replace
from typing import Literal

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.database import scalar
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer

_SAME_TOKENS = "Record both on one file with `moescope evaluate --record`, or train both with one seed and corpus."


def churn(
    a: Source,
    b: Source,
    where: Selection = ALL,
    other_step: int | str | None = None,
    by: Literal["layer", "step"] = "layer",
) -> Report:
    """Tokens are the same if their sample and position are. `other_step` selects B's steps, where they are not A's."""
    # Which rank routed a token depends on the mesh, so --rank narrows A alone.
    other = replace(where, rank=None, step=where.step if other_step is None else other_step)
    sizes = layout.require_tokens(a, where), layout.require_tokens(b, other)
    if sizes[0].experts != sizes[1].experts:
        raise CannotAnswer(
            f"{a.path} has {sizes[0].experts} experts and {b.path} {sizes[1].experts}. Compare two of one model."
        )
    b.query("routing", "SELECT 1 FROM routing LIMIT 1", other)  # Refuses a selection that B lacks, in B's name.
    columns = "step, layer, sample, position, token_id, expert_ids, weights"
    notes = []
    with a.open(["routing"], where) as db:
        db.execute(f"CREATE TEMP VIEW a AS SELECT {columns} FROM routing")
        db.execute(f"CREATE TEMP VIEW b AS SELECT {columns} FROM ({b.definition('routing')}) WHERE {other.condition()}")
        joined = "a JOIN b USING (step, layer, sample, position)"
        if other_step is not None or not scalar(db, f"SELECT count(*) FROM (FROM {joined} LIMIT 1)"):
            latest = "QUALIFY step = max(step) OVER (PARTITION BY layer, sample, position)"
            joined = f"(FROM a {latest}) a JOIN (FROM b {latest}) b USING (layer, sample, position)"
            notes.append("Tokens are matched across steps. One that stands in several is taken from the latest.")
        # Ids come in no fixed order, so the first choice is found by weight.
        first = "{0}.expert_ids[list_position({0}.weights, list_max({0}.weights))]"
        table = db.sql(
            f"""
            SELECT {by}, count(DISTINCT (step, sample, position)) AS tokens,
                   100 * avg((kept < slots)::INT) AS changed_pct, 100 * avg(top_changed::INT) AS top_changed_pct,
                   100 * (1 - sum(kept) / nullif(sum(slots), 0)) AS moved_pct, count_if(unlike)::BIGINT AS unlike
            FROM (SELECT a.step, layer, sample, position, a.token_id != b.token_id AS unlike,
                         len(list_intersect(a.expert_ids, b.expert_ids)) AS kept,
                         greatest(len(a.expert_ids), len(b.expert_ids)) AS slots,
                         {first.format("a")} != {first.format("b")} AS top_changed
                  FROM {joined})
            GROUP BY {by} ORDER BY {by}
            """
        ).to_arrow_table()
    if not table.num_rows:
        raise CannotAnswer(f"{a.path} and {b.path} share no token, by sample and position. {_SAME_TOKENS}")
    if any(table["unlike"].to_pylist()):
        raise CannotAnswer(f"{a.path} and {b.path} hold different tokens at the same places. {_SAME_TOKENS}")
    return a.answer(table.drop_columns("unlike"), [*notes, *b.contents.notes])
