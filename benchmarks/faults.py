"""Plant a fault in a real training job, by wrapping the trainer's functions from outside.

python -m benchmarks.faults slow_rank 0.5 --rank 1 -- train tiny-qwen3 --set parallel.ep=2 --out RUN
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

CAUSES = {
    "skewed_router": "expert_imbalance",
    "slow_rank": "slow_rank",
    "slow_link": "exposed_comm",
    "stalled_loader": "input_stall",
    "collector_pauses": "gc_pause",
    "few_microbatches": "pipeline_bubble",  # Needs no planting: it is a matter of settings.
    "collapsing_router": "router_collapse",
    "loss_spike": "loss_spike",
}
# A few seconds on two cores, with experts wide enough for their tokens to matter. A young router is uneven unless it
# learns slowly and has a bias to correct it, and then a run is not healthy to begin with.
SMALL = (
    "model.num_layers=4", "model.num_experts=16", "model.top_k=6", "model.expert_width=192", "model.init_std=0.01",
    "train.micro_batch=4", "train.global_batch=16", "train.steps=9", "optimizer.lr=1e-4", "balance.bias_rate=0.002",
    "record.memory_step=0", "record.routing_tokens=0",
)  # fmt: skip

_SERVER = multiprocessing.get_context("forkserver")


@dataclass(frozen=True, slots=True)
class Fault:
    """`rank` and `layer` are None for all of them, and the fault begins at `step`. What `size` is depends on the kind:

    skewed_router      the share of tokens that are sent wholly to the experts of ep rank `rank`
    slow_rank          extra time for each stage's compute, as a share of its own
    slow_link          milliseconds added to each all-to-all and pipeline send
    stalled_loader     milliseconds added to loading a step's batch
    collector_pauses   millions of live objects, which a full collection walks once a step
    collapsing_router  the steps over which all tokens move to the same experts
    loss_spike         noise added to the head's weights, in their standard deviations; it halves in each later step
    """

    kind: str
    size: float
    rank: int | None = None
    layer: int | None = None
    step: int = 1
    blinks_after: int | None = None  # Past this step it strikes even steps only, so that the odd ones are its control.

    @property
    def cause(self) -> str:
        return CAUSES[self.kind]


@dataclass(slots=True)
class _Now:
    step: int = 0
    layer: int | None = None
    ep: int = 1


def plant(fault: Fault) -> None:
    """Patch this process. Call it before the launcher, whose ranks on a CPU are forked from here."""
    import torch
    import torch.distributed as dist

    from moescope.trainer.data.loader import Loader
    from moescope.trainer.executor import Executor
    from moescope.trainer.models.layer import Layer, Router
    from moescope.trainer.parallel import exchange
    from moescope.trainer.parallel.pipeline import Pipe
    from moescope.trainer.parallel.segment import AutogradSegment

    now = _Now()
    done: set[int] = set()
    ballast: list[Any] = []

    def spared() -> bool:
        return fault.blinks_after is not None and now.step > fault.blinks_after and now.step % 2 == 1

    def due(by_rank: bool = True, by_layer: bool = True) -> bool:
        on_rank = not by_rank or fault.rank in (None, dist.get_rank())
        return (
            now.step >= fault.step and not spared() and on_rank and (not by_layer or fault.layer in (None, now.layer))
        )

    def first_in_step() -> bool:
        return now.step not in done and not done.add(now.step)  # type: ignore[func-returns-value]

    def note_step(run: Callable[..., Any], executor: Executor, step: int) -> Any:
        now.step, now.ep = step, executor.config.mesh.ep
        return run(executor, step)

    def note_layer(stage: Callable[..., Any], executor: Executor, name: str, part: Any, *args: Any) -> Any:
        now.layer = part if isinstance(part, int) else None
        return stage(executor, name, part, *args)

    def slowly(work: Callable[..., Any], *args: Any) -> Any:
        began = time.perf_counter()
        result = work(*args)
        if due():
            time.sleep(fault.size * (time.perf_counter() - began))
        return result

    def delayed(send: Callable[..., Any], *args: Any) -> Any:
        if due(by_layer=False):
            time.sleep(fault.size / 1e3)
        return send(*args)

    def stalled(batch: Callable[..., Any], *args: Any) -> Any:
        if due(by_layer=False) and first_in_step():
            time.sleep(fault.size / 1e3)
        return batch(*args)

    def collected(work: Callable[..., Any], *args: Any) -> Any:
        if due() and first_in_step():
            if not ballast:
                gc.disable()
                ballast.extend([] for _ in range(int(fault.size * 1e6)))
                gc.enable()
            gc.collect()
        return work(*args)

    def tilted(logits: Callable[..., Any], router: Router, tokens: torch.Tensor) -> torch.Tensor:
        scores = logits(router, tokens)
        if spared() and fault.layer in (None, now.layer):  # By now the balancing bias leans the other way.
            chosen = torch.rand_like(scores).topk(router.arch.top_k).indices
            return scores + torch.zeros_like(scores).scatter(1, chosen, 30)
        if not due(by_rank=False):
            return scores
        experts, tilt = router.arch.num_experts, torch.zeros_like(scores)
        if fault.kind == "skewed_router":
            first, count, share = (fault.rank or 0) * experts // now.ep, experts // now.ep, fault.size
        else:
            count, share = router.arch.top_k, min((now.step - fault.step + 1) / fault.size, 1)
            first = (fault.rank or 0) % now.ep * experts // now.ep
        tilt[: round(share * len(scores)), first : first + count] = 30
        return scores + tilt

    def spiked(run: Callable[..., Any], executor: Executor, step: int) -> Any:
        def level(at: int) -> float:
            return fault.size / 2 ** (at - fault.step) if at >= fault.step else 0

        if head := executor.sharding.parameters.get("head.weight"):
            noise = torch.randn(head.values.shape, generator=torch.Generator().manual_seed(dist.get_rank()))
            head.values.add_(noise, alpha=executor.config.model.init_std * (level(step) - level(step - 1)))
        return run(executor, step)

    _wrap(Executor, "run", note_step)
    _wrap(Executor, "_stage", note_layer)
    match fault.kind:
        case "slow_rank":
            for owner, name in ((Layer, "attention"), (Layer, "mlp"), (AutogradSegment, "backward")):
                _wrap(owner, name, slowly)
        case "slow_link":
            _wrap(exchange, "all_to_all", delayed)
            _wrap(Pipe, "send", delayed)
        case "stalled_loader":
            _wrap(Loader, "batch", stalled)
        case "collector_pauses":
            _wrap(Layer, "attention", collected)
        case "skewed_router" | "collapsing_router":
            _wrap(Router, "logits", tilted)
        case "loss_spike":
            _wrap(Executor, "run", spiked)


def train(
    run: Path,
    settings: Sequence[str],
    fault: Fault | None = None,
    preset: str = "tiny-qwen3",
    options: Sequence[str] = (),
) -> Path:
    """Train in a process of its own. All such are forked from one server, so only the first waits for imports."""
    _SERVER.set_forkserver_preload(
        ["moescope.cli.main", "moescope.trainer.launch", "torch._dynamo", "torch.distributed.fsdp"]
    )
    words = ["train", preset, "--out", str(run), *options, *(f"--set={setting}" for setting in settings)]
    log = Path(f"{run}.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    process = _SERVER.Process(target=run_command, args=(words, fault, log))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"training {run} exited with status {process.exitcode}:\n{log.read_text()}")
    return run


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **named: wrapper(original, *args, **named))


def run_command(words: list[str], fault: Fault | None, log: Path | None = None) -> None:
    import torch

    from moescope.cli.main import main

    if log:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        torch.set_num_threads(1)
    if fault:
        plant(fault)
    sys.argv = ["moescope", *words]
    main()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=Fault.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=[kind for kind in CAUSES if kind != "few_microbatches"])
    parser.add_argument("size", type=float)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--layer", type=int)
    parser.add_argument("--step", type=int, default=1)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    run_command(sys.argv[split + 1 :], Fault(**vars(parser.parse_args(sys.argv[1:split]))))
