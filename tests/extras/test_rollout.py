from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import rollout
import torch
from helpers import PONG, make_config

import dqn


class NoRenderEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Discrete(2)


def test_each_step_has_its_screen_features_and_value():
    agent = dqn.Agent(make_config(env=PONG), (4, 84, 84), 6)
    for step in islice(rollout.play_steps(agent, 1.0), 5):
        expected = agent.online.head(torch.tensor(step.features)).max().item()
        assert step.value == pytest.approx(expected, abs=1e-6)
        assert step.screen.shape == (210, 160, 3)


def test_play_uses_the_agents_environment_and_continues_after_a_game():
    class DoubledReward(dqn.Agent):
        @staticmethod
        def make_env(config, training, **options):
            env = dqn.make_env(config, training, **options)
            return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

    agent = DoubledReward(make_config(eval_cap=2), (4,), 2)
    assert [step.reward for step in islice(rollout.play_steps(agent, 1.0), 5)] == [2] * 5


def test_screen_outside_atari_is_the_rendered_frame():
    config = make_config()
    with dqn.make_env(config, False, render_mode="rgb_array") as env:
        env.reset(seed=0)
        assert np.array_equal(rollout.capture_screen(env, config), env.render())


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_environment_without_rendering_is_refused(monkeypatch):
    spec = gym.envs.registration.EnvSpec("NoRender-v0", NoRenderEnv)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    agent = dqn.Agent(make_config(env=spec.id), (4,), 2)
    with pytest.raises(dqn.Refusal, match="render_mode"):
        next(rollout.play_steps(agent, 1.0))


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "many", "inf"])
def test_steps_must_be_a_positive_integer(text, capsys):
    parser = rollout.make_parser("", "out.png", 1)
    assert parser.parse_args(["run", "--steps", "1e3"]).steps == 1000
    with pytest.raises(SystemExit):
        parser.parse_args(["run", "--steps", text])
    assert "argument --steps" in capsys.readouterr().err
