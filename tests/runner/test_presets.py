import os

import numpy as np
import pytest
from gymnasium import spaces
from helpers import BREAKOUT, PONG, parameters_equal, read_log
from small_envs import StepCounter

import dqn


def test_the_default_preset_follows_the_environment(register_env):
    screen_env = register_env(space=spaces.Box(0, 255, (64, 64, 3), np.uint8))

    assert dqn.Config(env=PONG).preset == "nature"
    assert dqn.Config(env=screen_env).preset == "screen"
    assert dqn.Config(env="CartPole-v1").preset == "classic"


def test_a_keyword_overrides_the_preset_even_when_it_equals_the_default():
    config = dqn.Config(env="CartPole-v1", lr=dqn.Hyperparameters.lr)

    assert config.optimizer == "adam"
    assert config.lr == dqn.Hyperparameters.lr


@pytest.mark.parametrize("preset", ["classic", "quick", "screen"])
def test_a_presets_schedules_follow_steps_unless_they_are_set(preset):
    values = dqn.PRESETS[preset]
    longer = dqn.Config(env="CartPole-v1", preset=preset, steps=3 * values["steps"])
    explicit = dqn.Config(env="CartPole-v1", preset=preset, steps=10**7, lr_steps=5)

    assert longer.lr_steps == 3 * values["lr_steps"]
    assert longer.epsilon_steps == 3 * values["epsilon_steps"]
    assert explicit.lr_steps == 5


@pytest.mark.parametrize("preset", ["nature", "nips2013"])
def test_the_papers_epsilon_steps_do_not_follow_steps(preset):
    assert dqn.Config(env="CartPole-v1", preset=preset, steps=500).epsilon_steps == 1_000_000


@pytest.mark.parametrize("preset", ["nature", "quick"])
def test_a_preset_for_every_game_keeps_the_top_and_bottom_rows_of_the_screen(preset):
    screen = np.zeros((210, 160, 3), np.uint8)
    screen[[0, -1]] = 255

    image = dqn.preprocess(screen, screen, dqn.Config(preset=preset).crop)

    assert image[[0, -1]].all()


def test_a_misspelled_setting_in_a_preset_is_refused(monkeypatch):
    monkeypatch.setitem(dqn.PRESETS, "custom", {"gama": 0.5})

    with pytest.raises((TypeError, dqn.Refusal), match="gama"):
        dqn.Config(env="CartPole-v1", preset="custom")


class RecordingAgent(dqn.Agent):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = []
        self.was_synchronized = []

    def learn(self, batch, step):
        self.batches.append(batch)
        self.was_synchronized.append(parameters_equal(self.online, self.target))
        return super().learn(batch, step)


def test_nips2013_has_the_small_network_and_updates_every_step_with_no_target_network():
    config = dqn.Config(preset="nips2013", steps=16, warmup_steps=10, eval_episodes=0)
    agent = dqn.train(config, RecordingAgent)

    shapes = [weight.shape for weight in agent.online.parameters() if weight.ndim > 1]
    assert shapes == [(16, 4, 8, 8), (32, 16, 4, 4), (256, 2592), (6, 256)]
    assert agent.was_synchronized == [True] * 6


def test_online_learns_once_from_each_transition_with_no_target_network(register_env):
    config = dqn.Config(env=register_env(StepCounter), preset="online", steps=9, eval_episodes=0)
    agent = dqn.train(config, RecordingAgent)

    transitions = [(batch.states.item(), batch.next_states.item()) for batch in agent.batches]
    assert transitions == [(t, t + 1) for t in range(9)]
    assert all(agent.was_synchronized)


def test_machado2018_has_sticky_actions_18_actions_5_frames_a_step_and_no_life_signal():
    env = dqn.make_env(dqn.Config(env=BREAKOUT, preset="machado2018"), training=True)
    ale = env.unwrapped.ale
    assert ale.getFloat("repeat_action_probability") == 0.25
    assert env.action_space.n == 18

    env.reset(seed=0)
    _, _, terminated, *_ = env.step(1)
    assert ale.getEpisodeFrameNumber() == 5

    while not terminated:
        _, _, terminated, *_ = env.step(1)
    assert ale.lives() == 0


def test_machado2018_ends_at_an_epsilon_of_a_hundredth_and_has_no_evaluation():
    config = dqn.Config(env=BREAKOUT, preset="machado2018", steps=5, hidden=8, out="run")
    dqn.train(config)

    assert dqn.epsilon_at(10**7, config) == pytest.approx(0.01)
    assert not read_log("eval")
    assert not os.path.exists("run/best.pt")
