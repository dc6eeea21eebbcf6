"""The one list of causes. Each is a module in `causes/`, and is looked for in this order."""

from moescope.analysis.diagnosis.cause import Cause
from moescope.analysis.diagnosis.causes import crash, hang, loss_spike, memory_pressure, routing_mismatch, slow_steps
from moescope.analysis.diagnosis.log_endings import log_crash, log_hang

CAUSES = (
    Cause(
        name="crash",
        meaning="A rank failed or was killed, which ended the job.",
        needs="a run or a log",
        find=lambda case: log_crash(case.source.log, case.notes) if case.source.log else crash.find(case.source),
        is_urgent=True,
    ),
    Cause(
        name="hang",
        meaning="The job stands still, and the other ranks wait for this one.",
        needs="a run, a log or flight-recorder dumps",
        find=lambda case: log_hang(case.source.log) if case.source.log else hang.find(case.source),
        is_urgent=True,
    ),
    slow_steps.CAUSE,
    memory_pressure.CAUSE,
    loss_spike.CAUSE,
    routing_mismatch.CAUSE,
)
