"""parallel.py's emulators and images against dqn.py's."""

import numpy as np
import pytest
import torch
from helpers import BREAKOUT, PONG, needs_cuda
from vector_atari import Preprocessor, VectorAtari

import dqn


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    "settings",
    [
        {"env": BREAKOUT},
        {"env": "AdventureNoFrameskip-v4"},  # 250 rows
        {"env": PONG, "crop": True, "frame_skip": 5},
        {"env": "SpaceInvadersNoFrameskip-v4", "frame_skip": 1},
    ],
)
def test_images_and_rewards_are_those_of_dqn_py(settings, device):
    config = dqn.Config(noop_max=0, **settings)
    single = dqn.make_env(config, training=False)
    single.reset(seed=0)

    with VectorAtari(config, 1) as vector:
        screens = vector.start(seed=0, thread_count=1)
        preprocess = Preprocessor(*screens.shape[1:3], config.crop, torch.device(device))
        for action in np.random.default_rng(0).integers(4, size=100):
            state, reward, *_ = single.step(action)
            vector.send(np.array([action]))
            result = vector.receive()

            (screen,) = result.screens
            assert np.array_equal(dqn.preprocess(screen, screen, config.crop), state[-1])
            assert result.rewards == [reward]

            # Sums in another order may round a tie the other way.
            image = preprocess(torch.from_numpy(result.screens).to(device))[0].cpu().numpy()
            assert np.abs(image.astype(int) - state[-1]).max() <= 1
            assert (image != state[-1]).mean() < 0.002


def test_breakout_loses_four_lives_and_then_terminates():
    endings = []
    with VectorAtari(dqn.Config(env=BREAKOUT), 1) as env:
        env.start(seed=0, thread_count=1)
        while "terminated" not in endings:
            env.send(np.array([1]))
            result = env.receive()
            names = ["lost_life", "terminated", "truncated"]
            endings += [name for name in names if getattr(result, name)]
    assert endings == ["lost_life"] * 4 + ["terminated"]


def test_the_emulators_time_limit_truncates():
    config = dqn.Config(noop_max=0, env_kwargs={"max_num_frames_per_episode": 12})
    flags = []
    with VectorAtari(config, 1) as env:
        env.start(seed=0, thread_count=1)
        for _ in range(3):
            env.send(np.array([0]))
            result = env.receive()
            flags.append((result.terminated.item(), result.truncated.item()))
    assert flags == [(False, False), (False, False), (False, True)]


@pytest.mark.parametrize(
    "settings, probability, action_count",
    [({}, 0, 6), ({"env": "ALE/Pong-v5"}, 0.25, 6), ({"preset": "machado2018"}, 0.25, 18)],
)
def test_sticky_actions_and_the_action_set_follow_the_settings(settings, probability, action_count):
    with VectorAtari(dqn.Config(**settings), 1) as env:
        env.start(seed=0, thread_count=1)
        assert env.options["repeat_action_probability"] == probability
        assert env.emulators.single_action_space.n == env.action_space.n == action_count


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"env": "CartPole-v1"}, "unmodified Atari"),
        ({"env_kwargs": {"obs_type": "ram"}}, "unmodified Atari"),
        ({"env_kwargs": {"mode": 1}}, "mode"),
    ],
)
def test_an_unsupported_environment_is_refused(settings, cause):
    with pytest.raises(dqn.Refusal, match=cause):
        VectorAtari(dqn.Config(**settings), 1)
