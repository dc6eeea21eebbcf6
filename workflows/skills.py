"""Put the skills where coding agents look for them."""

from pathlib import Path

import pyarrow as pa

from moescope.analysis.report import Report
from moescope.planning.errors import InputError

FOLDER = Path(__file__).parents[1] / "skills"  # Beside this package, both in a checkout and when installed.
# Under a project or a home folder. Claude Code reads the first; Codex, Cursor, Copilot and Gemini CLI the second.
AGENT_FOLDERS = (".claude/skills", ".agents/skills")
# These edit moescope's source, and name its files by their paths in a checkout.
NEED_CHECKOUT = ("add-model", "add-operator")


def shipped() -> list[Path]:
    return sorted(FOLDER.glob("*/SKILL.md"))


def list_skills() -> Report:
    rows = [
        {"skill": file.parent.name, "description": line.removeprefix("description: ")}
        for file in shipped()
        for line in file.read_text(encoding="utf-8").splitlines()[:4]
        if line.startswith("description: ")
    ]
    return Report(pa.Table.from_pylist(rows), (f"Each is SKILL.md in its folder of {FOLDER}.",))


def install(folder: Path) -> Report:
    """Give one row per skill and agent folder. Whatever already has a skill's name is left as it is."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name your project's, or your home folder for all projects.")
    in_checkout = (folder / "checks/operator_cases.py").is_file()
    files = [file for file in shipped() if in_checkout or file.parent.name not in NEED_CHECKOUT]
    rows = [
        {"skill": file.parent.name, "folder": str(folder / agent_folder), "outcome": _copy(file, folder / agent_folder)}
        for agent_folder in AGENT_FOLDERS
        for file in files
    ]
    notes = []
    if kept := sum(row["outcome"] == "kept" for row in rows):
        notes.append(
            f"Kept {kept} that differ from this version's. Remove one's folder and install again to replace it."
        )
    if not in_checkout:
        notes.append(f"Left out {' and '.join(NEED_CHECKOUT)}, which edit moescope's source. A checkout has them.")
    return Report(pa.Table.from_pylist(rows), tuple(notes))


def _copy(file: Path, agent_folder: Path) -> str:
    target, text = agent_folder / file.parent.name / file.name, file.read_bytes()
    agent_folder.mkdir(parents=True, exist_ok=True)
    try:
        target.parent.mkdir()
    except FileExistsError:
        return "current" if target.is_file() and target.read_bytes() == text else "kept"
    target.write_bytes(text)
    return "installed"
