"""What a task should take on a typical machine, from its operations, FLOPs and bytes.

`whatif` scales measured times by the ratio of two of these. `estimate --fit` has no measurement, and replays them as
they are. The same few constants serve every model and GPU.
"""

from dataclasses import dataclass, replace
from math import gcd, prod

from moescope.planning import counts
from moescope.planning.config import Config
from moescope.planning.devices import DEVICES, Device, find_device
from moescope.planning.memory import stage_parts
from moescope.planning.schedules import Part
from moescope.planning.tasks import TaskKind

# About how many operations a stage's forward takes in our trainer, whatever its size.
OPERATIONS = {"embed": 4, "attention": 55, "mlp": 20, "aggregate": 3, "head": 20}
MIXER_BACKWARD = 2.5  # Times its forward: attention works its scores out again.
OVERLAP_COST = 0.15  # The share of a GPU's multiprocessors that a transfer takes from the compute that hides it.


@dataclass(frozen=True, slots=True)
class Efficiency:
    """The shares of a data sheet's peaks that kernels reach."""

    gemm: float
    mixer: float  # Of the bf16 peak, since token mixers do not run in FP8.
    memory: float
    links: float


GOOD = Efficiency(gemm=0.65, mixer=0.5, memory=0.8, links=0.9)  # What large kernels reach when they are timed alone.
# Whole MoE jobs sustain about two thirds of that. benchmarks/predicted_speed.py has the jobs that give this factor.
TYPICAL = Efficiency(gemm=0.43, mixer=0.33, memory=0.53, links=0.8)
POOR = Efficiency(gemm=0.29, mixer=0.22, memory=0.35, links=0.5)  # Two thirds again.


@dataclass(frozen=True, slots=True)
class Machine:
    name: str
    operation_us: float
    expert_operations: int  # A CPU loops over the experts, where a GPU runs one grouped GEMM.
    gflops: float  # Of the layers' projections.
    mixer_gflops: float
    head_gflops: float  # The head does not run in FP8.
    memory_gb_s: float
    latency_us: float  # Of one message or collective.
    link_gb_s: float
    network_gb_s: float  # The cards' rate, of which transfers reach `network_share`.
    network_share: float
    node_gpus: float  # Of one NVLink domain, which may be a rack.

    def work_ms(self, operations: float, flops: float = 0, size: float = 0) -> float:
        return operations * self.operation_us / 1e3 + (flops / self.gflops + size / self.memory_gb_s) / 1e6

    def neighbours(self, span: int, ranks: int) -> int:
        """Of a group of `span` consecutive ranks in a job of `ranks`, how many share an NVLink domain."""
        if ranks <= self.node_gpus:
            return span
        if self.node_gpus <= 8:  # A group that does not divide its node has members in the next.
            return gcd(span, max(int(self.node_gpus), 1))
        # A job takes as much of a rack as whole groups fill, such as 64 of its 72 GPUs.
        return max(size for size in range(1, min(span, int(self.node_gpus)) + 1) if span % size == 0)

    def transfer_ms(self, over_link: float, over_network: float = 0) -> float:
        network_gb_s = self.network_share * self.network_gb_s
        return self.latency_us / 1e3 + max(over_link / self.link_gb_s, over_network / network_gb_s) / 1e6

    def send_ms(self, size: float, span: int) -> float:
        """`span` is how many consecutive ranks the group reaches over."""
        return self.transfer_ms(size, size if span > self.node_gpus else 0)

    def ring_ms(self, size: float, members: int, stride: int, ranks: int) -> float:
        """Each of `members` ranks, `stride` apart, passes `size` bytes on. Those in one domain pool their network."""
        local = max(self.neighbours(members * stride, ranks) // stride, 1)
        return self.transfer_ms(size, size / local if local < members else 0)


CPU = Machine("CPU", 15, 4, 60, 60, 60, 8, 200, 1.5, 1.5, 1, float("inf"))  # One core, and gloo within the machine.


def machine(device: str, config: Config, assumed: dict[str, float]) -> Machine:
    """An unknown GPU is taken for an H100, which the result's name shows."""
    typical = CPU if device == "CPU" else gpu_machine(find_device(device) or DEVICES["H100"], config.train.precision)
    return replace(typical, **assumed)  # type: ignore[arg-type]


def gpu_machine(gpu: Device, precision: str, efficiency: Efficiency = TYPICAL) -> Machine:
    unquantised = 1e3 * gpu.tflops["fp32" if precision == "fp32" else "bf16"]
    return Machine(
        name=gpu.name,
        operation_us=5,
        expert_operations=0,
        gflops=efficiency.gemm * 1e3 * gpu.tflops.get(precision, gpu.tflops["bf16"]),
        mixer_gflops=efficiency.mixer * unquantised,
        head_gflops=efficiency.gemm * unquantised,
        memory_gb_s=efficiency.memory * gpu.bandwidth_gbs,
        latency_us=20,
        link_gb_s=efficiency.links * gpu.link_gbs,
        network_gb_s=gpu.network_gbs,
        network_share=efficiency.links,
        node_gpus=gpu.nvlink_domain,
    )


def nominal_ms(kind: TaskKind, config: Config, on: Machine) -> float:
    """For a stage, its forward."""
    arch, train, mesh = config.model, config.train, config.mesh
    tokens, itemsize = _tokens(config), _itemsize(config)
    stream = tokens * arch.hidden_size * itemsize
    match kind.name:
        case "attention":
            return _projections_ms(int(kind.part), config, on) + _mixer_ms(int(kind.part), config, on, "f")
        case "mlp":
            return mlp_ms(config, on, tokens * arch.experts_per_token)
        case "head":  # The loss takes its gradients in the forward.
            work = counts.head_work(arch, tokens, itemsize)
            size = work.bytes + 4 * tokens * arch.vocab_size * itemsize + 8 * work.weights  # Logits; the fp32 sum.
            return on.work_ms(OPERATIONS["head"], size=size) + 3 * work.flops / on.head_gflops / 1e6
        case "embed" | "aggregate":
            return on.work_ms(OPERATIONS[kind.name], size=3 * stream)
        case "dispatch" | "combine":
            # A forward dispatch first trades counts, and both dispatches carry the router's weights too.
            messages = 1 if kind.name == "combine" else 2 if kind.phase == "b" else 3
            size = counts.dispatch_bytes(arch, tokens, mesh.ep, itemsize) / messages
            remote = size * (mesh.ep - on.neighbours(mesh.ep, mesh.size)) / max(mesh.ep - 1, 1)
            packing = on.work_ms(4 * messages**2, size=2 * stream * counts.ranks_reached(arch, mesh.ep))
            return messages * on.transfer_ms(size - remote, remote) + packing
        case "pipeline":
            return on.send_ms(tokens * arch.stream_width * itemsize, mesh.size)
        case "gather_params" | "reduce_grads":
            return sum(_fsdp_ms(kind.name, config, on, *unit) for unit in _fsdp_units(config, kind.part))
        case "close":
            return on.transfer_ms(0) * mesh.size.bit_length()
        case "norm" | "optimizer":
            parts = stage_parts(config, int(kind.part))
            owned = sum(size / shards for part in parts for size, shards, _ in _fsdp_units(config, part))
            return on.work_ms(10 * len(parts), size=(4 if kind.name == "norm" else 28) * owned)
        case "data":
            return config.microbatches * on.work_ms(10 + train.micro_batch, size=64 * tokens)
    return on.work_ms(1)


def task_ms(kind: TaskKind, config: Config, on: Machine, imbalance: float = 1.0) -> float:
    """A task in its own phase. Each ep group waits for a rank whose experts get `imbalance` times their share."""
    arch, tokens, has_exchange = config.model, _tokens(config), config.mesh.ep > 1
    match kind.name, kind.phase:
        case "attention", "b":  # Its weight gradients are counted here, also the few that are put off.
            layer = int(kind.part)
            again = nominal_ms(kind, config, on) if config.recompute(layer) in ("attention", "full") else 0
            weights = _attention_gradients_ms(layer, config, on)
            return again + _projections_ms(layer, config, on) + _mixer_ms(layer, config, on, "b") + weights
        case "attention", "w":
            return 0
        case "mlp", _:
            assignments = tokens * arch.experts_per_token * imbalance
            forward = mlp_ms(config, on, assignments)
            weights = _expert_gradients_ms(config, on, assignments)
            if kind.phase == "w":
                return weights if has_exchange else 0
            hiding = 0.0
            if has_exchange and config.schedule == "dualpipev":
                hiding = 2 * OVERLAP_COST * nominal_ms(TaskKind("combine", kind.part, "f"), config, on)
            if kind.phase != "b":
                return forward + hiding
            again = forward if config.recompute(int(kind.part)) in ("mlp", "full") else 0
            return again + forward + hiding + (0 if has_exchange else weights)
        case "head", "b":
            return on.work_ms(4, size=2 * tokens * arch.hidden_size * _itemsize(config))
    return nominal_ms(kind, config, on)


def mlp_ms(config: Config, on: Machine, assignments: float) -> float:
    experts = config.model.num_experts / config.mesh.ep
    work = counts.mlp_work(config.model, assignments, experts, _itemsize(config))
    permuted = 4 * assignments * config.model.hidden_size * _itemsize(config)
    return on.work_ms(OPERATIONS["mlp"] + on.expert_operations * experts, work.flops, _traffic(config, work) + permuted)


def weights_share(name: str, layer: int, config: Config, on: Machine) -> float:
    """How long a stage's weight gradients take, beside its forward."""
    if name == "attention":
        weights = _attention_gradients_ms(layer, config, on)
    else:
        weights = _expert_gradients_ms(config, on, _tokens(config) * config.model.experts_per_token)
    return weights / nominal_ms(TaskKind(name, layer), config, on)


def _projections_ms(layer: int, config: Config, on: Machine) -> float:
    """The attention stage without its token mixer's products."""
    arch, tokens, itemsize = config.model, _tokens(config), _itemsize(config)
    work = counts.projection_work(arch, layer, tokens, itemsize)
    elementwise = tokens * itemsize * (8 * arch.hidden_size + arch.mixer(layer).features())  # Norms, RoPE, residuals.
    return on.work_ms(OPERATIONS["attention"] * config.mesh.cp**0.5, work.flops, _traffic(config, work) + elementwise)


def _mixer_ms(layer: int, config: Config, on: Machine, phase: str) -> float:
    mixer, mesh, tokens = config.model.mixer(layer), config.mesh, _tokens(config)
    flops = tokens * (mixer.flops(config.train.seq_len) + mixer.repeated_flops(mesh.cp))
    compute = flops * (MIXER_BACKWARD if phase == "b" else 1) / on.mixer_gflops / 1e6
    if mesh.cp == 1:
        return compute
    # In the backward, a ring passes the keys again, and their gradients in fp32.
    size = tokens * mixer.sent_features(mesh.cp) * (_itemsize(config) + (4 if phase == "b" else 0))
    is_local = on.neighbours(mesh.cp * mesh.ep, mesh.size) == mesh.cp * mesh.ep
    sending = (mesh.cp - 1) * on.transfer_ms(size / (mesh.cp - 1), 0 if is_local else size / (mesh.cp - 1))
    merging = on.work_ms(10 * (mesh.cp - 1), size=4 * tokens * mixer.features() * (mesh.cp - 1))  # Sums in fp32.
    return max(compute, sending) + OVERLAP_COST * min(compute, sending) + merging


def _attention_gradients_ms(layer: int, config: Config, on: Machine) -> float:
    work = counts.projection_work(config.model, layer, _tokens(config), _itemsize(config))
    return on.work_ms(6, work.flops, _traffic(config, work, accumulates=True))


def _expert_gradients_ms(config: Config, on: Machine, assignments: float) -> float:
    experts = config.model.num_experts / config.mesh.ep
    work = counts.mlp_work(config.model, assignments, experts, _itemsize(config))
    return on.work_ms(4 + on.expert_operations * experts, work.flops, _traffic(config, work, accumulates=True))


def _traffic(config: Config, work: counts.Work, accumulates: bool = False) -> float:
    """The bytes that products move. A weight gradient reads and writes its fp32 sum, where a forward reads weights."""
    itemsize, in_fp8 = _itemsize(config), config.train.precision == "fp8"
    activations = work.bytes - itemsize * work.weights
    if in_fp8:  # Quantising reads an operand and writes a byte for each number. A weight gradient quantises both.
        activations *= 2 if accumulates else 1.5
    return activations + work.weights * (8 if accumulates else 1 if in_fp8 else itemsize)


def _fsdp_ms(name: str, config: Config, on: Machine, parameters: float, shards: int, stride: int) -> float:
    mesh, itemsize = config.mesh, _itemsize(config)
    size = parameters * (itemsize if name == "gather_params" else 4)
    total = on.work_ms(30, size=4 * size) if shards * mesh.replicas > 1 or itemsize != 4 else 0
    if shards > 1:
        total += on.ring_ms(size * (1 - 1 / shards), shards, stride, mesh.size)
    if name == "reduce_grads" and mesh.replicas > 1:  # The replicas then all-reduce their shards.
        total += on.ring_ms(2 * size / shards * (1 - 1 / mesh.replicas), mesh.replicas, mesh.dense_shards, mesh.size)
    return total


def _fsdp_units(config: Config, part: Part) -> list[tuple[float, int, int]]:
    """A part's dense parameters and a rank's experts', each with how many ranks share them out, and how far apart."""
    arch, mesh = config.model, config.mesh
    if not isinstance(part, int):
        return [(arch.vocab_size * arch.hidden_size, mesh.dense_shards, 1)]
    sizes = {name: prod(shape) for name, shape in counts.layer_shapes(arch, part).items()}
    experts = sum(size for name, size in sizes.items() if name.startswith("experts."))
    dense = (sum(sizes.values()) - experts, mesh.dense_shards, 1)
    return [dense, (experts / mesh.ep, mesh.expert_shards, mesh.ep)] if experts else [dense]


def _tokens(config: Config) -> float:
    return config.train.micro_batch * config.train.seq_len / config.mesh.cp


def _itemsize(config: Config) -> int:
    return 4 if config.train.precision == "fp32" else 2
