"""Opens a job's run folder: its recorder, the files that it keeps, and what the user is told at the start."""

import torch

from moescope.instrumentation import Recorder
from moescope.planning.config import to_dict
from moescope.planning.counts import parameters
from moescope.trainer.checkpoint_index import set_aside_after
from moescope.trainer.data.corpus import keep_tokenizer
from moescope.trainer.data.loader import Loader
from moescope.trainer.huggingface.base import keep_base
from moescope.trainer.job import Job
from moescope.trainer.log import say
from moescope.trainer.operators.libraries import describe, why_no_fla


def open_recorder(job: Job, loader: Loader, device: torch.device, step: int) -> Recorder:
    config, arch, mesh = job.config, job.config.model, job.config.mesh
    corpus, earlier = loader.corpus, [mixture._asdict() for mixture in loader.order.earlier]
    info = {
        "config": to_dict(config),
        "model": to_dict(config)["model"] | {"parameters": parameters(config.model)},
        "schedule": config.schedule,
        "microbatches": config.microbatches,
        "operators": describe(config, device),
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


def begin_run(job: Job, device: torch.device, step: int) -> None:
    """What the first rank does once: it readies the run's folder, and tells the user how the job starts."""
    config = job.config
    set_aside_after(job.run, step)
    if config.data.path:
        keep_tokenizer(config.data.path, job.run)
    elif job.tokenizer and not job.resume:
        from moescope.trainer.data.vocabulary import load_vocabulary

        load_vocabulary(job.tokenizer).save(job.run)
    if job.init is not None:
        keep_base(job.init, job.run)
    devices = f"{config.mesh.size} × {device.type}"
    say(f"{job.run}: {parameters(config.model):,} parameters on {devices}, in {config.train.precision}")
    if job.resume and step:
        say(f"note: resuming after step {step}")
    elif job.resume:
        say(
            f"warning: {job.run} has no usable checkpoint, so training starts again from step 1. The rows recorded so "
            "far are set aside, not deleted: `moescope sql` has them as superseded_metrics and the like."
        )
    if device.type == "cuda" and describe(config, device).get("delta_rule") == "python-loop":
        reason = why_no_fla(device) or "the precision is fp32"
        say(f"warning: the delta rule runs as a slow Python loop, since {reason}.")
    for note in job.notes:
        say(f"note: {note}")
