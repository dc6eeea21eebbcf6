"""The training loop of one rank: `pretrain` runs the job, and `Trainer.step` is one optimizer step.

`moescope train` gets here through job.py, which loads and checks the config, and launch.py, which starts the ranks.
executor.py runs a step's forward and backward passes, and optimizer.py clips and updates.
"""

import gc
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from moescope.instrumentation import Recorder
from moescope.trainer.balance import Balancer
from moescope.trainer.checkpoint import Saver, load_checkpoint
from moescope.trainer.checkpoint_index import newest_sound
from moescope.trainer.data.loader import open_loader
from moescope.trainer.data.validation import ValidationSet
from moescope.trainer.executor import Executor
from moescope.trainer.failures import TrainingFailed
from moescope.trainer.job import Job
from moescope.trainer.log import ProgressLog, say
from moescope.trainer.models.build import WeightSource, build_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.models.linear import Projection, forget_fp8_weights, use_fp8
from moescope.trainer.operators.libraries import require_fp8
from moescope.trainer.optimizer import Optimizer, learning_rate, squared_grad_norm
from moescope.trainer.parallel.groups import Groups, size_of, total
from moescope.trainer.parallel.shard import Shard
from moescope.trainer.parallel.sharding import Sharding
from moescope.trainer.parallel.spares import Spares
from moescope.trainer.run_start import begin_run, open_recorder


class Votes(NamedTuple):
    """What one rank learns and all must act on. They travel with each step's loss, and one vote is enough."""

    stop: bool = False  # It was told to stop.
    save: bool = False  # By its clock a checkpoint is due.
    save_failed: bool = False


def pretrain(job: Job, groups: Groups, told_to_stop: Callable[[], bool]) -> bool:
    """Train to the job's last step, or until any rank is told to stop. Returns whether it got to the end."""
    config, train = job.config, job.config.train
    step = newest_sound(job.run, groups) if job.resume else 0
    loader = open_loader(config, job.tokenizer, job.mixtures, step)
    validation = ValidationSet(config, loader) if train.eval_every else None
    for corpus in [loader.corpus, *([validation.corpus] if validation and config.data.eval_path else [])]:
        corpus.check_old_shards(slice(groups.rank, None, size_of(groups.world)))
    trainer = Trainer(job, groups, step)
    saver, votes = Saver(job.run, config, trainer.state, groups), Votes()

    with open_recorder(job, loader, groups.device, step) as recorder:
        if groups.rank == 0:
            begin_run(job, groups.device, step)
        executor = Executor(
            config, trainer.model, trainer.sharding, trainer.balancer, job.placement, loader, groups, recorder
        )
        with closing(executor):
            if groups.pp is not None and (config.compiles or groups.device.type == "cuda") and step < job.last_step:
                executor.warm_up(step + 1)
            # A full garbage collection would otherwise walk all of torch's objects, on each rank at a different time.
            gc.freeze()
            log = ProgressLog(job, step, writes=groups.rank == 0)
            while step < job.last_step and not votes.stop:
                step += 1
                metrics: dict[str, float] = {}
                validate = None
                if validation is not None and (step % train.eval_every == 0 or step == train.steps):
                    validate = partial(trainer.validate, executor, validation, metrics)
                with recorder.step(step, afterwards=validate):
                    step_metrics, votes = trainer.step(
                        step, executor, lambda: Votes(told_to_stop(), saver.is_overdue(), saver.has_failed())
                    )
                    metrics |= step_metrics
                    recorder.metrics(**metrics)
                log.step(step, metrics)

                if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
                    saver.wait()
                    _fail_together(
                        recorder,
                        f"{broken[0]} is {metrics[broken[0]]} at step {step}, so training stopped and saved nothing "
                        "new. Resume from the last checkpoint with a lower optimizer.lr, or in a higher precision.",
                    )
                by_steps = step == train.steps or (train.checkpoint_every and step % train.checkpoint_every == 0)
                if by_steps or any(votes):
                    with recorder.stage("checkpoint"):
                        _require_saved(saver, recorder)
                        recorder.flush()  # A resume from this checkpoint must find the rows of all steps before it.
                        saver.save(step)
        _require_saved(saver, recorder)
        recorder.close("finished" if step >= job.last_step else "stopped")

    if groups.rank == 0 and step < job.last_step:
        say(f"stopped with a checkpoint after step {step}. Continue with --out {job.run} --resume.")
    torch.distributed.barrier()  # torchrun and srun end the other ranks as soon as one exits after a stop.
    return step >= job.last_step


class Trainer:
    """A rank's share of the model and of its optimizer, with the values that they have after `step` steps."""

    def __init__(self, job: Job, groups: Groups, step: int) -> None:
        config, placement = job.config, job.placement
        self.config, self.groups = config, groups
        self.dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
        self.model = model = build_model(config.model)
        if config.train.precision == "fp8":
            require_fp8(groups.device)
            use_fp8(model)

        parts = [part for chunk in config.parts(groups.at.pp).values() for part in chunk]
        self.spares = Spares(config, model, parts, placement, groups) if config.parallel.spare_experts else None
        self.sharding = Sharding(model, parts, placement, groups, self.dtype, self.spares)
        routers = {layer: model.layer(layer).router for layer in config.model.moe_layers if layer in parts}
        self.balancer = Balancer(config, {layer: router for layer, router in routers.items() if router}, groups)
        projections = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Projection)}
        self.optimizer = Optimizer(config, self.sharding.parameters, projections)

        weights = self.sharding.parameters | self.sharding.buffers
        self.state = weights | self.optimizer.state | self.balancer.state  # What a checkpoint holds.
        if step:
            load_checkpoint(job.run, step, self.state)
        else:
            _load_first_weights(job, weights)

    def step(self, step: int, executor: Executor, vote: Callable[[], Votes] = Votes) -> tuple[dict[str, float], Votes]:
        """Forward and backward through all microbatches, then clipping and the update. Returns the metrics."""
        recorder = executor.recorder
        losses = executor.run(step)
        self.sharding.finish_reduce(recorder)
        loss, aux_loss, grad_norm, votes = self._sum_over_ranks(losses, vote, recorder)
        lr = learning_rate(self.config, step)
        if math.isfinite(loss + aux_loss + grad_norm):
            with recorder.stage("optimizer"):
                self.optimizer.step(grad_norm, lr, step)
                self.optimizer.zero_grad()
                forget_fp8_weights(self.model)
                if self.spares:
                    self.spares.end_step(recorder)
                self.balancer.move_biases()
                for layer, router in self.balancer.routers.items():
                    if added := router.adapt(step, self.groups.stage):
                        self.optimizer.forget(layer, added)
        return {"loss": loss, "aux_loss": aux_loss, "grad_norm": grad_norm, "lr": lr}, votes

    def validate(self, executor: Executor, validation: ValidationSet, metrics: dict[str, float]) -> dict[str, float]:
        """A step's metrics, with the held-out loss added to them. Nothing that training depends on changes."""
        losses = [executor.evaluate(partial(validation.batch, index)) for index in range(validation.batches)]
        forget_fp8_weights(self.model)
        metrics["val_loss"] = total(torch.stack(losses).sum(), self.groups.world).item() / validation.tokens
        return metrics

    def _sum_over_ranks(
        self, losses: Tensor, vote: Callable[[], Votes], recorder: Recorder
    ) -> tuple[float, float, float, Votes]:
        """The two losses, the global gradient norm and the votes, in one all-reduce."""
        groups, shards = self.groups, dict(self.sharding.parameters)
        tied = shards.pop("embedding.weight") if groups.embedding is not None else None
        with recorder.stage("optimizer"):
            sums = torch.cat([losses, losses.new_zeros(1), *(losses.new_full((1,), said) for said in vote())])
            sums[2] += squared_grad_norm(list(shards.values()))
        if groups.world is not None:
            # Here the ranks that finished early wait for the last, which is no cost of the optimizer's.
            with recorder.stage("pipeline" if groups.pp else "reduce_grads"):
                if tied is not None and tied.values.grad is not None:  # Each end has a part of its gradient.
                    total(tied.values.grad, groups.embedding)
                    sums[2] += squared_grad_norm([tied])
                total(sums, groups.world)
        loss, aux_loss, squares, *votes = sums.tolist()
        return loss, aux_loss, math.sqrt(squares), Votes(*map(bool, votes))


def _load_first_weights(job: Job, shards: dict[str, Shard]) -> None:
    source: WeightSource
    if job.init is None:
        source = InitialWeights(job.config.model, job.config.train.seed)
    else:
        from moescope.trainer.huggingface.read import FolderWeights

        source = FolderWeights(job.init)
    for name, shard in shards.items():
        if shard.rows:
            shard.fill(source.get(name, shard.rows))


def _require_saved(saver: Saver, recorder: Recorder) -> None:
    """A job that cannot save stops, since every further step would be lost with it."""
    if failure := saver.wait():
        _fail_together(recorder, f"{failure} Training stopped. Fix the cause, then continue with --resume.")


def _fail_together(recorder: Recorder, message: str) -> NoReturn:
    """The first rank to fail ends the others, so all finish their writing first."""
    recorder.flush()
    torch.distributed.barrier()
    raise TrainingFailed(message)
