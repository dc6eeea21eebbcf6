"""Commands about this machine."""

from typing import Annotated

import typer

from moescope.analysis.report import Report
from moescope.cli.question import question


@question()
def doctor() -> Report:
    """What this machine can do, and how to get the rest."""
    from moescope.instrumentation.nsys import find_nsys
    from moescope.workflows.doctor import doctor

    return doctor(find_nsys())


@question()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove every conversion first.")] = False,
) -> Report:
    """Where conversions are kept, and how much disk space they take."""
    import pyarrow as pa

    from moescope.analysis.sources import cache

    if clear:
        cache.prune(-1, spare_s=float("-inf"))
    sizes = [size for _, size, _ in cache.entries()]
    row = {"folder": str(cache.root()), "entries": len(sizes), "size_gb": sum(sizes) / 1e9}
    return Report(pa.Table.from_pylist([row | {"limit_gb": cache.limit_bytes() / 1e9}]))
