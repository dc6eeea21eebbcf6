"""What passes between the chunks of a pipeline: activations one way, and their gradients the other."""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from moescope.instrumentation import Recorder
from moescope.planning.schedules import Backward, Forward, Transfer
from moescope.trainer.parallel.groups import Groups
from moescope.trainer.parallel.stream import CommStream, Pending, comm_stream

Key = tuple[str, int, int]


def _key(work: Forward | Backward) -> Key:
    return "f" if isinstance(work, Forward) else "b", work.chunk, work.microbatch


class Pipe:
    """Holds each piece of work's input, from when a neighbouring chunk makes it until that work takes it."""

    def __init__(
        self, groups: Groups, recorder: Recorder, layers: Sequence[range], shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.groups, self.recorder, self.layers, self.shape, self.dtype = groups, recorder, layers, shape, dtype
        self._streams: dict[tuple[int, bool], CommStream] = defaultdict(lambda: comm_stream(groups.device))
        self._local: dict[Key, Tensor] = {}
        self._receives: dict[Key, Pending] = {}
        self._sends: list[Pending] = []

    def put(self, work: Forward | Backward, tensor: Tensor) -> None:
        self._local[_key(work)] = tensor

    def take(self, work: Forward | Backward) -> Tensor:
        key = _key(work)
        return self._local.pop(key) if key in self._local else self._receives.pop(key)()

    def start(self, transfer: Transfer) -> None:
        """A receive is labelled with the layer that waits for it, and a send with none."""
        phase, chunk, microbatch = key = _key(transfer.work)
        stream = self._streams[transfer.peer, transfer.send]
        layer = None if transfer.send else self.layers[chunk][0 if phase == "f" else -1]
        stage = self.recorder.stage("pipeline", layer=layer, phase=phase, microbatch=microbatch)
        if transfer.send:
            self._sends.append(stream.start(stage, self.send, self._local.pop(key).contiguous(), transfer.peer))
        else:
            buffer = torch.empty(self.shape, dtype=self.dtype, device=self.groups.device)
            self._receives[key] = stream.start(stage, self.receive, buffer, transfer.peer)

    def send(self, tensor: Tensor, peer: int) -> None:
        dist.send(tensor, group=self.groups.pp, group_dst=peer)

    def receive(self, buffer: Tensor, peer: int) -> Tensor:
        dist.recv(buffer, group=self.groups.pp, group_src=peer)
        return buffer

    def drain(self) -> None:
        while self._sends:
            self._sends.pop()()

    def clear(self) -> None:
        self._local.clear()

    def close(self) -> None:
        for stream in self._streams.values():
            stream.close()
