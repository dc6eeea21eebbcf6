import json
import random
import shutil
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moescope.planning.config import load_config
from moescope.planning.errors import InputError
from moescope.trainer.data import mixture
from moescope.trainer.data.corpus import Corpus, open_corpus
from moescope.trainer.data.loader import Loader, open_loader, rank_sequences, zigzag
from moescope.trainer.data.mixture import Mixture
from moescope.trainer.data.order import Order
from moescope.trainer.data.shards import TokenShard
from moescope.trainer.data.shuffle import shuffled
from moescope.trainer.data.validation import IGNORED, ValidationSet

# Written in format 1 from "abcdefg" and "hijk" in the domain letters, and "0123456789" in digits. Never write it again.
FORMAT_1 = Path(__file__).parent / "corpus_format_1"


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "corpus"))


def whole_epoch(folder):
    loader = Loader(open_corpus(str(folder), 264), seed=0, global_batch=5, seq_len=4)
    return loader.batch(1, range(5))


def text(ids):
    return "".join("|" if token == 256 else chr(token) for token in ids.tolist())


def test_format_1_gives_each_sequence_once_an_epoch_with_its_targets_documents_and_domain():
    batch = whole_epoch(FORMAT_1)
    rows = zip(map(text, batch.tokens), map(text, batch.targets), batch.documents.tolist(), batch.domains, strict=True)
    assert sorted(rows) == [
        ("0123", "1234", [0, 0, 0, 0], "digits"),
        ("4567", "5678", [0, 0, 0, 0], "digits"),
        ("abcd", "bcde", [0, 0, 0, 0], "letters"),
        ("efg|", "fg|h", [0, 0, 0, 0], "letters"),
        ("hijk", "ijk|", [0, 0, 0, 0], "letters"),
    ]


def test_a_document_begins_after_the_end_token():
    batch = Loader(open_corpus(str(FORMAT_1), 264), seed=0, global_batch=1, seq_len=11).batch(1, [0])
    assert (text(batch.tokens[0]), batch.documents[0].tolist()) == ("abcdefg|hij", [0] * 8 + [1] * 3)


def test_the_order_depends_on_the_seed_and_not_on_who_asks_for_which_rows():
    corpus = open_corpus("", 264)
    whole = Loader(corpus, 1, 8, 16).batch(5, range(8))
    part = Loader(corpus, 1, 8, 16).batch(5, [6, 3])
    assert torch.equal(part.tokens, whole.tokens[[6, 3]])
    assert part.samples.tolist() == [38, 35]
    assert not torch.equal(Loader(corpus, 2, 8, 16).batch(5, range(8)).tokens, whole.tokens)


SIZES = st.integers(1, 4)


@given(SIZES, SIZES, st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), SIZES)
def test_each_sequence_goes_to_one_data_rank_with_the_same_neighbours(pp, dp, cp, ep, micro_batch):
    sizes = f"parallel.pp={pp} parallel.dp={dp} parallel.cp={cp} parallel.ep={ep} train.micro_batch={micro_batch}"
    config, holders = load_config("tiny-qwen3", [*sizes.split(), f"train.global_batch={3 * dp * ep * micro_batch}"]), {}
    for rank in range(config.mesh.size):
        for microbatch in range(3):
            at = config.mesh.position(rank)
            holders.setdefault(rank_sequences(config, rank, microbatch), set()).add((at.dp, at.ep))
    assert holders.keys() == {range(n * micro_batch, (n + 1) * micro_batch) for n in range(3 * dp * ep)}
    assert all(len(ranks) == 1 for ranks in holders.values())


@given(st.integers(1, 8), SIZES)
def test_zigzag_gives_every_rank_the_same_causal_work(cp, block):
    held = [[position for part in zigzag(index, cp, 2 * cp * block) for position in part] for index in range(cp)]
    assert sorted(position for positions in held for position in positions) == list(range(2 * cp * block))
    assert len({sum(positions) for positions in held}) == 1


@given(st.integers(1, 300), st.text(max_size=3))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(shuffled(np.arange(size), size, key)) == list(range(size))


def corpus_of(**sequences):
    """Two shards per domain, each with this many sequences of 4 tokens."""
    shards = [TokenShard(domain, 4 * count + 1, 1, "") for _ in range(2) for domain, count in sequences.items()]
    return Corpus("made up", 257, shards, None)


def visited(order, steps):
    return [order.locate(step, row) for step in range(1, steps + 1) for row in range(order.global_batch)]


def test_without_weights_the_order_is_that_of_the_first_release():
    """The expected tokens were read with version 0.1.0, through three epochs."""
    released = ["4567 abcd 0123 hijk efg|", "efg| hijk 0123 4567 abcd", "hijk 4567 abcd 0123 efg|"]
    loader = Loader(open_corpus(str(FORMAT_1), 264), seed=3, global_batch=5, seq_len=4)
    assert [" ".join(map(text, loader.batch(step, range(5)).tokens)) for step in (1, 2, 3)] == released


@given(st.lists(st.integers(0, 9), min_size=3, max_size=3).filter(any), st.integers(0, 3))
def test_weights_set_each_steps_mixture_and_a_domain_repeats_only_when_it_is_used_up(numbers, seed):
    corpus, weights = corpus_of(web=40, code=3, books=10), dict(zip(("web", "code", "books"), numbers, strict=True))
    locations = visited(Order(corpus, seed, 12, 4, weights, 0), steps=10)
    for domain, weight in weights.items():
        drawn = [location for location in locations if corpus.shards[location.shard].domain == domain]
        assert len(drawn) == pytest.approx(120 * weight / sum(numbers), abs=2) and (weight or not drawn)
        assert len(set(drawn) & set(locations[:12])) >= min(6, 12 * weight / sum(numbers) - 2)
        size = 2 * {"web": 40, "code": 3, "books": 10}[domain]
        assert len(set(drawn)) == min(size, len(drawn))
        assert max(Counter(drawn).values(), default=0) == -(-len(drawn) // size)


WEIGHTS = st.dictionaries(st.sampled_from(["web", "code", "books"]), st.integers(1, 5))


@given(st.lists(st.tuples(WEIGHTS, st.integers(1, 12)), min_size=2, max_size=4), st.sampled_from([0, 6]))
def test_after_any_change_of_weights_no_sequence_repeats_until_its_domain_is_used_up(phases, held_out):
    corpus, earlier, locations, step = corpus_of(web=20, code=4, books=9), [], [], 0
    with mock.patch.object(mixture, "BLOCK", 7):
        for weights, steps in phases:
            order = Order(corpus, 0, 5, 4, weights, held_out, tuple(earlier))
            locations += [order.locate(step + 1 + done, row) for done in range(steps) for row in range(5)]
            earlier.append(Mixture(step := step + steps, weights))
            assert order.held_out == Order(corpus, 0, 5, 4, phases[0][0], held_out).held_out
            visits = Counter(locations)
            for domain in corpus.domains:
                every = {
                    (shard, at)
                    for shard in corpus.shards_of(domain)
                    for at in range(0, corpus.shards[shard].tokens - 1, 4)
                }
                times = [visits[location] for location in every - set(order.held_out)]
                assert max(times) - min(times) <= 1
    assert not set(locations) & set(order.held_out)


def test_a_weighted_order_is_that_of_the_release():
    """The expected tokens were read with the release before weights could change."""
    loader = Loader(open_corpus(str(FORMAT_1), 264), 3, 5, 4, {"letters": 2, "digits": 1}, held_out=2)
    released = ["0123 hijk abcd hijk abcd", "4567 abcd hijk hijk 0123"]
    assert [" ".join(map(text, loader.batch(step, range(5)).tokens)) for step in (1, 2)] == released


def test_a_weighted_order_follows_from_the_seed_and_no_row_keeps_one_domain():
    corpus = corpus_of(web=40, code=40)
    first, respelt, other = (
        visited(Order(corpus, seed, 4, 4, weights, 0), steps=20)
        for seed, weights in [(0, {"web": 0.5, "code": 0.5}), (0, {"code": 7, "web": 7}), (1, {"web": 1, "code": 1})]
    )
    assert first == respelt != other
    assert {corpus.shards[location.shard].domain for location in first[::4]} == {"web", "code"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.weights.poems=1", "'poems', which is not a domain.*code, prose"),
        ("data.weights={code = 0}", "all 0"),
        ("data.weights.code=-1", "at least 0"),
        ("data.weights=[1, 2]", "must be a table"),
    ],
)
def test_bad_weights_are_refused_by_name(setting, message):
    with pytest.raises(InputError, match=message):
        open_loader(load_config("tiny-qwen3", [setting]))


@pytest.mark.parametrize("weights", [{}, {"web": 1, "code": 1}])
def test_held_out_sequences_are_never_trained_on_and_the_order_before_them_is_unchanged(weights):
    corpus = corpus_of(web=25, code=25)
    order = Order(corpus, 0, 4, 4, weights, held_out=8)
    trained = visited(order, steps=69)  # Three epochs of 92.
    assert len(set(order.held_out)) == 8 and not set(order.held_out) & set(trained)
    assert Counter(Counter(trained).values()) == {3: 92}
    assert trained[:92] == visited(Order(corpus, 0, 4, 4, weights, held_out=0), steps=23)


def test_a_small_corpus_holds_out_less_than_a_batch_and_padding_is_not_scored():
    settings = [f"data.path={FORMAT_1}", "train.seq_len=4", "train.global_batch=4", "train.micro_batch=1"]
    config = load_config("tiny-qwen3", [*settings, "train.eval_every=1"])
    validation = ValidationSet(config, open_loader(config))
    assert (validation.batches, validation.tokens) == (1, 4)
    assert (validation.batch(0, range(4)).targets != IGNORED).sum(1).tolist() == [4, 0, 0, 0]


def test_shards_of_their_own_are_validated_on_whatever_the_seed_and_take_nothing_from_training():
    settings = [f"data.eval_path={FORMAT_1}", "train.seq_len=4", "train.global_batch=5", "train.micro_batch=1"]
    for seed in (0, 1):
        config = load_config("tiny-qwen3", [*settings, "train.eval_every=1", f"train.seed={seed}"])
        loader = open_loader(config)
        tokens = ValidationSet(config, loader).batch(0, range(5)).tokens
        assert " ".join(map(text, tokens)) == "abcd efg| hijk 0123 4567" and not loader.order.held_out


def test_the_built_in_corpus_is_source_and_prose_in_like_amounts():
    corpus = open_corpus("", 257)
    code, prose = (text(corpus.arrays(index)[0]).encode("latin-1") for index in range(2))
    assert corpus.domains == ("code", "prose")
    assert Path(random.__file__).with_name("abc.py").read_bytes() in code
    assert topics["assert"].encode() in prose
    assert 0.9 < len(code) / len(prose) < 1.2


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("00000.tokens", lambda data: data[:-1], "00000.tokens is missing or is not the 26 bytes"),
        ("00001.tokens", lambda data: data[:6] + b"\x01\x01" + data[8:], "token 3 of shard 1 is 257"),
        ("corpus.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "it has format 2"),
        ("corpus.json", lambda data: b"[" * 100_000, "corpus.json cannot be read"),
        ("corpus.json", lambda data: b"<html>", "corpus.json cannot be read"),
    ],
)
def test_a_damaged_corpus_is_refused_with_the_place(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        whole_epoch(folder)


def test_a_manifest_saved_by_an_editor_still_opens(folder):
    (folder / "corpus.json").write_bytes(
        (FORMAT_1 / "corpus.json").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert torch.equal(whole_epoch(folder).tokens, whole_epoch(FORMAT_1).tokens)


def test_a_corpus_shorter_than_a_sequence_is_refused():
    with pytest.raises(InputError, match="the 65 tokens that one sequence needs"):
        Loader(open_corpus(str(FORMAT_1), 264), 0, 1, 64)


@pytest.mark.parametrize("value", [None, -1, 0, True, 1.5, 10**30, "x", "\ud800", [], {}, [{}]])
def test_any_value_in_any_field_of_the_manifest_is_read_or_refused(folder, value):
    for key in ("format", "vocab_size", "token_bytes", "shards", "domain", "tokens", "documents", "sha256"):
        manifest = json.loads((FORMAT_1 / "corpus.json").read_text())
        (manifest if key in manifest else manifest["shards"][0])[key] = value
        (folder / "corpus.json").write_text(json.dumps(manifest))
        try:
            assert whole_epoch(folder).tokens.shape == (5, 4)
            assert len(open_corpus(str(folder), 264).fingerprint) == 16
        except InputError as error:
            assert str(folder) in str(error)
