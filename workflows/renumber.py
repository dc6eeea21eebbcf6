"""Write a Hugging Face model again with its experts in another order, which leaves its function as it was.

Every file keeps its header, so only bytes move: nothing is decoded, and the memory needed is a small buffer.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from math import prod
from pathlib import Path
from threading import Event
from typing import BinaryIO

import numpy as np

from moescope.analysis.report import counted
from moescope.analysis.routing.placement import Proposal, propose
from moescope.analysis.selection import Selection, spans_text
from moescope.analysis.sources import layout
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from moescope.planning.expert_order import CONFIG_KEY, ExpertOrder, store_order, translation
from moescope.planning.files import draft_for
from moescope.planning.placement import Placement, write_placement
from moescope.workflows.expert_tensors import Change, CopyOf, ExpertTensors, Relabelled, Reordered
from moescope.workflows.model_folder import CONFIG, INDEX, SINGLE_FILE, ModelFolder, StoredTensor

PLACEMENT_FILE = "placement.json"
BUFFER_BYTES = 1 << 20
FILES_AT_ONCE = 4  # A network file system gives one stream only part of its speed.
PROGRESS_EVERY_S = 0.5
OLD_ORDER = "Adapters, optimizer states and recorded routing of the old order do not fit the new model."

# Weights in another format, and optimizer states, would keep the old order beside the new.
_OTHER_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|onnx|npz)(\.index\.json)?$")


def fit_order(
    source: Source,
    where: Selection,
    model: ModelFolder,
    ep: int,
    pool: int = 1,
    effort: float = 1.0,
    ranks_per_node: int | None = None,
) -> tuple[Proposal, ExpertOrder]:
    """The placement for a source that was recorded with this model, and the order that applies it."""
    if (experts := layout.sizes(source).experts) != model.num_experts:
        raise InputError(
            f"{model.path} has {model.num_experts} experts in a layer, and {source.path} {experts}. "
            "Name the model that the routing was recorded with."
        )
    groups = model.expert_groups
    proposal = propose(source, where, ep, pool, effort, 0, "huggingface", ranks_per_node, groups=groups)
    return proposal, order_for(proposal.placement, model, layout.expert_order(source))


def order_for(placement: Placement, model: ModelFolder, fitted_order: ExpertOrder | None = None) -> ExpertOrder:
    """The order in which the default placement is this one.

    `fitted_order` is that of the model whose routing it was fitted to, if that is known to be another than `model`.
    """
    if placement.spare:
        raise InputError("Renumbering cannot give an expert copies. Leave out --spare.")
    experts, moe_layers = model.num_experts, ExpertTensors(model).moe_layers
    layers = sorted(placement.layers)
    if not set(layers) <= set(moe_layers):
        # An engine's arrays may list only the MoE layers, and never the multi-token ones.
        decoder_layers = [layer for layer in moe_layers if layer < model.num_layers]
        if layers != list(range(len(decoder_layers))):
            raise InputError(
                f"{model.path} has experts in layers {spans_text(moe_layers) or 'under no known name'}, and the "
                f"placement in layers {spans_text(layers)}. Name the model that the routing was recorded with."
            )
        layers = decoder_layers
    order = dict(model.order)
    for layer, (_, ranks) in zip(layers, sorted(placement.layers.items()), strict=True):
        ids = [expert for held in ranks for expert in held]
        if len(ids) != experts:
            raise InputError(f"{model.path} has {experts} experts in a layer, and the placement {len(ids)}.")
        if model.model_type == "doge":
            ids = _with_columns_as_rows(ids, model, placement.ep)
        original = translation(model.order if fitted_order is None else fitted_order, {}, layer, experts)
        order[layer] = [original[expert] for expert in ids]
    return order


def renumber(
    model: ModelFolder,
    order: ExpertOrder,
    target: Path,
    progress: Callable[[str], object] = lambda message: None,
    placement: Placement | None = None,
) -> list[str]:
    """Write the model to a new folder in `order`, which counts from the original. Returns what its user should know.

    The `placement` that the order came from is kept beside it, for questions about the run that it was fitted to.
    """
    takes = {layer: translation(order, model.order, layer, model.num_experts) for layer in {*order, *model.order}}
    for layer, take in takes.items():
        _require_whole_groups(model, layer, take)
    changes = ExpertTensors(model).changes(takes)
    copied, left_out = _other_files(model)
    require_room(model, target)
    with draft_for(target.resolve()) as draft:
        for name in copied:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(model.path / name, draft / name)
        config = {key: value for key, value in model.config.items() if key != CONFIG_KEY}
        config |= {CONFIG_KEY: stored} if (stored := store_order(order)) else {}
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if placement:
            write_placement(placement, draft / PLACEMENT_FILE)
        _write_weights(model, changes, draft, progress)
    notes = [OLD_ORDER]
    if left_out:
        shown = ", ".join(map(str, left_out[:5])) + (", …" if len(left_out) > 5 else "")
        notes.append(f"Left out {counted(len(left_out), 'file')} that would keep the old order: {shown}.")
    return notes


def require_room(model: ModelFolder, target: Path) -> None:
    """Refuse a folder that the model cannot be written to."""
    folder = target.resolve()
    if folder.is_relative_to(model.path.resolve()):
        raise InputError(f"{target} lies in {model.path}, which is never changed. Name a folder outside it.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{target} already exists and is not an empty folder. Remove it, or name another.")
    needed = sum(file.stat().st_size for file in model.tensors_by_file)
    free = shutil.disk_usage(next(parent for parent in folder.parents if parent.exists())).free
    if free < needed:
        raise InputError(f"{target}: the model takes {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free there.")


def _with_columns_as_rows(ids: list[int], model: ModelFolder, ep: int) -> list[int]:
    """Doge scores the rows and the columns of its square of experts with the same keys, so both get one order."""
    side = model.expert_groups
    if side % ep:
        raise InputError(f"{model.path}: Doge's experts move only as {side} whole rows. Use an ep that divides {side}.")
    rows = [expert // side for expert in ids[::side]]
    return [row * side + column for row in rows for column in rows]


def _require_whole_groups(model: ModelFolder, layer: int, take: list[int]) -> None:
    size = len(take) // model.expert_groups
    groups = np.array(take)[: size * model.expert_groups].reshape(-1, size) // size
    if (groups != groups[:, :1]).any():
        raise InputError(
            f"{model.path} routes to {model.expert_groups} groups of experts, and in layer {layer} this order mixes "
            "them, which would change the model. Fit one with `moescope placement --for huggingface`."
        )


def _other_files(model: ModelFolder) -> tuple[list[Path], list[Path]]:
    """The visible files to copy as they are, and those to leave out, relative to the folder."""
    files = (file for file in sorted(model.path.rglob("*")) if file.is_file() and file not in model.tensors_by_file)
    names = [file.relative_to(model.path) for file in files]
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    names = [name for name in names if not (model.order and name == Path(PLACEMENT_FILE))]
    in_use = None if (model.path / SINGLE_FILE).is_file() else Path(INDEX)
    left_out = [name for name in names if _OTHER_WEIGHTS.search(name.name) and name != in_use]
    return [name for name in names if name not in left_out], left_out


def _write_weights(
    model: ModelFolder, changes: dict[str, Change], folder: Path, progress: Callable[[str], object]
) -> None:
    stopped, written = Event(), dict.fromkeys(model.tensors_by_file, 0)

    def write(file: Path) -> None:
        with (folder / file.name).open("wb") as output:
            for block in _new_contents(file, model.tensors_by_file[file], changes):
                if stopped.is_set():
                    return
                written[file] += output.write(block)

    total = sum(file.stat().st_size for file in written)
    progress(f"Writing {total / 1e9:.1f} GB in {counted(len(written), 'file')}.")
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        try:
            pending = {pool.submit(write, file) for file in written}
            while pending:
                finished, pending = wait(pending, PROGRESS_EVERY_S, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                progress(f"Wrote {sum(written.values()) / 1e9:.1f} of {total / 1e9:.1f} GB.")
        finally:
            stopped.set()


def _new_contents(file: Path, tensors: list[StoredTensor], changes: dict[str, Change]) -> Iterator[bytes]:
    with ExitStack() as stack:
        streams: dict[Path, BinaryIO] = {}

        def read(origin: Path, start: int, size: int) -> Iterator[bytes]:
            if origin not in streams:
                streams[origin] = stack.enter_context(origin.open("rb", buffering=0))
            streams[origin].seek(start)
            while size:
                if not (block := streams[origin].read(min(size, BUFFER_BYTES))):
                    raise InputError(f"{origin} became shorter while it was read. Try again once nothing writes it.")
                size -= len(block)
                yield block

        yield from read(file, 0, tensors[0].start if tensors else file.stat().st_size)
        for tensor in tensors:
            match changes.get(tensor.name, CopyOf(tensor)):
                case CopyOf(other):
                    yield from read(other.file, other.start, other.size)
                case Reordered(0, take):
                    size = tensor.size // len(take)
                    for index in take:
                        yield from read(file, tensor.start + index * size, size)
                case Reordered(axis, take):  # Only routers, which are small.
                    raw = np.frombuffer(b"".join(read(file, tensor.start, tensor.size)), np.uint8)
                    yield raw.reshape(prod(tensor.shape[:axis]), len(take), -1)[:, take].tobytes()
                case Relabelled(new_ids):
                    dtype = f"<i{int(tensor.dtype[1:]) // 8}"
                    ids = np.frombuffer(b"".join(read(file, tensor.start, tensor.size)), dtype)
                    if ids.min() < 0 or ids.max() >= len(new_ids):
                        raise InputError(f"{file}: {tensor.name} names experts that the model lacks. Save it again.")
                    yield np.array(new_ids, dtype)[ids].tobytes()
