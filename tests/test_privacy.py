"""Under default settings, neither a credential nor the training text can be read from what a user would pass on."""

import gzip
import os
import stat
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import ROOT, moescope, program
from tests.trainer.jobs import SMALL

SECRET = "f3a9c2-planted-7be41d"
SENTENCE = "Patient 4711 has gout."
ENVIRONMENT = os.environ | {"WANDB_API_KEY": SECRET, "SOME_SETTING": SECRET, "PYTHONPATH": str(ROOT)}
LOOP = f"""
import argparse, sys, torch
from moescope.instrumentation import attach
from tests.instrumentation.small import qwen

parser = argparse.ArgumentParser()
parser.add_argument("run")
parser.add_argument("--comet-api-key")
arguments = parser.parse_args()
model = qwen(vocab_size=256)
optimizer = torch.optim.AdamW(model.parameters())
info = {{"arguments": arguments, "argv": sys.argv, "comet-api-key": arguments.comet_api_key}}
attach(model, arguments.run, info=info)
tokens = torch.tensor([list({SENTENCE!r}.encode() * 2)])
for _ in range(3):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def contents(file):
    """A file's bytes, unpacked. In a table, each column of whole numbers is also read as the byte tokenizer's ids."""
    if file.suffix == ".gz":
        return gzip.decompress(file.read_bytes())
    if file.suffix != ".parquet":
        return file.read_bytes()
    table = pq.read_table(file)
    if "position" in table.column_names:
        table = table.sort_by([(name, "ascending") for name in ("step", "layer", "sample", "position")])
    numbers = [column for column in table.columns if pa.types.is_integer(column.type)]
    decoded = [bytes((number or 0) % 256 for number in column.to_pylist()) for column in numbers]
    return b"".join([*decoded, repr(table.to_pydict()).encode(), repr(table.schema.metadata).encode()])


def holders(folder, text):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file for file in files if text.encode() in contents(file)]


def assert_nothing_leaks(run):
    moescope("report", run, "--out", run / "report.html", env=ENVIRONMENT)
    assert holders(run, SECRET) == [] and holders(run, SENTENCE) == []
    beside = [path for path in run.parent.rglob("*") if not path.is_relative_to(run)]
    assert [path for path in beside if path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)] == []


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    (folder / "notes.txt").write_text(f"{SENTENCE} " * 2000)
    moescope("tokenize", folder / "notes.txt", "--out", folder / "shards")
    return [f"--set={word}" for word in f"{SMALL} train.steps=2 train.seq_len=64 data.path={folder}/shards".split()]


def test_training_stores_the_text_only_when_asked_to(tmp_path, settings):
    default, asked = tmp_path / "default/run", tmp_path / "asked/run"
    moescope("train", "tiny-qwen3", "--out", default, *settings, env=ENVIRONMENT)
    assert_nothing_leaks(default)
    moescope("train", "tiny-qwen3", "--out", asked, *settings, "--set=record.token_ids=true")
    assert {file.parent.name for file in holders(asked, SENTENCE)} == {"routing"}


@pytest.mark.parametrize("tool", ["nsys", "torch"])
def test_a_profiled_loop_with_attach_leaves_its_secrets_to_its_owner(tmp_path, tool):
    if tool == "nsys":
        program("nsys")
    run, loop = tmp_path / "runs/run", tmp_path / "loop.py"
    loop.write_text(LOOP)
    command = [sys.executable, loop, run, "--comet-api-key", SECRET]
    moescope("profile", "--out", run, "--with", tool, "--step", 2, "--", *command, env=ENVIRONMENT)
    assert any((run / "profiles").iterdir()) and any((run / "routing").iterdir())
    assert_nothing_leaks(run)
