"""Memory, peak rates and links of the GPUs that moescope knows. FLOP/s are dense, without sparsity.

Rates are from the `source` of each device. Memory is what the runtime offers a process (`totalGlobalMem`), in units of
1e9 bytes, since data sheets' "GB" are sometimes GiB: an "80 GB" H100 has 85.0e9 bytes.
"""

import re
from dataclasses import dataclass

from moescope.planning.errors import InputError


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    memory_gb: float
    bandwidth_gbs: float
    tflops: dict[str, float]  # By precision: fp32, tf32, bf16 (which fp16 shares), and fp8 or fp4 where it has them.
    link_gbs: float  # NVLink or Infinity Fabric, in one direction. Data sheets give both directions added.
    nvlink_domain: int  # How many GPUs that link joins: a node, a rack of 72, or a few bridged PCIe cards.
    network_gbs: float  # Between domains, per GPU and direction, with the usual network card: 50 is 400 Gb/s.
    source: str


_A100 = {"fp32": 19.5, "tf32": 156, "bf16": 312}
_HOPPER_SXM = {"fp32": 67, "tf32": 494.5, "bf16": 989.5, "fp8": 1979}
_HOPPER_PCIE = {"fp32": 51, "tf32": 378, "bf16": 756.5, "fp8": 1513}
_HOPPER_NVL = {"fp32": 60, "tf32": 417.5, "bf16": 835.5, "fp8": 1670.5}
_H20 = {"fp32": 44.0, "tf32": 74, "bf16": 148, "fp8": 296}
_B200 = {"fp32": 75.0, "tf32": 1100, "bf16": 2250, "fp8": 4500, "fp4": 9000}
_GB200 = {"fp32": 80.0, "tf32": 1250, "bf16": 2500, "fp8": 5000, "fp4": 10000}
_B300 = _B200 | {"fp4": 14000}
_GB300 = _GB200 | {"fp4": 15000}
_MI300X = {"fp32": 163.4, "tf32": 653.7, "bf16": 1307.4, "fp8": 2614.9}
_H20_SOURCE = "server makers' specifications of the HGX H20, for which NVIDIA publishes no data sheet"

# Without a suffix, a name means the SXM form.
DEVICES = {
    device.name: device
    for device in (
        Device("A100", 85.0, 2039, _A100, 300, 8, 25, "NVIDIA A100 data sheet, 80GB SXM"),
        Device("A100-40GB", 42.3, 1555, _A100, 300, 8, 25, "NVIDIA A100 data sheet, 40GB SXM"),
        Device("A100-PCIe", 85.0, 1935, _A100, 300, 2, 25, "NVIDIA A100 data sheet, 80GB PCIe"),
        Device("A100-PCIe-40GB", 42.3, 1555, _A100, 300, 2, 25, "NVIDIA A100 data sheet, 40GB PCIe"),
        Device("H100", 85.0, 3350, _HOPPER_SXM, 450, 8, 50, "NVIDIA H100 data sheet, SXM"),
        Device("H100-PCIe", 85.0, 2000, _HOPPER_PCIE, 300, 2, 50, "NVIDIA H100 data sheet, PCIe"),
        Device("H100-NVL", 99.9, 3900, _HOPPER_NVL, 300, 2, 50, "NVIDIA H100 data sheet, NVL"),
        Device("H800", 84.9, 3350, _HOPPER_SXM, 200, 8, 50, "NVIDIA H800 data sheet, SXM"),
        Device("H800-PCIe", 84.9, 2000, _HOPPER_PCIE, 200, 2, 50, "NVIDIA H800 data sheet, PCIe"),
        Device("H200", 150.1, 4800, _HOPPER_SXM, 450, 8, 50, "NVIDIA H200 data sheet, SXM"),
        Device("H200-NVL", 150.1, 4800, _HOPPER_NVL, 450, 4, 50, "NVIDIA H200 data sheet, NVL"),
        Device("H20", 102.0, 4000, _H20, 450, 8, 25, f"{_H20_SOURCE}, 96GB"),
        Device("H20-3e", 150.1, 4800, _H20, 450, 8, 25, f"{_H20_SOURCE}, 141GB"),
        Device("B200", 191.5, 7700, _B200, 900, 8, 50, "NVIDIA Blackwell data sheet, HGX B200, for one GPU"),
        Device("GB200", 197.6, 8000, _GB200, 900, 72, 50, "NVIDIA Blackwell data sheet, GB200 NVL72, for one GPU"),
        Device("B300", 287.4, 7700, _B300, 900, 8, 100, "NVIDIA Blackwell Ultra data sheet, HGX B300, for one GPU"),
        Device("GB300", 296.9, 8000, _GB300, 900, 72, 100, "NVIDIA Blackwell Ultra data sheet, NVL72, for one GPU"),
        Device("MI300X", 206.1, 5300, _MI300X, 448, 8, 50, "AMD Instinct MI300X data sheet"),
    )
}

# Words that tell no variant from another.
_BRANDS = {"nvidia", "amd", "instinct", "hgx", "dgx", "gpu"}

# What a driver or a user may add to a device's name. Any other word, such as MIG or 96GB, makes it another variant.
_EXTRA_WORDS = {
    "A100": "sxm sxm4 80gb pg509 210",
    "A100-40GB": "sxm sxm4",
    "A100-PCIe": "80gb",
    "H100": "sxm sxm5 80gb hbm3",
    "H100-PCIe": "80gb",
    "H100-NVL": "94gb",
    "H800": "sxm sxm5 80gb hbm3",
    "H800-PCIe": "80gb",
    "H200": "sxm sxm5 141gb hbm3e",
    "H200-NVL": "141gb",
    "H20": "sxm sxm5 96gb",
    "H20-3e": "sxm sxm5 141gb",
    "B200": "sxm sxm6 180gb",
    "GB200": "nvl72",
    "B300": "sxm sxm6 ac pc",
    "GB300": "nvl72",
    "MI300X": "oam vf",
}

# Drivers that give a board's number in place of its form and memory.
_BOARDS = {"NVIDIA A100-PG509-200": "A100-40GB"}


def find_device(name: str | None) -> Device | None:
    """The device that a driver or a user calls `name`, as in `NVIDIA H100 80GB HBM3` or `h100`."""
    if not name:
        return None
    words = _words(_BOARDS.get(name, name)) - _BRANDS
    for device in DEVICES.values():
        required = _words(device.name)
        if required <= words <= required | _words(_EXTRA_WORDS.get(device.name, "")):
            return device
    return None


def require_device(name: str) -> Device:
    if device := find_device(name):
        return device
    raise InputError(f"{name!r} is not a device whose peaks are known. Use one of {', '.join(DEVICES)}.")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))
