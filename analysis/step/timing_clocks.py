"""Align the clocks of a `timing` table by its transfers. Hosts' clocks drift, so each step is aligned by itself."""

import numpy as np

from moescope.analysis.sources.derived import clocks
from moescope.analysis.sources.grouping import changes
from moescope.analysis.step.meetings import Meetings
from moescope.analysis.step.pieces import Pieces, Role, Rows, query
from moescope.analysis.step.pipeline import Handovers

_BY_CAUSALITY = f"""
    WITH routes AS (SELECT sender, receiver, min(delay) AS quickest FROM messages GROUP BY sender, receiver),
    both_ways AS (
        SELECT routes.*, coalesce(opposite.quickest, -least(routes.quickest, 0)) AS back
        FROM routes LEFT JOIN routes opposite
             ON opposite.sender = routes.receiver AND opposite.receiver = routes.sender)
    SELECT sender, receiver, CASE WHEN least(quickest, back) < 0 THEN (quickest - back) >> 1 ELSE 0 END AS ahead_ns,
           0::DOUBLE AS drift, abs(quickest + back) / 2 + {clocks.SLACK_NS} AS error_ns
    FROM both_ways ORDER BY sender, receiver"""


def clock_offsets(pieces: Pieces, collectives: Rows, handovers: Handovers, meetings: Meetings) -> np.ndarray:
    """What to add to the times of each `rank_step`."""
    evidence = [_by_ends(pieces, collectives, handovers, meetings), _by_causality(pieces, handovers)]
    return clocks.align(int(pieces.rank_step[-1]) + 1, evidence).offset_ns


def _by_ends(pieces: Pieces, collectives: Rows, handovers: Handovers, meetings: Meetings) -> clocks.Ties:
    """The members of a collective end together, and so do a send and its receive."""
    members = collectives[collectives.microbatch <= 0]
    # Of the rows that end a pipeline's step, only the last is sure to hold all ranks.
    is_last = np.roll(changes(members.rank_step), -1)
    members = members[is_last | ~members.in_pipeline]
    groups = meetings.along(members, meetings.likely_axis(members))
    is_traced = (handovers.send >= 0) & (handovers.receive >= 0)
    earlier, later = np.sort([handovers.send[is_traced], handovers.receive[is_traced]], axis=0)
    first = pieces[np.append(groups.min_over(members.rows), earlier)]
    second = pieces[np.append(members.rows, later)]

    # A stage that nothing shows to be a transfer may well end apart, as a slow loader does.
    may_end_apart = (first.role == Role.WAIT) & first.in_microbatch
    is_reading = (first.rows != second.rows) & ~may_end_apart
    first, second = first[is_reading], second[is_reading]
    return clocks.ending_together(first.rank_step, second.rank_step, second.end - first.end, None)


def _by_causality(pieces: Pieces, handovers: Handovers) -> clocks.Ties:
    """No message arrives before it is sent. Where one seems to, the quickest each way are taken to be as quick."""
    producer, _, receive, consumer = (pieces[rows] for rows in handovers)
    arrived = np.where(receive.rows >= 0, receive.end, consumer.start)
    messages = {"sender": producer.rank_step, "receiver": consumer.rank_step, "delay": arrived - producer.end}
    ties = query(_BY_CAUSALITY, messages=messages)
    return clocks.Ties(*(column.to_numpy() for column in ties.columns))
