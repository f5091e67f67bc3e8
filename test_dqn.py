"""Tests of dqn.py, in that file's order. Each expected value is found independently of the code.

The tests named test_<function>_… check that function alone. They mock whatever else of DQN it
calls, so they pass as soon as it is right, even while the other functions are blank.
"""

import csv
import inspect
import itertools
import subprocess
import sys
import textwrap
from collections import Counter, namedtuple
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from numpy.random import default_rng
from torch import nn
from torch.testing import assert_close

import dqn
from dqn import Agent, Batch, Hyperparameters, QNetwork, ReplayMemory

PONG = "PongNoFrameskip-v4"
BREAKOUT = "BreakoutNoFrameskip-v4"
PIXELS = (4, 84, 84)  # the shape of an Atari state

# ---- Helpers ----


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def make_table_agent(online, target=None, base=Agent, **settings):
    """An agent whose Q-values in one-hot state i are online[i] and target[i]."""

    class TableAgent(base):
        @staticmethod
        def network_class(config, shape, n_actions):
            return nn.Linear(shape[0], n_actions, bias=False)

    config_class = Hyperparameters if base is Agent else base.config_class
    config = config_class(device="cpu", **settings)

    agent = TableAgent(config, (len(online),), len(online[0]))
    agent.online.weight.data = torch.tensor(online).T
    agent.target.weight.data = torch.tensor(target or online).T
    return agent


def make_table_batch(n, actions=None, rewards=None, terminals=None, spans=None):
    """Transitions from each one-hot state to the next, and from the last to the first."""
    return Batch(
        states=torch.eye(n),
        actions=torch.tensor(actions or [0] * n),
        rewards=torch.tensor(rewards or [0.0] * n),
        next_states=torch.eye(n).roll(-1, dims=0),
        terminals=torch.tensor(terminals or [0] * n).float(),
        spans=torch.tensor(spans or [1] * n),
    )


def fill_replay(replay, shape=PIXELS, steps=20):
    """Adds random transitions, of which every seventh is a terminal."""
    rng = default_rng(0)
    dtype = np.uint8 if len(shape) == 3 else np.float32

    for step in range(steps):
        state = rng.integers(256, size=shape).astype(dtype)
        replay.add(state, step % 2, rng.normal(), state, step % 7 == 6, False)
    return replay


def make_agent(env, **settings):
    """An agent for this environment, with a small hidden layer and a short warm-up."""
    defaults = {"hidden": 8, "warmup_steps": 10, "replay_size": 1000}
    config = Hyperparameters(**defaults | settings)
    return Agent(config, env.observation_space.shape, int(env.action_space.n))


def run_loop(agent, env, start=0):
    return list(dqn.q_learning(agent, env, default_rng(0), start))


def make_atari_env(training=True, **settings):
    config = Hyperparameters(**settings)
    return dqn.stack_images(dqn.make_atari(config, training), config)


def make_cartpole():
    return wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"), stats_key="dqn_game")


def record_inputs(*networks):
    """Returns a list, to which every input of each network's first layer is appended."""
    inputs = []
    for network in networks:
        layer = next(x for x in network.modules() if isinstance(x, nn.Conv2d | nn.Linear))
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0].clone()))
    return inputs


def record_epsilons(agent):
    """Makes the agent always take action 0. Returns a list, to which each call's ε is appended."""
    epsilons = []

    def act(state, epsilon, rng):
        epsilons.append(epsilon)
        return 0

    agent.act = act
    return epsilons


def run_python(*arguments):
    """Returns the standard output of a new Python process, which must succeed."""
    command = [sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr
    return result.stdout


class CorridorEnv(gym.Env):
    """Three one-hot cells. Action 1 moves right, and action 0 returns to the first cell.

    Moving right from the last cell terminates the episode, with the only reward: 1.
    """

    observation_space = spaces.Box(0, 1, (3,))
    action_space = spaces.Discrete(2)
    states = np.eye(3, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return self.states[0], {}

    def step(self, action):
        terminated = self.cell == 2 and action == 1
        self.cell = min(self.cell + 1, 2) if action == 1 else 0
        return self.states[self.cell], float(terminated), terminated, False, {}


class FakeAtariEnv(gym.Env):
    """A scripted emulator. Frame t is black except for row t, so an image identifies its frames.

    `rewards` and `life_changes` are dicts by frame number.
    """

    observation_space = spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, last_frame=80, rewards=None, life_changes=None, is_truncated=False):
        self.last_frame = last_frame
        self.rewards = rewards or {}
        self.life_changes = life_changes or {}
        self.is_truncated = is_truncated

    def get_action_meanings(self):
        return ["NOOP", "FIRE"]

    def draw_screen(self):
        screen = np.zeros((84, 84, 3), np.uint8)
        screen[len(self.actions)] = 255
        return screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions = []  # one for each frame of this game
        self.lives = 5
        return self.draw_screen(), {"lives": self.lives}

    def step(self, action):
        assert len(self.actions) < self.last_frame, "step was called after the game ended"
        self.actions.append(action)
        frame = len(self.actions)

        self.lives += self.life_changes.get(frame, 0)
        reward = self.rewards.get(frame, 0)
        terminated = frame == self.last_frame and not self.is_truncated
        truncated = frame == self.last_frame and self.is_truncated
        return self.draw_screen(), reward, terminated, truncated, {"lives": self.lives}


@pytest.fixture
def mock_emulator(monkeypatch):
    """After mock_emulator(**script), every id makes a FakeAtariEnv(**script)."""

    def mock(**script):
        monkeypatch.setattr(gym, "make", lambda *_, **__: FakeAtariEnv(**script))

    return mock


def get_frame_numbers(image):
    """The frames of a FakeAtariEnv that this image shows."""
    return np.flatnonzero(image[:, 0]).tolist()


# ---- The hyperparameters ----


def test_defaults_are_the_papers():
    assert Hyperparameters() == Hyperparameters(
        steps=50_000_000,
        warmup_steps=50_000,
        epsilon_start=1.0,
        epsilon_end=0.1,
        epsilon_steps=1_000_000,
        replay_size=1_000_000,
        batch_size=32,
        train_every=4,
        target_every=10_000,
        gamma=0.99,
        lr=0.00025,
        hidden=512,
        frame_skip=4,
        noop_max=30,
        life_terminal=True,
        max_pool=True,
        eval_every=250_000,
        eval_episodes=30,
        eval_epsilon=0.05,
        eval_cap=18_000 // 4,
        loss="huber",
        optimizer="rmsprop",
        lr_steps=0,
        n_step=1,
        convs="nature",
        crop=False,
        center=False,
        standardize=False,
        layer_norm=False,
    )


# ---- The network ----


def get_weight_shapes(network):
    return [weight.shape for weight in network.parameters() if weight.ndim > 1]


def set_mean_weights(layers, biases):
    """Makes every output of each layer the mean of its inputs, plus that layer's bias."""
    for layer, bias in zip(layers, biases, strict=True):
        nn.init.constant_(layer.weight, 1 / layer.weight[0].numel())
        nn.init.constant_(layer.bias, bias)


def test_the_network_has_the_papers_layers():
    network = QNetwork(Hyperparameters(), PIXELS, 6)

    convolutions = [(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3)]
    assert get_weight_shapes(network) == [*convolutions, (512, 3136), (6, 512)]
    assert [layer.stride for layer in network.body] == [(4, 4), (2, 2), (1, 1)]
    assert [layer.padding for layer in network.body] == [(0, 0)] * 3


def test_a_q_value_can_be_negative():
    network = QNetwork(Hyperparameters(), PIXELS, 6)
    set_mean_weights([*network.body, network.dense, network.head], [0, 0, 0, 0, -3])

    white = torch.full((2, *PIXELS), 255, dtype=torch.uint8)
    assert_close(network(white), torch.full((2, 6), 1.0 - 3), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "biases, expected",
    [
        ([1, 1, 1, 1], 5.0),  # White is 1, and each of the four layers adds 1.
        ([-9, 1, 1, 1], 3.0),  # The ReLU after a bias of −9 gives 0.
        ([1, -9, 1, 1], 2.0),
        ([1, 1, -9, 1], 1.0),
        ([1, 1, 1, -9], 0.0),
    ],
)
def test_features_have_a_relu_after_every_layer(biases, expected):
    network = QNetwork(Hyperparameters(), PIXELS, 6)
    set_mean_weights([*network.body, network.dense], biases)

    white = torch.full((2, *PIXELS), 255, dtype=torch.uint8)
    assert_close(network.features(white), torch.full((2, 512), expected), atol=1e-3, rtol=0)


def test_features_with_layer_norm_ignore_the_scale_of_the_weights():
    network = QNetwork(Hyperparameters(hidden=64, layer_norm=True), (4,), 2)
    states = torch.randn(5, 4)
    expected = network.features(states)

    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= 10
            layer.bias.data *= 10

    assert_close(network.features(states), expected, atol=1e-3, rtol=0)
    assert expected.min() == 0  # The ReLU comes after the norm.


def test_white_reaches_the_first_convolution_as_one_on_every_path(mock_emulator):
    mock_emulator(last_frame=20)
    env = make_atari_env(noop_max=0)
    agent = make_agent(env, steps=12, epsilon_start=0, eval_episodes=1, eval_epsilon=0)
    inputs = record_inputs(agent.online, agent.target)

    run_loop(agent, env)
    list(dqn.play_games(agent, make_atari_env(training=False), default_rng(0)))
    agent.mean_max_q()

    assert {len(batch) for batch in inputs} == {1, 32, 500}  # acting, learning, held-out states
    assert {batch.max().item() for batch in inputs} == {1.0}


# ---- The agent ----

ONLY_STATE = np.ones(1, np.float32)  # of a table with one row


def test_the_target_network_starts_as_a_frozen_copy():
    agent = Agent(Hyperparameters(hidden=8), (4,), 2)

    assert_close(agent.target.state_dict(), agent.online.state_dict())
    assert not any(weight.requires_grad for weight in agent.target.parameters())
    assert all(weight.requires_grad for weight in agent.online.parameters())


@pytest.mark.parametrize("name, expected", [("rmsprop", dqn.RMSProp), ("adam", torch.optim.Adam)])
def test_the_optimizer_follows_the_settings(name, expected):
    optimizer = make_table_agent([[0.0]], optimizer=name, lr=0.125).optimizer

    assert isinstance(optimizer, expected)
    assert optimizer.param_groups[0]["lr"] == 0.125


def test_adam_halves_its_first_step_for_a_gradient_of_1e_minus_4():
    agent = make_table_agent([[0.0]], optimizer="adam", lr=1.0)
    agent.online.weight.grad = torch.tensor([[1e-4]])

    agent.optimizer.step()

    assert agent.online.weight.item() == pytest.approx(-0.5)  # lr · g / (|g| + eps)


@pytest.mark.parametrize(
    "epsilon, expected", [(0, [0, 1, 0]), (0.3, [0.1, 0.8, 0.1]), (1, [1 / 3, 1 / 3, 1 / 3])]
)
def test_act_is_greedy_except_with_probability_epsilon(epsilon, expected):
    agent = make_table_agent(online=[[0.0, 2.0, 1.0]], target=[[9.0, 0.0, 0.0]])
    rng = default_rng(0)

    actions = [agent.act(ONLY_STATE, epsilon, rng) for _ in range(3000)]

    frequencies = np.bincount(actions, minlength=3) / 3000
    assert frequencies == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("epsilon", [0, 1])
def test_act_returns_an_integer(epsilon):
    action = make_table_agent([[0.0, 2.0]]).act(ONLY_STATE, epsilon, default_rng(0))
    assert isinstance(action, int | np.integer)


def test_act_gives_the_network_a_batch_of_one():
    agent = make_table_agent([[0.0, 2.0]])
    inputs = record_inputs(agent.online)

    agent.act(ONLY_STATE, 0, default_rng(0))

    assert [batch.shape for batch in inputs] == [(1, 1)]


def test_act_puts_the_state_on_the_agents_device():
    def forward(states):
        devices.append(states.device)
        return torch.zeros(1, 2)

    devices = []
    agent = make_table_agent([[0.0, 2.0]])
    agent.device = torch.device("meta")  # a substitute for a GPU
    agent.online.forward = forward

    agent.act(ONLY_STATE, 0, default_rng(0))

    assert devices == [agent.device]


def test_act_samples_from_the_generator_that_it_is_given():
    agent = make_table_agent([[0.0, 2.0, 1.0]])

    def sample_actions(rng):
        return [agent.act(ONLY_STATE, 0.5, rng) for _ in range(50)]

    assert sample_actions(default_rng(0)) == sample_actions(default_rng(0))


def test_td_target_bootstraps_from_the_target_networks_next_state_unless_terminal():
    online = [[7.0, 0.0], [7.0, 0.0], [7.0, 0.0]]
    target = [[20.0, 1.0], [3.0, 10.0], [5.0, 5.0]]
    agent = make_table_agent(online, target, gamma=0.9)
    batch = make_table_batch(3, rewards=[1.0, 2.0, 3.0], terminals=[0, 1, 0])

    assert_close(agent.td_target(batch), torch.tensor([1 + 0.9 * 10, 2, 3 + 0.9 * 20]))


def test_td_target_carries_no_gradient():
    agent = make_table_agent([[1.0]])
    agent.target.requires_grad_(True)

    assert not agent.td_target(make_table_batch(1)).requires_grad


def test_td_errors_are_the_targets_minus_the_values_of_the_actions_taken():
    agent = make_table_agent(online=[[1.0, 50.0], [70.0, 2.0]], target=[[0.0, 0.0], [0.0, 0.0]])
    agent.td_target = lambda batch: torch.tensor([1.5, 5.0])

    errors = agent.td_errors(make_table_batch(2, actions=[0, 1]))

    assert errors.tolist() == [1.5 - 1, 5 - 2]
    assert errors.requires_grad


def compute_loss(errors, **settings):
    """Returns L for these TD errors, and its gradient with respect to each Q(s, a)."""
    agent = make_table_agent([[0.0]] * len(errors), **settings)
    values = agent.online.weight  # all 0, so each error equals its target
    agent.td_target = lambda batch: torch.tensor(errors)
    agent.td_errors = lambda batch: torch.tensor(errors) - values[0]

    loss = agent.loss(make_table_batch(len(errors)))
    loss.backward()
    return loss.item(), values.grad[0].tolist()


@pytest.mark.parametrize("name, expected", [("huber", 0.125 + 2.5), ("squared", 0.25 + 9)])
def test_loss_is_a_sum_over_the_batch(name, expected):
    loss, _ = compute_loss([0.5, -3.0], loss=name)
    assert loss == pytest.approx(expected)


def test_loss_clips_large_errors_without_zeroing_their_gradient():
    _, gradients = compute_loss([0.5, 5.0, -5.0])
    assert gradients == pytest.approx([-0.5, -1, 1])


def make_descending_agent(**settings):
    """Its loss is its one weight, so each update subtracts the learning rate from that weight."""
    agent = make_table_agent([[0.0]], **settings)
    agent.optimizer = torch.optim.SGD(agent.online.parameters(), agent.config.lr)
    agent.loss = lambda batch: agent.online.weight.sum()
    return agent


def test_learn_takes_one_gradient_step_and_discards_the_previous_gradient():
    agent = make_descending_agent(lr=0.25)

    losses = [agent.learn(make_table_batch(1), step) for step in (1, 2, 3)]

    assert [loss.item() for loss in losses] == [0, -0.25, -0.5]
    assert not losses[0].requires_grad


def test_learn_changes_only_the_online_network():
    agent = make_descending_agent()

    agent.learn(make_table_batch(1), 1)

    assert agent.online.weight.item() != 0
    assert agent.target.weight.item() == 0


@pytest.mark.parametrize("step, expected_lr", [(0, 0.1), (50, 0.05), (1000, 0.005)])
def test_learn_lowers_the_learning_rate_to_a_twentieth(step, expected_lr):
    agent = make_descending_agent(lr=0.1, lr_steps=100)

    agent.learn(make_table_batch(1), step)

    assert agent.online.weight.item() == pytest.approx(-expected_lr)


def test_learn_is_in_train_mode_only_for_the_loss():
    agent = make_descending_agent()
    agent.loss = lambda batch: agent.online.weight.sum() + agent.online.training

    assert not agent.online.training
    assert agent.learn(make_table_batch(1), 1) == 1
    assert not agent.online.training


def test_learn_puts_the_batch_on_the_agents_device():
    agent = make_descending_agent()
    agent.device = torch.device("meta")  # a substitute for a GPU
    agent.loss = lambda batch: agent.online.weight.sum() + batch.rewards.is_meta

    assert agent.learn(make_table_batch(1), 1) == 1


def test_sync_target_copies_the_values_and_shares_no_memory():
    agent = make_table_agent(online=[[1.0]], target=[[2.0]])

    agent.sync_target()
    agent.online.weight.data += 5

    assert agent.target.weight.item() == 1


def test_mean_max_q_averages_the_online_networks_best_values():
    agent = make_table_agent(online=[[1.0, 2.0], [6.0, 3.0]], target=[[0.0, 0.0], [0.0, 0.0]])
    assert agent.mean_max_q() is None

    agent.hold_out(torch.eye(2))
    assert agent.mean_max_q() == (2 + 6) / 2


def test_an_agent_restored_from_a_file_makes_the_same_update():
    env = CorridorEnv()
    original = make_agent(env, steps=40)
    run_loop(original, env)
    torch.save([original.state_dict(), original.replay.state_dict()], "saved.pt")

    restored = make_agent(env, steps=40)
    agent_state, replay_state = torch.load("saved.pt", weights_only=True)
    restored.load_state_dict(agent_state)
    restored.replay.load_state_dict(replay_state)

    for agent in original, restored:
        agent.learn(agent.replay.sample(32, default_rng(0)), 41)

    assert_close(restored.online.state_dict(), original.online.state_dict(), atol=0, rtol=0)
    assert_close(restored.held_out, original.held_out)


def test_two_bases_that_replace_the_same_component_are_refused():
    first = type("First", (Agent,), {"network_class": nn.Linear})
    second = type("Second", (Agent,), {"network_class": nn.Bilinear})

    with pytest.raises(AssertionError, match="network_class"):
        type("Both", (first, second), {})


# ---- The loop ----


@pytest.mark.parametrize(
    "step, expected", [(1, 1), (50_000, 1), (550_000, 0.55), (1_050_000, 0.1), (50_000_000, 0.1)]
)
def test_epsilon_at_falls_for_a_million_steps_after_the_warm_up(step, expected):
    assert dqn.epsilon_at(step, Hyperparameters()) == pytest.approx(expected)


def test_epsilon_at_is_one_in_the_warm_up_whatever_epsilon_start_is():
    config = Hyperparameters(epsilon_start=0.2)

    assert dqn.epsilon_at(50_000, config) == 1
    assert dqn.epsilon_at(550_000, config) == pytest.approx(0.15)


def test_epsilon_at_accepts_zero_epsilon_steps():
    assert dqn.epsilon_at(50_001, Hyperparameters(epsilon_steps=0)) == pytest.approx(0.1)


@pytest.mark.parametrize("start", [0, 4])
def test_the_loop_acts_with_the_scheduled_epsilon_and_reports_it(start):
    env = CorridorEnv()
    agent = make_agent(env, steps=7, warmup_steps=2, epsilon_steps=4, epsilon_end=0.2)
    epsilons = record_epsilons(agent)

    steps = run_loop(agent, env, start)

    assert [step.number for step in steps] == [1, 2, 3, 4, 5, 6, 7][start:]
    assert epsilons == pytest.approx([1, 1, 0.8, 0.6, 0.4, 0.2, 0.2][start:])
    assert [step.epsilon for step in steps] == epsilons


def test_the_learning_rate_continues_its_schedule_from_start():
    env = CorridorEnv()
    agent = make_agent(env, steps=80, lr=0.1, lr_steps=100)

    run_loop(agent, env, start=76)

    assert agent.optimizer.param_groups[0]["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize("start", [0, 3])
def test_updates_and_target_copies_have_independent_periods(start):
    env = CorridorEnv()
    agent = make_agent(env, steps=120, warmup_steps=20, train_every=4, target_every=7)

    copy_steps = []
    agent.sync_target = lambda: copy_steps.append(start + agent.replay.count)
    update_steps = [step.number for step in run_loop(agent, env, start) if step.loss is not None]

    assert update_steps == list(range(24, 121, 4))  # 25 updates in 100 steps
    assert copy_steps == list(range(7, 121, 7))


def test_an_update_has_batch_size_transitions():
    env = CorridorEnv()
    agent = make_agent(env, steps=20, batch_size=5)

    batch_sizes = []
    agent.learn = lambda batch, step: batch_sizes.append(len(batch.states))
    run_loop(agent, env)

    assert batch_sizes == [5, 5, 5]


def test_the_held_out_states_are_sampled_once_as_the_warm_up_ends():
    env = CorridorEnv()
    agent = make_agent(env, steps=20, warmup_steps=10)

    held_out = [agent.held_out for _ in dqn.q_learning(agent, env, default_rng(0))]

    assert held_out[9] is None
    assert held_out[10].shape == (500, 3)
    assert held_out[-1] is held_out[10]


@pytest.mark.parametrize("is_truncated, expected", [(True, 1 + 0.9 * 10), (False, 1)])
def test_a_time_limit_is_not_a_terminal(mock_emulator, is_truncated, expected):
    mock_emulator(last_frame=4, rewards={4: 1}, is_truncated=is_truncated)
    env = make_atari_env(noop_max=0)
    agent = make_agent(env, steps=2, gamma=0.9)
    agent.target.forward = lambda states: torch.full((len(states), 2), 10.0)

    run_loop(agent, env)

    targets = agent.td_target(agent.replay.sample(8, default_rng(0)))
    assert targets.tolist() == pytest.approx([expected] * 8)


def test_any_true_value_of_terminated_is_stored_as_one():
    env = CorridorEnv()
    env.step = lambda action: (env.states[0], 0.0, -1, False, {})
    agent = make_agent(env, steps=3)

    run_loop(agent, env)

    assert agent.replay.sample(8, default_rng(0)).terminals.tolist() == [1] * 8


def test_the_seeds_determine_the_weights():
    def train_weights(seed):
        torch.manual_seed(0)
        env = make_cartpole()
        agent = make_agent(env, steps=60)
        list(dqn.q_learning(agent, env, default_rng(seed)))
        return agent.online.head.weight

    assert torch.equal(train_weights(0), train_weights(0))
    assert not torch.equal(train_weights(0), train_weights(1))


ADAM_SETTINGS = {"optimizer": "adam", "loss": "squared", "layer_norm": True, "standardize": True}


@pytest.mark.parametrize("time_limit", [4, 1000])
def test_the_corridors_known_q_values_are_learned(time_limit):
    env = wrappers.TimeLimit(CorridorEnv(), time_limit)
    agent = make_agent(
        env,
        **ADAM_SETTINGS,
        steps=3000,
        warmup_steps=1000,
        replay_size=100,  # smaller than the warm-up
        epsilon_end=1,
        train_every=2,
        target_every=50,
        gamma=0.9,
        hidden=32,
        lr=0.02,
        lr_steps=3000,
    )

    run_loop(agent, env)

    expected = torch.tensor([[0.729, 0.81], [0.729, 0.9], [0.729, 1.0]])
    assert_close(agent.online(torch.eye(3)), expected, atol=0.02, rtol=0)


def test_a_pixel_task_is_learned_with_the_papers_network_and_optimizer():
    """An image shows a side, the next is blank, and then the action for that side earns 1."""
    agent = Agent(Hyperparameters(replay_size=200, gamma=0.5), PIXELS, 2)
    rng = default_rng(0)

    cues = np.zeros((2, *PIXELS), np.uint8)
    cues[0, -1, :, :42] = 255
    cues[1, -1, :, 42:] = 255
    blanks = np.roll(cues, -1, axis=1)  # The cue is now the second newest image.

    for side, first_action, second_action in rng.integers(2, size=(100, 3)):
        reward = float(second_action == side)
        agent.replay.add(cues[side], first_action, 0.0, blanks[side], False, False)
        agent.replay.add(blanks[side], second_action, reward, blanks[side], True, False)

    for step in range(1, 301):
        agent.learn(agent.replay.sample(32, rng), step)
        if step % 50 == 0:
            agent.sync_target()

    assert_close(agent.online(torch.from_numpy(blanks)), torch.eye(2), atol=0.15, rtol=0)
    assert_close(agent.online(torch.from_numpy(cues)), torch.full((2, 2), 0.5), atol=0.15, rtol=0)


def test_cartpole_is_learned():
    env = make_cartpole()
    agent = make_agent(
        env,
        **ADAM_SETTINGS,
        steps=30_000,
        warmup_steps=1000,
        replay_size=30_000,
        epsilon_steps=6000,
        batch_size=128,
        target_every=250,
        hidden=128,
        lr=0.002,
        eval_episodes=10,
        eval_epsilon=0,
    )

    scores = (
        np.mean(list(dqn.play_games(agent, make_cartpole(), default_rng(0))))
        for step in dqn.q_learning(agent, env, default_rng(0))
        if step.number % 2000 == 0
    )

    # Training stops at the first such score. Random play scores 22.
    assert any(score > 150 for score in scores)


def test_part_1_alone_trains_pong_with_the_five_lines_in_the_loops_docstring():
    source = Path(dqn.__file__).read_text(encoding="utf-8")
    Path("part_1.py").write_text(source[: source.index("\n# Part 2")], encoding="utf-8")

    example = inspect.getdoc(dqn.q_learning).split("\n\n")[-1]
    lines = textwrap.dedent(example).splitlines()
    assert len(lines) == 5

    program = [
        "import sys",
        "sys.modules['cv2'] = None",  # Importing OpenCV now fails.
        "from part_1 import *",
        lines[0],
        "config.steps, config.warmup_steps = 1300, 1280",
        *lines[1:],
        "assert not torch.equal(agent.online.head.bias, agent.target.head.bias)",
    ]
    _, score = run_python("-c", "\n".join(program)).split()[:2]
    assert -21 <= float(score) <= -15


# ---- Replay ----

Transition = namedtuple("Transition", "state action reward next_state terminal span")


def get_naive_transitions(episodes, n_step):
    """What replay should hold, at γ = 0.5, from lists of (s, a, r, s', terminated)."""
    for episode in episodes:
        for t, (state, action, *_) in enumerate(episode):
            steps = episode[t : t + n_step]
            reward = sum(0.5**offset * step[2] for offset, step in enumerate(steps))

            *_, next_state, terminated = steps[-1]
            if terminated:
                next_state = (0,) * len(next_state)
            yield Transition(state, action, reward, next_state, float(terminated), len(steps))


def play_numbered_episodes(replay_class, size, n_step, shape):
    """Plays episodes of 1 to 6 steps, with every kind of ending. Each image is one unique number.

    After each step it yields the replay, and a list of all the transitions so far.
    """
    config = Hyperparameters(replay_size=size, n_step=n_step, gamma=0.5)
    replay = replay_class(config, shape)
    rng = default_rng(size)
    images = itertools.count(1)
    episodes = []

    def to_array(state):
        return np.array(state, np.uint8 if len(shape) == 3 else np.float32).reshape(shape)

    for _ in range(35):
        episodes.append([])
        state = (0,) * (shape[0] - 1) + (next(images),)
        length = rng.integers(1, 7)
        ending = rng.choice(["terminated", "truncated", "both", "resumed"])

        for step in range(1, length + 1):
            next_state = (*state[1:], next(images))
            action = int(rng.integers(5))
            reward = int(rng.integers(9))
            terminated = step == length and ending in ("terminated", "both")
            truncated = step == length and ending in ("truncated", "both")

            replay.add(to_array(state), action, reward, to_array(next_state), terminated, truncated)
            episodes[-1].append((state, action, reward, next_state, terminated))
            yield replay, list(get_naive_transitions(episodes, n_step))
            state = next_state

        if ending == "resumed":
            saved = replay.state_dict()
            replay = replay_class(config, shape)
            replay.load_state_dict(saved)


def batch_to_tuples(batch):
    rows = zip(
        map(tuple, batch.states.flatten(1).tolist()),
        batch.actions.tolist(),
        batch.rewards.tolist(),
        map(tuple, batch.next_states.flatten(1).tolist()),
        batch.terminals.tolist(),
        batch.spans.expand(len(batch.states)).tolist(),  # The default is a single 1.
        strict=True,
    )
    return [Transition(*row) for row in rows]


@pytest.mark.parametrize("added_count, expected", [(4, range(4)), (25, range(15, 25))])
def test_choose_samples_uniformly_from_the_stored_transitions(added_count, expected):
    replay = ReplayMemory(Hyperparameters(replay_size=10), (1,))
    fill_replay(replay, (1,), added_count)

    counts = Counter(replay.choose(20_000, default_rng(0)).tolist())

    assert sorted(counts) == list(expected)
    for count in counts.values():
        assert count == pytest.approx(20_000 / len(expected), rel=0.1)


def test_choose_samples_from_the_generator_that_it_is_given():
    replay = fill_replay(ReplayMemory(Hyperparameters(replay_size=10), (1,)), (1,))
    assert np.array_equal(replay.choose(50, default_rng(0)), replay.choose(50, default_rng(0)))


@pytest.mark.parametrize("shape", [(4, 1, 1), (1,)])
def test_states_are_those_that_the_actor_saw(shape):
    for replay, transitions in play_numbered_episodes(ReplayMemory, 17, 1, shape):
        indices = np.arange(len(transitions))[-17:]
        expected = np.reshape([transitions[t].state for t in indices], (-1, *shape))

        states = replay.states(indices)

        assert np.array_equal(states, expected)
        assert states.dtype == (np.uint8 if len(shape) == 3 else np.float32)


def test_states_accepts_the_index_of_a_future_transition():
    replay = fill_replay(ReplayMemory(Hyperparameters(replay_size=10), PIXELS), steps=13)
    assert replay.states(np.array([13])).shape == (1, *PIXELS)


def test_sample_returns_the_chosen_transitions():
    """Each image is one number. A state of 99s belongs to a transition that has not arrived."""

    class MockedReplay(ReplayMemory):
        def choose(self, n, rng):
            return np.arange(self.count)[-n:]

        def states(self, indices):
            states = [transitions[t].state if t < self.count else [99] * 4 for t in indices]
            return np.array(states, np.uint8).reshape(-1, 4, 1, 1)

    for replay, transitions in play_numbered_episodes(MockedReplay, 17, 1, (4, 1, 1)):
        expected = transitions[-17:]

        batch = replay.sample(len(expected), default_rng(0))

        assert batch_to_tuples(batch) == expected
        assert batch.states.shape == batch.next_states.shape == (len(expected), 4, 1, 1)
        assert batch.states.dtype == batch.next_states.dtype == torch.uint8
        assert batch.rewards.dtype == batch.terminals.dtype == torch.float32
        assert batch.actions.dtype == torch.int64


@pytest.mark.parametrize("size", [1, 2, 17])
@pytest.mark.parametrize("shape", [(4, 1, 1), (1,)])
def test_replay_samples_exactly_what_a_naive_list_holds(size, shape):
    rng = default_rng(0)
    for replay, transitions in play_numbered_episodes(ReplayMemory, size, 1, shape):
        assert set(batch_to_tuples(replay.sample(400, rng))) == set(transitions[-size:])


def test_a_million_transitions_take_7_1_gigabytes():
    replay = fill_replay(ReplayMemory(Hyperparameters(replay_size=1000), PIXELS), steps=2100)

    torch.save(replay.state_dict(), "replay.pt")

    assert 1000 * Path("replay.pt").stat().st_size == pytest.approx(7.1e9, rel=0.01)


def test_a_final_state_is_evicted_with_its_transition():
    replay = ReplayMemory(Hyperparameters(replay_size=3), (1,))
    for _ in range(10):
        replay.add(ONLY_STATE, 0, 0.0, ONLY_STATE, terminated=False, truncated=True)

    assert sorted(replay.final_states) == [7, 8, 9]


def test_loading_a_replay_ends_the_episode_in_progress():
    state = np.ones((4, 1, 1), np.uint8)
    replay = ReplayMemory(Hyperparameters(replay_size=3), state.shape)
    replay.add(state, 0, 0.0, state, False, False)

    replay.load_state_dict(replay.state_dict())
    replay.add(state, 0, 0.0, state, False, False)

    assert replay.states(np.array([1])).flatten().tolist() == [0, 0, 0, 1]


def test_replay_rebuilds_the_states_and_actions_of_breakout():
    def act(state, epsilon, rng):
        states.append(state)
        return len(states) % 4

    states = []
    env = make_atari_env(env=BREAKOUT)
    agent = make_agent(env, steps=300, warmup_steps=300)
    agent.act = act
    run_loop(agent, env)

    agent.replay.choose = lambda n, rng: np.arange(n)
    batch = agent.replay.sample(300, default_rng(0))

    assert batch.terminals.any()
    assert np.array_equal(batch.states, states)
    assert batch.actions.tolist() == [1, 2, 3, 0] * 75


# ---- Atari ----


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    "env_id, options, sticky_probability",
    [
        (PONG, {}, 0),
        ("Pong-v4", {}, 0),
        ("Pong-v0", {}, 0.25),
        ("ALE/Pong-v5", {}, 0.25),
        ("ALE/Pong-v5", {"repeat_action_probability": 0.0}, 0),
    ],
)
def test_every_id_has_four_frames_a_step_and_its_stickiness(env_id, options, sticky_probability):
    env = dqn.make_atari(Hyperparameters(env=env_id, noop_max=0), training=True, **options)
    env.reset(seed=0)
    for _ in range(100):
        env.step(0)

    ale = env.unwrapped.ale
    assert ale.getEpisodeFrameNumber() == 400
    assert ale.getFloat("repeat_action_probability") == sticky_probability
    assert ale.getInt("max_num_frames_per_episode") == 108_000
    assert env.action_space.n == 6


@pytest.mark.parametrize("frame_skip", [1, 4, 5])
@pytest.mark.parametrize("training", [False, True])
def test_eval_cap_counts_steps_and_truncates_only_in_evaluation(
    mock_emulator, frame_skip, training
):
    mock_emulator()
    env = make_atari_env(training, frame_skip=frame_skip, eval_cap=3)
    env.reset(seed=0)

    _, _, terminated, truncated, _ = zip(*(env.step(0) for _ in range(3)), strict=True)

    assert terminated == (False, False, False)
    assert truncated == (False, False, not training)


@pytest.mark.parametrize("training, expected", [(True, [1, -1, 0.5]), (False, [20, -7, 0.5])])
def test_rewards_are_summed_and_then_clipped_only_in_training(mock_emulator, training, expected):
    mock_emulator(rewards={1: 25, 4: -5, 6: -7, 9: 0.5})
    env = make_atari_env(training, noop_max=0)
    env.reset()

    assert [env.step(0)[1] for _ in range(3)] == expected


def test_the_score_is_raw_and_of_the_whole_game_while_replay_is_clipped(mock_emulator):
    mock_emulator(last_frame=12, life_changes={4: -1}, rewards={2: 20, 5: 25, 7: 25})
    env = make_atari_env(noop_max=0)
    agent = make_agent(env, steps=3)

    steps = run_loop(agent, env)

    assert [step.score for step in steps] == [None, None, 70]
    assert steps[-1].info["dqn_game"]["l"] == 3
    assert agent.replay.ring["reward"][:3].tolist() == [1, 1, 0]
    assert agent.replay.ring["terminal"][:3].tolist() == [1, 0, 1]


def test_an_action_is_repeated_on_every_frame_of_its_step(mock_emulator):
    mock_emulator()
    env = make_atari_env(noop_max=0)
    env.reset()

    env.step(1)
    env.step(0)

    assert env.unwrapped.actions == [1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("last_frame, expected", [(5, [5]), (6, [5, 6]), (7, [6, 7]), (8, [7, 8])])
def test_a_game_that_ends_within_a_step_shows_no_earlier_step(mock_emulator, last_frame, expected):
    mock_emulator(last_frame=last_frame)
    env = make_atari_env(noop_max=0)
    env.reset()
    env.step(0)

    state, _, terminated, _, _ = env.step(0)

    assert terminated
    assert get_frame_numbers(state[-1]) == expected


@pytest.mark.parametrize("training", [True, False])
def test_a_game_starts_with_1_to_30_noops(mock_emulator, training):
    mock_emulator()
    env = make_atari_env(training)

    starts = set()
    for seed in range(300):
        env.reset(seed=seed)
        starts.add(tuple(env.unwrapped.actions))

    assert starts == {(0,) * noop_count for noop_count in range(1, 31)}


def test_a_game_without_a_noop_action_starts_with_no_action():
    env = make_atari_env(env="ALE/Backgammon-v5")
    env.reset(seed=0)
    assert env.unwrapped.ale.getEpisodeFrameNumber() <= 2  # the frames of its own reset


@pytest.mark.parametrize(
    "script",
    [
        {"last_frame": 3},
        {"last_frame": 37, "life_changes": {33: -1, 36: -1}},
        {"last_frame": 37, "life_changes": {37: -1}, "is_truncated": True},
    ],
)
def test_training_continues_if_a_game_ends_in_the_noops_or_near_a_lost_life(mock_emulator, script):
    mock_emulator(**script)
    env = make_atari_env()

    steps = run_loop(make_agent(env, steps=60, warmup_steps=60), env)

    assert sum(step.score is not None for step in steps) >= 6


@pytest.mark.parametrize(
    "settings, expected",
    [({}, [4, 3, 2, 1, 0]), ({"training": False}, [0]), ({"life_terminal": False}, [0])],
)
def test_breakouts_lost_lives_are_terminals_in_training_within_one_game(settings, expected):
    env = make_atari_env(env=BREAKOUT, **settings)
    ale = env.unwrapped.ale
    _, info = env.reset(seed=0)

    lives_at_terminals = []
    while "dqn_game" not in info:
        state, _, terminated, _, info = env.step(1)  # FIRE
        if terminated:
            lives_at_terminals.append(ale.lives())

        if terminated and ale.lives():
            frame_number = ale.getEpisodeFrameNumber()
            first_state, _ = env.reset()
            assert ale.getEpisodeFrameNumber() == frame_number  # no new game and no no-ops
            assert not first_state[:3].any()
            assert np.array_equal(first_state[3], state[3])

    assert lives_at_terminals == expected


def test_an_extra_life_is_not_a_terminal_but_losing_it_is(mock_emulator):
    mock_emulator(life_changes={2: +1, 10: -1})
    env = make_atari_env(noop_max=0)
    env.reset()

    assert [env.step(0)[2] for _ in range(3)] == [False, False, True]


def test_a_seed_starts_a_new_game_even_after_a_lost_life(mock_emulator):
    mock_emulator(life_changes={2: -1})
    env = make_atari_env(noop_max=0)
    env.reset()
    env.step(0)

    env.reset(seed=0)

    assert env.unwrapped.actions == []


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, [[], [0], [3, 4], [7, 8]]),
        ({"max_pool": False}, [[], [0], [4], [8]]),
        ({"frame_skip": 1}, [[], [0], [1], [2]]),
    ],
)
def test_a_state_is_the_last_four_images_padded_with_zeros(mock_emulator, settings, expected):
    mock_emulator()
    env = make_atari_env(noop_max=0, **settings)
    env.reset()
    env.step(0)

    state, *_ = env.step(0)

    assert [get_frame_numbers(image) for image in state] == expected


@pytest.mark.parametrize("game, crop", [("Pong", False), ("Pong", True), ("Adventure", False)])
def test_a_real_image_comes_from_the_last_two_screens(game, crop):
    env_id = f"{game}NoFrameskip-v4"  # Adventure has 250 rows, not 210.
    env = make_atari_env(env=env_id, noop_max=0, crop=crop)
    raw_env = gym.make(env_id)
    env.reset(seed=0)
    raw_env.reset(seed=0)

    for _ in range(25):
        state, *_ = env.step(2)
        screens = [raw_env.step(2)[0] for _ in range(4)]

    assert np.array_equal(state[-1], dqn.preprocess(screens[2], screens[3], crop))


@pytest.fixture
def mock_box_average(monkeypatch):
    """A substitute that is right only where `old` is twice `new`: it averages pairs of pixels."""
    monkeypatch.setattr(
        dqn, "box_average", lambda old, new: torch.eye(new).repeat_interleave(2, dim=1) / 2
    )


@pytest.mark.usefixtures("mock_box_average")
@pytest.mark.parametrize(
    "earlier_color, later_color, expected",
    [
        ((255, 255, 255), (0, 0, 0), 255),
        ((0, 0, 0), (200, 0, 0), 60),  # 59.8
        ((0, 200, 0), (0, 200, 0), 117),  # 117.4
        ((0, 0, 200), (0, 0, 100), 23),  # 22.8
        ((200, 0, 0), (0, 200, 0), 177),  # 59.8 + 117.4: the maximum is taken for each colour.
    ],
)
def test_preprocess_rounds_the_luminance_of_the_maximum(earlier_color, later_color, expected):
    earlier = np.full((168, 168, 3), earlier_color, np.uint8)
    later = np.full((168, 168, 3), later_color, np.uint8)

    image = dqn.preprocess(earlier, later)

    assert image.dtype == np.uint8
    assert image.shape == (84, 84)
    assert np.unique(image).tolist() == [expected]


@pytest.mark.usefixtures("mock_box_average")
@pytest.mark.parametrize("height, crop, expected_row", [(168, False, 25), (220, True, 25 - 18)])
def test_preprocess_resizes_and_crops(height, crop, expected_row):
    screen = np.zeros((height, 168, 3), np.uint8)
    screen[50, 6] = 200  # one of the four pixels in its box

    expected = np.zeros((84, 84))
    expected[expected_row, 3] = 50
    assert np.array_equal(dqn.preprocess(screen, screen, crop), expected)


@pytest.mark.usefixtures("mock_box_average")
def test_preprocess_rounds_only_after_resizing():
    screen = np.zeros((168, 168, 3), np.uint8)
    screen[::2] = 0, 0, 12  # a luminance of 1.368 on alternate rows, so a mean of 0.684

    assert np.unique(dqn.preprocess(screen, screen)).tolist() == [1]


def test_resize_image_divides_a_pixel_among_the_boxes_that_it_overlaps():
    grey = np.zeros((210, 160), np.float32)
    grey[2, 1] = 1000

    # Row 2 is 0.2 of each of the first two boxes. Column 1 is 0.475 of one and 0.05 of the next.
    expected = np.zeros((84, 84))
    expected[:2, :2] = [[95, 10], [95, 10]]
    assert dqn.resize_image(grey) == pytest.approx(expected, abs=0.01)


def test_a_crop_keeps_all_of_pongs_court_and_none_of_its_score():
    grey = np.zeros((210, 160), np.float32)
    grey[:34] = 255  # the score and the top wall
    grey[195:] = 255  # the bottom wall, after its first row
    assert not dqn.resize_image(grey, crop=True).any()

    for row in 34, 193:  # the first and last rows of the court
        grey = np.zeros((210, 160), np.float32)
        grey[row] = 255
        assert dqn.resize_image(grey, crop=True).any()


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (5, 2, [[0.4, 0.4, 0.2, 0, 0], [0, 0, 0.2, 0.4, 0.4]]),
        (4, 3, [[0.75, 0.25, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0.25, 0.75]]),
        (2, 3, [[1, 0], [0.5, 0.5], [0, 1]]),
    ],
)
def test_box_average_weights_a_pixel_by_its_fraction_of_the_box(old, new, expected):
    assert_close(dqn.box_average(old, new), torch.tensor(expected))


@pytest.mark.parametrize("old, new", [(210, 84), (250, 84), (210, 110), (160, 84), (64, 84)])
def test_box_average_uses_every_pixel_equally_and_in_order(old, new):
    weights = dqn.box_average(old, new)

    assert_close(weights.sum(dim=1), torch.ones(new), atol=1e-4, rtol=0)
    assert_close(weights.sum(dim=0), torch.full((old,), new / old), atol=1e-4, rtol=0)

    _, old_pixels = torch.where(weights.abs() > 1e-4)  # box by box
    assert old_pixels.tolist() == sorted(old_pixels.tolist())


# ---- The optimiser ----


def test_rmsprop_takes_deepminds_steps():
    weight = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64, requires_grad=True)
    optimizer = dqn.RMSProp([weight], lr=0.1)

    # The first weight's first step is 0.1 · 0.5 / √(0.0125 − 0.000625 + 0.01) = 0.338.
    steps = [  # the gradient, and the weights after it
        ([0.5, -3, 0], [0.661938298109, -1.546442632389, 0.5]),
        ([0.001, 2, 0], [0.661253247842, -1.797287965118, 0.5]),
        ([-1, 40, 0.1], [1.037792032386, -2.253824512442, 0.402293606251]),
    ]
    for gradient, expected in steps:
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        assert weight.tolist() == pytest.approx(expected, abs=1e-11)


def test_rmsprop_treats_each_weight_and_each_group_separately():
    unused, first, second, third = (torch.zeros(1, requires_grad=True) for _ in range(4))
    groups = [{"params": [unused, first, second]}, {"params": [third], "lr": 1.0}]
    optimizer = dqn.RMSProp(groups, lr=0.1)

    for weight in first, second, third:
        weight.grad = torch.tensor([0.5])
    optimizer.step()

    weights = torch.cat([unused, first, second, third])
    assert weights.tolist() == pytest.approx([0, -0.33806, -0.33806, -3.3806], rel=1e-4)


# ---- Evaluation ----


def test_evaluation_yields_the_raw_score_of_each_whole_game(mock_emulator):
    mock_emulator(last_frame=12, life_changes={4: -1}, rewards={2: 20, 7: 50})
    env = make_atari_env(training=False, noop_max=0)
    agent = make_agent(env, eval_episodes=3)

    assert list(dqn.play_games(agent, env, default_rng(0))) == [70, 70, 70]


def test_evaluation_stops_an_agent_that_never_presses_fire_after_4500_steps():
    env = make_atari_env(training=False, env=BREAKOUT)
    agent = make_agent(env, eval_episodes=1)
    epsilons = record_epsilons(agent)

    assert list(dqn.play_games(agent, env, default_rng(0))) == [0]
    assert epsilons == [0.05] * 4500


def test_evaluation_plays_different_games_that_the_generator_determines():
    env = make_cartpole()
    agent = make_agent(env, eval_episodes=10)
    agent.act = lambda state, epsilon, rng: int(state[2] > 0)  # The score depends on the start.

    def get_scores(seed):
        return list(dqn.play_games(agent, env, default_rng(seed)))

    assert get_scores(0) == get_scores(0)
    assert get_scores(0) != get_scores(1)
    assert len(set(get_scores(0))) > 1


# ---- Options that are not in the paper ----


def test_the_network_of_2013_has_two_convolutions():
    network = QNetwork(Hyperparameters(convs="nips", hidden=256), PIXELS, 6)
    assert get_weight_shapes(network) == [(16, 4, 8, 8), (32, 16, 4, 4), (256, 2592), (6, 256)]


@pytest.mark.parametrize("shape, setting", [(PIXELS, "center"), ((3,), "standardize")])
def test_inputs_are_centered_in_both_networks_before_any_target_copy(shape, setting):
    agent = Agent(Hyperparameters(**{setting: True}), shape, 2)
    states = torch.stack([torch.full(shape, 36.0), torch.full(shape, 164.0)])
    agent.hold_out(states)

    inputs = record_inputs(agent.online, agent.target)
    agent.online(states)
    agent.target(states)

    assert [batch.unique().tolist() for batch in inputs] == [[-1, 1], [-1, 1]]


def test_the_mean_image_excludes_the_zero_padding():
    agent = Agent(Hyperparameters(center=True), PIXELS, 2)
    first_state = torch.zeros(1, *PIXELS, dtype=torch.uint8)
    first_state[:, -1] = 100
    agent.hold_out(first_state)

    assert not agent.online.scale(torch.full_like(first_state, 100)).any()


def scale_inputs(warmup_inputs, inputs, **settings):
    """What the first layer receives for these inputs, with standardize fitted to the warm-up's."""
    agent = Agent(Hyperparameters(hidden=8, standardize=True, **settings), (1,), 2)
    agent.hold_out(torch.tensor(warmup_inputs)[:, None])
    return agent.online.scale(torch.tensor(inputs)[:, None]).flatten().tolist()


def test_an_input_that_was_constant_in_the_warm_up_stays_finite():
    assert scale_inputs([5.0, 5.0], [5.0, 6.0]) == [0, 2]


def test_soft_clip_keeps_an_input_that_barely_varied_of_order_one_and_preserves_order():
    scaled = scale_inputs([-1e-5, 1e-5], [-10.0, -1.0, -1e-4, 0.0, 1e-4, 1.0, 10.0])

    assert max(map(abs, scaled)) < 10
    assert all(smaller < larger for smaller, larger in itertools.pairwise(scaled))


def test_soft_clip_changes_only_inputs_beyond_three_spreads():
    assert scale_inputs([-1.0, 1.0], [-3.0, 0.5, 3.0]) == [-3, 0.5, 3]
    assert scale_inputs([-1.0, 1.0], [1000.0], soft_clip=False) == [1000]


# ---- Not in the assignment ----
# extras/assignment.py cuts the file at the line above. A student's answers may copy values to the
# CPU, keep a float64 or be one-step, and the last test needs Part 2.


@pytest.mark.parametrize("shape", [PIXELS, (4,)])
def test_an_update_mixes_no_devices_and_copies_nothing_to_the_cpu(shape):
    config = Hyperparameters(device="meta", center=True, replay_size=20)  # meta has no values.
    agent = Agent(config, shape, 2)
    batch = fill_replay(agent.replay, shape).sample(8, default_rng(0))

    agent.hold_out(batch.states)
    loss = agent.learn(batch, 1)

    assert loss.is_meta
    assert loss.dtype == torch.float32


def test_replay_converts_float64_to_float32():
    replay = ReplayMemory(Hyperparameters(replay_size=10), (2,))
    replay.add(np.zeros(2, np.float64), 0, np.float64(1), np.ones(2, np.float64), False, False)

    batch = replay.sample(1, default_rng(0))

    assert batch.states.dtype == batch.next_states.dtype == batch.rewards.dtype == torch.float32


def test_an_n_step_target_is_discounted_once_for_each_step_of_its_span():
    agent = make_table_agent([[10.0], [10.0]], gamma=0.5)
    assert agent.td_target(make_table_batch(2, spans=[1, 3])).tolist() == [5, 1.25]


@pytest.mark.parametrize("size", [1, 2, 17])
@pytest.mark.parametrize("shape", [(4, 1, 1), (1,)])
def test_n_step_replay_samples_exactly_what_a_naive_list_holds(size, shape):
    rng = default_rng(0)
    for replay, transitions in play_numbered_episodes(ReplayMemory, size, 3, shape):
        batch = replay.sample(400, rng)

        assert set(batch_to_tuples(batch)) == set(transitions[-size:])
        assert batch_to_tuples(batch) == [transitions[t] for t in batch.indices.tolist()]


# ---- One whole run ----


def read_log(name):
    with open(f"run/{name}.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_command_line_trains_resumes_and_evaluates_pong():
    flags = (
        f"--env {PONG} --out run --device cpu --steps 1300 --warmup-steps 1000 --train-every 50"
        " --epsilon-steps 10000 --lr-steps 5200 --eval-episodes 1 --eval-cap 50"
    )
    run_python(dqn.__file__, *flags.split())

    games = read_log("train")
    assert -21 <= float(games[0]["score"]) <= -15
    assert int(games[0]["frames"]) == 4 * int(games[0]["length"])
    first_weights = torch.load("run/checkpoint.pt")["online"]["head.weight"]

    # A new process continues the logs, replay and both schedules.
    run_python(dqn.__file__, "--resume", "run", "--steps", "2600")

    assert read_log("train")[: len(games)] == games
    assert [row["step"] for row in read_log("eval")] == ["1300", "2600"]

    last_game = read_log("train")[-1]
    step = int(last_game["step"])
    assert step > 1300
    assert float(last_game["epsilon"]) == pytest.approx(1 - 0.9 * (step - 1000) / 10_000)

    checkpoint = torch.load("run/checkpoint.pt")
    assert checkpoint["replay"]["count"] == 2600
    assert checkpoint["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.00025 / 2)
    assert not torch.equal(checkpoint["online"]["head.weight"], first_weights)

    # Neither player scores within ten steps.
    flags = "--evaluate run --eval-episodes 2 --eval-cap 10"
    output = run_python(dqn.__file__, *flags.split())
    assert output.startswith("mean_score 0.00")
    assert output.endswith("games 2\n")
