"""The public Python names for asking questions. docs/python.md describes them."""

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.diagnosis.routing_cost import routing_cost
from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.explore.sql import run_sql
from moescope.analysis.report import Report
from moescope.analysis.routing.load import expert_load
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.breakdown import breakdown
from moescope.analysis.timeline.critical_path import critical_path
from moescope.analysis.timeline.diff import diff
from moescope.analysis.timeline.kernels import heavy_kernels
from moescope.analysis.timeline.ranges import range_times
from moescope.analysis.timeline.roofline import roofline
from moescope.analysis.timeline.stages import stage_times
from moescope.analysis.timeline.stragglers import stragglers
from moescope.analysis.training.memory import memory
from moescope.analysis.training.validate import validate
from moescope.planning.errors import CannotAnswer, InputError

__all__ = [
    "CannotAnswer", "InputError", "Report", "Selection", "Source", "breakdown", "critical_path", "diagnose", "diff",
    "expert_load", "heavy_kernels", "memory", "range_times", "roofline", "routing_cost", "run_sql", "stage_times",
    "stragglers", "validate", "whatif",
]  # fmt: skip
