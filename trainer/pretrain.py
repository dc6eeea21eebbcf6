"""The training loop of one rank: `pretrain` runs the job, and `Trainer.step` is one optimizer step.

`moescope train` gets here through job.py, which checks the settings, and launch.py, which starts the ranks.
executor.py runs a step's forward and backward passes.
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
from moescope.planning.config import to_dict
from moescope.trainer.balance import Balancer
from moescope.trainer.checkpoint import CheckpointWeights, Saver, newest_sound, set_aside_after
from moescope.trainer.data.corpus import keep_tokenizer
from moescope.trainer.data.loader import Loader, ValidationSet, open_loader
from moescope.trainer.executor import Executor
from moescope.trainer.huggingface.base import keep_base
from moescope.trainer.job import Job
from moescope.trainer.log import ProgressLog, say
from moescope.trainer.models.build import WeightSource, build_model
from moescope.trainer.models.initial import InitialWeights
from moescope.trainer.models.linear import Projection, forget_fp8_weights, use_fp8
from moescope.trainer.operators.libraries import describe, why_no_fla
from moescope.trainer.optimizer import Optimizer, learning_rate, squared_grad_norm
from moescope.trainer.parallel.groups import Groups, size_of, total
from moescope.trainer.parallel.sharding import Sharding
from moescope.trainer.parallel.spares import Spares


class TrainingFailed(Exception):
    """The job cannot go on, for a reason that needs no traceback. The command line exits with status 1."""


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

    with _recorder(job, trainer, loader, step) as recorder:
        if groups.rank == 0:
            _begin(job, trainer, step)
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
        self.operators = describe(config, groups.device)
        self.model = model = build_model(config.model)
        self.parameters = sum(parameter.numel() for parameter in model.parameters())
        if config.train.precision == "fp8":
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
        source = CheckpointWeights(job.run, step, verify=False) if step else _first_weights(job)
        for name, shard in (self.state if step else weights).items():
            if shard.rows:
                shard.fill(source.get(name, shard.rows))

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


def _first_weights(job: Job) -> WeightSource:
    if job.init is None:
        return InitialWeights(job.config.model, job.config.train.seed)
    from moescope.trainer.huggingface.read import FolderWeights

    return FolderWeights(job.init)


def _require_saved(saver: Saver, recorder: Recorder) -> None:
    """A job that cannot save stops, since every further step would be lost with it."""
    if failure := saver.wait():
        _fail_together(recorder, f"{failure} Training stopped. Fix the cause, then continue with --resume.")


def _fail_together(recorder: Recorder, message: str) -> NoReturn:
    """The first rank to fail ends the others, so all finish their writing first."""
    recorder.flush()
    torch.distributed.barrier()
    raise TrainingFailed(message)


def _begin(job: Job, trainer: Trainer, step: int) -> None:
    """What the first rank does once: it readies the run's folder, and tells the user how the job starts."""
    config, device = job.config, trainer.groups.device
    set_aside_after(job.run, step)
    if config.data.path:
        keep_tokenizer(config.data.path, job.run)
    elif job.tokenizer and not job.resume:
        from moescope.trainer.data.vocabulary import load_vocabulary

        load_vocabulary(job.tokenizer).save(job.run)
    if job.init is not None:
        keep_base(job.init, job.run)
    devices = f"{config.mesh.size} × {device.type}"
    say(f"{job.run}: {trainer.parameters:,} parameters on {devices}, in {config.train.precision}")
    if job.resume and step:
        say(f"note: resuming after step {step}")
    elif job.resume:
        say(
            f"warning: {job.run} has no usable checkpoint, so training starts again from step 1. The rows recorded so "
            "far are set aside, not deleted: `moescope sql` has them as superseded_metrics and the like."
        )
    if device.type == "cuda" and trainer.operators.get("delta_rule") == "python-loop":
        reason = why_no_fla(device) or "the precision is fp32"
        say(f"warning: the delta rule runs as a slow Python loop, since {reason}.")
    for note in job.notes:
        say(f"note: {note}")


def _recorder(job: Job, trainer: Trainer, loader: Loader, step: int) -> Recorder:
    config, arch, mesh, device = job.config, job.config.model, job.config.mesh, trainer.groups.device
    corpus, earlier = loader.corpus, [mixture._asdict() for mixture in loader.order.earlier]
    info = {
        "config": to_dict(config),
        "model": to_dict(config)["model"] | {"parameters": trainer.parameters},
        "schedule": config.schedule,
        "microbatches": config.microbatches,
        "operators": trainer.operators,
        "data": {"fingerprint": corpus.fingerprint, "domains": corpus.domains, "earlier_weights": earlier},
        "init": job.init and str(job.init),
        "expert_order": job.expert_order,
    }
    # On a CPU memory is followed operator by operator, which a compiled stage does not allow.
    memory_step = None if config.compiles and device.type == "cpu" else config.record.memory_step or None
    token_ids = not config.data.path if config.record.token_ids == "auto" else config.record.token_ids
    homes = job.placement.without_copies(arch.num_experts)
    return Recorder(
        job.run, num_layers=arch.num_layers, num_experts=arch.num_experts, top_k=arch.slots, device=device,
        expert_groups=arch.expert_groups, batch_shape=(config.train.global_batch, config.train.seq_len),
        mesh={"pp": mesh.pp, "dp": mesh.dp, "cp": mesh.cp, "ep": mesh.ep}, placement=homes.layers or None,
        info=info, resume_after=step if job.resume else None, routing_tokens=config.record.routing_tokens,
        routing_every=config.record.routing_every, timing_every=config.record.timing_every, token_ids=token_ids,
        capture_step=job.capture_step, memory_step=memory_step, memory_snapshot=config.record.memory_snapshot,
        tensorboard=config.log.tensorboard, wandb_project=config.log.wandb_project or None,
    )  # fmt: skip
