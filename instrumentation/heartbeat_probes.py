"""What the heartbeat's thread can find out about its process, with no collective and no wait for the device."""

import json
import re
import socket
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from moescope.instrumentation import flight_recorder, torch_private
from moescope.instrumentation.flight_recorder import Collectives, Operation
from moescope.instrumentation.liveness import ErrorKind
from moescope.instrumentation.redaction import without_secrets

MAX_MESSAGE_CHARS = 2000

Stack = list[tuple[str, int, str]]  # File, line and function, innermost first. Frames would keep tensors alive.

_C10D = "distributed_c10d.py"
# Code that compiles, as opposed to code that has been compiled, which also runs through these packages.
_COMPILING = re.compile(
    r"torch/(_dynamo/convert_frame|_inductor/(compile_fx|async_compile|codecache|select_algorithm)|utils/cpp_extension)"
    r"|triton/(compiler/|runtime/autotuner)"
)
_SAVING = re.compile(r"torch/serialization|torch/distributed/checkpoint/|safetensors/|dist_checkpointing/")
_SAVING_FUNCTION = re.compile(r"_?save_(checkpoint|pretrained|model|state)")
_EVALUATING_FUNCTION = re.compile(r"_?(evaluate|evaluation_loop|validate)($|_and_)")
_GENERATING_FUNCTION = re.compile(r"rollout|^_?generate($|_)")
_COLLECTIVE_ERROR = re.compile(r"gloo|nccl|c10d|pair closure|closed by peer", re.IGNORECASE)
# DeepEP gives up on a peer by itself, long before NCCL would.
_DEEP_EP_TIMEOUT = re.compile(
    r"(deep|hybrid)[_ -]?ep.*time(d |)out|(dispatch|combine) cpu wait|cpu recv timeout", re.I | re.S
)
_PEER_IS_GONE = re.compile(
    r"connection (closed|reset)|broken pipe|remote process exited|communicator was aborted|ncclRemoteError"
    r"|socket closed|read error",
    re.IGNORECASE,
)
_NON_FINITE = re.compile(r"\b(nans?|infs?|non-?finite|not finite|infinite)\b", re.IGNORECASE)


def _process_groups() -> dict[Any, str]:
    return torch_private.process_groups() if dist.is_available() else {}


def collectives_issued() -> int:
    """A number that changes with every collective, send and receive."""
    issued = 0
    for group in _process_groups():
        with suppress(RuntimeError):  # Only gloo and NCCL count.
            issued += torch_private.operations_issued(group)
    return issued


def dump_flight_recorders() -> dict[str, bytes]:
    """As JSON, by backend. A full recorder takes about 50 ms, so this is for a rank that makes no progress."""
    return torch_private.flight_recorder_dumps() if _process_groups() else {}


def summarise_collectives(dumps: dict[str, bytes]) -> Collectives:
    members = {name: dist.get_process_group_ranks(group) for group, name in _process_groups().items()}
    summary = Collectives()
    for dump in dumps.values():
        part = flight_recorder.summarise(json.loads(dump), members)
        summary.groups |= part.groups
        summary.operations += part.operations
    summary.operations.sort(key=lambda operation: operation.issued_ns)
    summary.operations += _blocking_transfers()
    return summary


def _blocking_transfers() -> list[Operation]:
    """gloo's sends and receives are not in the flight recorder, but the frame of one that blocks names its peer."""
    transfers = []
    for innermost in _other_threads().values():
        for frame, _ in traceback.walk_stack(innermost):
            name = frame.f_code.co_name
            if name in ("send", "recv") and frame.f_code.co_filename.endswith(_C10D):
                arguments, side = frame.f_locals, "dst" if name == "send" else "src"
                peer, within = arguments.get(side), arguments.get(f"group_{side}")
                if peer is None and within is not None:
                    peer = dist.get_process_group_ranks(arguments.get("group") or dist.group.WORLD)[within]
                transfers.append(Operation(group="", name=name, pending=True, is_p2p=True, peer=peer))
    return transfers


def _other_threads() -> dict[int, Any]:
    """The innermost frame of every thread but the caller's."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


def stacks() -> dict[int, Stack]:
    """The stack of every thread but the caller's."""
    return {
        thread: [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(innermost)]
        for thread, innermost in _other_threads().items()
    }


def distributed_call(stack: Stack) -> str | None:
    return next((function for file, _, function in reversed(stack) if file.endswith(_C10D)), None)


def long_activity(all_stacks: dict[int, Stack], training_thread: int) -> str | None:
    """What the stacks show of a checkpoint, evaluation, rollout or compilation that no stage marks."""
    for file, _, function in all_stacks.get(training_thread, ()):
        if _SAVING.search(file) or _SAVING_FUNCTION.match(function):
            return "checkpoint"
        if _EVALUATING_FUNCTION.match(function):
            return "evaluation"
        if _GENERATING_FUNCTION.search(function):
            return "rollout"
    # Backward is compiled on autograd's thread.
    files = (file for stack in all_stacks.values() for file, _, _ in stack)
    return "compilation" if any(map(_COMPILING.search, files)) else None


def is_out_of_memory(error: BaseException) -> bool:
    in_message = isinstance(error, RuntimeError) and re.search(r"allocate memory|out of memory", str(error))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(in_message)


def classify(error: BaseException) -> ErrorKind:
    """A framework may wrap the original error, so its causes count too."""
    chain = [error]
    while (cause := chain[-1].__cause__) is not None and cause not in chain:
        chain.append(cause)
    for link in chain:
        text = str(link)
        if is_out_of_memory(link):
            return "out_of_memory"
        if _DEEP_EP_TIMEOUT.search(text):
            return "timeout"
        if _COLLECTIVE_ERROR.search(text) or type(link).__module__ == "torch.distributed":
            if re.search(r"timed out|(operation|application) timeout", text, re.IGNORECASE):
                return "timeout"
            if _PEER_IS_GONE.search(text):
                return "echo"
        if isinstance(link, FloatingPointError) or _NON_FINITE.search(text):
            return "non_finite"
    return "error"


def shareable(text: str) -> str:
    """Remove this host's name, IP addresses and the credentials in URLs, since reports quote errors."""
    host = socket.gethostname()
    names = "|".join(re.escape(name) for name in (host, host.partition(".")[0]) if name)
    return re.sub(rf"\b(?:{names}|\d{{1,3}}(?:\.\d{{1,3}}){{3}})\b", "(host)", without_secrets(text))
