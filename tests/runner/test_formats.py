"""Runs that released versions saved. fixtures/README.md says how each was made."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import FIXTURES, copy_directory, get_exit_message, read_checkpoint, read_log
from runner_helpers import read_column, read_files
from torch.nn.utils import parameters_to_vector

import dqn

RUNS = [
    "format-2/acrobot",
    "format-2/cartpole",
    "format-2/pong",
    "format-3/acrobot",
    "format-3/pong",
]


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_network_has_its_logged_values_and_score(name):
    copy_directory(FIXTURES / name, "run")
    saved = read_checkpoint()
    settings = {key: saved["config"][key] for key in ("eval_episodes", "eval_cap")}

    agent = dqn.load_agent("run/best.pt", device="cpu", **settings)
    agent.held_out = saved["held_out"]
    scores = dqn.evaluate(agent, saved["step"])

    assert [agent.mean_max_q()] == pytest.approx(read_column("eval", "mean_max_q"), abs=1e-5)
    assert [np.mean(scores)] == read_column("eval", "mean_score")


@pytest.mark.parametrize("name", RUNS)
def test_a_saved_run_resumes_with_its_own_settings_and_logs(name):
    copy_directory(FIXTURES / name, "run")
    settings = json.loads(Path("run/config.json").read_text())
    earlier_rows = read_log("train")
    steps = settings["steps"] + 8

    dqn.resume("run", steps=steps)

    saved = read_checkpoint()
    assert saved["dqn_format"] == 3
    assert saved["config"].items() >= (settings | {"steps": steps, "out": "run"}).items()
    assert read_log("train")[: len(earlier_rows)] == earlier_rows
    assert read_column("eval", "step") == [settings["steps"], steps]


@pytest.mark.parametrize("resume_count", [0, 1])
def test_format_2_keeps_its_input_scaling(resume_count):
    copy_directory(FIXTURES / "format-2/acrobot", "run")
    for _ in range(resume_count):
        dqn.resume("run")
    agent = dqn.load_agent("run/checkpoint.pt", device="cpu")

    # rescale divides Acrobot's two velocities by their bounds.
    raw_state, _ = gym.make("Acrobot-v1").reset(seed=0)
    state, _ = dqn.make_env(agent.config, training=False).reset(seed=0)
    assert state == pytest.approx(raw_state / [1, 1, 1, 1, 4 * np.pi, 9 * np.pi])

    # standardize is linear, however far a state is from the warm-up's.
    weights = read_checkpoint()["online"]
    outlier = torch.full((1, 6), 100.0)
    expected = (outlier - weights["mean_state"]) / weights["spread"]
    torch.testing.assert_close(agent.online.scale(outlier), expected)


def test_format_2_keeps_the_maximum_of_two_frames_outside_atari():
    assert dqn.load_agent(FIXTURES / "format-2/cartpole").config.max_pool


def test_a_resumed_format_2_run_makes_the_update_that_its_own_version_made():
    """Its Adam moments are channels-last, and fused Adam would pair them with the wrong weights."""
    copy_directory(FIXTURES / "format-2/pong", "run")
    agent = dqn.resume("run", device="cpu")
    agent.replay.choose = lambda n, rng: np.arange(6, 16)  # every transition that it holds

    before = parameters_to_vector(agent.online.parameters())
    agent.learn(agent.replay.sample(10, None), step=1)
    update = parameters_to_vector(agent.online.parameters()) - before

    expected = torch.load(FIXTURES / "format-2/pong-update.pt")
    assert (update - expected).norm() < 0.001 * expected.norm()


@pytest.mark.parametrize("flag", ["--resume", "--evaluate"])
def test_format_1_is_referred_to_the_migration_script_and_left_unchanged(flag):
    copy_directory(FIXTURES / "format-1/cartpole", "run")

    assert "migrate.py" in get_exit_message(flag, "run")
    assert read_files("run") == read_files(FIXTURES / "format-1/cartpole")
