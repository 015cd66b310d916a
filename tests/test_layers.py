"""Imports follow the arrows of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import jaxrl_tabular as jt

PACKAGE = Path(jt.__file__).parent
ARROWS = {
    "cli": ["plot", "sweeps", "envs"],
    "plot": ["stats", "model"],
    "stats": [],
    "sweeps": ["runs", "records", "stats"],
    "records": ["core"],
    "runs": ["metrics", "learners", "engines"],
    "metrics": ["planning"],
    "planning": ["chains"],
    "chains": ["model", "engines"],
    "learners": ["model"],
    "engines": ["compiler"],
    "envs": ["formats"],
    "formats": ["model", "engines"],
    "compiler": ["core"],
    "model": ["core"],
    "core": [],
}


def below(layer):
    return {layer}.union(*map(below, ARROWS[layer]))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_lies_outside_a_layer():
    assert {path.stem for path in PACKAGE.glob("[!_]*") if path.suffix != ".typed"} == set(ARROWS)


@pytest.mark.parametrize("layer", ARROWS)
def test_a_layer_imports_only_those_below_it(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        names = (name.split(".") for name in imported(path))
        own = {(*parts, "cli")[1] for parts in names if parts[0] == "jaxrl_tabular"}
        assert own - {"__version__"} <= below(layer), path


def test_jaxs_private_and_experimental_names_stand_in_one_file():
    """That file looks them up by name, since an import that fails would stop the library's."""
    unstable, paths = ("jax._", "jax.experimental", "jaxlib."), [*PACKAGE.rglob("*.py")]
    assert [x for x in paths if any(name.startswith(unstable) for name in imported(x))] == []
    mentions = [x for x in paths if any(f'"{name}' in x.read_text() for name in unstable)]
    assert mentions == [PACKAGE / "core/jax_internals.py"]
