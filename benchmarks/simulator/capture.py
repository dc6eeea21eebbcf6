"""Write one step of a played job as PyTorch profiler traces, a file for each rank and a kernel for each piece."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.simulator.jobs import RANKS_PER_NODE
from benchmarks.simulator.run_folder import DEVICE, FIRST_STEP
from benchmarks.simulator.timeline import Piece, PipelineStage, Playback

CLOCK_ERROR_US = 2000  # Between nodes.
BEGIN_US = 5e6
LAUNCH_US = 4  # The host's time for one launch, with its range.
COMPUTE_STREAM = 7
SEND_STREAMS = {"f": 20, "b": 21}
KERNELS = {
    "attention": "void flash::flash_{phase}wd_kernel<128>()",
    "mlp": "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT",
    "head": "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64",
    "optimizer": "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>()",
}
COLLECTIVES = {  # The kernel, and what PyTorch calls the collective.
    "gather_params": ("ncclDevKernel_AllGather_RING_LL", "_allgather_base"),
    "reduce_grads": ("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", "_reduce_scatter_base"),
    "world": ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", "allreduce"),
    "ep": ("ncclDevKernel_SendRecv", "all_to_allv"),
    "send": ("ncclDevKernel_SendRecv", "send"),
    "recv": ("ncclDevKernel_SendRecv", "recv"),
}


def write_capture(playback: Playback, folder: Path) -> Path:
    job = playback.job
    assert job.steps == 1
    folder.mkdir(parents=True)
    clocks = np.random.default_rng([job.seed, 5]).normal(0, CLOCK_ERROR_US, job.nodes)
    for stage in playback.stages:
        starts, ends = (np.stack([getattr(piece, edge) for piece in stage.pieces]) * 1e3 for edge in ("start", "end"))
        for index, rank in enumerate(stage.ranks.tolist()):
            origin = BEGIN_US + clocks[rank // RANKS_PER_NODE]
            trace = _Trace(stage, rank, origin)
            times = zip((starts[:, index] + origin).tolist(), (ends[:, index] + origin).tolist(), strict=True)
            for piece, (start, end) in zip(stage.pieces, times, strict=True):
                trace.add(piece, start, end, 0.0 if piece.pause is None else piece.pause[index] * 1e3)
            (folder / f"rank{rank}.json").write_text(trace.finish())
    return folder


class _Trace:
    """The host runs ahead of the GPU, and waits for it before each forward pass and at the step's end."""

    def __init__(self, stage: PipelineStage, rank: int, origin_us: float) -> None:
        self.job, self.stage, self.rank, self.origin = stage.job, stage.index, rank, origin_us
        self.host = origin_us
        self.stream_ends: dict[int, float] = {}
        self.events: list[str] = []
        self.sequences: Counter[str] = Counter()

    def add(self, piece: Piece, start: float, end: float, pause: float) -> None:
        labels = {"microbatch": piece.microbatch, "layer": piece.layer, "stage": piece.stage, "phase": piece.phase}
        name = " ".join(f"{key}={value}" for key, value in labels.items() if value is not None)
        if piece.stage == "data":
            self._host_event("user_annotation", name, start, end)
            self.host = end
            return
        if piece.after_sync:
            self._synchronize()
            self.host = max(self.host, start - 3 * LAUNCH_US)
        began = self.host
        if pause:
            self._host_event("user_annotation", "stage=gc", began + 0.5, began + pause)
            self.host, start = began + pause, start + pause
        correlation = len(self.events) + 1
        self._host_event("cuda_runtime", "cudaLaunchKernel", self.host + 1, self.host + 3, correlation)
        self.host += LAUNCH_US
        self._host_event("user_annotation", name, began, self.host - 0.5)
        stream = SEND_STREAMS[piece.phase] if piece.group == "send" else COMPUTE_STREAM
        start = max(start, self.stream_ends.get(stream, 0))
        self.stream_ends[stream] = end
        kernel, arguments = self._collective(piece) if piece.group else (KERNELS[piece.stage], "")
        device = self.rank % RANKS_PER_NODE
        self.events.append(
            f'{{"ph":"X","cat":"kernel","name":"{kernel.format(phase=piece.phase)}","pid":{device},"tid":{stream},'
            f'"ts":{start:.3f},"dur":{end - start:.3f},'
            f'"args":{{"device":{device},"stream":{stream},"correlation":{correlation}{arguments}}}}}'
        )

    def finish(self) -> str:
        job, rank = self.job, self.rank
        self._synchronize()
        replica, position = divmod(rank % job.stage_size, job.ep)
        place = f"rank={rank} pp={self.stage}/{job.pp} dp={replica}/{job.dp} cp=0/1 ep={position}/{job.ep}"
        self._host_event("user_annotation", f"step={FIRST_STEP}", self.origin - 1, self.host + 1)
        self._host_event("user_annotation", place, self.origin - 2, self.host + 2)
        about = {
            "schemaVersion": 1,
            "deviceProperties": [{"id": device, "name": DEVICE} for device in range(RANKS_PER_NODE)],
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": job.ranks},
            "host_name": f"node{rank // RANKS_PER_NODE}",
        }
        return json.dumps(about)[:-1] + ', "traceEvents": [\n' + ",\n".join(self.events) + "\n]}"

    def _collective(self, piece: Piece) -> tuple[str, str]:
        job, rank = self.job, self.rank
        kernel, collective = COLLECTIVES[piece.stage if piece.group == "stage" else piece.group]
        if piece.group in ("send", "recv"):
            members = range(rank % job.stage_size, job.ranks, job.stage_size)
        else:
            size = {"ep": job.ep, "stage": job.stage_size, "world": job.ranks}[piece.group]
            members = range(rank - rank % size, rank - rank % size + size)
        group = f"{'pp' if piece.group in ('send', 'recv') else piece.group}{members[0]}"
        # The profiler cuts a long list of ranks short.
        listed = [*members] if len(members) <= 30 else [*members[:29], "...", members[-1]]
        arguments = (
            f',"Collective name":"{collective}","Group size":{len(members)},"dtype":"BFloat16",'
            f'"In msg nelems":4194304,"Out msg nelems":4194304,"Process Group Name":"{group}",'
            f'"Process Group Ranks":"[{", ".join(map(str, listed))}]"'
        )
        if job.traces_sequence:
            self.sequences[group] += 1
            arguments += f',"Seq":{self.sequences[group]}'
            downstream = job.stage_size if piece.phase == "f" else -job.stage_size
            if piece.group == "send":
                arguments += f',"Dst Rank":{rank + downstream}'
            elif piece.group == "recv":
                arguments += f',"Src Rank":{rank - downstream}'
        return kernel, arguments

    def _synchronize(self) -> None:
        done = max(self.stream_ends.get(COMPUTE_STREAM, 0), self.host + 1) + 1
        self._host_event("cuda_runtime", "cudaStreamSynchronize", self.host, done, len(self.events) + 1)
        self.host = done

    def _host_event(self, category: str, name: str, start: float, end: float, correlation: int | None = None) -> None:
        process = 4000 + self.rank % RANKS_PER_NODE
        arguments = "" if correlation is None else f'"correlation":{correlation}'
        self.events.append(
            f'{{"ph":"X","cat":"{category}","name":"{name}","pid":{process},"tid":{process},'
            f'"ts":{start:.3f},"dur":{end - start:.3f},"args":{{{arguments}}}}}'
        )
