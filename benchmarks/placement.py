"""Held-out rank imbalance of `moescope placement`, with and without copies, beside the default and EPLB.

    python -m benchmarks.placement ROUTING_FOLDER [--ep N] [--spare K ...]
    python -m benchmarks.placement --counts SGLANG_DUMP.pt [--ep N] [--spare K ...]

The command sees only the samples that it fits on. Its file is scored here, on the rest, by SciPy's LP solver. EPLB is
scored with the even split that it assumes, and with the best split too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse
from scipy.optimize import linprog

from moescope.planning.packing import eplb

# By spare experts, at ep 8.
TARGETS, UNSEEN_DOMAIN_TARGETS, SECONDS = {0: 1.16, 1: 1.04, 2: 1.01}, {2: 1.10}, 60
HEADER = "spare  default  EPLB even  EPLB best  moescope  seconds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--counts", type=Path)
    parser.add_argument("--ep", type=int, help="By default 8 for routing, and 32 for counts.")
    parser.add_argument("--spare", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    if not (options.folder or options.counts):
        parser.error("name a folder of routing files, or --counts")
    if options.folder:
        on_routing(options.folder, options.ep or 8, options.spare)
    if options.counts:
        on_counts(options.counts, options.ep or 32, options.spare)


def on_routing(folder: Path, ep: int, spares: list[int], judged: bool = True) -> None:
    """The targets are for DeepSeek-V2-Lite, so another model's routing is not `judged`."""
    table = pq.read_table(folder)
    experts = json.loads(table.schema.metadata[b"moescope"])["num_experts"]
    layers, layer = np.unique(table["layer"].to_numpy(), return_inverse=True)
    samples, first, sample = np.unique(table["sample"].to_numpy(), return_index=True, return_inverse=True)
    ids = table["expert_ids"].combine_chunks()
    token = ids.value_parent_indices().to_numpy()
    loads = np.zeros((len(layers), len(samples), experts))
    np.add.at(loads, (layer[token], sample[token], ids.flatten().to_numpy()), 1)

    order = np.arange(len(samples))
    cases = {"every other sample": (order % 2 == 0, TARGETS)}
    cases["a random half"] = (np.random.default_rng(1).permutation(order) % 2 == 0, TARGETS)
    if "domain" in table.column_names:
        domains = table["domain"].take(first).to_numpy()
        cases |= {f"all of {name}, never seen": (domains != name, UNSEEN_DOMAIN_TARGETS) for name in np.unique(domains)}

    print(f"{f'held out, at ep {ep}':34} {HEADER}")
    for spare in spares:
        for name, (fitted, targets) in cases.items():
            with tempfile.TemporaryDirectory() as scratch:
                pq.write_table(table.filter(pa.array(fitted[sample])), seen := Path(scratch, "seen.parquet"))
                ours, took = place(seen, layers, ep, spare)
            unseen = loads[:, ~fitted]
            compare(name, loads[:, fitted], unseen, ours, took, targets.get(spare) if judged and ep == 8 else None)
            if name == "every other sample":
                draws = np.random.default_rng(0).random((50, unseen.shape[1])).argsort(1)[:, :32]
                pooled = np.stack([unseen[:, rows].sum(1) for rows in draws], 1)
                compare(f"{name}, 32 a batch", loads[:, fitted], pooled, ours, took)


def on_counts(dump: Path, ep: int, spares: list[int]) -> None:
    """One sum of counts leaves nothing to hold out, so made-up drift stands in for other traffic."""
    import torch

    counts = torch.load(dump, map_location="cpu", weights_only=True)["logical_count"].double().numpy()
    counts = counts.reshape(-1, *counts.shape[-2:]).sum(0)
    layers = np.flatnonzero(counts.sum(1))
    loads = counts[layers, None]
    drifted = loads * np.random.default_rng(1).lognormal(0, 0.3, (len(layers), 8, counts.shape[1]))
    print(f"{f'counts alone, at ep {ep}':34} {HEADER}")
    for spare in spares:
        ours, took = place(dump, layers, ep, spare)
        compare("the counts that were fitted", loads, loads, ours, took)
        compare("each off by 30%, synthetic", loads, drifted, ours, took)


def place(source: Path, layers: np.ndarray, ep: int, spare: int) -> tuple[np.ndarray, float]:
    """The command's [layers, ranks, slots] experts, and its seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        file, began = Path(scratch, "placement.json"), time.perf_counter()
        words = ["placement", source, "--ep", ep, "--spare", spare, "--to", file]
        subprocess.run([sys.executable, "-m", "moescope.cli", *map(str, words)], check=True, capture_output=True)
        placed = json.loads(file.read_text())["layers"]
    return np.array([placed[str(layer)] for layer in layers]), time.perf_counter() - began


def compare(
    name: str, seen: np.ndarray, unseen: np.ndarray, ours: np.ndarray, took: float, target: float | None = None
) -> None:
    """Loads are [layers, batches, experts]."""
    layers, ep, slots = ours.shape
    spare = slots - seen.shape[2] // ep
    default = [np.arange(seen.shape[2]).reshape(ep, -1)] * layers
    peer = [eplb(loads, ep, spare) for loads in seen]
    scores = [
        sum(map(peaks, unseen, held)) / (unseen.sum() / ep)
        for peaks, held in ((even_peaks, default), (even_peaks, peer), (least_peaks, peer), (least_peaks, ours))
    ]
    verdict = "" if target is None else "  met" if scores[3] <= target and took < SECONDS else "  MISSED"
    figures = f"{scores[0]:8.3f} {scores[1]:10.3f} {scores[2]:10.3f} {scores[3]:9.3f}"
    print(f"{name:34} {spare:5} {figures} {took:8.1f}{verdict}", flush=True)


def even_peaks(loads: np.ndarray, held: np.ndarray) -> float:
    """The busiest rank's load, summed over batches, if an expert's slots take equal parts."""
    return float((loads / np.bincount(held.ravel()))[:, held].sum(2).max(1).sum())


def least_peaks(loads: np.ndarray, held: np.ndarray) -> float:
    """The same under the best split. One linear programme holds all batches: for each, its slots' loads and a limit."""
    (batches, experts), (ranks, slots) = loads.shape, held.shape
    if held.size == experts:
        return even_peaks(loads, held)
    of_expert = np.c_[np.arange(experts)[:, None] == held.ravel(), np.zeros(experts)]
    of_rank = np.c_[np.kron(np.eye(ranks), np.ones(slots)), -np.ones(ranks)]
    under, equal = (sparse.kron(sparse.eye(batches), sparse.csr_matrix(rows), "csr") for rows in (of_rank, of_expert))
    limits = np.tile(np.r_[np.zeros(held.size), 1], batches)
    return float(linprog(limits, under, np.zeros(batches * ranks), equal, loads.ravel()).fun)


if __name__ == "__main__":
    main()
