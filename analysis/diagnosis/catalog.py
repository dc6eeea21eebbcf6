"""The one list of causes. Each is a module in `causes/`, and is looked for in this order."""

from moescope.analysis.diagnosis.cause import Cause
from moescope.analysis.diagnosis.causes import crash, hang, loss_spike

CAUSES = (
    Cause(
        name="crash",
        meaning="A rank failed or was killed, which ended the job.",
        needs="a run",
        find=lambda case: crash.find(case.source),
        is_urgent=True,
    ),
    Cause(
        name="hang",
        meaning="The job stands still, and the other ranks wait for this one.",
        needs="a run, or flight-recorder dumps",
        find=lambda case: hang.find(case.source),
        is_urgent=True,
    ),
    Cause(
        name="loss_spike",
        meaning="The loss jumped far beyond its noise, or stopped being finite.",
        needs=f"{loss_spike.FEWEST_STEPS} steps' losses",
        find=lambda case: list(filter(None, [loss_spike.find(case.source, case.where, case.source.config)])),
    ),
)
