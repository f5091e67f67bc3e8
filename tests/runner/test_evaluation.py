import copy
import os
import re
from pathlib import Path

import pytest
import torch
from helpers import BREAKOUT, PONG, make_config, parameters_equal
from runner_helpers import make_scripted_agent, read_column
from small_envs import FinalReward, StepCounter

import dqn


class NoopAgent(dqn.Agent):
    """Always takes action 0, with no forward pass, and records each ε."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.epsilons = []

    def act(self, state, epsilon, rng):
        self.epsilons.append(epsilon)
        return 0


def train_without_updates(env_id, steps, **settings):
    config = make_config(env=env_id, steps=steps, warmup_steps=steps, eval_every=steps, **settings)
    return dqn.train(config, NoopAgent)


# ---- Which games are played ----


def test_evaluation_depends_only_on_the_seed_and_the_step():
    def get_scores(seed, step):
        config = make_config(seed=seed, eval_epsilon=1, eval_episodes=5)
        return dqn.evaluate(dqn.Agent(config, (4,), 2), step)

    assert get_scores(seed=0, step=0) == get_scores(seed=0, step=0)
    assert get_scores(seed=0, step=0) != get_scores(seed=1, step=0)
    assert get_scores(seed=0, step=0) != get_scores(seed=0, step=1)
    assert get_scores(seed=0, step=1) != get_scores(seed=0, step=2)


def test_greedy_networks_are_compared_on_the_same_games_and_scored_on_others(register_env):
    dqn.train(make_config(env=register_env(), eval_every=100))

    first, second = read_column("eval", "mean_score")
    final_scores = dqn.evaluate(dqn.load_agent("run", eval_episodes=2))

    assert first == second
    assert sum(final_scores) / 2 != pytest.approx(first)


# ---- Step limits outside Atari ----


@pytest.mark.parametrize("max_episode_steps", [None, 50])
def test_an_explicit_eval_cap_holds_and_the_truncated_games_are_counted(
    register_env, max_episode_steps, capsys
):
    env_id = register_env(StepCounter, max_episode_steps)
    agent = dqn.Agent(make_config(env=env_id, eval_cap=7, eval_episodes=3), (1,), 2)

    assert dqn.evaluate(agent) == [7 * 20] * 3
    assert re.search(r"\b3 games.*eval.cap", capsys.readouterr().err)


def test_games_that_end_by_themselves_are_not_counted_as_truncated(register_env, capsys):
    agent = dqn.Agent(make_config(env=register_env(FinalReward), eval_cap=7), (1,), 2)

    assert dqn.evaluate(agent) == [100, 100]
    assert "truncated" not in capsys.readouterr().err


def test_an_endless_game_is_truncated_at_27000_steps_in_training_and_4500_in_evaluation(
    register_env, capsys
):
    train_without_updates(register_env(StepCounter), steps=27_000, eval_episodes=1)

    assert read_column("train", "length") == [27_000]
    assert read_column("eval", "mean_score") == [4_500 * 20]
    assert "max_episode_steps" in capsys.readouterr().out


def test_an_environments_own_time_limit_replaces_both_default_limits(register_env):
    env_id = register_env(FinalReward, max_episode_steps=40_000, length=27_100)
    agent = NoopAgent(make_config(env=env_id, eval_episodes=1), (1,), 2)
    assert dqn.evaluate(agent) == [100]

    train_without_updates(env_id, steps=27_100, eval_episodes=0)
    assert read_column("train", "score") == [100]


def test_evaluation_allows_games_as_long_as_trainings_even_from_best_pt_alone(register_env):
    train_without_updates(register_env(FinalReward, length=4_600), steps=4_600, eval_episodes=1)
    assert read_column("eval", "mean_score") == [100]

    os.rename("run/best.pt", "alone.pt")
    assert dqn.evaluate(dqn.load_agent("alone.pt", NoopAgent, eval_episodes=1)) == [100]

    dqn.resume("run", NoopAgent, steps=4_601)
    assert read_column("eval", "mean_score") == [100, 100]


def test_the_evaluation_limit_grows_during_a_run(register_env):
    env_id = register_env(FinalReward, length=4_600)
    config = make_config(
        env=env_id, steps=4_600, warmup_steps=4_600, eval_every=4_000, eval_episodes=1
    )

    dqn.train(config, NoopAgent)

    assert read_column("eval", "mean_score") == [0, 100]  # before and after the first game's end


# ---- Step limits on Atari ----


@pytest.mark.parametrize("frame_skip", [1, 5])
def test_eval_cap_counts_steps_at_every_frame_skip(frame_skip):
    config = dqn.Config(env=BREAKOUT, frame_skip=frame_skip, eval_cap=40, eval_episodes=1, hidden=8)
    agent = NoopAgent(config, (4, 84, 84), 4)  # It never presses FIRE, so the game never ends.

    assert dqn.evaluate(agent) == [0]
    assert agent.epsilons == [0.05] * 40


def test_a_saved_atari_network_is_evaluated_under_the_papers_protocol_or_the_given_changes():
    dqn.train(make_config(env=PONG, steps=1, eval_epsilon=0.5, eval_cap=2), NoopAgent)

    config = dqn.load_agent("run", NoopAgent).config
    assert (config.eval_episodes, config.eval_epsilon, config.eval_cap) == (30, 0.05, 4_500)

    env_kwargs = {"max_num_frames_per_episode": 40}
    agent = dqn.load_agent("run", NoopAgent, env_kwargs=env_kwargs, noop_max=0, eval_episodes=1)
    dqn.evaluate(agent)
    assert len(agent.epsilons) == 40 / 4


def test_a_network_can_be_evaluated_with_other_stickiness():
    def get_stickiness(**changes):
        env = dqn.make_env(dqn.load_agent("run", **changes).config, training=False)
        return env.unwrapped.ale.getFloat("repeat_action_probability")

    dqn.train(make_config(env=PONG, steps=1, eval_episodes=0, sticky=False))

    assert get_stickiness(sticky=True) == 0.25
    assert get_stickiness(env="ALE/Pong-v5") == 0.25
    assert get_stickiness(env="ALE/Pong-v5", sticky=False) == 0
    assert get_stickiness(env_kwargs={"repeat_action_probability": 0.5}) == 0.5


# ---- best.pt ----


def test_best_pt_has_the_best_evaluated_network_and_the_later_one_on_a_tie():
    networks = []

    class SnapshotAgent(make_scripted_agent([1.0, 5.0, 5.0, 2.0])):
        def play_games(self, env, rng):
            networks.append(copy.deepcopy(self.online))
            return super().play_games(env, rng)

    dqn.train(make_config(eval_every=60), SnapshotAgent)

    assert read_column("eval", "step") == [60, 120, 180, 200]
    assert parameters_equal(dqn.load_agent("run").online, networks[2])
    assert parameters_equal(dqn.load_agent("run/checkpoint.pt").online, networks[3])


def test_best_pt_plays_by_itself_with_the_standard_evaluation():
    trained = dqn.train(make_config(eval_epsilon=0.5, eval_cap=3))
    os.rename("run/best.pt", "alone.pt")

    agent = dqn.load_agent("alone.pt")
    scores = dqn.evaluate(agent)

    assert parameters_equal(agent.online, trained.online)
    assert agent.config.eval_epsilon == 0
    assert len(scores) == 30
    assert min(scores) > 3


def test_best_pt_survives_a_crash_that_returns_the_run_to_an_older_checkpoint():
    agent_class = make_scripted_agent([1.0, 264.0, 98.0])
    dqn.train(make_config(steps=100), agent_class)
    older_checkpoint = Path("run/checkpoint.pt").read_bytes()
    dqn.resume("run", agent_class, steps=200)

    Path("run/checkpoint.pt").write_bytes(older_checkpoint)
    dqn.resume("run", agent_class, steps=200)

    assert torch.load("run/best.pt")["score"] == 264
    assert read_column("eval", "mean_score") == [1, 98]
