"""The verdict on recorded routing, and on its export."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moescope.analysis.report import counted
from moescope.analysis.routing.export import export_npz
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from moescope.workflows.verdicts import Check, listed

_FAULTY = """
    SELECT count(*) AS rows,
           count(*) FILTER (list_unique(expert_ids) < len(expert_ids) OR list_min(expert_ids) < 0
                            OR list_max(expert_ids) >= $experts) AS ids,
           count(*) FILTER (len(weights) <> len(expert_ids) OR NOT isfinite(list_sum(weights))) AS weights
    FROM routing"""
# The budget of record.routing_tokens may end inside a step, which then has fewer tokens than `load`, which is no fault.
_AGAINST_LOAD = """
    WITH tokens AS (SELECT step, layer, count(*) AS tokens FROM routing GROUP BY ALL),
         counts AS (SELECT step, layer, expert, count(*) AS seen
                    FROM (SELECT step, layer, unnest(expert_ids) AS expert FROM routing) GROUP BY ALL)
    SELECT step, bool_and(tokens.tokens IS NOT DISTINCT FROM load.tokens) AS whole,
           bool_and(coalesce(seen, 0) = assignments) AS equal
    FROM load LEFT JOIN tokens USING (step, layer) LEFT JOIN counts USING (step, layer, expert)
    WHERE step IN (SELECT step FROM tokens) GROUP BY step ORDER BY step"""


def check_routing(
    source: Source, where: Selection = ALL, npz: Path | None = None, layers: int | None = None
) -> Iterator[Check]:
    """Each token has valid experts in each layer, whole steps add up to `load`, and the arrays hold the same."""
    size = layout.require_tokens(source, where)
    (found,) = source.query("routing", _FAULTY, where, experts=size.experts).to_pylist()
    for column in ("ids", "weights"):
        yield column, not found[column], f"{found[column]:,} of {found['rows']:,} rows have faulty {column}"
    by_layer = source.query(
        "routing", "SELECT layer, count(*) AS tokens FROM routing GROUP BY ALL ORDER BY 1", where
    ).to_pydict()
    even = len(set(by_layer["tokens"])) == 1 and layers in (None, len(by_layer["layer"]))
    yield (
        "layers",
        even,
        f"{counted(len(by_layer['layer']), 'layer')}, with {listed(sorted(set(by_layer['tokens'])))} tokens each",
    )
    if source.run and where.rank is None:
        steps = source.query(["routing", "load"], _AGAINST_LOAD, where).to_pylist()
        asked = [row for row in steps if where.step is not None or row["whole"] or row is not steps[-1]]
        wrong = [row["step"] for row in asked if not (row["whole"] and row["equal"])]
        good = f"every token of {counted(len(asked), 'step')} is there, and they add up to the `load` table"
        yield "load", bool(asked) and not wrong, f"step {listed(wrong)} lacks tokens or differs" if wrong else good
        if where.step is not None:
            have, spans = {row["step"] for row in steps}, where.spans()["step"]
            yield "steps", len(have) >= sum(high - low + 1 for low, high in spans), f"recorded: {listed(sorted(have))}"
    if npz is not None:
        yield _same_arrays(source, where, npz)


def _same_arrays(source: Source, where: Selection, folder: Path) -> Check:
    """Export both sides again, so that the user's files go through the reader that checks sizes and reports damage."""
    with tempfile.TemporaryDirectory(prefix="moescope-") as scratch:
        recorded = export_npz(Source(source.path), Path(scratch, "recorded"), where).table["file"].to_pylist()
        for file in map(Path, recorded):
            try:
                export_npz(Source(folder / file.name), Path(scratch))
            except InputError as error:
                return "npz", False, str(error)
            with np.load(Path(scratch, file.name)) as given, np.load(file) as expected:
                if not np.array_equal(given["expert_ids"], expected["expert_ids"]):
                    return "npz", False, f"{folder / file.name} holds other experts or tokens than were recorded"
                weights, applied = given["gating_weights"], expected["gating_weights"]
            normalized = applied / np.maximum(applied.sum(axis=2, keepdims=True), 1e-30)
            if not any(np.allclose(weights, form, atol=1e-6, equal_nan=True) for form in (applied, normalized)):
                return "npz", False, f"{folder / file.name} holds other weights than were recorded"
    return "npz", True, f"the recorded routing equals {counted(len(recorded), 'file')} of {list(weights.shape)}"
