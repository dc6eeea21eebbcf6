import re

from tests.skills.following import SKILLS, text
from tests.support import ROOT, ask, moescope

EDIT_THE_SOURCE = {"add-model", "add-operator"}


def checkout_paths(page):
    """The paths in a page that begin at one of the repository's top-level entries."""
    top = [path.name for path in ROOT.iterdir() if (path / "__init__.py").is_file()] + ["docs", "tests", "benchmarks"]
    return re.findall(rf"(?<![\w/$.-])((?:{'|'.join(top)})/[\w./-]*|(?:README|AGENTS)\.md)", page)


def test_install_fills_both_places_and_overwrites_nothing(tmp_path):
    claude, agents = tmp_path / ".claude/skills", tmp_path / ".agents/skills"
    (claude / "set-up").mkdir(parents=True)
    (claude / "set-up/SKILL.md").write_text("My own set-up.")
    (claude / "trace-routing").mkdir()
    (claude / "trace-routing/notes.txt").write_text("Mine too.")
    (claude / "diagnose-run").symlink_to(tmp_path / "nowhere")
    first = ask("skills", "install", tmp_path)
    assert sorted(row["skill"] for row in first["rows"] if row["outcome"] != "installed") == [
        "diagnose-run", "set-up", "trace-routing",
    ]  # fmt: skip
    assert (claude / "set-up/SKILL.md").read_text() == "My own set-up."
    assert [file.name for file in (claude / "trace-routing").iterdir()] == ["notes.txt"]
    assert not (tmp_path / "nowhere").exists() and "Kept 3" in first["notes"][0]
    shipped = {file.parent.name: file.read_text() for file in SKILLS.glob("*/SKILL.md")}
    del shipped["add-model"], shipped["add-operator"]
    assert {file.parent.name: file.read_text() for file in agents.glob("*/SKILL.md")} == shipped
    again = moescope("skills", "install", "--format", "csv", cwd=tmp_path).stdout
    assert (again.count(",current"), again.count(",kept")) == (2 * len(shipped) - 3, 3)


def test_outside_a_checkout_no_installed_skill_points_to_what_is_not_there(tmp_path):
    answer = ask("skills", "install", tmp_path)
    assert answer["notes"] == [
        "Left out add-model and add-operator, which edit moescope's source. A checkout has them."
    ]
    pages = {file.parent.name: file.read_text() for file in tmp_path.glob(".claude/skills/*/SKILL.md")}
    assert len(pages) == 16 and EDIT_THE_SOURCE.isdisjoint(pages)
    for name, page in pages.items():
        assert checkout_paths(page) == [] and not re.search(r"\]\(|python -m benchmarks", page), name
        assert not any(left_out in page for left_out in EDIT_THE_SOURCE), name


def test_a_checkout_gets_all_skills_and_has_the_files_that_they_name(tmp_path):
    (tmp_path / "checks").symlink_to(ROOT / "checks")
    answer = ask("skills", "install", tmp_path)
    assert len(answer["rows"]) == 2 * 18 and answer["notes"] == []
    for name in EDIT_THE_SOURCE:
        paths = [path for path in checkout_paths(text(name)) if "NAME" not in path]
        assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_install_refuses_a_file_for_its_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "is not a folder" in moescope("skills", "install", tmp_path / "file", status=2).stderr


def test_list_says_when_to_use_each():
    rows = ask("skills", "list")["rows"]
    assert len(rows) == 18 and all("Use " in row["description"] for row in rows)
