import os

import gymnasium as gym
import numpy as np
import pytest
from custom_atari import CustomAtari
from gymnasium import wrappers
from helpers import PONG, get_exit_message, make_config, make_flags, read_checkpoint, read_log

import dqn


@pytest.fixture
def register_pong(monkeypatch):
    """register_pong(...) gives a custom Pong an id for one test, and returns that id."""

    def register(function=None, max_episode_steps=None, additional_wrappers=(), **kwargs):
        spec = gym.envs.registration.EnvSpec(
            "CustomPong-v0",
            function or "ale_py.env:AtariEnv",
            max_episode_steps=max_episode_steps,
            additional_wrappers=additional_wrappers,
            kwargs=kwargs if function else {"game": "pong"} | kwargs,
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register


def make_training_env(env_id, **settings):
    return CustomAtari.make_env(dqn.Config(env=env_id, noop_max=0, **settings), training=True)


def make_pong(**keywords):
    return gym.make(PONG, **keywords)


def test_ram_is_a_state_of_128_scaled_bytes(register_pong):
    env_id = register_pong(obs_type="ram", frameskip=4, repeat_action_probability=0.0)
    env = make_training_env(env_id)
    reference = gym.make(env_id)

    assert env.reset(seed=0)[0] == pytest.approx(reference.reset(seed=0)[0] / 255)
    assert env.step(2)[0] == pytest.approx(reference.step(2)[0] / 255)


def test_a_ram_run_trains_resumes_and_evaluates(capsys):
    flags = make_flags(env=PONG, env_kwargs='{"obs_type": "ram"}', steps=60, eval_cap=5)
    dqn.main(CustomAtari, flags)
    dqn.main(CustomAtari, ["--resume", "run", "--steps", "70"])
    dqn.main(CustomAtari, ["--evaluate", "run", "--eval-episodes", "1", "--eval-cap", "5"])

    assert read_checkpoint()["held_out"].shape[1:] == (128,)
    assert [row["frames"] for row in read_log("eval")] == ["240", "280"]
    assert "mean_score 0.00" in capsys.readouterr().out


def test_the_frame_skip_flag_acts_on_ram(register_pong):
    flags = make_flags(env=register_pong(obs_type="ram"), steps=5, frame_skip=2, eval_cap=1)

    dqn.main(CustomAtari, flags)

    assert read_log("eval")[0]["frames"] == "10"


def test_a_registered_wrapper_acts_on_each_frame(register_pong):
    bonus = wrappers.TransformReward.wrapper_spec(func=lambda reward: reward + 0.1)
    env = make_training_env(register_pong(additional_wrappers=(bonus,)))
    env.reset(seed=0)

    assert env.step(0)[1] == pytest.approx(0.4)


def test_a_function_gives_the_states_of_the_stock_id(register_pong):
    envs = [
        make_training_env(register_pong(make_pong)),
        dqn.make_env(dqn.Config(env=PONG, noop_max=0), training=True),
    ]

    states = []
    for env in envs:
        env.reset(seed=0)
        states.append([env.step(2)[0] for _ in range(20)])

    assert np.array_equal(*states)


@pytest.mark.parametrize(
    "registration, expected_length",
    [({}, 20), ({"frameskip": 1}, 5), ({"function": make_pong}, 5)],
    ids=["4 frames a step", "1 frame a step", "function of 1 frame a step"],
)
def test_a_time_limit_counts_the_ids_own_steps(register_pong, registration, expected_length):
    env = make_training_env(register_pong(max_episode_steps=20, **registration))
    env.reset(seed=0)

    truncations = [env.step(0)[3] for _ in range(expected_length)]

    assert truncations.index(True) == expected_length - 1


@pytest.mark.parametrize("eval_cap", [0, 4500])
def test_a_time_limit_holds_in_evaluation(register_pong, eval_cap):
    config = make_config(
        env=register_pong(max_episode_steps=20), eval_cap=eval_cap, eval_episodes=1
    )

    assert dqn.evaluate(CustomAtari(config, (4, 84, 84), 6)) == [0]  # A whole game scores -21.


FRAME_SKIP_WRAPPER = wrappers.MaxAndSkipObservation.wrapper_spec(skip=4)


@pytest.mark.parametrize(
    "registration, cause",
    [
        ({"additional_wrappers": (FRAME_SKIP_WRAPPER,)}, "skip"),
        ({"function": lambda: make_pong()}, "keyword"),
        ({"function": lambda **kwargs: make_pong(max_episode_steps=9, **kwargs)}, "max_episode"),
        ({"function": lambda: gym.make("CartPole-v1")}, "not an Atari"),
    ],
)
def test_an_unsupported_id_is_refused_before_any_file_exists(register_pong, registration, cause):
    flags = make_flags(env=register_pong(**registration), steps=1, eval_cap=1)

    assert cause in get_exit_message(*flags, agent_class=CustomAtari)
    assert not os.listdir()
