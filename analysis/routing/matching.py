"""Find the same tokens in two records of routing, however each padded, packed, ordered or numbered its sequences.

Equal digests or token ids prove that two sequences are the same. An engine's arrays have neither, so there the routing
itself must show it: the same token keeps most of its experts, and another token shares only what chance gives.
"""

from itertools import chain, product
from math import ceil, log

import numpy as np
import pyarrow as pa

from moescope.analysis.sources.columns import numbers
from moescope.instrumentation.schema import MIN_DIGEST_TOKENS, sequence_digest

# Log odds, on top of the number of places that were searched.
CERTAIN, LIKELY = log(1000), log(10)
CHANCE_PAIRS = 4096
_MIX = np.int64(-0x61C8864680B583EB)  # An odd multiplier, to fold several numbers into one key.


class Sequences:
    """`tokens` has a row for each, in order of sample, step and position. `experts` is [tokens, a few layers, k]."""

    def __init__(self, tokens: pa.Table, experts: np.ndarray) -> None:
        self.experts = experts
        self.position = numbers(tokens, "position")
        self.token_id = numbers(tokens, "token_id")
        self.has_ids = bool((self.token_id >= 0).all())
        # A generated sequence may go on over several steps. A sample that comes again starts its positions again.
        begins = np.r_[True, (np.diff(numbers(tokens, "sample")) != 0) | (np.diff(self.position) <= 0)]
        self.first, self.of_token = np.flatnonzero(begins), begins.cumsum() - 1
        self.stop = np.r_[self.first[1:], len(begins)]
        self.low, self.high = self.position[self.first], self.position[self.stop - 1]
        self.step, self.sample = numbers(tokens, "step")[self.first], numbers(tokens, "sample")[self.first]
        self.digest = numbers(tokens, "digest")[self.first]  # -1 where it is not known.
        self.prefix_digest = numbers(tokens, "prefix_digest")[self.first]
        for index in np.flatnonzero(self.digest < 0) if self.has_ids else ():
            ids = self.token_id[self.first[index] : self.stop[index]]
            self.digest[index], self.prefix_digest[index] = sequence_digest(ids) or -1, sequence_digest(ids[:-1]) or -1
        self.free = np.ones(len(begins), bool)

    def untouched(self) -> np.ndarray:
        """The sequences of which no token has a partner yet, the latest first."""
        found = np.flatnonzero(np.logical_and.reduceat(self.free, self.first))
        return found[np.argsort(-self.step[found], kind="stable")]


class Matcher:
    """Pairs each token of A with at most one of B. An alignment is A's sequence, B's, and B's position less A's."""

    def __init__(self, a: Sequences, b: Sequences) -> None:
        self.a, self.b = a, b
        self.by_ids = a.has_ids and b.has_ids
        self.partner = np.full(len(a.position), -1)  # For each token of A, its index in B.
        self.by_routing = 0  # The tokens that only their routing matched.
        random = np.random.default_rng(0)
        any_a, any_b = (random.integers(len(side.position), size=CHANCE_PAIRS) for side in (a, b))
        self._by_chance = self.agreement(any_a, any_b)
        self.chance = float(self._by_chance.mean())
        self._alike = self.chance + (1 - self.chance) / 3  # A token that agrees less than this looks like another.
        self._unlike_by_chance = float(np.clip((self._by_chance < self._alike).mean(), 0.01, 0.99))
        self._match_digests()
        while self._match_contents(self._same_labels() | self._seeds()):
            pass

    def agreement(self, in_a: np.ndarray, in_b: np.ndarray) -> np.ndarray:
        """For pairs of tokens, the share of their experts that they have in common."""
        first, second = self.a.experts[in_a], self.b.experts[in_b]
        shared = sum(((first == second[:, :, [slot]]) & (first >= 0)).sum((1, 2)) for slot in range(second.shape[2]))
        return shared / np.maximum((first >= 0).sum((1, 2)), 1)

    def _match_digests(self) -> None:
        """Generation never routes its last token. Where a sequence comes several times, the same step goes first."""
        a, b = self.a, self.b
        digests = [(a.digest, b.digest), (a.digest, b.prefix_digest), (a.prefix_digest, b.digest)]
        for same_step, (of_a, of_b) in product((True, False), digests):
            for first, second in self._with_equal(of_a, of_b, same_step):
                if of_a[first] >= 0:
                    self._take(*self._overlap(first, second, b.low[second] - a.low[first]))

    def _same_labels(self) -> set[tuple[int, int, int]]:
        pairs = (self._with_equal(self.a.sample, self.b.sample, same_step) for same_step in (True, False))
        return {(first, second, 0) for first, second in chain(*pairs)}

    def _with_equal(self, of_a: np.ndarray, of_b: np.ndarray, same_step: bool) -> list[tuple[int, int]]:
        """Pairs of untouched sequences that have the same value."""
        in_a, in_b = self.a.untouched(), self.b.untouched()
        keys_a, keys_b = of_a * _MIX + same_step * self.a.step, of_b * _MIX + same_step * self.b.step
        i, j = _pair_up(keys_a[in_a], keys_b[in_b])
        return list(zip(in_a[i].tolist(), in_b[j].tolist(), strict=True))

    def _seeds(self) -> set[tuple[int, int, int]]:
        """Alignments on which several short runs of free tokens are exactly equal, as in a search of genomes."""
        a, b = self.a, self.b
        free_a, free_b = np.flatnonzero(a.free), np.flatnonzero(b.free)
        if not len(free_a) or not len(free_b):
            return set()
        found: set[tuple[int, int, int]] = set()
        for keys_a, keys_b in zip(self._keys(a, free_a), self._keys(b, free_b), strict=True):
            # A run is long enough when chance would give it about once in all the tokens.
            collision = ((np.unique(keys_a, return_counts=True)[1] / len(keys_a)) ** 2).sum()
            width = min(ceil(log(len(keys_a) + 1) / -log(min(collision, 0.99))), MIN_DIGEST_TOKENS)
            runs_a, runs_b = _runs(keys_a, width), _runs(keys_b, width)
            i, j = _pair_up(runs_a, runs_b)
            in_a, in_b = free_a[i], free_b[j]
            hits = np.stack([a.of_token[in_a], b.of_token[in_b], b.position[in_b] - a.position[in_a]], 1)
            # A long prompt that many sequences share would outvote the few tokens that tell them apart.
            _, run, repeats = np.unique(np.r_[runs_a, runs_b], return_inverse=True, return_counts=True)
            found |= _most_voted(hits) | _most_voted(hits[repeats[run[i]] == 2])
        return found

    def _keys(self, side: Sequences, tokens: np.ndarray) -> list[np.ndarray]:
        """Numbers that the same token has on both sides: its id, or for each of two layers its set of experts."""
        if self.by_ids:
            return [side.token_id[tokens]]
        ids = side.experts[tokens, :2].astype(np.int64) + 1
        return list(((ids * _MIX >> 17) * (ids * _MIX >> 41)).sum(2).T)

    def _match_contents(self, alignments: set[tuple[int, int, int]]) -> bool:
        """Take the alignments that hold, the best first. Returns whether there was one."""
        a, b, ranked = self.a, self.b, []
        for first, second, shift in sorted(alignments):
            overhang = a.low[first] + shift - b.low[second], a.high[first] + shift - b.high[second]
            # One lies within the other, but for a token. Equal digests were matched, so here digests say "different".
            is_within = overhang[0] * overhang[1] <= 0 or max(map(abs, overhang)) <= 1
            is_ruled_out = min(a.digest[first], b.digest[second]) >= 0 and abs(overhang[0] - overhang[1]) <= 1
            if not is_within or (is_ruled_out and not self.by_ids):
                continue
            in_a, in_b = self._overlap(first, second, shift)
            if not len(in_a):
                continue
            is_labelled = a.sample[first] == b.sample[second] and overhang == (0, 0)
            agreement = self.agreement(in_a, in_b)
            if self.by_ids:
                alike = a.token_id[in_a] == b.token_id[in_b]
                holds = alike.all() and (overhang[0] == 0 or len(alike) >= MIN_DIGEST_TOKENS)
            else:
                alike = agreement >= self._alike
                holds = (is_labelled or self._is_beyond_chance(agreement)) and self._is_one_text(alike)
            if holds:
                steps = a.step[first] == b.step[second], a.step[first], b.step[second]
                ranked.append(((alike.sum() - (~alike).sum(), *steps, agreement.mean(), is_labelled), in_a, in_b))
        taken = sum(self._take(in_a, in_b) for _, in_a, in_b in sorted(ranked, key=lambda row: row[0], reverse=True))
        self.by_routing += 0 if self.by_ids else taken
        return taken > 0

    def _is_beyond_chance(self, agreement: np.ndarray) -> bool:
        """Whether far more of the tokens agree as well as their median does than chance would have."""
        level, tokens = max(np.median(agreement), self._alike), len(agreement)
        count, rate = int((agreement >= level).sum()), ((self._by_chance >= level).sum() + 1) / (CHANCE_PAIRS + 2)
        odds = _log_likelihood(count, tokens) - _log_likelihood(count, tokens, rate)
        return count > rate * tokens and odds > CERTAIN + log(len(self.a.first) * len(self.b.first))

    def _is_one_text(self, alike: np.ndarray) -> bool:
        """Most tokens agree, and no stretch looks like other text, as another answer to the same prompt would."""
        tokens, unlike = len(alike), int((~alike).sum())

        def odds_of_other_text(start: int, stop: int) -> float:
            inside = int((~alike[start:stop]).sum())
            as_two_texts = _log_likelihood(inside, stop - start, self._unlike_by_chance)
            as_two_texts += _log_likelihood(unlike - inside, tokens - (stop - start))
            return as_two_texts - _log_likelihood(unlike, tokens) - log(tokens)

        surplus = np.r_[0, np.where(alike, -1, 1.5).cumsum()]
        stop = int((surplus - np.minimum.accumulate(surplus)).argmax())
        worst = odds_of_other_text(int(surplus[: stop + 1].argmin()), stop)
        ending = odds_of_other_text(int(surplus.argmin()), tokens)
        return 2 * unlike <= tokens and worst < CERTAIN and ending < LIKELY

    def _overlap(self, first: int, second: int, shift: int) -> tuple[np.ndarray, np.ndarray]:
        a, b = self.a, self.b
        ours = a.position[a.first[first] : a.stop[first]]
        theirs = b.position[b.first[second] : b.stop[second]]
        _, in_a, in_b = np.intersect1d(ours + shift, theirs, assume_unique=True, return_indices=True)
        return a.first[first] + in_a, b.first[second] + in_b

    def _take(self, in_a: np.ndarray, in_b: np.ndarray) -> int:
        if not (self.a.free[in_a].all() and self.b.free[in_b].all()):
            return 0
        self.partner[in_a] = in_b
        self.a.free[in_a] = self.b.free[in_b] = False
        return len(in_a)


def _pair_up(keys_a: np.ndarray, keys_b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices of equal keys. A key's n-th occurrence pairs only with its n-th, so repeats cost nothing."""
    numbered = []
    for keys in (keys_a, keys_b):
        order = np.argsort(keys, kind="stable")
        occurrence = np.empty(len(keys), np.int64)
        occurrence[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
        numbered.append(keys * _MIX + occurrence)
    _, in_a, in_b = np.intersect1d(*numbered, return_indices=True)
    return in_a, in_b


def _most_voted(hits: np.ndarray) -> set[tuple[int, int, int]]:
    """The alignments with at least half as many hits as the best of either of their sequences."""
    alignments, votes = np.unique(hits, axis=0, return_counts=True)
    best = np.zeros((2, hits[:, :2].max(initial=0) + 1), int)
    for side in (0, 1):
        np.maximum.at(best[side], alignments[:, side], votes)
    is_strong = 2 * votes >= np.minimum(best[0, alignments[:, 0]], best[1, alignments[:, 1]])
    return set(map(tuple, alignments[is_strong].tolist()))


def _runs(keys: np.ndarray, width: int) -> np.ndarray:
    """A key for the `width` keys that start at each place."""
    runs = np.zeros(max(len(keys) - width + 1, 0), np.int64)
    for offset in range(width):
        runs = runs * _MIX + keys[offset : offset + len(runs)]
    return runs


def _log_likelihood(count: int, of: int, rate: float | None = None) -> float:
    """Of `count` events in `of` trials, at this rate or else at their own."""
    rate = count / max(of, 1) if rate is None else rate
    return (count and count * log(rate)) + (of - count and (of - count) * log(1 - rate))
