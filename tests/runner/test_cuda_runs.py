import numpy as np
import pytest
import torch
from helpers import PONG, make_config, needs_cuda, parameters_equal
from runner_helpers import StochasticAgent
from torch.nn.utils import parameters_to_vector

import dqn

pytestmark = needs_cuda


def measure_update(agent):
    before = parameters_to_vector(agent.online.parameters())
    agent.learn(agent.replay.sample(8, np.random.default_rng(0)), step=1)
    return (parameters_to_vector(agent.online.parameters()) - before).cpu()


def test_by_default_screens_use_the_gpu_and_vectors_the_cpu():
    assert dqn.Config(env=PONG).find_device().type == "cuda"
    assert dqn.Config(env="CartPole-v1").find_device().type == "cpu"


@pytest.mark.parametrize("preset", ["nature", "quick"])
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_moves_between_a_gpu_and_a_cpu_and_learns_the_same(preset, devices, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = make_config(env=PONG, preset=preset, eval_cap=5, lr_steps=0, device=devices[0])

    original = dqn.train(config)
    resumed = dqn.resume("run", device=devices[1])
    assert (original.device.type, resumed.device.type) == devices

    expected = measure_update(original)
    assert (measure_update(resumed) - expected).norm() < 0.01 * expected.norm()


def test_a_seed_is_deterministic_on_a_gpu_whatever_the_evaluation_period():
    def train_network(eval_every):
        settings = {"env": PONG, "device": "cuda", "hidden": 512, "batch_size": 32, "eval_cap": 5}
        config = make_config(**settings, eval_every=eval_every, out="")
        return dqn.train(config, StochasticAgent).online

    assert parameters_equal(train_network(eval_every=30), train_network(eval_every=200))


def test_a_resume_on_a_gpu_does_not_repeat_the_first_steps_noise():
    original = dqn.train(make_config(device="cuda"), StochasticAgent)
    resumed = dqn.resume("run", StochasticAgent, steps=210)

    assert resumed.samples[:10] != original.samples[:10]
