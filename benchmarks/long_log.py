"""Time and memory of the first `diagnose` of a made-up log of 1 GB: python -m benchmarks.long_log SCRATCH_FOLDER

Megatron's has nothing but steps, which is the most that a log can hold. In TorchTitan's, eight ranks print each step.
"""

import random
import sys
import tempfile
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path

from benchmarks.processes import measure

SIZE = 10**9
TARGET_S, TARGET_MB = 20, 1000


def megatron(step: int, now: datetime, seconds: float, loss: float) -> str:
    return (
        f" [{now:%Y-%m-%d %H:%M:%S.%f}] iteration {step:8d}/ 9000000 | consumed samples: {64 * step:12d} | "
        f"elapsed time per iteration (ms): {1e3 * seconds:.1f} | learning rate: 3.000000E-04 | global batch size:    64"
        f" | lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 0.500 | number of skipped iterations:   0 | "
        "number of nan iterations:   0 |\n"
    )


def torchtitan(step: int, now: datetime, seconds: float, loss: float) -> str:
    line = (
        f"[titan] {now:%Y-%m-%d %H:%M:%S},{now.microsecond // 1000:03} - root - INFO - step: {step:2}  "
        f"loss: {loss:8.5f}  grad_norm:  0.5000  memory: 60.00GiB(75.00%)  tps: {round(16384 / seconds):,}  "
        "tflops: 311.52  mfu: 31.50%\n"
    )
    return "".join(f"[rank{rank}]:{line}" for rank in range(8))


def write_log(file: Path, form: Callable[[int, datetime, float, float], str]) -> int:
    """Every thousandth step stalls. Returns the number of steps."""
    noise, now, step, written = random.Random(0), datetime(2025, 1, 1), 0, 0
    with file.open("w") as stream:
        while written < SIZE:
            step += 1
            seconds = noise.gauss(2, 0.02) + (100 if step % 1000 == 0 else 0)
            now += timedelta(seconds=seconds)
            written += stream.write(form(step, now, seconds, 2 + 5 / step**0.5 + noise.gauss(0, 0.01)))
    return step


def main(scratch: Path) -> None:
    for form in (megatron, torchtitan):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            log = Path(folder, "train.log")
            steps = write_log(log, form)
            usage = measure([sys.executable, "-m", "moescope.cli", "diagnose", str(log)], MOESCOPE_CACHE=folder)
        verdict = "met" if usage.seconds < TARGET_S and usage.peak_mb < TARGET_MB else "MISSED"
        print(f"{form.__name__:10} {steps:9,} steps {usage}  {verdict}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
