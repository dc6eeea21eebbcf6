"""Evidence and advice for when compute stands still while data travels, with all peers present."""

from moescope.analysis.diagnosis.finding import Ask, Change, Finding, halve_and_double, ms, valid_changes
from moescope.analysis.diagnosis.pricing import Cost
from moescope.analysis.sources.source import Source

# Well overlapped jobs expose a few percent: the first and the last transfer of a step have nothing to hide behind.
SHARE_PCT = 10


def describe(cost: Cost, source: Source) -> Finding:
    config, graph = source.config, cost.graph
    stage, most = next(iter(cost.by("stage").items()))
    what, most = (stage, most) if stage else next(iter(cost.by("name").items()))
    where, timed = cost.where, cost.graph.record == "timing"
    beyond = ", beyond what an exchange between CPU processes normally takes" if graph.on_cpu else ""
    alone = cost.share.only(graph.wiring.group[cost.share.pieces] < 0).work.sum() > 0.1 * cost.share.work.sum()
    waits = "Waits for a late peer are left out."
    if alone:
        waits = "Some peers are not in the record, so a wait for one of them counts as transfer."
    changes: tuple[Change, ...] = ()
    if config:
        larger = {"train.micro_batch": 2 * config.train.micro_batch}
        match what:
            case "dispatch" | "combine":
                changes = valid_changes(
                    config, {"parallel.schedule": "dualpipev"}, halve_and_double(config, "ep", "dp"), larger
                )
            case "pipeline":
                changes = valid_changes(config, halve_and_double(config, "pp", "dp"), larger)
            case "attention":
                changes = valid_changes(config, halve_and_double(config, "cp", "dp"))
            case _:
                changes = valid_changes(
                    config, halve_and_double(config, "dp", "ep"), halve_and_double(config, "dp", "pp")
                )
    return Finding(
        cause="exposed_comm",
        evidence=f"The mean rank's transfers take {ms(cost.mean_ms)} "
        f"{cost.graph.period}{beyond}, and the step waits for "
        f"{ms(cost.cost_ms)}. The largest part is {what[:80]} ({ms(most / len(graph.ranks))}). {waits}",
        action="Overlap it with compute, send fewer and larger messages, or keep the group within a node. "
        "If the bandwidth is far below the link's, check the link.",
        ask=Ask("stages", where, {"by": "stage"}) if timed else Ask("breakdown", where, {"by": "collective"}),
        changes=changes,
        **cost.fields(),
    )
