"""Per-token routing as the arrays that other tools take: one .npz per step."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Report, counted
from moescope.analysis.selection import ALL, Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.readers import npz
from moescope.analysis.sources.source import Source
from moescope.instrumentation.schema import whole_file
from moescope.planning.errors import CannotAnswer, InputError


def recorded_tokens(source: Source, where: Selection = ALL) -> Report:
    """Which steps have per-token routing, and how much."""
    layout.require_tokens(source, where)
    table = source.query(
        "routing",
        """
        SELECT step, count(*) AS layers, max(tokens) AS tokens, max(samples) AS samples, max(k) AS max_k
        FROM (SELECT step, layer, count(*) AS tokens, count(DISTINCT sample) AS samples, max(len(expert_ids)) AS k
              FROM routing GROUP BY ALL)
        GROUP BY step ORDER BY step
        """,
        where,
    )
    tokens, steps = counted(sum(table["tokens"].to_pylist()), "token"), counted(len(table), "step")
    return source.answer(table, headline=f"Routing was recorded one by one for {tokens}, in {steps}.")


def export_npz(source: Source, folder: Path, where: Selection = ALL, normalize: bool = False) -> Report:
    """Write `step-<8 digits>.npz` for each step, its tokens in order of sample and position."""
    size, held = layout.sizes(source), recorded_tokens(source, where).table
    files = [folder / f"step-{step:08d}.npz" for step in held["step"].to_pylist()]
    if existing := next((file for file in files if file.exists()), None):
        raise InputError(f"{existing} exists, and is not overwritten. Remove it, or name another folder.")
    slots = max(size.top_k, *held["max_k"].to_pylist())
    notes = []
    with source.open(["routing"], where) as db:
        for file, step, tokens in zip(files, held["step"].to_pylist(), held["tokens"].to_pylist(), strict=True):
            source.progress(f"Writing {file}")
            db.execute(f"CREATE OR REPLACE TEMP TABLE one_step AS FROM routing WHERE step = {step} ORDER BY layer")
            layers = [layer for (layer,) in db.execute("SELECT DISTINCT layer FROM one_step ORDER BY 1").fetchall()]
            ids = np.full((len(layers), tokens, slots), -1, np.int32)
            weights = np.zeros(ids.shape, np.float32)
            first = None
            for index, layer in enumerate(layers):
                rows = db.sql(f"FROM one_step WHERE layer = {layer} ORDER BY sample, position").to_arrow_table()
                first = first or rows
                if len(rows) != tokens or any(rows[key] != first[key] for key in ("sample", "position")):
                    raise CannotAnswer(
                        f"{source.path}: in step {step}, the layers do not all hold the same tokens, so they make no "
                        "array. A job that was killed can leave that. Choose others with --step or --layer."
                    )
                used = np.arange(slots) < rows["expert_ids"].combine_chunks().value_lengths().to_numpy()[:, None]
                ids[index][used] = rows["expert_ids"].combine_chunks().flatten().to_numpy()
                if rows["weights"].null_count:
                    weights[index][used] = np.nan
                    notes.append("Weights were not recorded, so gating_weights holds NaN.")
                else:
                    weights[index][used] = rows["weights"].combine_chunks().flatten().to_numpy(zero_copy_only=False)
            if normalize:
                total = weights.sum(2, keepdims=True)
                np.divide(weights, total, out=weights, where=total != 0)
            if (ids < 0).any():
                notes.append("Tokens take varying numbers of experts: an empty slot has the id -1 and the weight 0.")
            extras: dict[str, Any] = {
                "format": np.array(npz.FORMAT),
                "num_experts": np.array(size.experts),
                "layers": np.array(layers),
            }
            for name in npz.TOKEN_ARRAYS:
                if first and not first[name].null_count:
                    extras[name] = first[name].to_numpy().astype(str if name == "domain" else np.int64)
            with whole_file(file) as draft, draft.open("wb") as stream:
                np.savez(stream, expert_ids=ids, gating_weights=weights, **extras)
    table = held.append_column("file", pa.array(map(str, files), pa.string()))
    return source.answer(table, notes, headline=f"Wrote {counted(len(files), 'file')} to {folder}.")
