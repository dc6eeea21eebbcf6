"""Hangs from flight-recorder dumps: NVIDIA's real ones, a simulated pipeline's, and some worked by hand."""

import json
import os
import pickle
import random
import shutil
from collections import Counter

import pytest

from moescope.analysis.diagnosis.diagnose import diagnose
from moescope.analysis.sources.source import Source
from moescope.planning.errors import InputError
from tests.support import ask

# From the README beside them: what was injected. NVIDIA's analyser names 12, and 9 and 14.
INJECTED = {"gpu_error": [12, 14], "host_frozen": [9, 14]}


def culprits(folder):
    rows = diagnose(Source(folder)).rows
    assert all(row["cause"] == "hang" for row in rows)
    return [row["rank"] for row in rows]


@pytest.mark.parametrize("case", INJECTED)
def test_real_hangs_name_the_injected_ranks_and_no_other(shared, case, tmp_path):
    assert culprits(shared / "hangs" / case) == INJECTED[case]
    for file in (shared / "hangs" / case).iterdir():
        dump = pickle.loads(file.read_bytes())
        dump["pg_status"] = {key: {k: str(v) for k, v in status.items()} for key, status in dump["pg_status"].items()}
        (tmp_path / f"job77_rank_{file.name.split('_')[-1]}.json").write_text(json.dumps(dump, sort_keys=True))
    assert culprits(tmp_path) == INJECTED[case]


def test_the_command_says_in_which_collective_they_are_missed(shared):
    first = ask("diagnose", shared / "hangs/host_frozen")["rows"][0]
    assert "all_to_all #45265 of EXPERT_MODEL_PARALLEL_GROUP" in first["evidence"]


@pytest.mark.parametrize("case", INJECTED)
def test_a_healthy_rank_whose_dump_is_lost_is_not_accused(shared, case, tmp_path):
    for lost in sorted(set(range(16)) - set(INJECTED[case])):
        folder = tmp_path / str(lost)
        folder.mkdir()
        for rank in set(range(16)) - {lost}:
            shutil.copyfile(shared / "hangs" / case / f"_dump_{rank}", folder / f"_dump_{rank}")
        named = culprits(folder)
        assert named and set(named) <= set(INJECTED[case]), lost


def test_ranks_that_left_no_whole_dump_are_named_if_all_others_arrived(shared, tmp_path):
    for rank in set(range(16)) - {9}:
        data = (shared / f"hangs/host_frozen/_dump_{rank}").read_bytes()
        (tmp_path / f"_dump_{rank}").write_bytes(data[: len(data) // 2] if rank == 14 else data)
    report = diagnose(Source(tmp_path))
    assert [row["rank"] for row in report.rows] == [9, 14] and "_dump_14" in " ".join(report.notes)


def test_one_dump_alone_accuses_nobody(shared):
    assert culprits(shared / "hangs/host_frozen/_dump_0") == [None]


def test_no_code_is_run_from_a_dump(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "rank_0").write_bytes(pickle.dumps({"pg_config": {}, "entries": [Payload()]}))
    with pytest.raises(InputError, match=r"rank_0.*runs no code"):
        diagnose(Source(tmp_path / "rank_0"))
    assert not (tmp_path / "ran").exists()


def entry(group, seq, name="all_reduce", size=8, done=False, p2p_seq=0, out=None):
    return {
        "process_group": (str(group), "EP" if group in (1, 2) else "other"), "pg_id": min(group, 1),
        "collective_seq_id": seq, "p2p_seq_id": p2p_seq, "is_p2p": p2p_seq > 0, "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]], "output_sizes": [[out or size]], "input_dtypes": ["Float"],
        "state": "completed" if done else "scheduled", "retired": done,
    }  # fmt: skip


def write_dumps(folder, groups, entries, counters=None):
    for rank, rank_entries in enumerate(entries):
        config = {
            str(name): {"desc": "EP" if name in (1, 2) else "other", "ranks": str(list(members))}
            for name, members in groups.items()
            if rank in members
        }
        dump = {"version": "2.9", "pg_config": config, "pg_status": counters[rank] if counters else {}}
        (folder / f"rank_{rank}").write_bytes(pickle.dumps(dump | {"entries": rank_entries}))
    return diagnose(Source(folder)).rows


GROUPS = {0: range(4), 1: (0, 1), 2: (2, 3)}
WORKED = {
    "another size": ([[entry(0, 5, size=9 if rank == 2 else 8)] for rank in range(4)], [2], "9 elements"),
    "another collective": ([[entry(0, 5, "broadcast")]] + 3 * [[entry(0, 5)]], [0], "broadcast"),
    # Rank 1 left out its pair's seventh, which the other pair has done.
    "another order": (
        [[entry(0, 4, done=True), entry(1, 7)], [entry(1, 6, done=True), entry(0, 5)]]
        + 2 * [[entry(2, 7, done=True), entry(0, 5)]],
        [1], "order of collectives",
    ),
    "the network": (4 * [[entry(0, 5)]], [None], "No rank is missing"),
    "split sizes": ([[entry(0, 5, "all_to_all", out=8 + rank)] for rank in range(4)], [None], "send 32 elements"),
    "split sizes, where only the receiver sticks": (
        [
            [entry(0, 5, "all_to_all", done=rows == 8, out=rows), entry(0, 6, "all_to_all", rows, out=8)]
            for rows in (8, 8, 11, 8)
        ],
        [2], "send 32 elements, and expect 35",
    ),
    # A batch's members are never marked as finished. Rank 3's is, so it waits for nothing.
    "a finished batch": (
        3 * [[entry(0, 5)]]
        + [[entry(0, 4, "recv 3<-0", p2p_seq=2), entry(0, 4, "coalesced", done=True, p2p_seq=2)]],
        [3], "never arrived",
    ),
    "no hang": (4 * [[entry(0, 5, done=True)]], [], ""),
}  # fmt: skip


@pytest.mark.parametrize("case", WORKED)
def test_a_rank_that_never_arrived_is_told_from_ranks_that_disagree(case, tmp_path):
    entries, ranks, words = WORKED[case]
    rows = write_dumps(tmp_path, GROUPS, entries)
    assert [row["rank"] for row in rows] == ranks and all(words in row["evidence"] for row in rows)


def pipeline_programs(tp, width, pp):
    """Each rank's operations in a step, with the groups: (group, None) is a collective, and None a host sync."""
    groups, programs = {0: range(width * pp)}, []
    for rank in range(width * pp):
        stage, column = divmod(rank, width)
        tensor, expert, pipe = 100 + rank // tp, 200 + stage, 300 + column
        groups[tensor], groups[expert] = (
            range(rank // tp * tp, rank // tp * tp + tp),
            range(stage * width, (stage + 1) * width),
        )
        groups[pipe] = range(column, width * pp, width)
        program = []
        for direction in (1, 1, 1, -1, -1, -1):
            program += [(pipe, ("recv", stage - direction))] if 0 <= stage - direction < pp else []
            program += 2 * [(tensor, None), (expert, None), None, (expert, None), (tensor, None)]
            program += [(pipe, ("send", stage + direction))] if 0 <= stage + direction < pp else []
        programs.append([*program, (0, None), None])
    return groups, programs


def simulate(groups, programs, frozen):
    """Hosts run ahead to their next sync, or to where they freeze. Devices finish what all its members have reached."""
    keys = []  # For each operation: what its members call it, and who they are.
    for rank, program in enumerate(programs):
        counts, rank_keys = Counter(), []
        for group, transfer in (operation or (None, None) for operation in program):
            members = groups.get(group, ())
            if transfer:
                members = (rank, members[transfer[1]])[:: 1 if transfer[0] == "send" else -1]
            counts[group, members] += 1
            rank_keys.append((group, members, counts[group, members]))
        keys.append(rank_keys)
    done, issued = set(), []
    while True:
        reached, issued = Counter(), []
        for rank, program in enumerate(programs):
            blocked, rank_issued = False, []
            for index, operation in enumerate(program[: frozen.get(rank)]):
                if operation is None:
                    if blocked:
                        break
                    continue
                rank_issued.append((*operation, keys[rank][index]))
                if keys[rank][index] not in done:
                    reached[keys[rank][index]] += not blocked
                    blocked |= not (operation[1] and operation[1][0] == "send")
            issued.append(rank_issued)
        if not (ready := {key for key, count in reached.items() if count == len(key[1])}):
            return issued, done
        done |= ready


@pytest.mark.parametrize("active_only", [False, True])
def test_in_a_simulated_pipeline_only_frozen_ranks_are_named_and_each_that_a_collective_lacks(tmp_path, active_only):
    for seed in range(60):
        generator = random.Random(seed)
        groups, programs = pipeline_programs(*generator.choice([(2, 4, 4), (4, 8, 2), (2, 2, 3)]))
        at = generator.randrange(5, 60)
        frozen = {rank: at + generator.randrange(3) for rank in generator.sample(range(len(programs)), 1 + seed % 2)}
        issued, done = simulate(groups, programs, frozen)
        entries, counters = [], []
        for rank, operations in enumerate(issued):
            collectives, transfers, rank_entries = Counter(), Counter(), []
            for group, transfer, key in operations:
                (transfers if transfer else collectives)[group] += 1
                name = "all_reduce"
                if transfer:
                    arrow = "->" if transfer[0] == "send" else "<-"
                    name = f"{transfer[0]} {groups[group].index(rank)}{arrow}{transfer[1]}"
                made = entry(group, collectives[group], name, done=key in done, p2p_seq=transfers[group])
                rank_entries += [] if active_only and key in done else [made | {"pg_id": group // 100}]
            entries.append(rank_entries)
            counters.append(
                {str(g // 100): {"last_enqueued_collective": n} for g, n in (collectives + transfers).items()}
            )
        (folder := tmp_path / str(seed)).mkdir()
        named = {row["rank"] for row in write_dumps(folder, groups, entries, counters)}
        # A frozen rank with unfinished work of its own cannot always be told from one that waits.
        idle = {rank for rank in frozen if all(key in done for _, _, key in issued[rank])}
        assert named and idle <= named <= set(frozen), (seed, frozen)
