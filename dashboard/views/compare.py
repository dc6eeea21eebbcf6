"""Two sources against each other, a prediction, and a placement."""

import json
from typing import Any

import streamlit as st

from moescope.analysis.diagnosis.whatif import FIXABLE, replays_schedule
from moescope.analysis.report import Report
from moescope.analysis.routing.placement import propose
from moescope.analysis.selection import Selection
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import CannotAnswer
from moescope.dashboard import markup, url
from moescope.dashboard.panel import Question, command
from moescope.dashboard.panels import compare, findings
from moescope.dashboard.view import View
from moescope.dashboard.views.experts import group_size

TABS = {"compare": "Compare two sources", "whatif": "What if", "placement": "Place the experts"}
SIZES = [2**power for power in range(11)]
FACTORS = [1.25, 1.5, 2, 4, 10]
_UNCHANGED: dict[str, Any] = {"default": None, "index": None, "placeholder": "as run", "width": 140}


def page(view: View) -> None:
    if not (view.source.run or view.source.log or view.source.contents.traces):
        first = "placement"
    else:
        first = "compare" if len(view.sources) > 1 else "whatif"
    match url.tabs(TABS, first):
        case "compare":
            _compare(view)
        case "whatif":
            _whatif(view)
        case "placement":
            _placement(view)


def _compare(view: View) -> None:
    if not (others := [name for name in view.sources if name != view.name]):
        raise CannotAnswer("There is only one source. Upload another, or start `moescope dashboard A B`.")
    with st.container(horizontal=True, vertical_alignment="bottom"):
        url.select(
            "A, before",
            "a",
            list(view.sources),
            view.name,
            lambda name: url.go(source=name, tab="compare", other=url.get("other")),
            width="stretch",
        )
        # With many to choose from, a guess would convert some large capture that nobody asked for.
        only = others[0] if len(others) == 1 else None
        other = url.select(
            "B, after", "other", others, only, index=None, placeholder="Choose a source", width="stretch"
        )
        force = url.toggle("Even if unlike", "force", help="Compare across devices, models or batch sizes.", width=170)
    view.controls["force"] = "Even if unlike"
    if other is None:
        raise CannotAnswer("Choose B, to see what got faster or slower, and whether the two train alike.")
    a, b = view.source, view.open(other).source
    speed, loss = compare.speed(a, b, view.where, force), compare.loss(a, b, view.where)
    if isinstance(report := view.answer(speed.question), Report):
        st.html(markup.verdict(*compare.speed_verdict(report)))
        view.skip(report.headline)
    if isinstance(report := view.answer(loss.question), Report):
        st.html(markup.verdict(*compare.loss_verdict(report)))
        view.skip(report.headline)
    view.show(speed)
    view.show(loss)


def _whatif(view: View) -> None:
    """Only these controls make settings. Free text could name a file, as parallel.placement does."""
    source, config = view.source, view.source.config
    settings: dict[str, object] = {}
    cause = url.select(
        "Remove a cause", "fix", FIXABLE, None, index=None, placeholder="none", format_func=findings.title, width=220
    )
    if config and view.cached_call(replays_schedule):
        with st.container(horizontal=True):
            settings["parallel.schedule"] = url.select("Schedule", "schedule", ["1f1b", "dualpipev"], **_UNCHANGED)
            for axis, title in {"pp": "Pipeline", "dp": "Data", "ep": "Expert"}.items():
                settings[f"parallel.{axis}"] = url.select(f"{title} ({axis})", f"if_{axis}", SIZES, **_UNCHANGED)
            settings["train.micro_batch"] = url.select("Microbatch size", "micro", SIZES[:7], **_UNCHANGED)
            settings["parallel.spare_experts"] = url.select("Expert copies", "if_spare", [1, 2, 4], **_UNCHANGED)
            batches = [config.train.global_batch * size for size in SIZES[1:]]
            settings["train.global_batch"] = url.select("Global batch", "batch", batches, **_UNCHANGED)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        faster: dict[str, Any] = _UNCHANGED | {"format_func": "{:g}× as fast".format}
        settings["faster.link"] = url.select("Link", "link", FACTORS, **faster)
        if settings.keys() > {"faster.link"}:
            for stage in ("attention", "mlp"):
                settings[f"faster.stage.{stage}"] = url.select(f"Stage {stage}", stage, FACTORS, **faster)
            settings["balance"] = "perfect" if url.toggle("Perfect balance", "balanced") else None
        else:
            settings["faster.host"] = url.select("Host", "host", FACTORS, **faster)
        if source.contents.traces and (name := url.text("Kernels whose name holds", "kernel", width=200)):
            faster["default"] = 2
            settings[f"faster.kernel.{name}"] = url.select("Those kernels", "factor", FACTORS, **faster)
    settings["fix"] = cause
    panel = compare.prediction(source, view.where, [f"{key}={value}" for key, value in settings.items() if value])
    if isinstance(report := view.answer(panel.question), Report):
        st.html(markup.tiles(compare.prediction_tiles(report.rows[0])))
    view.show(panel)


def _placement(view: View) -> None:
    """A placement is of the whole model, so of the selection only the steps count."""
    source, where = view.source, Selection(step=view.where.step)
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        ep = group_size(view, assumed=True) or 2
        experts = layout.sizes(source).experts
        spares = [count for count in (0, 1, 2, 4) if count <= experts - experts // ep]
        spare = url.select("Copies on each rank", "spare", spares, 0, help="Spare slots for other ranks' experts.")
        effort = url.select("Effort", "effort", [0.1, 1.0, 4.0], 1.0, help="More takes longer, and may gain a little.")
        # The search takes seconds, so it starts on a click, which the URL records.
        if not url.get("search"):
            st.button("Find a placement", type="primary", on_click=url.put, kwargs={"search": 1})
    view.controls |= {"spare": "Copies on each rank", "effort": "Effort"}
    if not url.get("search"):
        raise CannotAnswer(
            "A placement puts experts that surge together on different ranks, so that batches wait less. With copies, "
            "the tokens of a hot expert are shared among several ranks."
        )
    with st.spinner("Searching…", show_time=True):
        proposal = view.cached_call(propose, where, ep, 1, effort, spare)
    shown = command("placement", source, where, ep=ep, spare=spare or None, effort=None if effort == 1 else effort)
    question = Question(shown, (source,), lambda: proposal.report, where)
    file = question.file_name(".json")
    with controls:
        st.download_button(
            "Download the placement", json.dumps(proposal.placement.to_json()), file, icon=":material/download:",
            on_click="ignore",
        )  # fmt: skip
    head, _, rest = proposal.verdict.partition(":")
    st.html(markup.verdict("good" if proposal.worthwhile else "plain", f"{head}:", rest))
    view.skip(proposal.verdict)
    view.show(compare.placements(question, proposal.name))
    if view.where.rank or view.where.layer:
        view.note(["A placement is of all ranks and layers, so those chosen on the left do not apply."])
    view.note([f"In moescope's trainer: `--set parallel.ep={ep} --set parallel.placement={file}`."])
    if not spare:
        view.note([f"For any other trainer: `moescope export MODEL --placement {file} --to DIR`."])
