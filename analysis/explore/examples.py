"""Queries to start from in a console."""

from moescope.analysis.sources.source import Source

# Each is offered where the source has the table.
EXAMPLES = {
    "The slowest steps": (
        "metrics",
        "SELECT step, step_time_s, loss, grad_norm\nFROM metrics\nORDER BY step_time_s DESC\nLIMIT 20",
    ),
    "The longest single kernels": (
        "kernels",
        "SELECT rank, stream, class, (end_ns - start_ns) / 1e6 AS time_ms, name\nFROM kernels\n"
        "ORDER BY time_ms DESC\nLIMIT 20",
    ),
    "Copies by direction": (
        "activity",
        "SELECT name, count(*) AS copies, sum(bytes) / 1e6 AS size_mb, sum(end_ns - start_ns) / 1e6 AS time_ms\n"
        "FROM activity\nWHERE kind = 'copy'\nGROUP BY name\nORDER BY time_ms DESC",
    ),
    "The longest ranges on the host": (
        "ranges",
        "SELECT rank, name, (end_ns - start_ns) / 1e6 AS time_ms\nFROM ranges\nORDER BY time_ms DESC\nLIMIT 20",
    ),
    "Where compute stood waiting": (
        "timing",
        "SELECT rank, stage, phase, sum(blocked_ns) / 1e6 AS blocked_ms\nFROM timing\nGROUP BY ALL\n"
        "ORDER BY blocked_ms DESC\nLIMIT 20",
    ),
    "The experts that tokens choose most": (
        "routing",
        "SELECT layer, expert, count(*) AS assignments\n"
        "FROM (SELECT layer, unnest(expert_ids) AS expert FROM routing)\n"
        "GROUP BY ALL\nORDER BY assignments DESC\nLIMIT 20",
    ),
}


def examples(source: Source) -> dict[str, str]:
    return {title: query for title, (table, query) in EXAMPLES.items() if source.has(table)}
