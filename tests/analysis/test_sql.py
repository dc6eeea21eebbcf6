import pytest

from moescope.analysis.explore.sql import run_sql, schema
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from tests.analysis.traces import GEMM, Process, write


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    job = Process().range("forward", 0, 9).kernel(GEMM, 10, 40, launch=5).kernel("other", 40, 45)
    return Source(write(tmp_path_factory.mktemp("sql"), "nsight", job))


def test_a_query_joins_tables_whatever_its_letter_case(source):
    query = "select k.name, r.end_ns - r.start_ns as ns from Kernels k, RANGES r where k.range_name = r.name;"
    assert run_sql(source, query).rows == [{"name": GEMM, "ns": 9000}]
    assert {"table": "kernels", "column": "stage", "type": "VARCHAR"} in schema(source).rows
    assert {"name": "kernels"} in run_sql(source, "SHOW TABLES").rows


@pytest.mark.parametrize(
    "query",
    [
        "FROM read_text('{file}')",
        "FROM '{file}', kernels",
        "FROM glob('{folder}/*')",
        "COPY kernels TO '{folder}/out.csv'",
        "SELECT 1; COPY (SELECT 1) TO '{folder}/out.csv'",
        "ATTACH '{folder}/out.db'",
        "SET enable_external_access = true",
        "DROP VIEW kernels",
        "SELECT getenv('HOME')",
    ],
)
def test_a_query_reads_no_other_file_and_writes_none(source, tmp_path, query):
    (tmp_path / "private.csv").write_text("a\n1\n")
    with pytest.raises(InputError):
        run_sql(source, query.format(file=tmp_path / "private.csv", folder=tmp_path))
    assert [file.name for file in tmp_path.iterdir()] == ["private.csv"]


def test_an_unknown_table_lists_the_known_ones(source):
    with pytest.raises(InputError, match=r"The tables of .* are .*kernels, activity"):
        run_sql(source, "FROM metrics")


@pytest.mark.parametrize("query", ["SELECT name, name FROM kernels", "FROM kernels a, kernels b"])
def test_a_repeated_column_is_refused_since_a_row_would_keep_only_one(source, query):
    with pytest.raises(InputError, match=r"two columns named \w+\. Rename one"):
        run_sql(source, query)


def test_a_console_can_bound_rows_and_time(source):
    report = run_sql(source, "FROM range(1000000000)", limit=3)
    assert report.table.num_rows == 3 and "first 3 rows" in report.notes[0]
    for timeout_s in (0.05, 1e-9):  # The second is over before the query begins to run.
        with pytest.raises(InputError, match=f"more than {timeout_s} s"):
            run_sql(source, "SELECT sum(hash(range)) FROM range(1000000000000)", timeout_s=timeout_s)
