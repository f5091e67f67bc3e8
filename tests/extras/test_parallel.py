"""parallel.py as a product: its loop, its updates, its evaluation and its run directory."""

import numpy as np
import parallel
import pytest
import torch
from compressed_replay import Compressed
from cuda_graphs import CudaGraphs
from double_dqn import DoubleDQN
from dueling import Dueling
from helpers import (
    BREAKOUT,
    PONG,
    ROOT,
    make_config,
    make_flags,
    needs_cuda,
    parameters_equal,
    read_checkpoint,
    read_log,
)
from parallel import Parallel, combine_with_parallel
from soft_updates import SoftUpdates

import dqn

SETTINGS = {"env": PONG, "num_envs": 3, "steps": 100, "replay_size": 300, "eval_cap": 5}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def make_parallel_config(agent_class=Parallel, **changes):
    return make_config(agent_class, **SETTINGS | changes)


@on_each_device
def test_updates_target_copies_and_epsilon_keep_the_schedules_of_dqn_py(device):
    config = make_parallel_config(device=device, target_every=7, epsilon_steps=40, num_envs=5)
    copied_steps, steps = [], []
    with dqn.set_up(config, Parallel) as (agent, env):
        agent.sync_target = lambda: copied_steps.append(len(steps) + 10)
        for step in agent.q_learning(env, np.random.default_rng(0), start=9):
            steps.append(step)

    assert [step.number for step in steps] == list(range(10, 101))
    assert [step.number for step in steps if step.loss is not None] == list(range(52, 101, 4))
    assert copied_steps == list(range(14, 101, 7))
    assert [step.epsilon for step in steps[::5]] == [
        dqn.epsilon_at(number, config) for number in range(10, 101, 5)
    ]


@on_each_device
@pytest.mark.parametrize(
    "base, preset",
    [(dqn.Agent, "nature"), (dqn.Agent, "quick"), (DoubleDQN, "nature"), (Dueling, "nature")],
)
def test_its_updates_and_actions_are_the_eager_agents(base, preset, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    agent_class = combine_with_parallel(base)
    settings = {"preset": preset, "device": device, "target_every": 20, "steps": 150, "hidden": 64}
    config = make_parallel_config(agent_class, epsilon_start=0, epsilon_end=0, **settings)

    with dqn.set_up(config, agent_class) as (agent, env):
        eager = base(config, agent.shape, agent.n_actions)
        eager.load_state_dict(agent.state_dict() | {"optimizer": eager.optimizer.state_dict()})
        pending_minibatches = []
        choose_minibatches, send = agent.choose_minibatches, env.send

        def record_minibatches(update_count, rng):
            minibatches = list(choose_minibatches(update_count, rng))
            pending_minibatches.extend(minibatches)
            return iter(minibatches)

        def check_actions(actions):
            if agent.held_out is not None:
                values = eager.online(agent.replay.ring.images[agent.replay.ring.state_indices])
                chosen_values = values[range(len(actions)), actions]
                torch.testing.assert_close(chosen_values, values.amax(dim=1))
            send(actions)

        agent.choose_minibatches, env.send = record_minibatches, check_actions
        for step in agent.q_learning(env, np.random.default_rng(0)):
            if step.number == config.warmup_steps + 1:
                eager.hold_out(agent.held_out)
            if step.loss is not None:
                batch = agent.replay.gather_batch(*pending_minibatches.pop(0))
                loss = eager.learn(batch, step.number)
                torch.testing.assert_close(step.loss, loss, rtol=1e-2, atol=1e-6)
            if step.number % 20 == 0:
                eager.sync_target()

    weights = agent.online.state_dict(), eager.online.state_dict()
    torch.testing.assert_close(*weights, rtol=1e-3, atol=2e-5)


@on_each_device
def test_replay_has_clipped_rewards_and_lost_lives_and_the_log_has_whole_games(device):
    settings = {"env": "SpaceInvadersNoFrameskip-v4", "num_envs": 1, "device": device}
    config = make_parallel_config(steps=2_000, warmup_steps=2_000, replay_size=2_100, **settings)
    with dqn.set_up(config, Parallel) as (agent, env):
        step = next(x for x in agent.q_learning(env, np.random.default_rng(0)) if x.score)

    rewards, terminals = agent.replay.floats[1 : step.number + 1, 0].T
    assert step.info["dqn_game"]["l"] == step.number
    assert set(rewards) == {0, 1}
    assert step.score >= 5 * rewards.sum()  # Each invader is worth 5 or more.
    assert (terminals.sum(), terminals[-1]) == (3, 1)


@on_each_device
def test_a_seed_repeats_whatever_the_evaluation_period(device):
    settings = {"device": device, "env": "ALE/Pong-v5", "epsilon_start": 0.3, "hidden": 64}
    first = dqn.train(make_parallel_config(out="a", eval_episodes=0, **settings), Parallel)
    repeated = dqn.train(make_parallel_config(out="b", eval_every=40, **settings), Parallel)
    other = dqn.train(make_parallel_config(out="c", eval_episodes=0, seed=1, **settings), Parallel)
    assert parameters_equal(first.online, repeated.online)
    assert not parameters_equal(first.online, other.online)


@pytest.mark.parametrize(
    "devices",
    [
        ("cpu", "cpu"),
        pytest.param(("cuda", "cpu"), marks=needs_cuda),
        pytest.param(("cpu", "cuda"), marks=needs_cuda),
    ],
)
def test_a_resume_restores_replay_and_optimizer_and_the_network_plays_in_plain_dqn_py(
    devices, capsys
):
    first = dqn.train(make_parallel_config(device=devices[0], replay_size=60), Parallel)
    resumed = dqn.resume("run", Parallel, device=devices[1])

    # The resume has truncated the games, which evicts one row and changes no other transition.
    assert resumed.replay.ring.added_count == first.replay.ring.added_count + 1
    torch.testing.assert_close(
        resumed.optimizer.state_dict()["state"],
        first.optimizer.state_dict()["state"],
        check_device=False,
    )

    parallel.main(["--resume", "run", "--steps", "140"])
    assert [row["step"] for row in read_log("eval")] == ["100", "140"]
    assert not parameters_equal(first.online, read_checkpoint()["online"])

    dqn.main(argv=["--evaluate", "run", "--eval-episodes", "1", "--eval-cap", "5"])
    assert "mean_score 0.00" in capsys.readouterr().out


@on_each_device
def test_evaluation_scores_each_emulators_first_game_and_counts_truncations(device, capsys):
    config = make_parallel_config(env=BREAKOUT, device=device, eval_cap=4500, eval_epsilon=1)
    agent = Parallel(config, (4, 84, 84), 4)
    first_scores = [None, None]

    with Parallel.make_env(config, training=False) as env:
        totals, receive = np.zeros(2), env.receive

        def record_games():
            result = receive()
            totals[:] += result.rewards
            for index in np.flatnonzero(result.terminated):
                if first_scores[index] is None:
                    first_scores[index] = totals[index]
            return result

        env.receive = record_games
        assert dqn.evaluate(agent, env=env) == first_scores
        assert "truncated" not in capsys.readouterr().err

        config.eval_episodes, config.eval_cap = 5, 3  # more games than emulators
        assert dqn.evaluate(agent, env=env) == [0] * 5
        assert "5 games were truncated" in capsys.readouterr().err


def test_the_agent_flag_is_combined_with_parallel():
    agent_flag = ["--agent", f"{ROOT}/extras/variants/soft_updates.py:SoftUpdates"]
    parallel.main([*make_flags(**SETTINGS, eval_episodes=0, tau=0.5), *agent_flag])
    with pytest.raises(SystemExit, match="--agent.*ParallelSoftUpdates"):
        parallel.main(["--resume", "run"])
    parallel.main(["--resume", "run", "--steps", "110", *agent_flag])

    settings = read_checkpoint()["config"]
    assert (settings["agent"], settings["tau"]) == ("ParallelSoftUpdates", 0.5)
    assert (settings["num_envs"], settings["target_every"]) == (
        3,
        SoftUpdates.config_class.target_every,
    )


@pytest.mark.parametrize("base, cause", [(Compressed, "replay_class"), (CudaGraphs, "act|learn")])
def test_an_unsupported_subclass_is_refused(base, cause):
    with pytest.raises(dqn.Refusal, match=cause):
        combine_with_parallel(base)(make_parallel_config(), (4, 84, 84), 6)


def test_an_update_that_rebinds_a_counter_is_refused():
    class Counting(dqn.Agent):
        update_count = 0

        def td_target(self, batch):
            self.update_count += 1
            return super().td_target(batch)

    with pytest.raises(dqn.Refusal, match="update_count"):
        dqn.train(make_parallel_config(), combine_with_parallel(Counting))


def test_a_sync_target_that_rebinds_a_weight_is_refused():
    class Rebinding(dqn.Agent):
        def sync_target(self):
            self.target.head.weight.data = self.online.head.weight.data.clone()

    with pytest.raises(dqn.Refusal, match="sync_target"):
        dqn.train(make_parallel_config(target_every=10), combine_with_parallel(Rebinding))
