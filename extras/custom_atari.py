"""DQN on an Atari id of your own: RAM observations, wrappers, a time limit, or a function.

    python extras/custom_atari.py --env Pong-v4 --env-kwargs '{"obs_type": "ram"}'
    python extras/custom_atari.py --env my_module:MyPong-v0

Atari's rules apply as in dqn.py: no-op starts, frame skipping, lost lives and clipped rewards.

- With obs_type="ram", the state is the 128 bytes, scaled.
- A registered wrapper acts on each frame. One that skips frames is refused.
- max_episode_steps counts the id's own steps, so the limit in frames is that times its frameskip.
- A function must pass its keywords on to gym.make.

To combine it with your own agent: class Both(CustomAtari, YourAgent).
"""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

import dqn


def get_frame_limit(config: dqn.Config) -> int:
    """The id's max_episode_steps, in frames."""
    spec = gym.spec(config.env.rpartition(":")[2])
    dqn.require(
        spec.max_episode_steps or "max_episode_steps" in config.env_kwargs,
        f"{config.env} has a TimeLimit in its function: give max_episode_steps to gym.register",
    )
    with gym.make(config.env, **config.env_kwargs) as env:
        frameskip = env.get_wrapper_attr("_frameskip")  # A function's is not in the spec.
    return int(config.time_limit * np.mean(frameskip))


def make_custom_atari(config: dqn.Config, training: bool, **options: Any) -> gym.Env:
    dqn.require(config.is_atari, f"{config.env} is not an Atari game: use dqn.py")
    options = dqn.get_atari_options(config) | options
    if config.time_limit:  # `make_atari` makes each of the id's steps one frame.
        options["max_episode_steps"] = get_frame_limit(config)

    with dqn.convert_errors(f"{config.env} must accept AtariEnv's keywords", TypeError):
        env = dqn.CheckedEnv(dqn.make_atari(config, training, **options))
    if config.has_images:
        return dqn.convert_screens(env, config)
    later_of_pair = gym.wrappers.TransformObservation(env, lambda pair: pair[1], None)
    return dqn.convert_vectors(later_of_pair, config)


def check_frame_skip(config: dqn.Config) -> None:
    single_frame = copy.copy(config)
    single_frame.frame_skip = 1
    with make_custom_atari(single_frame, training=True) as env:
        _, before = env.reset(seed=0)
        *_, after = env.step(0)
    frame_count = after["frame_number"] - before["frame_number"]
    dqn.require(frame_count == 1, f"{config.env} skips frames, as dqn.py does: remove its skip")


class CustomAtari(dqn.Agent):
    @staticmethod
    def make_env(config: dqn.Config, training: bool, **options: Any) -> gym.Env:
        check_frame_skip(config)
        return make_custom_atari(config, training, **options)


if __name__ == "__main__":
    dqn.main(CustomAtari)
