"""Why a step took as long as it did, and the few ranks of a wide job that show it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from moescope.analysis.report import Note
from moescope.analysis.selection import ALL, Selection, spans_text
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import query
from moescope.analysis.step.step import Step, choose_record, choose_steps

READABLE_RANKS = 16  # A figure with a row for each rank opens on half as many if there are more.
NOTABLE = 0.03  # Of a step. A smaller difference, or a smaller share of its path, is not worth a word.
_PATH_PARTS = """
    SELECT rank, CASE kind WHEN 'wait' THEN 'time that nothing recorded explains' WHEN 'launch' THEN 'host time'
                           ELSE coalesce(stage, name[:70]) END AS part,
           sum(end_ns - start_ns)::BIGINT AS ns
    FROM path WHERE {steps} GROUP BY ALL"""
_GROWN = """
    SELECT part, (ns - coalesce(usual_ns, 0)) / 1e6 AS grown_ms
    FROM (SELECT part, sum(ns) AS ns FROM slow GROUP BY part)
    LEFT JOIN (SELECT part, sum(ns) AS usual_ns FROM usual GROUP BY part) USING (part)
    ORDER BY grown_ms DESC, part LIMIT 1"""


def delaying_ranks(source: Source, where: Selection, most: int = READABLE_RANKS) -> list[int]:
    """The selected ranks. Of more than `most`: those that hold the critical path, and some to compare them with."""
    step = Step.of(source, where, choose_record(source, where, finest=True))
    return ranks_that_matter(step, _path_shares(step), where, most=most)


def few_ranks_note(shown: Sequence[int], count: int, first: str | None = "those on the critical path") -> Note:
    why = f": {first}, an ordinary peer, and any neighbours in the pipeline" if first else ""
    ranks = spans_text(shown).replace(",", ", ")
    return Note(f"Of the {count:,}, ranks {ranks} are shown{why}.", "rank", "Choose others with {}.")


def ranks_that_matter(
    step: Step,
    weights: Mapping[int, float],
    where: Selection = ALL,
    around: int | None = None,
    most: int = READABLE_RANKS,
) -> list[int]:
    """The selected ranks. Of more than `most`: the heaviest, an ordinary peer, and some of other pipeline stages.

    `around` is a rank that takes the place of the heaviest.
    """
    ranks = [rank for rank in step.graph.ranks.tolist() if where.holds("rank", rank)]
    if len(ranks) <= most and around is None:
        return ranks
    by_weight = sorted(ranks, key=lambda rank: -weights.get(rank, 0))
    heaviest = by_weight[: max(most // 4, 1)]
    chosen = [rank for rank in heaviest if weights.get(rank, 0) >= weights.get(heaviest[0], 0) / 10]
    chosen = [around] if around in ranks else chosen
    first, stage_of = chosen[0], step.graph.layout.pp_stage
    by_stage: dict[int, list[int]] = {}
    for rank in ranks:
        by_stage.setdefault(stage_of[rank], []).append(rank)
    peers = [rank for rank in by_weight if stage_of[rank] == stage_of[first] and rank not in chosen]
    # The ranks at the same position of the other stages pass its microbatches on.
    position = by_stage.pop(stage_of[first]).index(first)
    neighbours = [stage[min(position, len(stage) - 1)] for stage in by_stage.values()]
    neighbours.sort(key=lambda rank: abs(rank - first))
    return sorted(list(dict.fromkeys([*chosen, *peers[-1:], *neighbours]))[: max(most // 2, 1)])


def why_slow(step: Step) -> str:
    """A sentence on its longest step: how that compares with a usual one, what grew, and who holds its critical path.

    It is empty for a capture of one rank that marks no steps.
    """
    if not step.steps:
        holders = _holders(step, None)
        return holders and f"{holders[0].upper()}{holders[1:]} of the critical path."
    number, step_ms = step.steps[step.times.ms.argmax()], step.times.ms.max()
    steady = choose_steps(step.source, ALL, step.record)
    median = np.argsort(steady.ms)[(len(steady.ms) - 1) // 2]
    usual, usual_ms = int(steady.step[median]), steady.ms[median]
    sentence = f"Step {number}{', the longest,' if step.steps[1:] else ''} took {step_ms:,.1f} ms"
    if abs(step_ms - usual_ms) > NOTABLE * usual_ms:
        sentence += f" against a usual {usual_ms:,.1f}"
    elif len(steady.ms) > 1:
        sentence += ", as a usual one does"
    holders = _holders(step, number)
    if step_ms - usual_ms <= NOTABLE * usual_ms:
        return f"{sentence}, and {holders} of its critical path." if holders else f"{sentence}."
    other = Step(step.source, step.record, choose_steps(step.source, Selection(step=usual), step.record))
    (grown,) = query(_GROWN, slow=_path_parts(step, number), usual=_path_parts(other, usual)).to_pylist()
    sentence += f", with {grown['grown_ms']:,.1f} ms more of {grown['part']} on its critical path"
    return f"{sentence}, of which {holders}." if holders else f"{sentence}."


def _path_parts(step: Step, number: int | None) -> pa.Table:
    steps = "true" if number is None else f"coalesce(step, {number}) = {number}"
    return query(_PATH_PARTS.format(steps=steps), path=step.critical_path)


def _path_shares(step: Step, number: int | None = None) -> dict[int, float]:
    """Each rank's share of the critical path, largest first."""
    sql = "SELECT rank, sum(ns) / sum(sum(ns)) OVER () AS share FROM parts GROUP BY rank ORDER BY share DESC, rank"
    shares = query(sql, parts=_path_parts(step, number)).to_pylist()
    return {row["rank"]: row["share"] for row in shares if row["rank"] is not None}


def _holders(step: Step, number: int | None) -> str:
    shares = _path_shares(step, number)
    ranks = [rank for rank, share in shares.items() if share >= NOTABLE]
    del ranks[min(3, len(step.graph.ranks) - 1) :]  # That all ranks hold all of it says nothing.
    if not ranks:
        return ""
    share = sum(shares[rank] for rank in ranks)
    if len(ranks) == 1:
        return f"rank {ranks[0]} holds {share:.0%}"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]} hold {share:.0%}"
