import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text(), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": __name__})


@pytest.mark.thorough
def test_the_first_sweep_prints_its_table(capsys):
    runpy.run_path(str(ROOT / "examples/first_sweep.py"), run_name="__main__")
    output = capsys.readouterr()
    assert "0.4146" in output.out and "100%" in output.err


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxrl_tabular
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"gymnasium", "xarray", "tqdm"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # This fails once a backend has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
