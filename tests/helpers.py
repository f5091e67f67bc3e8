"""What the tests of the runner and of the extras share."""

import csv
import shutil
import sys
from pathlib import Path

import pytest
import torch

import dqn

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/runner/fixtures"
PONG = "PongNoFrameskip-v4"
BREAKOUT = "BreakoutNoFrameskip-v4"

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SHORT_RUN = {
    "env": "CartPole-v1",
    "steps": 200,
    "warmup_steps": 50,
    "hidden": 8,
    "batch_size": 8,
    "eval_episodes": 2,
    "out": "run",
    "device": "cpu",
}


def make_config(agent_class=dqn.Agent, **changes):
    """The settings of a CartPole run of well under a second."""
    return agent_class.config_class(**SHORT_RUN | changes)


def make_flags(**changes):
    """The same settings as command-line arguments."""
    arguments = []
    for name, value in (SHORT_RUN | changes).items():
        arguments += ["--" + name.replace("_", "-"), str(value)]
    return arguments


def get_exit_message(*arguments, agent_class=dqn.Agent):
    """Runs the command line, which must exit with a message."""
    with pytest.raises(SystemExit) as exit_info:
        dqn.main(agent_class, list(arguments))
    assert isinstance(exit_info.value.code, str)
    return exit_info.value.code


def read_log(name, directory="run"):
    with open(f"{directory}/{name}.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_checkpoint(directory="run"):
    return torch.load(f"{directory}/checkpoint.pt")  # with torch's default, weights_only=True


def parameters_equal(first, second):
    """Each argument is a network or its state_dict."""
    first, second = (x if isinstance(x, dict) else x.state_dict() for x in (first, second))
    return all(torch.equal(first[name].cpu(), second[name].cpu()) for name in first)


def copy_directory(source, destination):
    """shutil.copytree, without the default copy2, which crashes Wine."""
    shutil.copytree(source, destination, copy_function=shutil.copy)
