"""Progress on the terminal."""

import sys
import time
from datetime import timedelta

from moescope.trainer.job import Job

SECONDS_BETWEEN_LINES = 2.0


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class ProgressLog:
    def __init__(self, job: Job, step: int, writes: bool) -> None:
        self.job, self.writes, self.first_step = job, writes, step + 1
        self.last_stepped = self.last_printed = time.perf_counter()

    def step(self, step: int, metrics: dict[str, float]) -> None:
        if not self.writes:
            return
        now, train, last_step = time.perf_counter(), self.job.config.train, self.job.last_step
        seconds, self.last_stepped = now - self.last_stepped, now
        held_out = f"  val loss {metrics['val_loss']:.4f}" if "val_loss" in metrics else ""
        if (
            not held_out
            and step not in (self.first_step, last_step)
            and now - self.last_printed < SECONDS_BETWEEN_LINES
        ):
            return
        self.last_printed = now
        tokens_per_s = train.global_batch * train.seq_len / seconds
        left = timedelta(seconds=round(seconds * (last_step - step)))
        capture = "  (with writing the capture)" if step == self.job.capture_step else ""
        say(
            f"step {step:>{len(str(last_step))}}/{last_step}  loss {metrics['loss']:.4f}{held_out}  "
            f"grad norm {metrics['grad_norm']:.3f}  lr {metrics['lr']:.2e}  "
            f"{tokens_per_s:,.0f} tokens/s  {left} left{capture}"
        )
