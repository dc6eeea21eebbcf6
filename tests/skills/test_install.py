from tests.skills.following import SKILLS
from tests.support import ask, moescope


def test_install_fills_both_places_and_overwrites_nothing(tmp_path):
    claude, agents = tmp_path / ".claude/skills", tmp_path / ".agents/skills"
    (claude / "set-up").mkdir(parents=True)
    (claude / "set-up/SKILL.md").write_text("My own set-up.")
    (claude / "add-model").mkdir()
    (claude / "add-model/notes.txt").write_text("Mine too.")
    (claude / "diagnose-run").symlink_to(tmp_path / "nowhere")
    first = ask("skills", "install", tmp_path)
    assert sorted(row["skill"] for row in first["rows"] if row["outcome"] != "installed") == [
        "add-model", "diagnose-run", "set-up",
    ]  # fmt: skip
    assert (claude / "set-up/SKILL.md").read_text() == "My own set-up."
    assert [file.name for file in (claude / "add-model").iterdir()] == ["notes.txt"]
    assert not (tmp_path / "nowhere").exists() and "Kept 3" in first["notes"][0]
    shipped = {file.parent.name: file.read_text() for file in SKILLS.glob("*/SKILL.md")}
    assert {file.parent.name: file.read_text() for file in agents.glob("*/SKILL.md")} == shipped
    again = moescope("skills", "install", "--format", "csv", cwd=tmp_path).stdout
    assert (again.count(",current"), again.count(",kept")) == (2 * len(shipped) - 3, 3)


def test_install_refuses_a_file_for_its_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder" in moescope("skills", "install", tmp_path / "file", status=2).stderr


def test_list_says_when_to_use_each():
    rows = ask("skills", "list")["rows"]
    assert len(rows) == 18 and all("Use " in row["description"] for row in rows)
