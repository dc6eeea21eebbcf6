"""Commands about this machine."""

from typing import Annotated

import typer

from moescope.cli.options import Format, FormatOption, OutOption
from moescope.cli.output import emit


def doctor(format: FormatOption = Format.table, out: OutOption = None) -> None:
    """What this machine can do, and how to get the rest."""
    from moescope.instrumentation.nsys import find_nsys
    from moescope.workflows.doctor import doctor

    emit(doctor(find_nsys()), format, out)


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every conversion first.")] = False,
    format: FormatOption = Format.table,
    out: OutOption = None,
) -> None:
    """Where conversions are kept, and how much disk space they take."""
    import pyarrow as pa

    from moescope.analysis.report import Report
    from moescope.analysis.sources import cache

    if clear:
        cache.prune(-1, spare_s=float("-inf"))
    sizes = [size for _, size, _ in cache.entries()]
    row = {"folder": str(cache.root()), "entries": len(sizes), "size_gb": sum(sizes) / 1e9}
    emit(Report(pa.Table.from_pylist([row | {"limit_gb": cache.limit_bytes() / 1e9}])), format, out)
