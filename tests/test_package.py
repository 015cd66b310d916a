import importlib.metadata
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jaxrl_tabular as jt
from jaxrl_tabular.cli.main import main
from jaxrl_tabular.core.sources import library_is_patched

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    page.name: re.findall(r"```(python|console)\n(.*?)```", page.read_text(), re.S)
    for page in PAGES
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.thorough] * (page != "README.md"))
        for page, blocks in BLOCKS.items()
        if blocks
    ],
)
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for kind, block in BLOCKS[page]:
        if kind == "python":
            exec(compile(block, page, "exec"), names)
        for command in re.findall(r"^\$ jaxrl-tabular (.*)", block, re.M):
            assert main(shlex.split(command)) == 0, command


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert set(re.findall(r"^::: jaxrl_tabular\.(\w+)", page, re.M)) == set(jt.__all__)


@pytest.mark.thorough
def test_the_first_sweep_prints_its_table(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/first_sweep.py"), run_name="__main__")
    output = capsys.readouterr()
    assert "0.4146" in output.out and "100%" in output.err


def test_a_sweep_needs_no_installed_package(monkeypatch):
    def version(name):
        raise importlib.metadata.PackageNotFoundError(name)

    mdp = jt.envs.forest()
    importlib.import_module("xarray")
    monkeypatch.setattr(importlib.metadata, "version", version)
    results = jt.sweep(lambda: (mdp, jt.QLearning()), {}, seeds=1, steps=1, metrics=())
    assert results.attrs["versions"].startswith(f"jaxrl_tabular {jt.__version__}, JAX")


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxrl_tabular as jt
[getattr(jt, name) for name in set(jt.__all__) - {"plot", "stats"}]
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"gymnasium", "scipy.sparse", "xarray", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # This fails once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_library_as_it_comes_does_not_count_as_patched():
    for module in pkgutil.walk_packages(jt.__path__, "jaxrl_tabular."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    assert not library_is_patched()
