"""The layouts change no update."""

import copy

import pytest
import torch
from helpers import needs_cuda
from layouts import FlatRMSProp, optimize_layouts

import dqn

SHAPE = (4, 84, 84)


def make_batch():
    states, next_states = torch.randint(256, (2, 8, *SHAPE), dtype=torch.uint8)
    return dqn.Batch(states, torch.arange(8) % 6, torch.randn(8), next_states, torch.zeros(8))


def mock_cpu_capability(monkeypatch, capability):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)


def assert_same_updates(plain, optimized):
    batch = make_batch()
    for agent in plain, optimized:
        agent.hold_out(batch.states)
        for step in range(3):
            agent.learn(batch, step)
    torch.testing.assert_close(optimized.online.state_dict(), plain.online.state_dict())


@pytest.mark.parametrize("capability", ["AVX512", "AVX2"])
@pytest.mark.parametrize("settings", [{}, {"convs": "nips", "center": True}])
def test_cpu_layouts_change_no_update_and_no_class(settings, capability, monkeypatch):
    mock_cpu_capability(monkeypatch, capability)
    plain = dqn.Agent(dqn.Hyperparameters(**settings), SHAPE, 6)
    optimized = copy.deepcopy(plain)
    optimize_layouts(optimized)

    assert not optimized.online.body[0].weight.is_contiguous()
    assert ("forward" in vars(optimized.online.dense)) == (capability == "AVX512")
    assert dqn.describe_network(optimized.online) == dqn.describe_network(plain.online)
    assert_same_updates(plain, optimized)


@needs_cuda
def test_gpu_layouts_change_no_update(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plain = dqn.Agent(dqn.Hyperparameters(device="cuda"), SHAPE, 6)
    optimized = copy.deepcopy(plain)
    optimize_layouts(optimized)
    assert isinstance(optimized.optimizer, FlatRMSProp)
    assert_same_updates(plain, optimized)


def test_a_network_with_its_own_features_keeps_the_usual_layout():
    class Network(dqn.QNetwork):
        def features(self, states):
            return super().features(states)

    class Mine(dqn.Agent):
        network_class = Network

    agent = Mine(dqn.Hyperparameters(), SHAPE, 6)
    optimize_layouts(agent)
    assert all(weight.is_contiguous() for weight in agent.online.parameters())


def test_flat_rmsprop_continues_from_the_plain_one_and_the_reverse():
    plain = dqn.Agent(dqn.Hyperparameters(hidden=16), SHAPE, 6)
    plain.learn(make_batch(), 1)

    flat = dqn.Agent(plain.config, SHAPE, 6)
    flat.online.to(memory_format=torch.channels_last)
    flat.optimizer = FlatRMSProp(flat.online.parameters(), plain.config.lr)
    flat.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert_same_updates(plain, flat)

    resumed = dqn.Agent(plain.config, SHAPE, 6)
    resumed.load_state_dict(copy.deepcopy(flat.state_dict()))
    assert_same_updates(resumed, flat)
