import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import PONG, make_config, parameters_equal, read_checkpoint, read_log
from runner_helpers import assert_logs_are_consistent, make_callback_agent, read_column

import dqn


@pytest.mark.parametrize("settings", [{}, {"env": PONG, "preset": "quick", "optimizer": "rmsprop"}])
def test_a_resumed_agent_makes_the_same_next_updates(settings):
    config = make_config(steps=100, replay_size=60, target_every=30, eval_cap=5, **settings)
    original = dqn.train(config)
    resumed = dqn.resume("run/checkpoint.pt")

    for agent in original, resumed:
        for step in range(101, 104):
            agent.learn(agent.replay.sample(8, np.random.default_rng(step)), step)

    assert parameters_equal(original.online, resumed.online)
    assert torch.equal(original.held_out, resumed.held_out)


def test_epsilon_and_the_learning_rate_continue_their_schedules():
    epsilons = []
    learning_rates = []

    class RecordingAgent(dqn.Agent):
        def act(self, state, epsilon, rng):
            epsilons.append(epsilon)
            return super().act(state, epsilon, rng)

        def learn(self, batch, step):
            loss = super().learn(batch, step)
            learning_rates.append(self.optimizer.param_groups[0]["lr"])
            return loss

    config = make_config(epsilon_steps=1000, epsilon_end=0, lr=0.01, lr_steps=400, eval_episodes=0)
    dqn.train(config, RecordingAgent)
    dqn.resume("run", RecordingAgent, steps=208)

    assert epsilons[200:] == pytest.approx([1 - (step - 50) / 1000 for step in range(201, 209)])
    assert learning_rates[-2:] == pytest.approx([0.01 * (1 - step / 400) for step in (204, 208)])


def test_a_finished_run_can_be_moved_and_extended_and_keeps_its_schedules():
    config = dqn.train(make_config()).config
    earlier_rows = read_log("train")
    os.rename("run", "moved")

    changes = "--steps 400 --device cpu --seed 0 --eval-every 150 --eval-episodes 1"
    dqn.main(argv=["--resume", "moved", *changes.split()])

    saved_settings = read_checkpoint("moved")["config"]
    assert saved_settings["lr_steps"] == config.lr_steps
    assert saved_settings["epsilon_steps"] == config.epsilon_steps

    assert read_log("train", "moved")[: len(earlier_rows)] == earlier_rows
    assert read_column("eval", "step", "moved") == [200, 300, 400]
    assert os.listdir() == ["moved"]


def test_seconds_continue_from_the_saved_value():
    dqn.train(make_config())
    torch.save(read_checkpoint() | {"seconds": 1e6}, "run/checkpoint.pt")

    dqn.resume("run", steps=300)

    assert read_column("train", "seconds")[-1] >= 1e6


def test_resuming_a_finished_run_adds_no_row():
    dqn.train(make_config())
    logs = read_log("train"), read_log("eval")

    dqn.resume("run")

    assert (read_log("train"), read_log("eval")) == logs


def test_new_steps_are_saved_before_the_resumed_run_learns():
    saved_lengths = []
    agent_class = make_callback_agent(
        {204: lambda: saved_lengths.append(read_checkpoint()["config"]["steps"])}
    )

    dqn.train(make_config(), agent_class)
    dqn.resume("run", agent_class, steps=300)

    assert saved_lengths == [300]


def test_a_checkpoint_is_written_at_step_0_and_then_every_save_seconds(monkeypatch):
    clock = [0]
    saved_steps = []
    monkeypatch.setattr(dqn, "monotonic", lambda: clock[0])

    class OneSecondSteps(dqn.Agent):
        def act(self, state, epsilon, rng):
            clock[0] += 1
            return super().act(state, epsilon, rng)

        def state_dict(self):
            saved_steps.append(clock[0])
            return super().state_dict()

    dqn.train(make_config(save_seconds=59.5, eval_episodes=0), OneSecondSteps)

    assert saved_steps == [0, 60, 120, 180, 200]


def test_the_logs_return_to_the_checkpoint():
    dqn.train(make_config())
    expected = read_log("train")
    with Path("run/train.csv").open("a") as file:
        file.write("99999,9")  # an incomplete row, as after a power cut

    dqn.resume("run", steps=300)

    assert read_log("train")[: len(expected)] == expected
    assert_logs_are_consistent()
