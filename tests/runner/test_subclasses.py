import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    PONG,
    get_exit_message,
    make_config,
    make_flags,
    parameters_equal,
    read_checkpoint,
)
from runner_helpers import CountingAgent, ExtendedConfig, read_column
from small_envs import FinalReward
from torch import nn

import dqn

# ---- Settings and state ----


def test_a_subclass_of_config_keeps_the_preset_except_for_what_it_declares():
    config = ExtendedConfig(env="CartPole-v1")

    assert config.steps == dqn.PRESETS["classic"]["steps"]
    assert config.gamma == 0.5
    assert config.target_every == 10_000


def test_a_new_setting_gets_a_flag_and_is_saved_and_resumed():
    dqn.main(CountingAgent, make_flags(tau=0.25, floor=-3))

    assert json.loads(Path("run/config.json").read_text())["tau"] == 0.25
    assert dqn.resume("run", CountingAgent, steps=220).config.floor == -3


def test_train_adds_the_agents_settings_to_a_plain_config():
    assert dqn.train(make_config(), CountingAgent).config.floor == -10


def test_train_keeps_a_config_that_has_more_settings_than_the_agent_needs():
    assert dqn.train(make_config(CountingAgent, floor=-3)).config.floor == -3


def test_an_agents_own_state_survives_a_resume():
    assert dqn.train(make_config(), CountingAgent).update_count == len(range(52, 201, 4))
    assert dqn.resume("run", CountingAgent, steps=240).update_count == len(range(52, 241, 4))


# ---- The network and replay ----


class NegatedNetwork(dqn.QNetwork):
    def forward(self, states):
        return -super().forward(states)


class NegatedAgent(dqn.Agent):
    network_class = NegatedNetwork


def test_any_module_can_be_the_network_even_with_view_dropout_and_batch_norm():
    class Network(nn.Module):
        def __init__(self, config, shape, n_actions):
            super().__init__()
            self.conv = nn.Conv2d(4, 2, 12, 12)
            self.norm = nn.BatchNorm1d(98)
            self.head = nn.Sequential(nn.Dropout(), nn.Linear(98, n_actions))

        def forward(self, states):
            features = self.conv(states / 255).view(len(states), -1)
            return self.head(self.norm(features))

    class CustomAgent(dqn.Agent):
        network_class = Network

    config = make_config(env=PONG, preset="quick", steps=60, train_every=4, eval_cap=5)
    agent = dqn.train(config, CustomAgent)
    loaded = dqn.load_agent("run", CustomAgent, device="cpu")

    assert agent.online.norm.num_batches_tracked == 3  # one for each update
    for network in agent.online, agent.target, loaded.online:
        assert torch.equal(network(agent.held_out), network(agent.held_out))


def test_any_class_with_four_methods_can_be_the_replay():
    class NewestTransition:
        def __init__(self, config, shape):
            self.added_count = 0

        def add(self, *transition):
            self.added_count += 1
            self.newest = transition[:5]

        def sample(self, n, rng):
            batch = dqn.Batch(*(torch.tensor(np.float32([x] * n)) for x in self.newest))
            return batch._replace(actions=batch.actions.long())

        def state_dict(self):
            return {"added_count": self.added_count}

        def load_state_dict(self, state):
            self.added_count = state["added_count"]

    class CustomAgent(dqn.Agent):
        replay_class = NewestTransition

    dqn.train(make_config(), CustomAgent)

    assert dqn.resume("run", CustomAgent, steps=250).replay.added_count == 250


def test_a_network_of_other_classes_plays_only_through_its_own_agent(capsys):
    trained = dqn.train(make_config(), NegatedAgent)
    assert "NegatedAgent" in get_exit_message("--evaluate", "run")

    dqn.main(argv=["--evaluate", "run", "--agent", f"{__name__}:NegatedAgent"])

    trained.config.eval_episodes = 30
    assert f"mean_score {np.mean(dqn.evaluate(trained)):.2f}" in capsys.readouterr().out


def test_a_plain_network_plays_without_its_agent_or_its_preset(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setitem(dqn.PRESETS, "custom", {"tau": 0.5})
        trained = dqn.train(make_config(CountingAgent, preset="custom"), CountingAgent)

    assert parameters_equal(dqn.load_agent("run").online, trained.online)
    assert "--agent" in capsys.readouterr().err


# ---- The three hooks ----


def test_make_env_supplies_the_environments_of_training_resuming_and_evaluating():
    class TripledReward(dqn.Agent):
        @staticmethod
        def make_env(config, training, **options):
            env = dqn.make_env(config, training, **options)
            env = gym.wrappers.TransformReward(env, lambda reward: 3 * reward)
            return gym.wrappers.TransformObservation(
                env, lambda state: state[:2], gym.spaces.Box(-np.inf, np.inf, (2,))
            )

    dqn.train(make_config(), TripledReward)
    batch = dqn.resume("run", TripledReward, steps=300).replay.sample(99, np.random.default_rng(0))

    assert batch.states.shape == (99, 2)
    assert set(batch.rewards.tolist()) == {3}
    assert len(dqn.evaluate(dqn.load_agent("run", TripledReward))) == 30


@pytest.mark.parametrize("max_episode_steps", [3, None], ids=["registered", "not registered"])
def test_evaluation_keeps_the_time_limit_of_the_environment_from_make_env(
    register_env, max_episode_steps
):
    class ThreeStepGames(dqn.Agent):
        @staticmethod
        def make_env(config, training, **options):
            env = gym.make(config.env, max_episode_steps=3)
            return gym.wrappers.RecordEpisodeStatistics(env, stats_key="dqn_game")

    env_id = register_env(FinalReward, max_episode_steps, length=5)
    dqn.train(make_config(env=env_id, steps=9), ThreeStepGames)

    assert read_column("train", "score") == [0, 0, 0]
    assert read_column("eval", "mean_score") == [0]  # A game of five steps would score 100.


def test_q_learning_supplies_the_loop_and_gets_the_step_to_resume_from():
    starts = []

    class CustomLoop(dqn.Agent):
        def q_learning(self, env, rng, start=0):
            starts.append(start)
            for step in super().q_learning(env, rng, start):
                yield step._replace(epsilon=0.125)

    dqn.train(make_config(), CustomLoop)
    dqn.resume("run", CustomLoop, steps=300)

    assert starts == [0, 200]
    assert set(read_column("train", "epsilon")) == {0.125}


def test_play_games_supplies_the_scores_of_the_log_and_of_evaluate():
    class OffsetScores(dqn.Agent):
        def play_games(self, env, rng):
            for score in super().play_games(env, rng):
                yield score + 1000

    dqn.train(make_config(out="plain"))
    dqn.train(make_config(), OffsetScores)
    plain_scores = dqn.evaluate(dqn.load_agent("plain"))
    offset_scores = dqn.evaluate(dqn.load_agent("run", OffsetScores))

    assert (
        read_column("eval", "mean_score")[0] == read_column("eval", "mean_score", "plain")[0] + 1000
    )
    assert offset_scores == [score + 1000 for score in plain_scores]


# ---- --agent ----


@pytest.fixture
def write_module():
    """Writes a file named course_agent.py, and removes it from sys.modules after the test."""

    def write(source, directory="."):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "course_agent.py").write_text("import dqn\n" + source)
        sys.path_importer_cache.clear()

    yield write
    sys.modules.pop("course_agent", None)


@pytest.mark.parametrize("name", ["course_agent:Custom", "course_agent.py:Custom"])
def test_the_agent_flag_takes_a_script_that_ends_in_main(name, write_module, capsys):
    write_module("class Custom(dqn.Agent): pass\ndqn.main(Custom, ['--gamma', '2'])")

    dqn.main(argv=make_flags(agent=name))

    assert capsys.readouterr().out.count("finished") == 1
    assert read_checkpoint()["config"]["agent"] == "Custom"


def test_the_agent_flag_loads_the_named_file_and_not_another_of_that_name(write_module):
    source = "class Custom(dqn.Agent):\n    def metrics(self): return dict(version={})"
    write_module(source.format(1))
    write_module(source.format(2), "v2")

    dqn.main(argv=make_flags(agent="course_agent:Custom", out="first"))
    dqn.main(argv=make_flags(agent="v2/course_agent.py:Custom"))

    assert set(read_column("train", "version", "first")) == {1}
    assert set(read_column("train", "version")) == {2}
