"""Each layer of `analysis` calls only those below it."""

import ast

import pytest

from tests.support import ROOT

QUESTIONS = {"timeline", "routing", "prediction", "training", "explore", "live"}
LAYERS = [{"report", "selection"}, {"sources"}, {"step"}, {"costs"}, QUESTIONS, {"diagnosis"}, {"watch", "questions"}]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports_from_above(layer, code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                if name.startswith("moescope.analysis.") and HEIGHT[name.split(".")[2]] > HEIGHT[layer]:
                    yield name


@pytest.mark.parametrize("layer", sorted(HEIGHT))
def test_a_layer_imports_nothing_above_it(layer):
    files = [*(ROOT / "analysis" / layer).rglob("*.py"), *(ROOT / "analysis").glob(f"{layer}.py")]
    assert files
    assert [f"{file.name}: {name}" for file in files for name in imports_from_above(layer, file.read_text())] == []


def test_every_part_has_a_layer():
    assert {path.stem for path in (ROOT / "analysis").glob("[!_.]*")} == HEIGHT.keys()


def test_an_import_inside_a_function_is_seen():
    code = "from moescope.analysis.sources import cache\ndef f():\n from moescope.analysis import costs"
    assert list(imports_from_above("step", code)) == ["moescope.analysis.costs"]
