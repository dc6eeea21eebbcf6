"""Routing files as people save them, and as they arrive damaged."""

import io
import json
import random
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moescope.analysis.routing.health import health
from moescope.analysis.routing.load import expert_load
from moescope.analysis.sources.source import Source
from moescope.planning.errors import CannotAnswer, InputError
from tests.routing_files import column, tokens, write_routing, write_run
from tests.support import moescope

ROWS = tokens([0, 1], [0, 3], [2, 0])
COUNTS = [3, 1, 1, 1]


def counts(path):
    source = Source(path)
    health(source)
    return column(expert_load(source, by="expert"), "assignments")


@pytest.mark.parametrize(
    "types",
    [
        {
            "expert_ids": pa.list_(pa.uint8()),
            "layer": pa.uint64(),
            "step": pa.int8(),
            "weights": pa.list_(pa.float64()),
        },
        {"expert_ids": pa.large_list(pa.int64()), "weights": pa.list_(pa.float16())},
        {"expert_ids": pa.list_(pa.int32(), 2), "weights": pa.list_(pa.float32(), 2)},
        {"expert_ids": pa.list_(pa.float64()), "sample": pa.float64()},
    ],
)
def test_other_widths_of_number_give_the_same_answer(tmp_path, types):
    assert counts(write_routing(tmp_path / "r.parquet", ROWS, **types)) == COUNTS


def test_letter_case_a_byte_order_mark_and_absent_columns_give_the_same_answer(tmp_path):
    about = '\ufeff{"format": 1,\r\n "num_experts": 4.0, "top_k": 2}\r\n'
    table = pq.read_table(write_routing(tmp_path / "r.parquet", ROWS, about=about)).drop_columns(["step", "weights"])
    renamed = table.rename_columns([name.upper() for name in table.column_names]).append_column("rank", pa.nulls(3))
    odd = tmp_path / "é [1] 'x' *.bin"
    pq.write_table(renamed.replace_schema_metadata(table.schema.metadata), odd)
    assert counts(odd) == COUNTS


def test_copies_and_other_tables_in_a_folder_are_left_out_with_a_note(tmp_path):
    shutil.copy(write_routing(tmp_path / "a.parquet", ROWS), tmp_path / "b.parquet")
    pq.write_table(pa.table({"x": [1]}), tmp_path / "c.parquet")
    report = expert_load(Source(tmp_path), by="expert")
    assert column(report, "assignments") == COUNTS
    assert ["copy of" in report.notes[0], "holds no routing" in report.notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"expert_ids": [0, 4]}, r"row 3 \(layer 0, sample 9, position 3\) has expert_ids = \[0, 4\].* 0 to 3"),
        ({"expert_ids": [-1, 2]}, r"row 3 .* 0 to 3"),
        ({"expert_ids": [65536, 2]}, r"row 3 .* 0 to 3"),
        ({"expert_ids": [None, 2]}, r"row 3 .* 0 to 3"),
        ({"expert_ids": [1.5, 2]}, r"row 3 .* whole numbers"),
        ({"weights": [1.0]}, r"row 3 .* one weight"),
        ({"layer": -1}, r"row 3 .* layer = -1"),
        ({"position": None}, r"row 3 .* position = null"),
        ({"token_id": -5}, r"row 3 .* token_id = -5"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place(tmp_path, wrong, message):
    rows = [row | {"token_id": 1} for row in ROWS] + [{"expert_ids": [0, 1], "sample": 9, "token_id": 1} | wrong]
    with pytest.raises(InputError, match=message):
        counts(write_routing(tmp_path / "r.parquet", rows))


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ("", "needs the key `moescope`"),
        ("[" * 100_000, "needs the key `moescope`"),
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "num_experts": 1000000000, "top_k": 2}', "from 1 to 32767"),
    ],
    ids=["absent", "nested", "newer", "huge"],
)
def test_metadata_that_cannot_be_used_is_refused(tmp_path, about, message):
    with pytest.raises(InputError, match=message):
        counts(write_routing(tmp_path / "r.parquet", ROWS, about=about))


def test_files_of_two_models_are_not_pooled(tmp_path):
    write_routing(tmp_path / "a.parquet", ROWS)
    write_routing(tmp_path / "b.parquet", ROWS, experts=8)
    done = moescope("experts", tmp_path, status=2)
    assert "not of one model" in done.stderr and "Traceback" not in done.stderr


def test_a_parquet_file_that_unpacks_to_too_much_is_refused_unread(tmp_path):
    zeros = pa.array(np.zeros(12_000_000, np.int8))
    ids = pa.FixedSizeListArray.from_arrays(zeros, 1)
    table = pa.table({"layer": zeros, "sample": zeros, "position": zeros, "expert_ids": ids})
    about = {"moescope": json.dumps({"format": 1, "num_experts": 4, "top_k": 1})}
    options = {"row_group_size": len(zeros), "max_rows_per_page": len(zeros), "compression": "zstd"}
    pq.write_table(table.replace_schema_metadata(about), tmp_path / "r.parquet", **options)
    with pytest.raises(InputError, match="unpacks to far more"):
        counts(tmp_path / "r.parquet")


def save_npz(path, **arrays):
    ids = np.array([[row["expert_ids"] for row in ROWS]])
    np.savez_compressed(path, **({"expert_ids": ids, "gating_weights": np.ones(ids.shape, np.float16)} | arrays))
    return path


def test_another_tools_npz_folder_is_a_source(tmp_path):
    save_npz(tmp_path / "step-00000001.npz")
    save_npz(tmp_path / "step-00000002.npz")
    save_npz(tmp_path / "step-00000003.npz", expert_ids=np.array([[[0, 1]] * 3], ">u2"))
    report = expert_load(Source(tmp_path), by="step")
    assert column(report, "step") == [1, 2, 3] and column(report, "dead_experts") == [0, 0, 2]
    assert "The highest id makes it 4" in report.notes[0]


class Planted:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"num_experts": 3}, r"expert_ids\[0, 1, 1\] is 3"),
        ({"expert_ids": np.array([[[0, 1], [0, 1], [-1, 2]]])}, r"expert_ids\[0, 2, 0\] is -1"),
        ({"expert_ids": np.zeros((3, 2), int)}, "three axes"),
        ({"gating_weights": np.zeros((1, 3, 1))}, "gating_weights is float64"),
        ({"expert_ids": np.array([Planted()])}, "cannot be read"),
        ({"format": 2}, "has format 2"),
    ],
)
def test_a_wrong_npz_is_refused(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        counts(save_npz(tmp_path / "step-00000001.npz", **arrays))


def test_an_npz_that_unpacks_to_too_much_is_refused_unread(tmp_path):
    save_npz(tmp_path / "step-1.npz", expert_ids=np.zeros((1, 50_000_000, 2), np.int8))
    with pytest.raises(InputError, match="past the limit"):
        counts(tmp_path / "step-1.npz")


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 2, 8])):
        data[rng.randrange(4, len(data))] = rng.randrange(256)
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


@pytest.mark.parametrize("seeds", [range(10), pytest.param(range(10, 200), marks=pytest.mark.exhaustive)])
def test_damaged_files_give_an_answer_or_a_message(tmp_path, seeds):
    parquet = write_routing(tmp_path / "clean.parquet", ROWS).read_bytes()
    with zipfile.ZipFile(save_npz(tmp_path / "clean.npz", num_experts=4, layers=[2])) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    refused = 0
    for seed in seeds:
        rng, packed = random.Random(seed), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:  # Damaged inside, where no checksum gives it away.
            victim = rng.choice(sorted(members))
            for name, data in members.items():
                archive.writestr(name, damage(data, rng) if name == victim else data)
        for name, data in ((f"{seed}.parquet", damage(parquet, rng)), (f"step-{seed}.npz", packed.getvalue())):
            (tmp_path / name).write_bytes(data)
            try:
                assert min(counts(tmp_path / name)) >= 0
            except (InputError, CannotAnswer) as error:
                assert name in str(error)
                refused += 1
    assert refused > len(seeds) // 2


@pytest.mark.parametrize(
    "change", [{"format": 99}, {"routing": {"num_experts": "8"}}, {"segments": [{"first_step": "one"}]}, None]
)
def test_a_damaged_run_json_is_refused_by_name(tmp_path, change):
    run = write_run(tmp_path, 4, 2, dispatch=[(1, 0, 0, 0, 0, 0, 1, 1)])
    text = (run / "run.json").read_text()
    (run / "run.json").write_text(json.dumps(json.loads(text) | change) if change else text[:40])
    with pytest.raises(InputError, match=r"run\.json"):
        expert_load(Source(run), by="rank")
