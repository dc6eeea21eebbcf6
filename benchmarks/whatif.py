"""Predictions of `whatif` beside the step times of real runs of the change, on at most two busy processes.

Each prediction is made from the run before the change alone. A slow link, a skewed router and a slow operator are
planted from outside the product's code. A --runs folder that is already there is scored without training again.

A shared machine's speed drifts by more than the errors sought. So all jobs are alive together and take turns, a step
each. Of a run's steps, those count during which other work took the least from the cores, whatever their own time.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.turns import Trainee, take_turns
from moescope.analysis.diagnosis.whatif import whatif
from moescope.analysis.selection import Selection
from moescope.analysis.sources.source import Source
from moescope.analysis.timeline.steps import step_times
from moescope.planning.config import load_config
from moescope.planning.placement import Placement, write_placement

REPLAY_PCT, PREDICTION_PCT, LARGE_PCT = 3, 10, 20
WARM_UP, KEPT = 2, 7
# Large enough for products to outweigh Python, as they do on a GPU. So low a learning rate keeps the routing still.
MODEL = (
    "model.num_layers=4 model.hidden_size=256 model.head_dim=64 model.expert_width=128 train.seq_len=128 "
    "train.global_batch=8 train.micro_batch=2"
)
QUIET = "optimizer.lr=1e-6 record.memory_step=0 record.routing_tokens=0 train.device=cpu"


@dataclass(frozen=True, slots=True)
class Setup:
    settings: str = MODEL
    link_ms: float = 0  # Added to each all-to-all.
    routing: str = "learned"  # Or `skewed` onto the first half of the experts, or `even`.
    repeats: int = 1  # How often the attention operator does its work.
    capture: bool = False

    def plus(self, settings: str) -> "Setup":
        return replace(self, settings=f"{self.settings} {settings}")


ONE = Setup()
PIPE = ONE.plus("parallel.pp=2 parallel.schedule=1f1b")
EP = ONE.plus("parallel.ep=2 parallel.schedule=1f1b")
SLOW_LINK = replace(EP.plus("train.global_batch=16"), link_ms=3)
SKEWED = replace(EP.plus("model.expert_width=512 train.global_batch=4"), routing="skewed")
SPREAD = Placement(2, {layer: [[0, 2, 4, 6], [1, 3, 5, 7]] for layer in range(4)})
SETUPS = {
    "one": ONE,
    "one-again": ONE,
    "recompute": ONE.plus("train.recompute=full"),
    "pp": PIPE,
    "pp-whole": PIPE.plus("train.micro_batch=8"),
    "pp-twice": PIPE.plus("train.global_batch=16"),
    "pp-few": PIPE.plus("train.global_batch=4"),
    "pp-few-v": PIPE.plus("train.global_batch=4 parallel.schedule=dualpipev"),
    "ep": EP,
    "slow-link": SLOW_LINK,
    "slow-link-v": SLOW_LINK.plus("parallel.schedule=dualpipev"),
    "slower-link": replace(SLOW_LINK, link_ms=9),
    "skewed": SKEWED,
    "placed": SKEWED.plus("parallel.placement={placement}"),
    "even": replace(SKEWED, routing="even"),
    "slow-kernel": replace(ONE.plus("train.global_batch=4"), repeats=24, capture=True),
    "fast-kernel": replace(ONE.plus("train.global_batch=4"), repeats=6),
    "tiny": Setup("train.global_batch=4"),
    "tiny-4": Setup("train.global_batch=4 train.micro_batch=4"),
}
# The run that is replayed, the change, and the run that measures it.
CHANGES = [
    ("one", "", "one-again"),
    ("slow-link", "parallel.schedule=dualpipev", "slow-link-v"),
    ("slow-link-v", "parallel.schedule=1f1b", "slow-link"),
    ("pp-few", "parallel.schedule=dualpipev", "pp-few-v"),
    ("pp-few-v", "parallel.schedule=1f1b", "pp-few"),
    ("pp-whole", "train.micro_batch=2", "pp"),
    ("pp", "train.micro_batch=8", "pp-whole"),
    ("pp", "train.global_batch=16", "pp-twice"),
    ("tiny", "train.micro_batch=4", "tiny-4"),
    ("one", "parallel.pp=2 parallel.schedule=1f1b", "pp"),
    ("pp", "parallel.pp=1", "one"),
    ("one", "parallel.ep=2 parallel.schedule=1f1b", "ep"),
    ("ep", "parallel.ep=1", "one"),
    ("skewed", "parallel.placement={placement}", "placed"),
    ("skewed", "balance=perfect", "even"),
    ("slower-link", "faster.link=3", "slow-link"),
    ("slow-kernel", "faster.kernel.flash_attention_for_cpu=4", "fast-kernel"),
    ("one", "train.recompute=full", "recompute"),
    ("recompute", "train.recompute=none", "one"),
]


def train(setup: Setup, run: Path, steps: int) -> None:
    import torch

    from moescope.trainer.job import plan_job
    from moescope.trainer.launch import launch
    from moescope.trainer.models import layer
    from moescope.trainer.parallel import exchange

    all_to_all, logits, attention = exchange.all_to_all, layer.Router.logits, layer.attention

    def delayed(*arguments: Any) -> Any:
        time.sleep(setup.link_ms / 1e3)
        return all_to_all(*arguments)

    def steered(router: Any, tokens: torch.Tensor) -> torch.Tensor:
        scores = logits(router, tokens)
        among = scores.shape[1] // 2 if setup.routing == "skewed" else scores.shape[1]
        chosen = (torch.arange(len(scores))[:, None] + torch.arange(router.arch.top_k)) % among
        return scores.scatter_add(1, chosen, torch.full(chosen.shape, 10.0))

    def repeated(*arguments: Any) -> Any:
        with torch.no_grad():
            for _ in range(setup.repeats - 1):
                attention(*arguments)
        return attention(*arguments)

    if setup.link_ms:
        exchange.all_to_all = delayed
    if setup.routing != "learned":
        layer.Router.logits = steered
    if setup.repeats > 1:
        layer.attention = repeated
    job = plan_job("tiny-qwen3", words(f"{QUIET} {setup.settings}", run.parent), run, until=steps)
    sys.exit(launch(replace(job, capture_step=WARM_UP if setup.capture else None)))


def words(settings: str, folder: Path) -> list[str]:
    return [word.format(placement=folder / "placement.json") for word in settings.split()]


def record(folder: Path, steps: int, names: list[str]) -> None:
    write_placement(SPREAD, folder / "placement.json")
    trainees = {}
    for name in names:
        ranks = load_config("tiny-qwen3", SETUPS[name].settings.split()).mesh.size
        trainees[name] = Trainee(partial(train, SETUPS[name], folder / name, steps), ranks, folder / f"{name}.log")
    (folder / "disturbed.json").write_text(json.dumps(take_turns(trainees, steps)))


def score(folder: Path) -> bool:
    disturbed = json.loads((folder / "disturbed.json").read_text())
    kept = {name: sorted(range(WARM_UP, len(lost)), key=lost.__getitem__)[:KEPT] for name, lost in disturbed.items()}
    runs = {name: (Source(folder / name), Selection(step=",".join(str(n + 1) for n in kept[name]))) for name in kept}
    replays = {name: whatif(*run).rows[0] for name, run in runs.items()}
    worst = max(abs(100 * (row["predicted_ms"] / row["measured_ms"] - 1)) for row in replays.values())
    print("| run | change | before_ms | after_ms | moved | predicted_ms | error |\n|---|---|--:|--:|--:|--:|--:|")
    errors, large = [], []
    for before, change, after in (row for row in CHANGES if row[0] in runs and row[2] in runs):
        predicted = whatif(*runs[before], words(change, folder)).rows[0]["predicted_ms"]
        was, now = (step_ms(*runs[name]) for name in (before, after))
        moved, error = 100 * (now / was - 1), 100 * (predicted / now - 1)
        shown = f"`{change.format(placement='FILE')}`" if change else "none: the same job again"
        print(f"| {before} | {shown} | {was:.0f} | {now:.0f} | {moved:+.0f}% | {predicted:.0f} | {error:+.1f}% |")
        if change:
            errors.append(abs(error))
        if abs(moved) >= LARGE_PCT:
            large.append(abs(error))
    share = statistics.mean(disturbed[name][step] for name in kept for step in kept[name])
    print(f"\nIn the steps kept, some thread waited for a core {100 * share:.0f}% of the time.")
    print(f"Worst of {len(replays)} unchanged replays: {worst:.2f}% (target {REPLAY_PCT}%).")
    if errors:
        print(f"Error over {len(errors)} changes: median {statistics.median(errors):.1f}%, worst {max(errors):.1f}%.")
    close = sum(error <= PREDICTION_PCT for error in large)
    print(f"{close} of the {len(large)} changes of {LARGE_PCT}% or more are within {PREDICTION_PCT}% (target: all).")
    return worst <= REPLAY_PCT and 0 < close == len(large)


def step_ms(run: Source, where: Selection) -> float:
    return statistics.median(step_times(run, where).table["time_ms"].to_pylist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SETUPS), help="Only these runs.")
    parser.add_argument("--runs", type=Path, help="Keep the runs in this folder.")
    parser.add_argument("--steps", type=int, default=16, help=f"Of each run. The {KEPT} least disturbed count.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.runs or Path(scratch, "runs")
        if not folder.exists():
            record(folder, options.steps, options.names)
        passed = score(folder)
    print("PASS" if passed else "FAIL")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
