"""What any PyTorch job can use to be observed: ranges, routing, metrics, timing, memory and capture."""

from typing import TYPE_CHECKING, Any

from moescope.instrumentation.schema import RecordingError

if TYPE_CHECKING:
    from moescope.instrumentation.attached.attach import attach
    from moescope.instrumentation.recorder import Recorder

__all__ = ["Recorder", "RecordingError", "attach"]


def __getattr__(name: str) -> Any:
    """These two need torch, and analysis reads this package's schema and labels on machines that have none."""
    match name:
        case "Recorder":
            from moescope.instrumentation.recorder import Recorder

            return Recorder
        case "attach":
            from moescope.instrumentation.attached.attach import attach

            return attach
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
