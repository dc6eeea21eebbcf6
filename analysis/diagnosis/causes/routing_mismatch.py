"""A recomputed pass took other experts than its forward did, which gives wrong gradients in silence."""

from moescope.analysis.diagnosis.cause import Case, Cause
from moescope.analysis.diagnosis.finding import Ask, Figure, Finding
from moescope.analysis.report import counted
from moescope.analysis.selection import spans_text

_BY_LAYER = """
    SELECT layer, min(step) AS first_step, count(DISTINCT step) AS steps,
           count(DISTINCT rank) AS ranks, min(rank) AS rank, sum(tokens)::BIGINT AS tokens,
           sum(of_tokens)::BIGINT AS of_tokens
    FROM faults WHERE kind = 'routing_mismatch' AND {} GROUP BY layer ORDER BY first_step, tokens DESC, layer"""


def find(case: Case) -> list[Finding]:
    source = case.source
    if not (source.run and source.run.jobs and source.run.routing.num_experts):
        raise source.lacks("record of recomputed routing", "record the job with this moescope")
    steps = case.where.condition(["step"])
    layers = source.query("faults", _BY_LAYER.format(steps)).to_pylist() if source.definition("faults") else []
    if not layers:
        return []
    first = layers[0]
    share = f" ({first['tokens'] / first['of_tokens']:.2%} of those compared)" if first["of_tokens"] else ""
    also = f" So it is in layers {spans_text(row['layer'] for row in layers[1:])}." if layers[1:] else ""
    is_one_rank = first["ranks"] == 1 and source.run.ranks > 1
    query = f"SELECT kind, layer, sum(tokens) AS tokens FROM faults WHERE {steps} GROUP BY ALL ORDER BY ALL"
    figure = Figure("tokens", first["tokens"], {"kind": "routing_mismatch", "layer": first["layer"]})
    return [
        Finding(
            cause="routing_mismatch",
            cost_ms=None,
            layer=first["layer"],
            rank=first["rank"] if is_one_rank else None,
            step=first["first_step"],
            evidence=f"In layer {first['layer']}, {counted(first['tokens'], 'token')}{share} took other experts when "
            f"they were recomputed than in forward, in {counted(first['steps'], 'step')} from step "
            f"{first['first_step']}. Their gradients are wrong.{also}",
            action="Save the router's choice and replay it in backward, or leave the router out of recomputation. To "
            "find why it differs, look before the router for noise whose seed is not restored, a kernel that is not "
            "deterministic, or state that changes between the passes.",
            ask=Ask("sql", options={"query": query.replace(" WHERE true", "")}, figure=figure),
        )
    ]


CAUSE = Cause(
    name="routing_mismatch",
    meaning="A recomputed pass routes tokens to other experts than its forward did.",
    needs="a recorded run with experts",
    find=find,
)
