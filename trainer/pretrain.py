"""The training loop of one rank."""

import gc
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

import torch

from moescope.instrumentation import Recorder
from moescope.planning.config import to_dict
from moescope.planning.schedules import chunk_parts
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
from moescope.trainer.operators.libraries import describe
from moescope.trainer.optimizer import Optimizer, learning_rate, squared_norm
from moescope.trainer.parallel.groups import Groups, total
from moescope.trainer.parallel.sharding import Shard, Sharding
from moescope.trainer.parallel.spares import Spares


class TrainingFailed(Exception):
    """The job cannot go on, for a reason that needs no traceback. The command line exits with status 1."""


class Trainer:
    """A rank's share of the model and of its optimizer, with the values that they have after `step` steps."""

    def __init__(self, job: Job, groups: Groups, step: int) -> None:
        self.job, self.groups = job, groups
        config = self.config = job.config
        self.dtype = torch.float32 if config.train.precision == "fp32" else torch.bfloat16
        self.model = build_model(config.model)
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        if config.train.precision == "fp8":
            use_fp8(self.model)
        chunks = chunk_parts(config.schedule, config.mesh.pp, config.model.num_layers, groups.at.pp)
        parts = [part for chunk in chunks.values() for part in chunk]
        self.spares = (
            Spares(config, self.model, parts, job.placement, groups) if config.parallel.spare_experts else None
        )
        self.sharding = Sharding(self.model, parts, job.placement, groups, self.dtype, self.spares)
        routers = {
            part: self.model.layer(part).router for part in sorted(part for part in parts if isinstance(part, int))
        }
        self.balancer = Balancer(config, {index: router for index, router in routers.items() if router}, groups)
        projections = {
            f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, Projection)
        }
        self.optimizer = Optimizer(config.optimizer, self.sharding.parameters, projections, groups)
        self.state = self.sharding.parameters | self.sharding.buffers | self.optimizer.state | self.balancer.state
        if step:
            checkpoint = CheckpointWeights(job.run, step, verify=False)
            for name, shard in self.state.items():
                shard.values.copy_(checkpoint.get(name, shard.rows))
        else:
            weights = _first_weights(job)
            for name, shard in (self.sharding.parameters | self.sharding.buffers).items():
                _fill(shard, name, weights)

    def step(self, step: int, executor: Executor, stop: Callable[[], bool]) -> tuple[dict[str, float], bool]:
        """Train one step. Returns its metrics, and whether any rank has been told to stop."""
        recorder, groups = executor.recorder, self.groups
        losses = executor.run(step)
        gradients = self.sharding.gradients(recorder)
        with recorder.stage("optimizer"):
            tied = gradients.pop("embedding.weight") if groups.embedding else None
            rank_squares = squared_norm(gradients, self.config.mesh.replicas)
            sums = torch.cat([losses, rank_squares[None], losses.new_full((1,), stop())])
        if groups.world is not None:
            # Here the ranks that finished early wait for the last, which is no cost of the optimizer's.
            with recorder.stage("pipeline" if groups.pp else "reduce_grads"):
                if tied is not None:
                    gradients["embedding.weight"] = total(tied, groups.embedding)
                    sums[2] += squared_norm({"tied": tied}, 2 * self.config.mesh.replicas)
                total(sums, groups.world)
        loss, aux_loss, squares, stopping = sums.tolist()
        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        if math.isfinite(loss + aux_loss + squares):
            with recorder.stage("optimizer"):
                self.optimizer.step(gradients, math.sqrt(squares), lr, step)
                forget_fp8_weights(self.model)
                if self.spares:
                    self.spares.end_step(recorder)
                self.balancer.move_biases()
                for layer, router in self.balancer.routers.items():
                    if added := router.adapt(step, groups.stage):
                        self.optimizer.forget(layer, added)
        return {"loss": loss, "aux_loss": aux_loss, "grad_norm": math.sqrt(squares), "lr": lr}, stopping > 0

    def validate(self, executor: Executor, validation: ValidationSet, metrics: dict[str, float]) -> dict[str, float]:
        """A step's metrics, with the held-out loss added to them. Nothing that training depends on changes."""
        with executor.recorder.stage("eval"):
            losses = [executor.evaluate(partial(validation.batch, index)) for index in range(validation.batches)]
            summed_loss = total(torch.stack(losses).sum(), self.groups.world)
        forget_fp8_weights(self.model)
        metrics["val_loss"] = summed_loss.item() / validation.tokens
        return metrics


def pretrain(job: Job, groups: Groups, stop: Callable[[], bool]) -> bool:
    """Train to the job's last step, or until `stop()` is true on any rank. Returns whether it got to the end."""
    config, train, is_first_rank = job.config, job.config.train, groups.rank == 0
    loader = open_loader(config)
    validation = ValidationSet(config, loader) if train.eval_every else None
    step = newest_sound(job.run, groups) if job.resume else 0
    trainer = Trainer(job, groups, step)
    with _recorder(job, trainer, loader, step) as recorder:
        if is_first_rank:
            set_aside_after(job.run, step)
            keep_tokenizer(config.data.path, job.run)
            if job.init is not None:
                keep_base(job.init, job.run)
            devices = f"{config.mesh.size} × {groups.device.type}"
            say(f"{job.run}: {trainer.parameters:,} parameters on {devices}, in {train.precision}")
            for note in job.notes:
                say(f"note: {note}")
            if job.resume:
                say(f"note: resuming after step {step}")
        executor = Executor(
            config, trainer.model, trainer.sharding, trainer.balancer, job.placement, loader, groups, recorder
        )
        saver, stopping = Saver(job.run, config, trainer.state, groups), False
        # A full garbage collection would otherwise walk all of torch's objects, on each rank at a different time.
        gc.freeze()
        log = ProgressLog(job, step, writes=is_first_rank)
        with closing(executor):
            while step < job.last_step and not stopping:
                step += 1
                metrics: dict[str, float] = {}
                validate = None
                if validation is not None and (step % train.eval_every == 0 or step == train.steps):
                    validate = partial(trainer.validate, executor, validation, metrics)
                with recorder.step(step, afterwards=validate):
                    step_metrics, stopping = trainer.step(step, executor, stop)
                    metrics |= step_metrics
                    recorder.metrics(**metrics)
                log.step(step, metrics)
                if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
                    saver.wait()
                    recorder.flush()
                    _fail_together(
                        f"{broken[0]} is {metrics[broken[0]]} at step {step}, so training stopped and saved nothing "
                        "new. Resume from the last checkpoint with a lower optimizer.lr, or in a higher precision."
                    )
                if stopping or step == train.steps or (train.checkpoint_every and step % train.checkpoint_every == 0):
                    recorder.flush()  # A resume drops rows after its checkpoint, and must find all those before it.
                    with recorder.stage("checkpoint"):
                        saver.save(step)
        if not saver.wait():
            _fail_together(f"the last checkpoint of {job.run} was not saved. Fix the cause, then use --resume.")
        recorder.close("finished" if step >= job.last_step else "stopped")
    if is_first_rank and step < job.last_step:
        say(f"stopped with a checkpoint after step {step}. Continue with --out {job.run} --resume.")
    torch.distributed.barrier()  # torchrun and srun end the other ranks as soon as one exits after a stop.
    return step >= job.last_step


def _fail_together(message: str) -> NoReturn:
    """The first rank to fail ends the others, so all finish their writing first."""
    torch.distributed.barrier()
    raise TrainingFailed(message)


def _recorder(job: Job, trainer: Trainer, loader: Loader, step: int) -> Recorder:
    config, arch, mesh, device = job.config, job.config.model, job.config.mesh, trainer.groups.device
    info = {
        "config": to_dict(config),
        "model": to_dict(config)["model"] | {"parameters": trainer.parameters},
        "schedule": config.schedule,
        "microbatches": config.microbatches,
        "operators": describe(device, trainer.dtype, config.train.precision == "fp8"),
        "data": {"fingerprint": loader.corpus.fingerprint, "domains": loader.corpus.domains},
        "init": job.init and str(job.init),
        "expert_order": job.expert_order,
    }
    # On a CPU memory is followed operator by operator, which a compiled stage does not allow.
    memory_step = None if config.train.compile and device.type == "cpu" else config.record.memory_step or None
    homes = job.placement.without_copies(arch.num_experts)
    return Recorder(
        job.run, num_layers=arch.num_layers, num_experts=arch.num_experts, top_k=arch.slots, device=device,
        batch_shape=(config.train.global_batch, config.train.seq_len),
        mesh={"pp": mesh.pp, "dp": mesh.dp, "cp": mesh.cp, "ep": mesh.ep}, placement=homes.layers or None,
        info=info, resume_after=step if job.resume else None, routing_tokens=config.record.routing_tokens,
        routing_every=config.record.routing_every, timing_every=config.record.timing_every,
        capture_step=job.capture_step, memory_step=memory_step, memory_snapshot=config.record.memory_snapshot,
        tensorboard=config.log.tensorboard, wandb_project=config.log.wandb_project or None,
    )  # fmt: skip


def _first_weights(job: Job) -> WeightSource:
    if job.init is None:
        return InitialWeights(job.config.model, job.config.train.seed)
    from moescope.trainer.huggingface.read import FolderWeights

    return FolderWeights(job.init)


def _fill(shard: Shard, name: str, weights: WeightSource) -> None:
    if shard.rows:
        rows = list(shard.rows)
        shard.values.copy_(weights.get(name, rows) if ".experts." in name else weights.get(name)[rows])
