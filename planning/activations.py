"""The bytes that one microbatch takes in one part of the model. Each term is a tensor that the trainer's code keeps."""

from dataclasses import dataclass

from moescope.planning.architecture import Architecture
from moescope.planning.config import Config
from moescope.planning.config_keys import Recompute
from moescope.planning.counts import layer_shapes, ranks_reached
from moescope.planning.schedules import Part

FP8_ROWS = 128  # In FP8 each expert's rows are padded to a multiple of this.


@dataclass(frozen=True, slots=True)
class Activations:
    saved: float  # From the forward to the backward.
    delayed: float  # From a backward to the weight gradients that it put off: each projection's input and gradient.
    forward: float  # On top of `saved`, while the forward runs.
    backward: float  # On top of `saved`, while the backward runs.


def part_activations(config: Config, part: Part, recompute: Recompute, imbalance: float) -> Activations:
    arch, train = config.model, config.train
    tokens, itemsize = train.micro_batch * train.seq_len // config.mesh.cp, 4 if train.precision == "fp32" else 2
    stream, table = tokens * arch.stream_width * itemsize, arch.vocab_size * arch.hidden_size
    if isinstance(part, int):
        return _layer(config, part, recompute, tokens, itemsize, imbalance if config.mesh.ep > 1 else 1.0)
    if part == "embed":
        return Activations(0, 0, stream, stream if itemsize == 4 else 3 * stream)  # Its rows are added in fp32.
    # The loss takes its gradients in the forward, from one chunk of logits at a time. A CPU's chunks are small.
    rows = 0 if train.device == "cpu" else loss_chunk_rows(tokens, arch.vocab_size, on_gpu=True)
    # A GPU adds the table's gradient straight into fp32. In bf16 a CPU first makes it whole, and then widens it.
    table_gradient = 6 * table if train.device == "cpu" and itemsize == 2 else 0
    return Activations(2 * stream, 0, stream + rows * arch.vocab_size * itemsize + table_gradient, 2 * stream)


def loss_chunk_rows(tokens: int, vocab: int, on_gpu: bool) -> int:
    """How many tokens' logits exist at once, in equal chunks.

    Each chunk reads the head twice, and reads and writes its fp32 gradient. So a GPU takes as many as fit in 2 GiB,
    which is a microbatch of 4,096 at any released vocabulary. A CPU takes few enough to stay in cache.
    """
    most = max((2**30 if on_gpu else 2**22) // vocab // 256, 1) * 256
    chunks = max(-(-tokens // most), 1)
    return max(-(-tokens // chunks), 1)


def _layer(
    config: Config, layer: int, recompute: Recompute, tokens: int, itemsize: int, imbalance: float
) -> Activations:
    arch, ep = config.model, config.mesh.ep
    size, stream = arch.hidden_size, tokens * arch.stream_width * itemsize
    block = tokens * block_bytes(arch, layer, itemsize, config.compiles, config.mesh.cp)
    projections = [
        shape
        for name, shape in layer_shapes(arch, layer).items()
        if name.startswith("block.") and name.endswith(".weight") and len(shape) == 2
    ]
    delayed = tokens * itemsize * sum(map(sum, projections))
    mixer_bytes = arch.mixer(layer).backward_bytes(itemsize, config.mesh.cp)
    working = tokens * max(mixer_bytes, 3 * arch.mlp_width(layer) * itemsize)
    saved, redone = (stream, block - stream) if recompute in ("attention", "full") else (block, 0)
    forward, backward = 2 * stream + redone, 2 * stream + redone + working
    if not arch.is_moe(layer):
        return Activations(saved, delayed, forward, backward)

    arrived = tokens * itemsize * size * (ranks_reached(arch, ep) * imbalance if ep > 1 else 1)
    rows = tokens * arch.experts_per_token * imbalance
    local_experts = arch.num_experts // ep + config.parallel.spare_experts
    if config.train.precision == "fp8":
        rows += local_experts * (FP8_ROWS - 1)
    features = size + 3 * arch.expert_width  # The experts' inputs and their two inner tensors, but not their outputs.
    unfused = 0 if config.compiles else arch.UNFUSED_ACTIVATIONS * arch.expert_width
    bias_masks = 2 * local_experts if arch.EXPERT_BIAS else 0
    experts = rows * (features + unfused + bias_masks) * itemsize
    outputs = rows * size * itemsize  # They last until they are summed, and their gradients are as large.
    kept, redone = (arrived, experts) if recompute in ("mlp", "full") else (experts, 0)
    # Each slot's id, weight and place in the sort, on the rank that routes and again on the one that receives.
    routes = 8 * rows + 20 * tokens * arch.slots * (2 if ep > 1 else 1)
    if config.balance.weight:
        routes += 4 * tokens * arch.choices  # The balance loss's probabilities.
    travelling = 2 * arrived if ep > 1 else 0
    return Activations(
        saved + kept + routes,
        delayed + rows * features * itemsize + outputs,
        max(forward, 2 * stream + redone + travelling + outputs),
        max(
            backward - kept,
            2 * stream + redone + travelling + outputs + rows * itemsize * max(size, 2 * arch.expert_width),
        ),
    )


def block_bytes(arch: Architecture, layer: int, itemsize: int, compiled: bool, cp: int = 1) -> float:
    """What the attention stage saves for each token."""
    size, width = arch.hidden_size, arch.mlp_width(layer)
    features, floats = 3 * size, 2.0  # The two norms' inputs and the first's output; their scales.
    if width:
        features += size + 3 * width
    if arch.is_moe(layer):
        floats += arch.choices
        if itemsize < 4 or not width:  # The router keeps its input in fp32, which in an fp32 model the MLP keeps too.
            floats += size
        floats += {"dynmoe": size + 4 * arch.choices, "moe++": 3 * arch.choices}.get(arch.router, 0)
    if not compiled:  # Unfused, SwiGLU also keeps silu(gate). A norm keeps its normalised input, and works in fp32.
        features += width
        floats += (2 * size + arch.inner_norm_features(layer)) * (2 - itemsize / 4)
    mixing = arch.projection_bytes(layer, itemsize) + arch.mixer(layer).saved_bytes(itemsize, cp)
    return features * itemsize + 4 * floats + mixing
