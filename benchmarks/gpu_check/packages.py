"""The packages that the check needs, and what to do about those that are missing."""

import sys
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

TO_PRINT = ("numpy", "pyarrow", "typer", "rich")
TO_TRAIN = ("torch", "triton", "psutil", *TO_PRINT)
TO_RESUME = ("safetensors", "msgspec")
TO_ANALYSE = ("duckdb", "msgspec", "loky", "platformdirs", "xxhash")
OPTIONAL = ("flash-attn-4", "deep_gemm", "fla-core", "tilelang", "nvidia-ml-py", "transformers")


def missing(packages: tuple[str, ...]) -> list[str]:
    return [package for package in dict.fromkeys(packages) if find_spec(package) is None]


def how_to_get(packages: list[str]) -> str:
    names, python = " ".join(packages), f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        f"Missing: {names}. Run `pip install {names}`. With no network here, run `pip download --only-binary :all: "
        f"--python-version {python} --dest wheels {names}` on a like machine, carry the folder along, and add "
        "`--wheels wheels`."
    )


def installed() -> str:
    return ", ".join(map(_release, ("torch", "triton", "duckdb", *OPTIONAL)))


def _release(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"
