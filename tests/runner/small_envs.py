"""Small environments whose correct results are known."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class RandomReward(gym.Env):
    """Games of ten steps. Rewards come from the global generators, and states from the space.

    On this instance's step number `fault_step`, `fault(observation, reward)` replaces both values.
    """

    def __init__(self, space=None, observation=None, fault=None, fault_step=125):
        self.observation_space = spaces.Box(0, 1, (2,)) if space is None else space
        self.action_space = spaces.Discrete(2)
        self.observation = observation
        self.fault = fault
        self.fault_step = fault_step
        self.total_step_count = 0

    def get_observation(self):
        return self.observation_space.sample() if self.observation is None else self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action):
        self.step_count += 1
        self.total_step_count += 1

        observation = self.get_observation()
        reward = random.random() + np.random.rand()
        if self.fault and self.total_step_count == self.fault_step:
            observation, reward = self.fault(observation, reward)
        return observation, reward, self.step_count == 10, False, {}


def raise_simulator_error(observation, reward):
    raise RuntimeError("the simulator failed")


class StepCounter(gym.Env):
    """Never ends, and pays a float64 20. It reuses one array (its step count) and one info dict."""

    observation_space = spaces.Box(0, np.inf, (1,), np.float64)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1)
        self.info = {"episode": 1}
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, np.float64(20), np.False_, np.False_, self.info


class FinalReward(gym.Env):
    """Games of `length` steps. Only the last pays, and it has terminated = `terminal_flag`."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, reward=100.0, terminal_flag=True):
        self.length = length
        self.reward = reward
        self.terminal_flag = terminal_flag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.step_count += 1
        state = np.float32([self.step_count / self.length])
        if self.step_count == self.length:
            return state, self.reward, self.terminal_flag, False, {}
        return state, 0.0, False, False, {}


class DeclaredBound(gym.Env):
    """Pays 1 for telling whether a price in [0, 100) is above 50. `high` changes only the space."""

    action_space = spaces.Discrete(2)

    def __init__(self, high=100.0):
        self.observation_space = spaces.Box(0, high, (1,))

    def sample_state(self):
        self.price = self.np_random.uniform(0, 100)
        return np.float32([self.price])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_state(), {}

    def step(self, action):
        reward = float(action == (self.price > 50))
        self.step_count += 1
        return self.sample_state(), reward, self.step_count == 20, False, {}


class DarkBall(gym.Env):
    """A black ball of 16 pixels crosses a white screen, 4 pixels a frame."""

    observation_space = spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def __init__(self, reuses_array=False):
        self.reuses_array = reuses_array
        self.screen = np.zeros((84, 84, 3), np.uint8)

    def draw_screen(self):
        self.screen[:] = 255
        self.screen[40:44, self.x : self.x + 4] = 0
        return self.screen if self.reuses_array else self.screen.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0
        return self.draw_screen(), {}

    def step(self, action):
        self.x += 4
        return self.draw_screen(), 0.0, self.x >= 80, False, {}


class SharedWindow(FinalReward):
    """close() shuts a window that all instances share, as pygame.quit() does."""

    is_open = False

    def __init__(self):
        super().__init__()
        SharedWindow.is_open = True

    def step(self, action):
        if not SharedWindow.is_open:
            raise RuntimeError("the window is closed")
        return super().step(action)

    def close(self):
        SharedWindow.is_open = False
