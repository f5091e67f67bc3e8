import gymnasium as gym
import pytest
from small_envs import RandomReward


@pytest.fixture
def register_env(monkeypatch):
    """register_env(...) gives an environment an id for one test, and returns that id."""

    def register(entry_point=RandomReward, max_episode_steps=None, **kwargs):
        spec = gym.envs.registration.EnvSpec(
            "Temporary-v0", entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs
        )
        monkeypatch.setitem(gym.registry, spec.id, spec)
        return spec.id

    return register
