"""The graphs against the same code run eagerly. Most of these tests need a GPU."""

import copy

import cuda_graphs
import numpy as np
import pytest
import torch
from cuda_graphs import CudaGraphs
from double_dqn import DoubleDQN
from dueling import Dueling
from helpers import (
    PONG,
    ROOT,
    SHORT_RUN,
    make_config,
    make_flags,
    needs_cuda,
    parameters_equal,
    read_checkpoint,
    read_log,
)
from noisy import Noisy
from prioritized_replay import Prioritized
from quantile import Quantile
from soft_updates import SoftUpdates

import dqn


def add_graphs(base):
    return CudaGraphs if base is dqn.Agent else type("Fast", (CudaGraphs, base), {})


def test_on_a_cpu_it_is_the_plain_agent_and_says_so(capsys):
    assert parameters_equal(
        dqn.train(make_config(), CudaGraphs).online, dqn.train(make_config(out="plain")).online
    )
    assert "without graphs" in capsys.readouterr().err


def test_the_agent_flag_is_combined_with_graphs_and_resumes_without_them(capsys):
    agent_flag = ["--agent", f"{ROOT}/extras/variants/soft_updates.py:SoftUpdates"]
    cuda_graphs.main([*make_flags(tau=0.5), *agent_flag])
    assert "without graphs" in capsys.readouterr().err  # Only CudaGraphs prints this.

    assert dqn.resume("run", SoftUpdates, steps=210).config.tau == 0.5


def test_a_sync_target_that_rebinds_the_network_is_refused():
    class Rebinding(dqn.Agent):
        def sync_target(self):
            self.target = copy.deepcopy(self.online)

    agent = add_graphs(Rebinding)(make_config(), (4,), 2)
    agent.sync_target()  # Without graphs, rebinding is harmless.

    agent.has_graphs = True
    with pytest.raises(dqn.Refusal, match="sync_target"):
        agent.sync_target()


@needs_cuda
@pytest.mark.parametrize("base", [dqn.Agent, DoubleDQN, Dueling, Noisy, Quantile, SoftUpdates])
@pytest.mark.parametrize("settings", [{}, dict(env=PONG), dict(env=PONG, preset="quick")])
def test_graphs_take_the_same_actions_and_reach_the_same_weights(base, settings):
    settings = SHORT_RUN | settings | dict(device="cuda", target_every=40, epsilon_start=0.1)
    runs = []
    for agent_class in (base, add_graphs(base)):
        with dqn.set_up(base.config_class(**settings), agent_class) as (agent, env):
            steps = list(dqn.q_learning(agent, env, np.random.default_rng(0)))
        losses = torch.stack([step.loss for step in steps if step.loss is not None])
        runs.append((agent.replay.ring["action"], losses, agent.online.state_dict()))

    assert min(agent.update_graph.graph.call_count, agent.forward_graph.call_count) > 10
    np.testing.assert_array_equal(runs[0][0], runs[1][0])
    torch.testing.assert_close(runs[0][1:], runs[1][1:], rtol=1e-4, atol=1e-5)


@needs_cuda
def test_periodic_evaluation_changes_neither_graphs_nor_rng_state():
    settings = SHORT_RUN | dict(device="cuda", eval_every=30, epsilon_start=0.1)
    eager = dqn.train(Noisy.config_class(**settings), Noisy)
    graphed = dqn.train(Noisy.config_class(**settings | dict(out="fast")), add_graphs(Noisy))
    weights = eager.online.state_dict(), graphed.online.state_dict()
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


@needs_cuda
def test_a_graphed_run_resumes_on_either_device():
    dqn.train(make_config(device="cuda", lr_steps=1000), CudaGraphs)
    for steps, device in [(300, "cuda"), (400, "cpu"), (500, "cuda")]:
        before = read_checkpoint()["online"]
        agent = dqn.resume("run", CudaGraphs, steps=steps, device=device)
        assert not parameters_equal(before, read_checkpoint()["online"])
        lr = float(agent.optimizer.param_groups[0]["lr"])
        assert lr == pytest.approx(agent.config.lr * (1 - steps / 1000))
    assert [row["step"] for row in read_log("eval")] == ["200", "300", "400", "500"]


@needs_cuda
def test_an_unsupported_schedule_or_batch_shape_is_refused():
    with pytest.raises(dqn.Refusal, match="lr-steps"):
        dqn.train(make_config(device="cuda", optimizer="rmsprop"), CudaGraphs)
    agent = dqn.train(make_config(device="cuda"), CudaGraphs)
    with pytest.raises(dqn.Refusal, match=r"\[8, 4\].*\[1, 4\]"):
        agent.learn(agent.replay.sample(1, np.random.default_rng(0)), 1)


@needs_cuda
def test_an_update_that_reads_from_the_gpu_raises_and_the_run_is_saved():
    config = Prioritized.config_class(**SHORT_RUN | dict(device="cuda"))
    with pytest.raises(RuntimeError, match="captur"):
        dqn.train(config, add_graphs(Prioritized))
    assert read_checkpoint()["step"] == 63
