"""Small routing files and runs, written from plain lists."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from moescope.instrumentation import schema


def write_routing(path, rows, experts=4, top_k=2, about=None, **types):
    """`rows` are dicts. What they leave out is step 1, layer 0, sample 0, the next position, and falling weights."""
    full = [
        {"step": 1, "layer": 0, "sample": 0, "position": index}
        | {"weights": [0.5 / (slot + 1) for slot in range(len(row["expert_ids"] or []))]}
        | row
        for index, row in enumerate(rows)
    ]
    table = pa.table({name: pa.array([row[name] for row in full], types.get(name)) for name in full[0]})
    about = json.dumps({"format": 1, "num_experts": experts, "top_k": top_k}) if about is None else about
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"moescope": about} if about else None), path)
    return path


def tokens(*choices, **shared):
    return [{"expert_ids": list(ids), "position": position} | shared for position, ids in enumerate(choices)]


def write_run(run, experts, top_k, segments=None, parts=1, **tables):
    """Each table is a list of rows, as tuples in the schema's order."""
    for name, rows in tables.items():
        (run / name).mkdir(parents=True)
        per_part = -(-len(rows) // parts)
        for start in range(0, len(rows), per_part):
            piece = schema.from_columns(name, zip(*rows[start : start + per_part], strict=True))
            pq.write_table(piece, run / name / schema.part_name(rows[start][0], 0))
    default = [{"first_step": 1, "last_step": None, "mesh": {"ep": 1}, "placement": None}]
    sizes = {"num_layers": 4, "num_experts": experts, "top_k": top_k}
    schema.write_run(run, {"status": "finished", "routing": sizes, "segments": segments or default})
    return run


def column(report, name):
    return report.table[name].to_pylist()
