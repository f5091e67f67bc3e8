import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import make_config, make_flags, parameters_equal, read_checkpoint
from runner_helpers import StochasticAgent

import dqn


@pytest.mark.parametrize("uses_global_rngs", [False, True])
def test_a_seed_is_one_run_whatever_the_evaluation_and_saving_periods(
    register_env, uses_global_rngs
):
    def train_network(**settings):
        env_id = register_env() if uses_global_rngs else "CartPole-v1"
        return dqn.train(make_config(env=env_id, out="", **settings), StochasticAgent).online

    expected = train_network(eval_episodes=0)
    random.random(), np.random.rand(), torch.rand(1)

    assert parameters_equal(train_network(eval_every=30, save_seconds=0.05), expected)
    assert not parameters_equal(train_network(seed=1), expected)


def test_the_seed_sets_the_initial_weights():
    first, second = (dqn.train(make_config(steps=1, seed=seed, out="")) for seed in (0, 1))

    assert not parameters_equal(first.online, second.online)


def test_a_seed_gives_equal_weights_in_another_process():
    command = [sys.executable, dqn.__file__, *make_flags(out="other")]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    dqn.main(argv=make_flags())

    assert result.stderr == ""
    assert parameters_equal(read_checkpoint("other")["online"], read_checkpoint()["online"])


def test_a_resume_continues_the_generators_of_numpy_and_torch():
    class SamplingAgent(StochasticAgent):
        def q_learning(self, env, rng, start=0):
            self.first_rng_state = rng.bit_generator.state
            return super().q_learning(env, rng, start)

    unbroken = dqn.train(make_config(steps=210, eval_episodes=0, out="unbroken"), SamplingAgent)
    dqn.train(make_config(eval_episodes=0), SamplingAgent)
    saved_rng_state = read_checkpoint()["rng"]

    resumed = dqn.resume("run", SamplingAgent, steps=210)

    assert resumed.samples == unbroken.samples[200:]
    assert resumed.first_rng_state == saved_rng_state != unbroken.first_rng_state


def test_train_restores_the_global_generators_and_the_thread_count(monkeypatch):
    def get_process_state():
        numpy_state = np.random.get_state()[1].tolist()
        return (
            random.getstate(),
            numpy_state,
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
        )

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    expected = get_process_state()

    dqn.train(make_config())

    assert get_process_state() == expected


@pytest.mark.parametrize("environment, expected", [({}, "2000"), ({"GOMP_SPINCOUNT": "5"}, "5")])
def test_importing_sets_the_spin_count_unless_the_user_has(environment, expected, monkeypatch):
    with open(dqn.__file__, encoding="utf-8") as file:
        preamble = file.read().partition("\n# Part 1")[0]

    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        exec(preamble, {})

    assert environment["GOMP_SPINCOUNT"] == expected
