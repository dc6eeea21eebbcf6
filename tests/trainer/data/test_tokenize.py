import bz2
import gzip
import json
import lzma
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from moescope.planning.errors import InputError
from moescope.trainer.data import documents
from moescope.trainer.data.corpus import open_corpus
from moescope.trainer.data.vocabulary import load_vocabulary
from moescope.trainer.tokenize import tokenize
from tests.support import ask

TEXTS = ["naïve café\nsecond line", "def f():\n\treturn '東京'", "one more"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def stored(folder):
    """Each shard's domain and documents, read as the format's description says."""
    manifest, found = json.loads((folder / "corpus.json").read_text()), []
    for index, shard in enumerate(manifest["shards"]):
        tokens = np.fromfile(folder / f"{index:05d}.tokens", f"<u{manifest['token_bytes']}")
        starts = np.fromfile(folder / f"{index:05d}.starts", "<i8")
        found.append((shard["domain"], [ids.tolist() for ids in np.split(tokens, starts[1:])]))
    return found


def as_bytes(*texts):
    return [[*text.encode(), 256] for text in texts]


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream(), row_group_size=2)
    return sink.getvalue().to_pybytes()


def run(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    tokenize([str(tmp_path / name)], tmp_path / "out", load_vocabulary("bytes"), **options)
    return stored(tmp_path / "out")


def test_the_command_labels_domains_from_its_arguments_and_from_records(tmp_path):
    (tmp_path / "my code [é]/.git").mkdir(parents=True)
    (tmp_path / "my code [é]/.git/index").write_bytes(b"\xff\xfe\xfd")
    (tmp_path / "my code [é]/a.py").write_text("pass")
    (tmp_path / "web.jsonl").write_text(
        '{"text": "ab", "domain": "law"}\n{"text": "c"}\n{"text": "d", "domain": "law"}'
    )
    answer = ask("tokenize", f"code={tmp_path / 'my code [é]'}", tmp_path / "web.jsonl", "--out", tmp_path / "out")
    assert [tuple(row.values()) for row in answer["rows"]] == [("code", 1, 5), ("law", 2, 5), ("text", 1, 2)]
    assert stored(tmp_path / "out") == [
        ("code", as_bytes("pass")),
        ("law", as_bytes("ab", "d")),
        ("text", as_bytes("c")),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", JSONL.encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace("\n", "\r\n").encode()),
        ("a.jsonl", ("\n" + JSONL.replace("\n", "\n  \n")).rstrip().encode()),
        ("a.jsonl", JSONL.encode("utf-16")),
        ("a.jsonl", b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True))),
        ("a.jsonl", JSONL.replace('"text"', '"Text"').encode()),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())),
        ("a.jsonl", gzip.compress(JSONL.encode("utf-8-sig"))),
    ],
    ids=["plain", "bom", "crlf", "blank", "utf16", "joined", "case", "gzip", "gzip-unnamed"],
)
def test_jsonl_as_people_save_it_gives_the_clean_result(tmp_path, name, content):
    assert run(tmp_path, name, content) == [("text", as_bytes(*TEXTS))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("shard_00000000_processed.jsonl.zst", zstd(JSONL.encode())),
        ("two-frames.jsonl.zstd", zstd(JSONL.encode()[:20]) + zstd(JSONL.encode()[20:])),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.jsonl.bz2", bz2.compress(JSONL.encode())),
        ("unpacked-on-download.jsonl.gz", JSONL.encode()),
        ("c.jsonl.00", JSONL.encode()),
        ("c.jsonl.aa", JSONL.encode("utf-8-sig")),
        ("c4-train.00000-of-01024", gzip.compress(JSONL.encode())),
        ("part-00000", zstd(JSONL.encode())),
        ("xaa", lzma.compress(JSONL.encode("utf-16"))),
        ("train-00000-of-00002.parquet", parquet(id=[1, 2, 3, 4], text=[*TEXTS[:2], None, TEXTS[2]])),
        ("000_00000", parquet(Text=pa.array(TEXTS, pa.large_string()))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corpus_is_read_as_it_is_published(tmp_path, name, content):
    assert run(tmp_path, name, content) == [("text", as_bytes(*TEXTS))]


@pytest.mark.parametrize(
    "content",
    [parquet(text=["a"], meta=[{"set": "law"}]), b'{"text": "a", "meta": {"set": "law"}}'],
    ids=["parquet", "jsonl"],
)
def test_a_domain_may_stand_under_a_nested_key(tmp_path, content):
    assert run(tmp_path, "pile", content, domain_key="meta.set") == [("law", as_bytes("a"))]


@pytest.mark.parametrize("text", ['{"cells": []}\n', '{\n"text": "a"\n}', '{"a": 1}\nprose', "PAR1 is a gene"])
def test_a_text_file_that_only_begins_like_another_format_stays_one_document(tmp_path, text):
    assert run(tmp_path, "a.json.txt", text.encode()) == [("text", as_bytes(text))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_text_file_is_one_document_whatever_its_line_ends(tmp_path, encoding):
    assert run(tmp_path, "a.txt", TEXTS[0].replace("\n", "\r\n").encode(encoding)) == [("text", as_bytes(TEXTS[0]))]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("latin-1"), "a.txt is not UTF-8"),
        ("a.tar", b"a.txt" + bytes(507), "a.tar is not UTF-8.*Unpack it"),
        ("part-0", b'{"content": "a"}\n{"content": "b"}', "line 1 has no string under 'text'"),
        ("c.jsonl.01", JSONL.encode()[5:], "line 1"),
        ("a.jsonl.zst", zstd(JSONL.encode())[:-9], "cannot be read"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-20], "cannot be read"),
        ("a.parquet", parquet(text=TEXTS)[:-20], "cannot be read"),
        ("a.parquet", parquet(content=TEXTS), r"no column 'text' \(it has content\)"),
        ("a.parquet", parquet(text=[1]), "row 1 has no string"),
        ("a.txt", b" \n", "there is no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "a.jsonl, line 2"),
        ("a.jsonl", b'{"content": "a"}', r"line 1 has no string under 'text' \(its keys: content\)"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "has no string under 'text'"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("a.json", b'[\n{"text": "a"}]', "Each line must be one JSON object"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "line 1"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cannot be read"),
        ("a.txt.gz", gzip.compress(b"a" * 30_000_000), "unpacks to over 500 times"),
        ("a.jsonl", "".join(f'{{"text": "a", "domain": {n}}}\n' for n in range(1025)).encode(), "over 1,024 domains"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_place_and_leaves_nothing(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        run(tmp_path, name, content)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_endless_line_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_LINE_CHARS", 1000)
    with pytest.raises(InputError, match="line 1 is over 1,000 characters"):
        run(tmp_path, "a.jsonl", b'{"text": "' + b"a" * 5000)


def test_a_folder_in_use_is_not_overwritten(tmp_path):
    before = run(tmp_path, "a.txt", b"first")
    with pytest.raises(InputError, match="already exists"):
        run(tmp_path, "b.txt", b"second")
    assert stored(tmp_path / "out") == before


def test_a_shard_closes_at_a_documents_end(tmp_path):
    assert run(tmp_path, "a.jsonl", JSONL.encode(), shard_tokens=30) == [
        ("text", as_bytes(*TEXTS[:2])),
        ("text", as_bytes(TEXTS[2])),
    ]


def test_a_long_file_gets_the_tokens_that_the_tokenizer_gives_it_whole(tmp_path, monkeypatch):
    text = " ".join(random.Random(0).choices([*TEXTS, "  ", "\n\n"], k=300))
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["<end>"], show_progress=False))
    tokenizer.add_tokens([f"<{n}>" for n in range(2**16)])  # Too many for two bytes a token.
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "a.txt").write_text(text := text + "<65535>")
    with pytest.raises(InputError, match="--end-token"):
        load_vocabulary(str(tmp_path))
    monkeypatch.setattr(documents, "PIECE_CHARS", 100)
    tokenize([str(tmp_path / "a.txt")], tmp_path / "out", load_vocabulary(str(tmp_path), "<end>"))
    assert stored(tmp_path / "out") == [("text", [[*tokenizer.encode(text).ids, 0]])]
    assert load_vocabulary(str(tmp_path / "out")).end_id == 0
    with pytest.raises(InputError, match=r"model\.vocab_size = 264"):
        open_corpus(str(tmp_path / "out"), 264)


def test_mangled_files_are_read_or_refused(tmp_path):
    rng, vocabulary, refused = random.Random(0), load_vocabulary("bytes"), 0
    for trial in range(150):
        data = bytearray(rng.choice([JSONL.encode(), JSONL.encode("utf-16"), gzip.compress(JSONL.encode(), mtime=0)]))
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.randbytes(rng.randrange(3))
        (file := tmp_path / f"{trial}.jsonl").write_bytes(data)
        try:
            assert tokenize([str(file)], tmp_path / str(trial), vocabulary).shards
        except InputError as error:
            refused += 1
            assert file.name in str(error)
    assert 0 < refused < 150
