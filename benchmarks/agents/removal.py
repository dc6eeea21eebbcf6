"""Take the four architectures out of a copy of moescope, by what the code says and not by its line numbers.

Whatever names one of them goes, in the smallest piece that leaves valid code: an item of a list, an arm of a
conditional, a `case`, a statement, or the function that is left empty.
"""

import ast
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FILES = (
    *(f"trainer/models/{name}.py" for name in ("differential", "moba", "dynmoe", "moe_plus_plus")),
    "tests/trainer/models/test_variants.py",
)
MENTION = re.compile(r"moba|dynmoe|moepp|moe\+\+|moe_plus_plus|differential|attention\W{1,5}diff\b", re.IGNORECASE)
_IMPORTED = {"TopAnyRouter", "BlockMixture", "PathwayLayer"}


def remove_architectures(repo: Path) -> None:
    for name in FILES:
        (repo / name).unlink()
    edited = []
    for file in (*repo.glob("[!.]*/**/*.py"), *repo.glob("[!.]*/**/*.md"), *repo.glob("*.md")):
        package, text = file.relative_to(repo).parts[0], file.read_text()
        models = package in ("planning", "trainer", "checks")  # Elsewhere "diff" is the command.
        if not (MENTION.search(text) or (models and '"diff"' in text)):
            continue
        if file.suffix == ".md":
            file.write_text(_prune_page(text))
            continue
        while (shorter := _prune_once(text, models, whole_tests=package == "tests")) is not None:
            text = shorter
        file.write_text(
            re.sub(r"(?m)^ *#.*\n| +#.*", lambda comment: "" if MENTION.search(comment[0]) else comment[0], text)
        )
        edited.append(str(file))
    ruff = [sys.executable, "-m", "ruff"]
    unused = ["check", "--fix-only", "--unsafe-fixes", "--select=F401,F841"]
    for words in (unused, ["format"]):
        subprocess.run([*ruff, *words, "--quiet", "--no-cache", *edited], cwd=repo, check=True)


def _prune_once(text: str, models: bool, whole_tests: bool) -> str | None:
    """The source without the first thing that names an architecture, or None if nothing does."""
    tree = ast.parse(text)
    parents: dict[Any, Any] = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    # Docstrings come last, since most go with the function that they describe.
    node: Any = min(_mentions(tree, models), key=lambda found: isinstance(parents[found], ast.Expr), default=None)
    while node is not None:
        parent = parents[node]
        # Half a test would check something else, so only a whole case or a whole test goes.
        case = isinstance(parent, ast.List) and _lists_cases(parents[parent])
        may_go = not whole_tests or case or parent is tree
        if may_go and (shorter := _without(text, node, parent, parents.get(parent))) is not None:
            return shorter
        node = parent
    return None


def _lists_cases(holder: Any) -> bool:
    if isinstance(holder, ast.Call):
        return "parametrize" in ast.unparse(holder.func)
    return isinstance(holder, ast.Assign) and holder.col_offset == 0


def _mentions(node: ast.AST, models: bool) -> Iterator[ast.AST]:
    words = [value for _, value in ast.iter_fields(node) if isinstance(value, str)]
    if isinstance(node, ast.JoinedStr):  # Before Python 3.12, its parts have no places of their own.
        words = [ast.unparse(node)]
    if any(MENTION.search(word) or word in _IMPORTED or (models and word == "diff") for word in words):
        if not (isinstance(node, ast.Attribute) and node.attr == "diff"):
            yield node
    elif not isinstance(node, ast.JoinedStr):
        for child in ast.iter_child_nodes(node):
            yield from _mentions(child, models)


def _without(text: str, node: Any, parent: Any, above: Any) -> str | None:
    """The source without this node, or None if its parent cannot do without it."""
    match parent:
        case ast.IfExp():
            return _replace(text, parent, f"({ast.unparse(parent.body if node is parent.orelse else parent.orelse)})")
        case ast.Tuple() | ast.List() | ast.Set() if len(parent.elts) > 1:
            parent.elts.remove(node)
            items = ", ".join(map(ast.unparse, parent.elts))
            return _replace(text, parent, items if isinstance(above, ast.Subscript) else ast.unparse(parent))
        case ast.Dict() if len(parent.keys) > 1:
            index = next(n for n, pair in enumerate(zip(parent.keys, parent.values, strict=True)) if node in pair)
            del parent.keys[index], parent.values[index]
            return _replace(text, parent, ast.unparse(parent))
        case ast.Match() if node in parent.cases and len(parent.cases) > 1:
            return _cut(text, node.pattern.lineno, node.body[-1].end_lineno)
    if not isinstance(node, ast.stmt):
        return None
    if isinstance(node, ast.If) and node.orelse:
        return _replace(text, node, ast.unparse(node.orelse).replace("\n", "\n" + " " * node.col_offset))  # type: ignore
    block = next(value for _, value in ast.iter_fields(parent) if isinstance(value, list) and node in value)
    rest = [other for other in block if other is not node]
    only_said = all(isinstance(other, ast.Expr) and isinstance(other.value, ast.Constant) for other in rest)
    procedure = isinstance(parent, ast.FunctionDef) and getattr(parent.returns, "value", ...) is None
    if only_said and not (procedure or isinstance(parent, ast.Module)):
        return None
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return _cut(text, first, node.end_lineno or first) if rest else _replace(text, node, "pass")


def _replace(text: str, node: Any, new: str) -> str:
    lines = text.encode().splitlines(keepends=True)  # Columns count bytes.
    before = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + b"".join(lines[node.end_lineno :])
    return before.decode() + new + after.decode()


def _cut(text: str, first: int, last: int) -> str:
    lines = text.splitlines(keepends=True)
    return "".join(lines[: first - 1] + lines[last:])


def _prune_page(text: str) -> str:
    """Without the sections, table rows, commands and sentences that name one."""
    kept = []
    for section in re.split(r"(?m)^(?=#+ )", text):
        if section.startswith("#") and MENTION.search(section.partition("\n")[0]):
            continue
        pieces = re.split(r"(?<=[.!?] )(?![^\n]*\|\n)|(?<=[.!?|]\n)|(?<=\n\n)|(?m:^(?=moescope |```|- ))", section)
        kept += [piece if not MENTION.search(piece) else "" for piece in pieces]
    return "".join(kept)
