import ast
import graphlib
import re
from pathlib import Path

import pytest

import biasvec_jax
from biasvec_jax.methods import CONTROLS, METHODS
from biasvec_jax.metrics import METRICS
from biasvec_jax.settings import Grid, Scoring, fields

# From the bottom up. Each may import only those before it.
LAYERS = """
    errors batching storage settings tuning runtime data results models vectors inference training methods metrics
    analysis experiments reports debiasing cli __main__
""".split()
PACKAGE = Path(biasvec_jax.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_only():
    assert {module.split(".")[1] for module in MODULES} == set(LAYERS)
    for module, tree in MODULES.items():
        layer = module.split(".")[1]
        for name in imports(ast.walk(tree)):
            top, inner, *_ = [*name.split("."), None]
            assert top not in ("torch", "pickle"), f"{module} imports {name}"
            assert top != "absl" or layer == "cli", f"{module} reads flags"
            assert top != "biasvec_jax" or LAYERS.index(inner) <= LAYERS.index(layer), f"{module} imports {name}"


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in MODULES else name.rpartition(".")[0] for name in imports(tree.body)} & MODULES.keys()
        for module, tree in MODULES.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_statistics_and_the_reports_know_seat_only_by_its_description():
    for module, tree in MODULES.items():
        if module.split(".")[1] in ("analysis", "reports"):
            assert not any(getattr(node, "value", None) == "seat" for node in ast.walk(tree)), module


@pytest.mark.parametrize(
    ("names", "flag", "group"), [(METHODS | CONTROLS, "methods", Grid), (METRICS, "metrics", Scoring)]
)
def test_each_built_in_is_in_the_help(names, flag, group):
    (text,) = (one.help for one in fields.describe(group) if one.name == flag)
    assert names.keys() - {"base", "collapse"} <= set(re.findall(r"\w+", text))  # Those two are never named.
