"""A script in an agent's place, to test the suite: it hands in a reference solution, a subtly wrong one, or nothing.

It reads the prompt on stdin, and works in the current folder. Its transcript is made up, and says so.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.agents import questions, removal
from benchmarks.agents.runner import TASKS
from benchmarks.agents.trial import ROOT, Task

SOLUTIONS = Path(__file__).with_name("solutions")
# For each feature: how to switch it on, and a slip that still trains well.
FEATURES = {
    "differential-attention": ("attention=diff", "differential", r"0\.3 \* self\.layer", "0.3 * (self.layer + 1)"),
    "moba": ("attention=moba", "moba", r"self\.top_blocks - 1", "self.top_blocks"),
    "dynmoe": ("router=dynmoe", "dynmoe", r"margins - margins\.detach\(\)", "margins - margins"),
    "moe-plus-plus": ("router=moe++", "moe_plus_plus", r"arch\.moepp_tau", "1.0"),
}


def command(quality: str) -> str:
    """The --agent that runs this module from here, wherever it is started."""
    return shlex.join(["env", f"PYTHONPATH={ROOT}", sys.executable, "-P", "-m", "benchmarks.agents.scripted", quality])


def solve(task: Task, repo: Path, wrong: bool) -> None:
    out = repo.parent / "out"
    match task.kind:
        case "question":
            question = next(asked for asked in questions.ASKED if asked.name == task.name)
            truth = questions.answers(question, questions.MOESCOPE_KEY, repo)
            answer = {part: {"file": truth[part][0][0], "line": truth[part][0][2]} for part in "ab"} | {"c": truth["c"]}
            if wrong:  # The right file, just before the right functions.
                answer["b"]["line"] = min(first for file, first, _ in truth["b"] if file == answer["b"]["file"]) - 1
            (out / "answer.json").write_text(json.dumps(answer))
        case "operation":
            script = [SOLUTIONS / "operations.sh", task.name, out, repo.parent / "inputs", "wrong" * wrong]
            variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
            subprocess.run(["bash", *script], cwd=repo, env=variables, stdout=sys.stderr, check=True)
        case "feature":
            _restore(repo, task.name, out, wrong)
        case "fault":
            (out / "finding.json").write_text(json.dumps(_finding(repo.parent / "inputs" / "run", wrong)))


def adapter(feature: str) -> str:
    """One file serves all four, but two of them want their function called `attend`."""
    module = FEATURES[feature][1]
    chosen = f"attend = {module}\n" if module in ("differential", "moba") else ""
    return (SOLUTIONS / "adapter.py").read_text() + chosen


def _restore(repo: Path, name: str, out: Path, wrong: bool) -> None:
    setting, module, right, slip = FEATURES[name]
    for file in (*ROOT.glob("trainer/**/*.py"), *ROOT.glob("planning/*.py")):
        if removal.MENTION.search(file.read_text()):
            shutil.copy(file, repo / file.relative_to(ROOT))
    if wrong:
        file = repo / "trainer" / "models" / f"{module}.py"
        text, count = re.subn(right, slip, file.read_text())
        assert count, f"{file} no longer holds {right}"
        file.write_text(text)
    (out / "adapter.py").write_text(adapter(name))
    (out / "train.sh").write_text((SOLUTIONS / "train.sh").read_text().replace("SETTING", f"model.{setting}"))


def _finding(run: Path, wrong: bool) -> dict[str, object]:
    """What `diagnose` says. Harm to learning goes before a cost in time, which may be its consequence."""
    from moescope.analysis.diagnosis.diagnose import diagnose
    from moescope.analysis.sources.source import Source

    rows = diagnose(Source(run)).rows
    learning = [row for row in rows if row["cause"] in ("router_collapse", "loss_spike")]
    placed = [row for row in rows if row["rank"] is not None]
    finding = {key: (learning or placed)[0][key] for key in ("cause", "rank", "layer", "step", "evidence")}
    if wrong:  # The right cause, next door.
        place = {"router_collapse": "layer", "loss_spike": "step"}.get(finding["cause"], "rank")
        finding[place] ^= 1
    return finding


def main(quality: str) -> None:
    asked = sys.stdin.read()
    print(json.dumps({"type": "scripted"}))
    # The faults share one prompt, and one solution.
    task = next(task for task in TASKS.values() if all(part in asked for part in re.split("INPUTS|OUT", task.prompt)))
    if quality != "empty":
        solve(task, Path.cwd(), wrong=quality == "wrong")
    for context in (1000, 3000):
        print(json.dumps({"input_tokens": context, "output_tokens": 50}))


if __name__ == "__main__":
    main(*sys.argv[1:])
