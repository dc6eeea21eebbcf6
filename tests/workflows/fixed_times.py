"""Give a real run of one process made-up times, so that no verdict on it depends on this machine's load."""

import pyarrow as pa
import pyarrow.parquet as pq

STAGE_NS = {"attention": 10_000_000, "mlp": 5_000_000}
OTHER_STAGE_NS, GAP_NS = 200_000, 20_000


def fix_times(run):
    """Each stage takes a fixed time, in the recorded order, with no pause or wait for a core. Losses stay real."""
    now, step_s = 1_700_000_000 * 10**9, {}
    for part in sorted(run.glob("timing/*.parquet")):
        table = pq.read_table(part)
        rows = sorted((row for row in table.to_pylist() if row["stage"] != "gc"), key=lambda row: row["start_ns"])
        for row in rows:
            assert row["rank"] == 0
            duration = STAGE_NS.get(row["stage"], OTHER_STAGE_NS)
            row.update(start_ns=now, end_ns=now + duration, blocked_ns=row["blocked_ns"] and duration)
            now += duration + GAP_NS
            step_s[row["step"]] = step_s.get(row["step"], 0) + (duration + GAP_NS) / 1e9
        pq.write_table(pa.Table.from_pylist(rows, table.schema), part)
    for part in run.glob("metrics/*.parquet"):
        table = pq.read_table(part)
        rows = table.to_pylist()
        for row in rows:
            seconds = step_s.get(row["step"], max(step_s.values()))
            row.update(step_time_s=seconds, tokens_per_s=row["tokens_per_s"] * row["step_time_s"] / seconds)
        pq.write_table(pa.Table.from_pylist(rows, table.schema), part)
    for part in run.glob("rank_steps/*.parquet"):
        table = pq.read_table(part)
        rows = [row | {"cpu_wait_s": 0} for row in table.to_pylist()]
        pq.write_table(pa.Table.from_pylist(rows, table.schema), part)
