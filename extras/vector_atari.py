"""Many Atari emulators on ale-py's C++ threads, under dqn.py's rules. It is part of parallel.py."""

import os
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from ale_py.vector_env import AtariVectorEnv
from torch import Tensor

import dqn

# The keywords of an id that AtariVectorEnv also takes
SHARED_KEYWORDS = {
    "game",
    "repeat_action_probability",
    "full_action_space",
    "max_num_frames_per_episode",
}


class VectorStep(NamedTuple):
    """One step of N emulators. A game that ends is reset at once."""

    screens: np.ndarray  # [N, height, width, 3]; the maximum of the last two frames
    rewards: np.ndarray  # [N]; unclipped
    lost_life: np.ndarray  # [N]
    terminated: np.ndarray  # [N]; the game ended by its rules
    truncated: np.ndarray  # [N]; the game reached the emulator's time limit


class VectorAtari(gym.Env):
    """It has the spaces of one environment from dqn.make_env, but steps with send and receive."""

    episode_lengths: int  # of the last game scored; dqn.evaluate reads it
    lives: np.ndarray  # [N]
    result: VectorStep  # of the last finished step

    def __init__(self, config: dqn.Config, emulator_count: int):
        dqn.require(
            config.is_atari and config.is_plain_atari,
            f"parallel.py needs an unmodified Atari id, such as ALE/Pong-v5, not {config.env}",
        )
        self.emulator_count = emulator_count
        self.emulators: Any = None  # They are slow to load, so the first `start` does that.
        self.is_stepping = False

        with dqn.make_env(config, training=True) as env:
            self.observation_space = env.observation_space
            self.action_space = env.action_space
            keywords = env.unwrapped.spec.kwargs
            height, width, *_ = env.unwrapped.observation_space.shape
            has_noop = "NOOP" in env.unwrapped.get_action_meanings()
            sticky_probability = env.unwrapped.ale.getFloat("repeat_action_probability")

        for name in keywords.keys() - SHARED_KEYWORDS - {"frameskip"}:
            is_default = (name, keywords[name]) == ("obs_type", "rgb")
            dqn.require(is_default, f"parallel.py cannot pass {name} to its emulators")

        self.options: dict = {name: keywords[name] for name in keywords.keys() & SHARED_KEYWORDS}
        self.options |= {
            "repeat_action_probability": sticky_probability,
            "frameskip": config.frame_skip,
            "maxpool": config.max_pool and config.frame_skip > 1,
            # ale-py samples the no-op count from 0 to its noop_max − 1.
            "noop_max": config.noop_max + 1 if config.noop_max and has_noop else 0,
            "autoreset_mode": "SameStep",
            # The rest of its preprocessing is off, because it differs from the paper's.
            "img_height": height,
            "img_width": width,
            "grayscale": False,
            "stack_num": 1,
            "use_fire_reset": False,
            "reward_clipping": False,
        }

    def start(self, seed: int, thread_count: int) -> np.ndarray:
        """Starts a new game on every emulator, and returns the screens."""
        if self.emulators is None:
            thread_count = min(thread_count, self.emulator_count)
            self.emulators = AtariVectorEnv(
                num_envs=self.emulator_count, num_threads=thread_count, **self.options
            )
        self.finish_step()
        seeds = np.random.default_rng(seed).integers(2**31, size=self.emulator_count)
        screens, info = self.emulators.reset(seed=seeds)
        self.lives = info["lives"]
        return screens[:, 0]

    def send(self, actions: np.ndarray) -> None:
        """Starts a step on the emulators' threads, and returns at once."""
        self.emulators.send(actions)
        self.is_stepping = True

    def finish_step(self) -> None:
        """Waits for the step in progress, if there is one."""
        if not self.is_stepping:
            return
        self.is_stepping = False
        screens, rewards, terminated, truncated, info = self.emulators.recv()
        lost_life = ~(terminated | truncated) & (info["lives"] < self.lives)
        self.lives = info["lives"]
        truncated &= ~terminated
        self.result = VectorStep(screens[:, 0], rewards, lost_life, terminated, truncated)

    def receive(self) -> VectorStep:
        self.finish_step()
        return self.result

    def close(self) -> None:
        self.finish_step()
        self.emulators = None


def count_cores() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Preprocessor:
    """dqn.preprocess for a batch of screens on a GPU: [N, height, width, 3] → [N, 84, 84]"""

    def __init__(self, height: int, width: int, crop: bool, device: torch.device):
        rows = dqn.box_average(height, dqn.IMAGE_SIZE)
        if crop:  # the rows of dqn.resize_image
            rows = dqn.box_average(height, dqn.IMAGE_SIZE + 26)[18:-8]
        self.rows = rows.to(device)
        self.columns = dqn.box_average(width, dqn.IMAGE_SIZE).to(device)
        self.luminance = torch.from_numpy(dqn.LUMINANCE).to(device)

    def __call__(self, screens: Tensor) -> Tensor:
        grey = (screens * self.luminance).sum(dim=3)
        return (self.rows @ grey @ self.columns.T).round().to(torch.uint8)
