"""A diagnosis in a sentence. "Healthy" needs a record that explains its step, and says where the time goes."""

from typing import Literal, NamedTuple

import numpy as np

from moescope.analysis.costs.model import CostModel
from moescope.analysis.diagnosis.evidence import short_name
from moescope.analysis.diagnosis.finding import Finding, ms
from moescope.analysis.live.status import unhealthy
from moescope.analysis.report import Report, counted
from moescope.analysis.sources.source import Source
from moescope.analysis.step.pieces import Role
from moescope.analysis.step.step import EXPLAINED_PCT, Step
from moescope.analysis.timeline.readings import short_of_cores
from moescope.analysis.training.goodput import is_wasteful


class Verdict(NamedTuple):
    tone: Literal["good", "bad", "unchecked"]
    headline: str
    detail: str


def verdict(
    source: Source, step: Step | None, findings: list[Finding], left_out: int, goodput: Report | None
) -> Verdict:
    """`left_out` counts the findings of other ranks or layers than were asked for."""
    if findings:
        first = findings[0]
        period = step.period if step else "per step"
        price = f", at {ms(first.cost_ms)} {period} ({first.share_pct or 0:.0f}%)" if first.cost_ms else ""
        return Verdict(
            "bad", f"{counted(len(findings), 'finding')}.", f"First comes {first.cause}{place(first)}{price}."
        )
    if left_out:
        return Verdict("unchecked", "No finding here.", f"Other ranks or layers have {counted(left_out, 'finding')}.")
    if goodput and is_wasteful(goodput) and not unhealthy(source):
        return Verdict("unchecked", "No finding in its steps.", goodput.headline)
    doubts = [unhealthy(source), *source.faults[:1]]
    if step is None:
        doubts.append("It has no stage times or kernels, and so cannot show where a step's time goes.")
    else:
        doubts.append(step.derived(CostModel).devices.doubt)
        doubts.append(short_of_cores(source, step.steps, step.measured_ms))
        doubts.append("The record explains the step poorly." if step.explained_pct < EXPLAINED_PCT else None)
    if step is None or any(doubts):
        return Verdict("unchecked", "No finding, but not known to be healthy.", next(filter(None, doubts)))
    whole = f"{ms(step.measured_ms)} {'step' if step.steps else 'capture'}"
    return Verdict("good", "Healthy:", f"no cause that it can show costs much of its {whole}. {_heaviest(step)}")


def _heaviest(step: Step) -> str:
    graph, pieces = step.graph, step.graph.pieces
    by_name = np.bincount(pieces.name + 1, graph.durations.work * (pieces.role != Role.LAUNCH))[1:]
    shares = by_name / max(by_name.sum(), 1)
    name, share = graph.names[shares.argmax()], shares.max()
    if step.record == "timing":
        return f"Its heaviest stage is {name}, with {share:.0%} of the work."
    classes = np.array(graph.kernel_classes[: len(shares)])
    kind = max(filter(None, set(classes)), key=lambda kind: shares[classes == kind].sum())
    return (
        f"Its heaviest class of kernels is {kind}, with {shares[classes == kind].sum():.0%} of their time, and its "
        f"heaviest kernel {short_name(name)}, with {share:.0%}."
    )


def place(finding: Finding) -> str:
    """A collapse belongs to a layer. Its rank is only the one that serves the busy experts."""
    words = ""
    if finding.layer is not None:
        words += f" in layer {finding.layer}"
    if finding.rank is not None and finding.cause != "router_collapse":
        words += f" on rank {finding.rank}"
    if finding.step is not None:
        lasts = finding.cause in ("router_collapse", "slow_rank", "slow_steps", "routing_mismatch")
        words += f" from step {finding.step}" if lasts else f" in step {finding.step}"
    return words
