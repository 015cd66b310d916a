"""Imports follow the arrows of docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl_tabular as jt

PACKAGE = Path(jt.__file__).parent
ARROWS = {
    "cli": ["plot", "sweeps", "envs"],
    "plot": ["stats", "model"],
    "stats": [],
    "sweeps": ["runs", "records", "stats"],
    "offline": ["runs"],
    "records": ["core"],
    "runs": ["metrics", "learners", "engines"],
    "metrics": ["planning", "native.scoring"],
    "planning": ["xla", "native.factored"],
    "native.factored": ["native.control"],
    "xla": ["contract", "model", "engines"],
    "native.control": ["native.control.bounds"],
    "native.control.bounds": ["native.control.methods"],
    "native.control.methods": ["native.chains"],
    "native.scoring": ["native.chains"],
    "native.chains": ["contract"],
    "contract": ["compiler"],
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


def layer_of(parts):
    """The innermost that holds a module. The command is above everything else in the package."""
    inside = [x for x in ARROWS if x.split(".") == [*parts[: x.count(".") + 1]]]
    return max(inside, key=len, default="cli")


def modules():
    paths = (path for path in PACKAGE.rglob("*.py") if path.stem[:2] != "__")
    return {path: path.relative_to(PACKAGE).with_suffix("").parts for path in paths}


def test_no_module_lies_outside_a_layer():
    assert not [x for x in modules().values() if layer_of(x) == "cli" != x[0]]


@pytest.mark.parametrize("layer", ARROWS)
def test_a_layer_imports_only_those_below_it(layer):
    for path in (PACKAGE / layer.replace(".", "/")).rglob("*.py"):
        if layer_of(path.relative_to(PACKAGE).parts) == layer:
            names = (name.split(".") for name in imported(path))
            own = (x[1:] for x in names if x[0] == "jaxrl_tabular" and x[1:] != ["__version__"])
            assert {*map(layer_of, own)} <= below(layer), path


def test_the_routines_import_no_jax():
    names = [".".join(("jaxrl_tabular", *x)) for x in modules().values() if x[0] == "native"]
    script = f"import sys, {', '.join(names)}; sys.exit('jax' in sys.modules)"
    assert len(names) > 20 and subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_jaxs_private_and_experimental_names_stand_in_one_file():
    """That file looks them up by name, since an import that fails would stop the library's."""
    unstable, paths = ("jax._", "jax.experimental", "jaxlib."), [*PACKAGE.rglob("*.py")]
    assert [x for x in paths if any(name.startswith(unstable) for name in imported(x))] == []
    mentions = [x for x in paths if any(f'"{name}' in x.read_text() for name in unstable)]
    assert mentions == [PACKAGE / "core/jax_internals.py"]


def test_no_module_asks_the_package_for_a_name_while_it_is_imported():
    """It would wait for the package's lock, whose holder may be waiting for this very module."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ImportFrom) and node.module == "jaxrl_tabular":
                assert not {alias.name for alias in node.names} & set(jt.__all__), path
