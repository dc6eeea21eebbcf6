"""Each skill's commands, as written, end in PASS; and its last command says FAIL of a broken input."""

import importlib.util
import re
import shutil
from functools import cache

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.skills.following import SKILLS, blocks, last_command, shell, text
from tests.support import ROOT, absent
from tests.workflows.fixed_times import fix_times

NAMES = (
    "launch-training", "capture-profile", "set-up", "prepare-data", "launch-with-slurm", "estimate-memory",
    "trace-routing", "instrument-a-trainer", "export-and-evaluate", "report-heavy-kernels", "analyze-timeline",
    "profile-memory", "diagnose-run", "validate-correctness", "optimize-step", "add-model", "add-operator",
    "triage-failure",
)  # fmt: skip
SLOW = ("export-and-evaluate", "optimize-step", "add-model", "add-operator")
AFTER = {
    "export-and-evaluate": "launch-training",
    "profile-memory": "launch-training",
    "report-heavy-kernels": "capture-profile",
    "analyze-timeline": "capture-profile",
}
NEEDS = {"export-and-evaluate": "lm_eval", "instrument-a-trainer": "transformers", "add-operator": "triton"}
# These verdicts rest on shares of a step, which a busy machine shifts. So the run's times are replaced by fixed ones,
# after this many of the skill's blocks.
JUDGES_TIMES = {"diagnose-run": ("runs/patient", 1), "analyze-timeline": ("runs/profile", 0)}
ALL_SKILLS = [pytest.param(name, marks=[pytest.mark.exhaustive] if name in SLOW else []) for name in NAMES]


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """Follows a skill once, after the one whose output it needs. Gives the folder that all share, and the outcome."""
    folder = tmp_path_factory.mktemp("skills")

    @cache
    def follow(name):
        if name in NEEDS and importlib.util.find_spec(NEEDS[name]) is None:
            absent(f"{NEEDS[name]} is not installed")
        if name in AFTER:
            follow(AFTER[name])
        steps = blocks(name)
        if name in JUDGES_TIMES:
            run, blocks_before = JUDGES_TIMES[name]
            status, out, errors = shell("".join(steps[:blocks_before]), folder)
            assert status == 0, out + errors
            fix_times(folder / run)
            steps = steps[blocks_before:]
        return folder, *shell("".join(steps), folder)

    return follow


def test_there_are_eighteen_and_a_checkout_shows_them_where_agents_look():
    for place in (SKILLS, ROOT / ".claude/skills", ROOT / ".agents/skills"):
        assert sorted(file.parent.name for file in place.glob("*/SKILL.md")) == sorted(NAMES)
    assert len(NAMES) == 18


def test_all_are_in_the_agent_skills_format():
    if importlib.util.find_spec("skills_ref") is None:
        absent("skills-ref is not installed")
    from click.testing import CliRunner
    from skills_ref.cli import main as agentskills

    for name in NAMES:
        done = CliRunner().invoke(agentskills, ["validate", str(SKILLS / name)])
        assert done.exit_code == 0 and "Valid skill" in done.output, done.output


@pytest.mark.parametrize("name", NAMES)
def test_a_skill_is_a_page_or_two_with_no_script_of_its_own(name):
    page = text(name)
    assert len(page.splitlines()) <= 100 and re.search(r"^description: .*\bUse\b", page, re.M)
    assert "## Prerequisites" in page and "## Check" in page
    assert [file.name for file in (SKILLS / name).iterdir()] == ["SKILL.md"]
    assert set(re.findall(r"(?:`([\w-]+)` skill)", page)) <= set(NAMES)


@pytest.mark.parametrize("skill", ALL_SKILLS)
def test_its_commands_end_in_pass(skill, followed):
    _, status, out, errors = followed(skill)
    assert (status, out.splitlines()[-1:]) == (0, ["PASS"]), out + errors


def edit_table(run, table, change):
    for part in (run / table).glob("*.parquet"):
        pq.write_table(change(pq.read_table(part)), part)


def scale(table, column, factor, step=None):
    scaled = pc.multiply(table[column].cast("float64"), factor).cast(table[column].type, safe=False)
    values = scaled if step is None else pc.if_else(pc.equal(table["step"], step), scaled, table[column])
    return table.set_column(table.column_names.index(column), column, values)


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 1
    file.write_bytes(data)


def substitute(file, old, new):
    assert re.search(old, file.read_text())
    file.write_text(re.sub(old, new, file.read_text(), count=1))


def break_input(skill, runs):
    """Break what the skill's verdict is about. Returns what the output must then hold, and a changed command."""
    command = last_command(skill)
    match skill:
        case "set-up":
            return "keep conversions:", f"touch file; MOESCOPE_CACHE=file/cache {command}"
        case "prepare-data":
            flip_a_bit(runs / "shards/00001.tokens")
            return "shard 1 has changed", command
        case "launch-training":
            flip_a_bit(runs / "train/checkpoints/step-00000008/rank-00001.safetensors")
            return "checkpoint: there is no sound one", command
        case "launch-with-slurm":
            substitute(runs / "slurm/run.json", '"finished"', '"stopped"')
            return "its status is stopped", command
        case "triage-failure":  # Back to the job that was killed.
            shutil.rmtree(runs / "night/live")
            (runs / "night/live-previous").rename(runs / "night/live")
            substitute(runs / "night/run.json", '"finished"', '"running"')
            return "crash: Rank 0", command
        case "estimate-memory":
            return "fits:", f"{command} --set parallel.ep=1"
        case "export-and-evaluate":
            substitute(runs / "exported/config.json", '"norm_topk_prob": true', '"norm_topk_prob": false')
            return "logits:", command
        case "capture-profile":
            trace = runs / "profile/profiles/step7-rank0.json.gz"
            trace.write_bytes(trace.read_bytes()[: trace.stat().st_size // 2])
            return "cut short", command
        case "report-heavy-kernels":
            header, first, second, third = (runs / "kernels.csv").read_text().splitlines(keepends=True)
            (runs / "kernels.csv").write_text(header + first + third + second)
            return "row 2 should be", command
        case "analyze-timeline":
            edit_table(runs / "profile", "timing", lambda rows: rows.filter(pc.field("stage") != "attention"))
            return "explained:", command
        case "trace-routing":
            with np.load(runs / "routing-npz/step-00000002.npz") as stored:
                arrays = dict(stored) | {"gating_weights": stored["gating_weights"][..., ::-1]}
            np.savez(runs / "routing-npz/step-00000002.npz", **arrays)
            return "step-00000002.npz holds other weights", command
        case "profile-memory":
            edit_table(runs / "train", "memory", lambda rows: scale(rows, "peak_bytes", 1.5))
            return "estimate:", command
        case "instrument-a-trainer":
            edit_table(runs / "mine", "routing", lambda rows: rows.filter(pc.field("layer") == 0))
            return "layers: 1 layer,", command
        case "diagnose-run":
            edit_table(runs / "patient", "metrics", lambda rows: scale(rows, "loss", float("nan"), step=7))
            return "loss_spike:", command
        case "optimize-step":
            substitute(runs / "optimize/best.toml", r"micro_batch = \d+", "micro_batch = 2")
            return "train.micro_batch", command
        case "validate-correctness":
            edit_table(runs / "after", "metrics", lambda rows: scale(rows, "loss", 1.02, step=4))
            return "step 4", command
        case "add-model":
            return "learns: loss", f"{command} --set optimizer.lr=1e-6 --set train.steps=3"
        case "add-operator":  # Every process that the check starts then has a SiLU that is 1% too large.
            (runs.parent / "sitecustomize.py").write_text(
                "import torch.nn.functional as F\nsilu = F.silu\nF.silu = lambda x: 1.01 * silu(x)\n"
            )
            return "note: reference", f"PYTHONPATH=. {command}"


@pytest.mark.parametrize("skill", ALL_SKILLS)
def test_its_verdict_fails_a_broken_input(skill, followed, tmp_path):
    folder, *_ = followed(skill)
    for name in re.findall(r"runs/[\w.-]+", last_command(skill)):
        (tmp_path / "runs").mkdir(exist_ok=True)
        (shutil.copytree if (folder / name).is_dir() else shutil.copy)(folder / name, tmp_path / name)
    reason, command = break_input(skill, tmp_path / "runs")
    status, out, errors = shell(command, tmp_path)
    assert (status, out.splitlines()[-1:]) == (1, ["FAIL"]) and reason in out + errors, out + errors
