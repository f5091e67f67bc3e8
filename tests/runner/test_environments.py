import os
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from helpers import PONG, get_exit_message, make_config, make_flags, read_checkpoint, read_log
from runner_helpers import read_column
from small_envs import DarkBall, FinalReward, RandomReward, SharedWindow, StepCounter

import dqn

BOARD = spaces.Box(-1, 1, (3, 3), np.int8)
SCREEN = spaces.Box(0, 255, (96, 96, 3), np.uint8)
ATARI_ENTRY_POINT = "ale_py.env:AtariEnv"


def get_first_state(env_id, **settings):
    env = dqn.make_env(dqn.Config(env=env_id, **settings), training=True)
    return env.reset(seed=0)[0]


def sample_replay(agent):
    return agent.replay.sample(2000, np.random.default_rng(0))


# ---- Observations ----


def test_states_are_float32_copies_and_rewards_are_not_clipped(register_env):
    env = dqn.make_env(dqn.Config(env=register_env(StepCounter)), training=True)

    first_state, _ = env.reset()
    second_state, reward, *_ = env.step(0)

    assert (first_state.tolist(), second_state.tolist()) == ([0], [1])
    assert second_state.dtype == np.float32
    assert reward == 20


@pytest.mark.parametrize(
    "space, shape",
    [
        (BOARD, (9,)),
        (spaces.Box(0, 1, ()), (1,)),
        (spaces.Box(0, 255, (6, 6, 3), np.uint8), (108,)),
        (spaces.Box(0, 1, (10, 10, 4), bool), (400,)),
        (spaces.Discrete(3, start=10), (3,)),
        (spaces.MultiDiscrete([[2, 3], [3, 3]]), (11,)),
        (spaces.Dict(board=BOARD, turn=spaces.Discrete(2)), (11,)),
        (spaces.Tuple([spaces.MultiBinary([2, 2]), spaces.Discrete(3)]), (7,)),
        (SCREEN, (4, 84, 84)),
        (spaces.Box(0, 255, (64, 64), np.uint8), (4, 84, 84)),
        (spaces.Box(0, 255, (64, 120, 1), np.uint8), (4, 84, 84)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_boards_grids_dicts_and_screens_train(register_env, space, shape):
    agent = dqn.train(make_config(env=register_env(space=space), steps=60, convs="nips"))

    assert agent.held_out.shape[1:] == shape
    assert np.isfinite(read_column("eval", "mean_max_q")[0])


def test_a_dict_is_flattened_in_the_order_of_its_space(register_env):
    space = spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Discrete(2))
    env_id = register_env(space=space, observation={"b": 1, "a": np.float32([0.5])})

    assert get_first_state(env_id).tolist() == [0.5, 0, 1]


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_fractions_survive_a_space_that_declares_integers(register_env):
    space = spaces.Box(0, 1, (2,), np.int64)
    env_id = register_env(space=space, observation=np.array([0.25, 0.75]))

    assert get_first_state(env_id).tolist() == [0.25, 0.75]


def test_a_screen_gets_the_papers_images_and_network_and_one_frame_a_step(register_env):
    screen = np.random.default_rng(0).integers(256, size=SCREEN.shape, dtype=np.uint8)
    env_id = register_env(space=SCREEN, observation=screen)
    assert np.array_equal(get_first_state(env_id)[-1], dqn.preprocess(screen, screen))

    agent = dqn.train(dqn.Config(env=env_id, steps=10, eval_episodes=0, out="run"))

    assert (512, 3136) in [weight.shape for weight in agent.online.parameters()]
    assert read_column("train", "length") == [10]


@pytest.mark.parametrize("reuses_array", [False, True])
@pytest.mark.parametrize("frame_skip", [1, 4])
@pytest.mark.parametrize("preset", ["screen", "nature"])
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_frame_skip_keeps_a_dark_moving_object(register_env, preset, frame_skip, reuses_array):
    env_id = register_env(DarkBall, reuses_array=reuses_array)
    env = dqn.make_env(dqn.Config(env=env_id, preset=preset, frame_skip=frame_skip), training=True)
    env.reset(seed=0)

    state, *_ = env.step(0)

    expected = np.full((84, 84), 255)
    expected[40:44, 4 * frame_skip : 4 * frame_skip + 4] = 0
    assert np.array_equal(state[-1], expected)


# ---- Actions, rewards and flags ----


def test_actions_are_numbered_from_0_whatever_the_spaces_start(register_env):
    class ActionIsReward(RandomReward):
        def __init__(self):
            super().__init__()
            self.action_space = spaces.Discrete(3, start=-1)

        def step(self, action):
            return self.get_observation(), action, False, False, {}

    env = dqn.make_env(make_config(env=register_env(ActionIsReward)), training=True)
    env.reset(seed=0)

    assert env.action_space == spaces.Discrete(3)
    assert [env.step(action)[1] for action in range(3)] == [-1, 0, 1]


@pytest.mark.parametrize("terminal_flag", [-1, 2, np.True_])
@pytest.mark.filterwarnings("ignore:.*WARN")
def test_any_true_value_of_terminated_is_a_terminal(register_env, terminal_flag):
    config = make_config(env=register_env(FinalReward, terminal_flag=terminal_flag))
    env = dqn.make_env(config, training=True)
    env.reset(seed=0)

    flags = [env.step(0)[2] for _ in range(5)]
    batch = sample_replay(dqn.train(config))

    assert flags == [False, False, False, False, True]
    assert batch.terminals.tolist() == (batch.rewards == 100).tolist()


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_a_reward_may_be_an_array_of_one_element(register_env):
    dqn.train(make_config(env=register_env(FinalReward, reward=np.array([7.0]))))

    assert set(read_column("train", "score")) == {7}


NON_FINITE_FAULTS = [
    ("observation", lambda observation, reward: (observation * np.nan, reward)),
    ("observation", lambda observation, reward: (np.full(2, 1e300), reward)),
    ("reward", lambda observation, reward: (observation, np.nan)),
    ("reward", lambda observation, reward: (observation, -1e300)),  # infinite as a float32
]


@pytest.mark.parametrize("name, fault", NON_FINITE_FAULTS)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_non_finite_value_stops_and_saves_the_run_before_it_reaches_replay(
    register_env, name, fault
):
    with pytest.raises(dqn.Refusal, match=name):
        dqn.train(make_config(env=register_env(fault=fault, fault_step=125)))
    assert read_checkpoint()["step"] == 124

    batch = sample_replay(dqn.resume("run", steps=124, eval_episodes=0))
    assert all(part.isfinite().all() for part in batch)


@pytest.mark.parametrize("name, fault", NON_FINITE_FAULTS[::2])
def test_a_non_finite_value_is_refused_in_evaluation(register_env, name, fault):
    config = make_config(env=register_env(fault=fault, fault_step=15))

    with pytest.raises(dqn.Refusal, match=name):
        dqn.evaluate(dqn.Agent(config, (2,), 2))


def test_an_info_dict_that_the_environment_reuses_ends_no_game_early(register_env):
    class SharedInfo(StepCounter):
        shared_info = {}

        def step(self, action):
            return *super().step(action)[:4], self.shared_info

    dqn.train(make_config(env=register_env(SharedInfo, max_episode_steps=50)))

    assert read_column("train", "step") == [50, 100, 150, 200]


# ---- Making and closing ----


def test_env_kwargs_reach_the_environment_and_are_saved_with_the_run():
    dqn.main(argv=make_flags(env="FrozenLake-v1", env_kwargs='{"map_name": "8x8"}'))

    assert dqn.resume("run", steps=210).held_out.shape[1] == 64
    assert dqn.load_agent("run").config.env_kwargs == {"map_name": "8x8"}


def test_an_id_may_name_a_module_in_the_working_directory():
    entry_point = "gymnasium.envs.classic_control:CartPoleEnv"
    source = f"import gymnasium\ngymnasium.register('Student-v0', '{entry_point}')"
    Path("student_env.py").write_text(source)
    sys.path_importer_cache.clear()

    dqn.train(make_config(env="student_env:Student-v0"))

    assert read_log("train")


def test_a_bug_in_an_environments_constructor_keeps_its_traceback(register_env):
    with pytest.raises(TypeError, match="len"):
        dqn.main(argv=make_flags(env=register_env(lambda: len(5))))


def test_a_package_that_an_environments_module_lacks_is_named():
    Path("broken_env.py").write_text("import a_missing_package")
    sys.path_importer_cache.clear()

    with pytest.raises((ImportError, dqn.Refusal), match="a_missing_package"):
        make_config(env="broken_env:Broken-v0")


def test_a_reset_that_forwards_its_keywords_is_accepted(register_env):
    class ForwardingReset(FinalReward):
        def reset(self, **keywords):
            return super().reset(**keywords)

    dqn.train(make_config(env=register_env(ForwardingReset)))

    assert read_column("eval", "mean_score") == [100]


def test_no_environment_is_closed_until_the_run_ends(register_env):
    dqn.train(make_config(env=register_env(SharedWindow), eval_every=50))

    assert read_column("eval", "step") == [50, 100, 150, 200]
    assert not SharedWindow.is_open


def test_evaluate_in_a_users_loop_leaves_a_shared_window_open(register_env):
    with dqn.set_up(make_config(env=register_env(SharedWindow), steps=3)) as (agent, env):
        for _ in dqn.q_learning(agent, env, np.random.default_rng(0)):
            assert dqn.evaluate(agent) == [100, 100]


# ---- Unsupported environments ----


@pytest.mark.parametrize(
    "space, cause",
    [
        (spaces.Discrete(10**7), "100,000"),
        (spaces.Box(0, 255, (3, 84, 84), np.uint8), "height, width"),
        (spaces.Box(0, 1, (84, 84)), "uint8"),
    ],
)
def test_an_unsupported_observation_is_refused_before_any_file_exists(register_env, space, cause):
    assert cause in get_exit_message(*make_flags(env=register_env(space=space)))
    assert not os.listdir()


def test_a_space_that_cannot_be_flattened_gets_gymnasiums_error(register_env):
    with pytest.raises(ValueError, match="Sequence"):
        dqn.train(make_config(env=register_env(space=spaces.Sequence(BOARD))))


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_an_observation_of_another_size_than_its_space_is_refused(register_env):
    env_id = register_env(observation=np.zeros(1, np.float32))  # It would broadcast to two.

    with pytest.raises(dqn.Refusal, match="observation"):
        dqn.train(make_config(env=env_id))


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_a_wrapper_with_running_statistics_is_refused(register_env, wrapper):
    env_id = register_env(lambda: wrapper(gym.make("CartPole-v1")))

    with pytest.raises(dqn.Refusal, match=wrapper.__name__):
        dqn.train(make_config(env=env_id))


# ---- Atari ----


@pytest.mark.parametrize(
    "settings, probability",
    [
        ({"env": "ALE/Pong-v5"}, 0.25),
        ({"env": "ALE/Pong-v5", "sticky": False}, 0),
        ({"env": PONG}, 0),
        ({"env": PONG, "sticky": True}, 0.25),
        ({"env": PONG, "sticky": False, "env_kwargs": {"repeat_action_probability": 0.5}}, 0.5),
    ],
)
def test_stickiness_comes_from_env_kwargs_then_sticky_then_the_id(settings, probability):
    env = dqn.make_env(dqn.Config(**settings), training=True)

    assert env.unwrapped.ale.getFloat("repeat_action_probability") == probability


@pytest.mark.parametrize(
    "registration",
    [
        {"entry_point": ATARI_ENTRY_POINT, "game": "pong", "obs_type": "ram"},
        {"entry_point": ATARI_ENTRY_POINT, "game": "pong", "max_episode_steps": 20},
        {"entry_point": lambda: gym.make(PONG)},
    ],
    ids=["ram", "time limit", "function"],
)
def test_a_custom_atari_id_is_referred_to_its_script(register_env, registration):
    assert "custom_atari.py" in get_exit_message(*make_flags(env=register_env(**registration)))
    assert not os.listdir()


def test_an_atari_id_with_a_registered_wrapper_is_referred_to_its_script(register_env):
    env_id = register_env(ATARI_ENTRY_POINT, game="pong")
    gym.spec(env_id).additional_wrappers = (wrappers.TransformReward.wrapper_spec(func=abs),)

    assert "custom_atari.py" in get_exit_message(*make_flags(env=env_id))


def test_a_grey_atari_screen_and_a_registered_frame_limit_need_no_script(register_env):
    env_id = register_env(
        ATARI_ENTRY_POINT, game="pong", obs_type="grayscale", max_num_frames_per_episode=40
    )

    dqn.train(make_config(env=env_id, noop_max=0, steps=20, eval_episodes=0))

    assert read_column("train", "length") == [10, 10]
