"""Run a user's query over a source's tables. It can read no other file, and write none."""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb

from moescope.analysis.report import Report
from moescope.analysis.selection import ALL
from moescope.analysis.sources import cache, capture
from moescope.analysis.sources.database import literal
from moescope.analysis.sources.source import TABLES, Source
from moescope.analysis.step.step import Step, choose_record
from moescope.planning.errors import InputError

_CATALOG = re.compile(r"\b(show\s+(all\s+)?tables|information_schema|duckdb_(views|columns))\b", re.IGNORECASE)


def run_sql(source: Source, query: str, limit: int | None = None, timeout_s: float | None = None) -> Report:
    """Only the tables that the query names are converted. An interval becomes text, which every format can hold."""
    with _rows(source, query, timeout_s) as rows:
        casts = [
            f"#{place}::VARCHAR" if "INTERVAL" in str(kind) else f"#{place}" for place, kind in enumerate(rows.types, 1)
        ]
        readable = rows.project(", ".join(casts))
        table = (readable if limit is None else readable.limit(limit + 1)).to_arrow_table().rename_columns(rows.columns)
    cut = limit is not None and table.num_rows > limit
    return source.answer(table.slice(0, limit), [f"Only the first {limit:,} rows are shown."] if cut else [])


def count_rows(source: Source, query: str, most: int, timeout_s: float | None = None) -> int:
    """How many rows the query gives. Counting stops at `most`."""
    with _rows(source, query, timeout_s) as rows:
        return len(rows.limit(most))


@contextmanager
def _rows(source: Source, query: str, timeout_s: float | None) -> Iterator[duckdb.DuckDBPyRelation]:
    words = set(re.findall(r"\w+", query.lower()))
    named = [table for table in TABLES if (table in words or _CATALOG.search(query)) and source.definition(table)]
    with source.open(named, private=True) as db:
        if "critical_path" in words and choose_record(source, ALL):
            db.register("critical_path", Step.of(source, record=choose_record(source, ALL, finest=True)).critical_path)
        stated = " ".join(source.definition(table) or "" for table in named)
        files = [name.replace("''", "'") for name in re.findall(r"'((?:[^']|'')*\.parquet)'", stated)]
        files += [re.sub(r"\[([\[*?])\]", r"\1", name) for name in files]
        db.execute(f"SET allowed_paths = {literal(files)}::VARCHAR[]")
        db.execute("SET python_enable_replacements = false; SET enable_external_access = false")
        db.execute("SET lock_configuration = true")
        done = threading.Event()
        try:
            statements = db.extract_statements(query)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                hint = " A PIVOT must list its columns, as in ON rank IN (0, 1)." if "pivot" in query.lower() else ""
                raise InputError(
                    f"Only one statement that reads is allowed: SELECT, FROM, WITH, DESCRIBE or SUMMARIZE.{hint}"
                )
            if timeout_s:
                threading.Thread(target=_interrupt_after, args=(db, timeout_s, done), daemon=True).start()
            rows = db.sql(query)
            if repeated := [name for name, count in Counter(rows.columns).items() if count > 1]:
                raise InputError(f"The query gives two columns named {repeated[0]}. Rename one with AS.")
            yield rows
        except duckdb.InterruptException:
            if timeout_s is None:
                raise KeyboardInterrupt from None
            raise InputError(
                f"The query ran for more than {timeout_s:g} s. Narrow it, or use `moescope sql`."
            ) from None
        except duckdb.PermissionException:
            raise InputError(f"The query may read only the tables of {source.path}, and no other file.") from None
        except duckdb.CatalogException as error:
            held = ", ".join(table for table in TABLES if _may_hold(source, table))
            raise InputError(f"{str(error).splitlines()[0]} The tables of {source.path} are {held}.") from None
        except duckdb.Error as error:
            raise InputError(str(error).replace(str(cache.root()), "<cache>")) from None
        finally:
            done.set()


def _interrupt_after(db: duckdb.DuckDBPyConnection, timeout_s: float, done: threading.Event) -> None:
    """Repeatedly, since DuckDB forgets an interrupt that comes before the query has begun to run."""
    done.wait(timeout_s)
    with suppress(duckdb.Error):  # The connection has just been closed.
        while not done.is_set():
            db.interrupt()
            done.wait(0.1)


def schema(source: Source) -> Report:
    """A row for each column of each table that the source has."""
    sql = """SELECT table_name AS "table", column_name AS "column", data_type AS type
             FROM duckdb_columns() WHERE NOT internal ORDER BY table_oid, column_index"""
    return source.answer(source.query([table for table in TABLES if source.definition(table)], sql))


def _may_hold(source: Source, table: str) -> bool:
    """Without converting any trace."""
    return bool(source.contents.traces) if table in capture.TABLES else source.definition(table) is not None
