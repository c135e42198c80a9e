import ast
import re
from pathlib import Path

import pytest

import biasvec_jax
from biasvec_jax.methods import METHODS
from biasvec_jax.metrics import METRICS
from biasvec_jax.settings import Grid, Scoring, fields

LAYERS = [
    "data",
    "results",
    "models",
    "vectors",
    "inference",
    "training",
    "methods",
    "baselines",
    "metrics",
    "experiments",
    "reports",
    "cli",
]

PACKAGE = Path(biasvec_jax.__file__).parent


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_only():
    def level(name):
        return LAYERS.index(name) if name in LAYERS else -1

    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__main__.py"}:
        layer = path.relative_to(PACKAGE).parts[0]
        for name in imports(path):
            top, inner, *_ = [*name.split("."), None]
            assert top not in ("torch", "pickle"), f"{path} imports {name}"
            assert top != "absl" or layer == "cli", f"{path} reads flags"
            assert top != "biasvec_jax" or level(inner) <= level(layer), f"{path} imports {name}"


@pytest.mark.parametrize(("table", "package", "group"), [(METHODS, "methods", Grid), (METRICS, "metrics", Scoring)])
def test_each_built_in_is_a_file_of_its_name_and_is_in_the_help(table, package, group):
    (flag,) = (flag for flag in fields.describe(group) if flag.name == package)
    for name in table.keys() - {"base", "collapse"}:  # Those two are never named.
        assert table[name].__module__ == f"biasvec_jax.{package}.{'random' if name.endswith('_random') else name}"
        assert name in re.findall(r"\w+", flag.help)
