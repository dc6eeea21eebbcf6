"""What a simulated job is, and how one is drawn at random."""

from dataclasses import dataclass, replace

import numpy as np

RANKS_PER_NODE = 8
RANK_COUNTS = {8: 0.2, 16: 0.2, 32: 0.2, 64: 0.16, 128: 0.12, 256: 0.06, 512: 0.03, 1024: 0.03}  # With their odds.
FAINT_KINDS = (
    "slow_rank", "slow_rank, on and off", "slow_rank, most of a stage", "expert_imbalance", "exposed_comm",
    "uneven_batches", "uneven_stages", "input_stall", "gc_pause",
)  # fmt: skip


@dataclass(frozen=True)
class Fault:
    """`size` is a factor for a slow rank, a hot rank, a link or a stage; a spread for batches; else milliseconds."""

    cause: str
    size: float
    ranks: tuple[int, ...] = ()  # Slow or stalled ranks; the hot position in each ep group; the heavy stage's ranks.
    steps: tuple[int, ...] = ()  # In which a rank is slow, counted from 0. By default in all.


@dataclass(frozen=True)
class Job:
    """Ranks count with ep fastest and pp slowest. The pipeline runs 1F1B, and every all-to-all blocks compute."""

    seed: int
    pp: int
    dp: int
    ep: int
    microbatches: int
    stage_layers: tuple[int, ...]  # How many layers each pipeline stage holds.
    experts: int
    steps: int = 4
    tokens: int = 4096  # Of a microbatch on a rank.
    top_k: int = 8
    attention_ms: float = 2.0  # Forward. Backward takes twice as long.
    experts_ms: float = 2.0  # At even load.
    all_to_all_ms: float = 0.08
    noise: float = 0.02  # The relative spread of each piece of work. Ranks also differ steadily, by a third of it.
    gap_ms: float = 0.01  # The mean of the untraced gap before each piece.
    traces_pipeline: bool = True  # Otherwise a run has no rows for pipeline transfers, which show only as gaps.
    traces_sequence: bool = True  # Otherwise a capture has no sequence numbers or peers, as before 2026.
    faults: tuple[Fault, ...] = ()

    @property
    def stage_size(self) -> int:
        return self.dp * self.ep

    @property
    def nodes(self) -> int:
        return -(-self.ranks // RANKS_PER_NODE)

    @property
    def ranks(self) -> int:
        return self.pp * self.stage_size

    def layers_of(self, stage: int) -> range:
        return range(sum(self.stage_layers[:stage]), sum(self.stage_layers[: stage + 1]))

    def __str__(self) -> str:
        return f"seed {self.seed}: pp {self.pp}, dp {self.dp}, ep {self.ep}, {self.microbatches} microbatches"


def deepseek_v3(ranks: int, steps: int = 4) -> Job:
    """58 MoE layers of 256 experts on 16 stages, with one slow rank."""
    stage_layers = (3,) * 3 + (4,) * 10 + (3,) * 3
    slow = Fault("slow_rank", 1.8, (ranks // 2 + 5,))
    return Job(0, 16, ranks // 512, 32, 32, stage_layers, 256, steps=steps, faults=(slow,))


def draw_job(seed: int) -> Job:
    """Every fourth job is healthy, and the others have one to three faults."""
    rng = np.random.default_rng(seed)
    ranks = int(rng.choice(list(RANK_COUNTS), p=list(RANK_COUNTS.values())))
    pp = int(rng.choice([size for size in (1, 2, 4) if ranks // size >= 4]))
    ep = int(rng.choice([size for size in (1, 2, 4, 8, 16) if size <= ranks // pp]))
    job = Job(
        seed=seed,
        pp=pp,
        dp=ranks // pp // ep,
        ep=ep,
        microbatches=max(12 * (pp - 1), int(rng.integers(4, 9))),  # Enough to keep the bubble under a twelfth.
        stage_layers=(int(rng.integers(2, 5 if pp == 1 else 3)),) * pp,
        experts=max(4 * ep, 16),
        attention_ms=rng.uniform(1.5, 4),
        experts_ms=rng.uniform(2, 5),
        all_to_all_ms=rng.uniform(0.03, 0.1),
        noise=rng.uniform(0.005, 0.025),
        gap_ms=rng.uniform(0.002, 0.03),
        traces_pipeline=rng.random() < 0.75,
        traces_sequence=rng.random() < 0.5,
    )
    causes = ["slow_rank", "slow_rank", "slow_node", "uneven_batches", "input_stall", "gc_pause"]
    if ep > 1:
        causes += ["expert_imbalance", "exposed_comm"]
    if pp > 1:
        causes += ["uneven_stages"]
    for cause in rng.choice(causes, seed % 4, replace=False):
        job = _plant(job, str(cause), rng)
    return job


def draw_faint_job(seed: int) -> tuple[str, Job]:
    """One of `FAINT_KINDS`, and a job with one such fault. Its size may lie far under any threshold, or over."""
    rng, kind = np.random.default_rng([seed, 6]), FAINT_KINDS[seed % len(FAINT_KINDS)]
    healthy = (draw_job(4 * int(number)) for number in rng.integers(10**6, size=1000))
    job = next(job for job in healthy if job.ranks <= 32 and job.ep > 1 and (job.pp > 1 or kind != "uneven_stages"))
    cause = kind.partition(",")[0]
    last_stage = tuple(range(job.ranks - job.stage_size, job.ranks))
    fault = Fault(cause, 1.6, last_stage) if cause == "uneven_stages" else _plant(job, cause, rng).faults[0]
    if kind == "slow_rank, on and off":
        job = replace(job, steps=12)
        fault = replace(fault, steps=tuple(sorted(rng.choice(job.steps, rng.integers(3, 9), replace=False).tolist())))
    elif kind == "slow_rank, most of a stage":
        fault = replace(fault, ranks=last_stage[: 3 * job.stage_size // 4])
    harmless = 0 if cause in ("uneven_batches", "input_stall", "gc_pause") else 1
    size = harmless + (fault.size - harmless) * float(np.exp(rng.uniform(np.log(0.06), 0)))
    return kind, replace(job, faults=(replace(fault, size=size),))


def _plant(job: Job, cause: str, rng: np.random.Generator) -> Job:
    step_ms = 3 * (job.microbatches + job.pp - 1) * job.stage_layers[0] * (job.attention_ms + job.experts_ms)
    slow = {rank for fault in job.faults if fault.cause == "slow_rank" for rank in fault.ranks}
    rank = int(rng.choice([rank for rank in range(job.ranks) if rank not in slow]))
    match cause:
        case "slow_node" if job.stage_size > 2 * RANKS_PER_NODE:  # A minority of its stage, or it has no peers.
            first = rank - rank % RANKS_PER_NODE
            fault = Fault("slow_rank", rng.uniform(1.3, 2), tuple(range(first, first + RANKS_PER_NODE)))
        case "slow_rank" | "slow_node":
            peers = range(rank - rank % job.stage_size, rank - rank % job.stage_size + job.stage_size)
            if 2 * (len(slow.intersection(peers)) + 1) >= job.stage_size:
                return job
            fault = Fault("slow_rank", rng.uniform(1.3, 2.2), (rank,))
        case "expert_imbalance":  # With no rank, another is hot in each layer.
            hottest = rng.uniform(1.5, 1.8) if job.ep == 2 else rng.uniform(1.6, 2.6)
            fault = Fault(cause, hottest, (rank % job.ep,) if rng.random() < 0.5 else ())
        case "exposed_comm":
            fault = Fault(cause, rng.uniform(0.35, 0.7) * (job.attention_ms + job.experts_ms) / job.all_to_all_ms)
        case "uneven_batches":
            fault = Fault(cause, rng.uniform(0.4, 0.7))
        case "uneven_stages":  # The last stage's head is heavy, or another stage has a layer more.
            stage = int(rng.integers(job.pp))
            ranks = tuple(range(stage * job.stage_size, (stage + 1) * job.stage_size))
            fault = Fault(cause, rng.uniform(1.4, 1.9) if stage == job.pp - 1 else 1.0, ranks)
            if stage < job.pp - 1:
                layers = [count + 1 if index == stage else count for index, count in enumerate(job.stage_layers)]
                job = replace(job, stage_layers=tuple(layers))
        case "input_stall":  # With no rank, all stall.
            fault = Fault(cause, rng.uniform(0.2, 0.6) * step_ms, (rank,) if rng.random() < 0.5 else ())
        case _:  # In each step the garbage collector stops another rank.
            fault = Fault(cause, rng.uniform(0.2, 0.5) * step_ms)
    return replace(job, faults=(*job.faults, fault))
