import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_config
from runner_helpers import read_column
from small_envs import DeclaredBound, FinalReward

import dqn


def get_network_inputs(agent, states):
    """What reaches the first layer of the online network."""
    inputs = []
    layer = next(x for x in agent.online.modules() if isinstance(x, torch.nn.Linear))
    with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
        agent.online(states)
    return inputs[0]


@pytest.mark.parametrize(
    "low, high, value, expected",
    [
        (1000, 2000, 1250, 0.25),
        (-2000, -1000, -1250, -0.25),
        (0, 255, 255, 1),
        (-500, 500, -500, -1),
        (-2, 2, 2, 2),
        (0, np.inf, 70, 70),
        (-3e38, 3e38, 9, 9),
    ],
)
def test_rescale_acts_only_on_large_finite_bounds(register_env, low, high, value, expected):
    env_id = register_env(space=spaces.Box(low, high, (1,)), observation=np.float32([value]))
    scaled_env = dqn.make_env(make_config(env=env_id), training=True)
    raw_env = dqn.make_env(make_config(env=env_id, rescale=False), training=True)

    assert scaled_env.reset()[0].item() == expected
    assert raw_env.reset()[0].item() == value


def test_a_network_keeps_its_scaling_when_the_declared_bounds_change(register_env):
    env_id = register_env(DeclaredBound, high=100.0)
    dqn.train(make_config(env=env_id, steps=600, train_every=1, gamma=0, lr=0.02))
    expected = dqn.evaluate(dqn.load_agent("run"))
    assert np.mean(expected) > 17  # Random play scores 10.

    assert dqn.evaluate(dqn.load_agent("run", env_kwargs={"high": 400.0})) == expected

    register_env(DeclaredBound, high=400.0)
    assert dqn.evaluate(dqn.load_agent("run")) == expected


def test_a_resumed_run_keeps_its_scaling_when_the_declared_bounds_change(register_env):
    observation = np.float32([50])
    dqn.train(make_config(env=register_env(space=spaces.Box(0, 100), observation=observation)))

    register_env(space=spaces.Box(0, 400), observation=observation)
    agent = dqn.resume("run", steps=400)

    assert agent.replay.sample(99, np.random.default_rng(0)).states.unique().tolist() == [0.5]


def test_standardize_keeps_a_nearly_constant_input_small_when_it_moves(register_env):
    agent = dqn.train(make_config(env=register_env(space=spaces.Box(0, 1e-6, (1,)))))

    inputs = get_network_inputs(agent, torch.tensor([[-1.0], [1.0], [2.0]])).flatten()

    assert inputs.abs().max() < 10
    assert inputs[0] < inputs[1] < inputs[2]


@pytest.mark.parametrize("settings", [{}, {"replay_size": 1}, {"warmup_steps": 0}])
def test_standardize_is_fitted_to_many_states_whatever_replay_holds(register_env, settings):
    agent = dqn.train(make_config(env=register_env(FinalReward), **settings))

    inputs = get_network_inputs(agent, torch.tensor([[0.0], [0.4], [0.8]]))  # the range, and mean

    assert inputs.flatten().tolist() == pytest.approx([-1, 0, 1], abs=0.15)
    assert read_column("train", "step") == list(range(5, 201, 5))
