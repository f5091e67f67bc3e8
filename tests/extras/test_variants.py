"""Each worked variant against a hand calculation, and through a resume."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from compressed_replay import Compressed, CompressedMemory
from double_dqn import DoubleDQN
from dueling import Dueling
from helpers import PONG, make_config, parameters_equal, read_log
from noisy import Noisy, NoisyLinear
from numpy.random import default_rng
from prioritized_replay import Prioritized, PrioritizedMemory
from quantile import Quantile
from soft_updates import SoftUpdates

import dqn
from test_dqn import (
    batch_to_tuples,
    fill_replay,
    make_table_agent,
    make_table_batch,
    play_numbered_episodes,
)


def set_outputs(layer, values):
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(values)


def test_dueling_adds_the_value_to_advantages_less_their_mean():
    network = Dueling(dqn.Hyperparameters(device="cpu"), (1,), 3).online
    set_outputs(network.value, [10.0])
    set_outputs(network.head, [1.0, 2.0, 6.0])
    assert network(torch.ones(2, 1)).tolist() == [[8, 9, 13]] * 2


def test_a_noisy_layer_adds_factorised_noise_only_in_train_mode(monkeypatch):
    layer, x = NoisyLinear(4, 1, sigma=1.0), torch.tensor([[1.0, 2.0, 0.0, 0.0]])  # each σ is 0.5
    set_outputs(layer, [7.0])
    samples = {4: [4.0, -9.0, 1.0, 1.0], 1: [25.0]}
    monkeypatch.setattr(torch, "randn", lambda size, device: torch.tensor(samples[size]))
    assert layer(x).item() == 7 + 0.5 * 5 * (2 * 1 - 3 * 2) + 0.5 * 5
    assert layer.eval()(x).item() == 7


def test_the_noisy_agent_explores_without_epsilon_even_after_an_update():
    config = Noisy.config_class(env="CartPole-v1", device="cpu", sigma=5)
    agent = Noisy(config, (2,), 2)
    agent.learn(make_table_batch(2), 1)
    assert dqn.epsilon_at(config.warmup_steps + 1, config) == 0
    assert {agent.act(np.ones(2, np.float32), 0, default_rng(0)) for _ in range(100)} == {0, 1}


def test_quantile_regression_weighs_each_error_by_its_side():
    agent = Quantile(Quantile.config_class(device="cpu", quantiles=2, gamma=0.5), (1,), 2)
    set_outputs(agent.online.head, [1.5, 3.0, 9.0, 9.0])
    set_outputs(agent.target.head, [-9.0, 9.0, 0.0, 6.0])  # The second action has the higher mean.
    batch = make_table_batch(1, rewards=[1.0])
    assert agent.td_target(batch).tolist() == [[1, 4]]
    assert agent.td_target(make_table_batch(1, rewards=[1.0], terminals=[1])).tolist() == [[1, 1]]

    lower = (0.75 * 0.125 + 0.25 * 2) / 2  # τ = 0.25; errors −0.5 and 2.5
    upper = (0.25 * 1.5 + 0.75 * 0.5) / 2  # τ = 0.75; errors −2 and 1
    assert agent.loss(batch).item() == lower + upper


def test_a_soft_update_moves_the_target_a_fraction_of_the_distance():
    agent = make_table_agent([[10.0]], [[2.0]], SoftUpdates, tau=0.25)
    agent.sync_target()
    assert agent.target.weight.item() == 4


def test_prioritized_replay_samples_in_proportion_after_the_ring_has_wrapped():
    replay = fill_replay(PrioritizedMemory(dqn.Hyperparameters(replay_size=3), (1,)), (1,), steps=7)
    replay.prioritize(np.array([4, 5, 6]), np.array([1.0, 2.0, 5.0]))
    fill_replay(replay, (1,), steps=1)  # replaces 4, and gets the highest priority so far
    fractions = {
        t: n / 20_000 for t, n in Counter(replay.choose(20_000, default_rng(0)).tolist()).items()
    }
    assert fractions == pytest.approx({5: 2 / 12, 6: 5 / 12, 7: 5 / 12}, abs=0.015)


def test_prioritized_replay_weighs_gradients_and_renews_priorities():
    agent = make_table_agent([[0.0]] * 2, base=Prioritized, replay_size=2, alpha=0.5, beta=0.5)
    fill_replay(agent.replay, (2,), steps=2).prioritize(np.arange(2), np.array([1.0, 16.0]))
    agent.loss(
        make_table_batch(2, rewards=[0.249, 3.999])._replace(indices=torch.arange(2))
    ).backward()
    assert agent.online.weight.grad.flatten().tolist() == pytest.approx([-0.249, -1 / 4])
    assert agent.replay.tree[1:].tolist() == pytest.approx([2.5, 0.5, 2])


def test_beta_reaches_one_and_is_logged():
    agent = dqn.train(make_config(Prioritized), Prioritized)
    assert agent.beta == pytest.approx(1)

    for row in read_log("train"):
        update_count = max(0, int(row["step"]) // 4 - 12)
        assert float(row["beta"]) == pytest.approx(0.4 + 0.6 * update_count / 38)
        assert bool(row["mean_td_error"]) == bool(update_count)


@pytest.mark.parametrize(
    "bases, cause",
    [
        ((Dueling, Noisy), "network_class"),
        ((Noisy, Dueling), "network_class"),
        ((Prioritized, Compressed), "replay_class"),
        ((Prioritized, SoftUpdates), "config_class"),
        ((Quantile, DoubleDQN), "td_target"),
        ((DoubleDQN, Quantile), "td_target"),
    ],
)
def test_variants_that_would_replace_each_others_component_do_not_combine(bases, cause):
    with pytest.raises(AssertionError, match=cause):
        type("Both", bases, {})


def test_variants_of_different_components_combine():
    class All(DoubleDQN, Dueling, Prioritized):
        pass

    agent = dqn.train(make_config(All), All)
    assert isinstance(agent.online, Dueling.network_class)
    assert len(set(agent.replay.tree[agent.replay.get_leaves(np.arange(200))])) > 50


def test_prioritized_replay_refuses_a_loss_that_would_leave_its_priorities_unchanged():
    class OwnLoss(Prioritized):
        def loss(self, batch):
            return self.online(batch.states).sum()

    with pytest.raises(dqn.Refusal, match="td_errors"):
        dqn.train(make_config(OwnLoss), OwnLoss)


def test_prioritized_quantile_regression_sets_priorities_from_its_errors():
    @dataclass
    class BothConfig(Prioritized.config_class, Quantile.config_class):
        pass

    class Both(Prioritized, Quantile):
        config_class = BothConfig

    agent = Both(BothConfig(device="cpu", quantiles=2, replay_size=2, alpha=1), (2,), 1)
    set_outputs(agent.online.head, [1.0, 3.0])
    fill_replay(agent.replay, (2,), steps=2)
    batch = make_table_batch(2, rewards=[2.0, 7.0], terminals=[1, 1])
    agent.learn(batch._replace(indices=torch.arange(2)), 1)
    assert agent.replay.tree[2:].tolist() == pytest.approx([1.001, 5.001])


@pytest.mark.parametrize("size", [1, 17])
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("shape", [(4, 1, 1), (1,)])
def test_the_compressed_replay_samples_what_a_naive_list_holds(size, n_step, shape):
    for replay, naive in play_numbered_episodes(CompressedMemory, size, n_step, shape):
        batch = replay.sample(300, default_rng(0))
        batch.next_states[batch.terminals == 1] = 0
        assert set(batch_to_tuples(batch)) == set(naive[-size:])
        assert len(replay.states) <= 2 * size


@pytest.mark.parametrize("settings", [{}, dict(env=PONG, preset="quick", eval_cap=5)])
@pytest.mark.parametrize(
    "variant", [Dueling, Noisy, Quantile, SoftUpdates, Prioritized, Compressed]
)
def test_a_variant_continues_after_a_resume_as_it_would_have(variant, settings):
    config = variant.config_class(
        **dict(env="CartPole-v1", steps=80, warmup_steps=50, replay_size=60, hidden=8)
        | dict(eval_episodes=1, device="cpu", out="run")
        | settings
    )
    original, resumed = dqn.train(config, variant), dqn.resume("run", variant)
    assert parameters_equal(dqn.load_agent("run", variant).online, original.online)
    for agent in (original, resumed):
        torch.manual_seed(0)
        for step in range(3):
            agent.learn(agent.replay.sample(8, default_rng(step)), step)
            agent.sync_target()
    assert parameters_equal(original.target, resumed.target)
    assert dqn.resume("run", variant, steps=100).replay.count == 100
