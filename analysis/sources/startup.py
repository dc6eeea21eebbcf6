"""Start-up savings for a short-lived process that answers one question: fewer imports, GC runs and page faults."""

import atexit
import ctypes
import gc
import os
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


class _NoPandas:
    @staticmethod
    def find_spec(name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this process runs without pandas", name=name)


def trim() -> None:
    """Call this before numpy and Arrow are imported. It saves about half a second."""
    # Any `pa.array` imports pandas, in 0.2 s, to ask whether it was given a Series. Arrow has no setting against it.
    sys.meta_path.insert(0, _NoPandas)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads spin when they start, and no matrix needs them.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # So that Arrow reuses what numpy has freed.
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    atexit.register(gc.freeze)
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        # glibc gives each freed array back to the system, and the next one then has to fault its pages in again.
        for option in (_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD):
            mallopt(option, 32 << 20)
