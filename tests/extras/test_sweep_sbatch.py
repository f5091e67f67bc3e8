import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, posix_only, read_log

import dqn

pytestmark = posix_only
COMMAND = ["bash", ROOT / "extras/sweep.sbatch"]


@pytest.fixture(autouse=True)
def set_slurm_variables(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("GAMES", "Acrobot-v1 CartPole-v1")
    monkeypatch.setenv("SEEDS", "4 5 6")
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "70")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "5")


def test_task_selects_its_game_and_seed_and_resumes_on_a_second_call():
    shutil.copy(dqn.__file__, "dqn.py")
    for steps in "50", "90":
        subprocess.run([*COMMAND, "--steps", steps, "--eval-episodes", "1"], check=True)
    assert [row["step"] for row in read_log("eval", "runs/sweep/CartPole-v1_seed6")] == ["50", "90"]


def test_task_outside_the_grid_names_the_valid_range(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "6")
    result = subprocess.run(COMMAND, capture_output=True, text=True)
    assert result.returncode == 1
    assert "--array=0-5" in result.stderr
