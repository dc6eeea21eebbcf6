"""Devices are found by the names that their drivers give, and a variant never gets another's peaks."""

import gzip
import json

import pytest

from moescope.planning.devices import DEVICES, find_device
from tests.support import SHARED, absent


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-PCIe"),
        ("NVIDIA A100-PCIE-40GB", "A100-PCIe-40GB"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA H20-3e", "H20-3e"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("AMD Instinct MI300X OAM", "MI300X"),
        *[(name.lower(), name) for name in DEVICES],
    ],
)
def test_a_device_is_found_by_its_drivers_name(reported, name):
    assert find_device(reported).name == name


@pytest.mark.parametrize(
    "reported",
    [
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
        "NVIDIA B300 SXM6 AC MIG 1g.34gb",
        "NVIDIA H100 96GB HBM3",
        "NVIDIA H100 94GB HBM2e",
        "NVIDIA H800 NVL",
        "NVIDIA GH200 480GB",
        "NVIDIA GB200 NVL4",
        "GRID A100-20C",
        "AMD Instinct MI300A",
        "NVIDIA",
        "",
        None,
    ],
)
def test_an_unknown_variant_has_no_peaks(reported):
    assert find_device(reported) is None


@pytest.mark.parametrize("capture", ["a100_stream_waits", "b200_eager", "h800_deepseek_dualpipe"])
def test_memory_is_what_a_real_capture_reports(capture):
    path = SHARED / "traces" / "kineto" / f"{capture}.json.gz"
    if not path.exists():
        absent(f"{path} is missing")
    with gzip.open(path) as file:
        properties = json.load(file)["deviceProperties"][0]
    assert find_device(properties["name"]).memory_gb == round(properties["totalGlobalMem"] / 1e9, 1)
