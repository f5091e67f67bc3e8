"""The notebook runs, at a small size, where Colab would put it: beside a clone named dqn."""

import os
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import nbformat
from helpers import ROOT
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient


def read_notebook():
    return nbformat.read(ROOT / "extras/notebook.ipynb", as_version=4)


def test_notebook_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in read_notebook().cells)


def test_installation_pins_loaded_libraries_and_drops_their_minimum_versions():
    Path("dqn").mkdir()
    Path("dqn/dqn.py").touch()
    Path("dqn/requirements.txt").write_text("torch>=99\nnumpy>=99\ngymnasium>=1.4\n")
    shell = Mock()
    variables = {"get_ipython": lambda: shell}
    exec(TransformerManager().transform_cell(read_notebook().cells[1].source), variables)

    calls = shell.run_line_magic.call_args_list
    commands = [shlex.split(call.args[1].format(**variables)) for call in calls]
    assert len(commands) == 2
    for command in commands:
        constraints = Path(command[command.index("-c") + 1]).read_text().split()
        assert {f"{x}=={metadata.version(x)}" for x in ("numpy", "torch")} <= set(constraints)
    requirements = Path(commands[0][commands[0].index("-r") + 1]).read_text().split()
    assert requirements == ["torch", "numpy", "gymnasium>=1.4"]


def test_notebook_trains_displays_images_and_logs(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # A test installs nothing.
    monkeypatch.delenv("PYTHONPATH")  # The notebook must find the clone by itself.
    ignored = shutil.ignore_patterns(".*", "runs", "docs", "tests", "*.pt")
    shutil.copytree(ROOT, "dqn", ignore=ignored)
    Path("dqn/requirements.txt").write_text("torch>=99\nnumpy>=99\n")  # newer than the kernel's

    notebook = read_notebook()
    for cell in notebook.cells:
        cell.source = cell.source.replace("150_000", "2_200").replace("steps=200", "steps=10")
        cell.source = cell.source.replace("steps=STEPS", "steps=STEPS, eval_episodes=2")
    NotebookClient(notebook, timeout=300).execute()

    assert "ERROR" not in "".join(output.get("text", "") for output in notebook.cells[1].outputs)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    media_types = [name for output in outputs for name in output.get("data", {})]
    assert sum(name.startswith("image/") for name in media_types) == 3
    log_names = sorted(path.parent.name for path in Path().glob("logs/*/events*"))
    assert log_names == ["Agent", "DoubleDQN"]
