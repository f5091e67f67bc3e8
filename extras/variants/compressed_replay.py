"""A compressed replay: DQN with another storage format, for a computer with little memory.

    python extras/variants/compressed_replay.py --env PongNoFrameskip-v4

Atari's images are mostly background, and a state's four are nearly alike, so zlib shrinks a whole
state to less than one raw image. A replay needs only the four methods that the loop and the
checkpoint call: add, sample, state_dict and load_state_dict.
"""

import zlib
from typing import Any

import numpy as np
import torch

import dqn

FIRST, ACTION, REWARD, TERMINAL, SPAN = range(5)  # the table's columns


class CompressedMemory:
    """Each state is stored once, under an index. A transition's s is FIRST; s' is FIRST + SPAN."""

    def __init__(self, config: dqn.Config, shape: tuple[int, ...]) -> None:
        self.config = config
        self.shape = shape
        self.dtype = np.uint8 if len(shape) == 3 else np.float32
        self.size = config.replay_size

        self.states: dict[int, Any] = {}  # compressed
        self.newest = -1  # the last state's index
        self.table = np.zeros((self.size, 5))  # Transition t is in row t mod size.
        self.count = 0  # transitions ever added
        self.episode_step = 0  # transitions so far in this episode

    def store_state(self, state: np.ndarray) -> None:
        self.newest += 1
        self.states[self.newest] = zlib.compress(state.astype(self.dtype).tobytes(), level=1)

    def decompress_states(self, indices: np.ndarray) -> torch.Tensor:
        raw = bytearray().join(zlib.decompress(self.states[int(index)]) for index in indices)
        return torch.from_numpy(np.frombuffer(raw, self.dtype).reshape(-1, *self.shape))

    def add(
        self,
        state: np.ndarray,
        action: int,
        reward: float,
        next_state: np.ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        if self.episode_step == 0:  # Otherwise it was stored a step ago, as s'.
            self.store_state(state)
        self.table[self.count % self.size] = (self.newest, action, 0, 0, 0)
        self.store_state(next_state)

        # The step belongs to this transition and, with n-step returns, to those just before it.
        for offset in range(min(self.config.n_step, self.episode_step + 1, self.size)):
            row = self.table[(self.count - offset) % self.size]
            row[REWARD] += self.config.gamma**offset * reward
            row[TERMINAL] = terminated
            row[SPAN] = offset + 1

        self.count += 1
        self.episode_step = 0 if terminated or truncated else self.episode_step + 1

        if self.count > self.size:  # The transition just evicted leaves one or two states unused.
            oldest = int(self.table[self.count % self.size, FIRST])
            self.states.pop(oldest - 1, None)
            self.states.pop(oldest - 2, None)

    def sample(self, n: int, rng: np.random.Generator) -> dqn.Batch:
        indices = rng.integers(max(0, self.count - self.size), self.count, size=n)
        rows = self.table[indices % self.size]
        return dqn.Batch(
            states=self.decompress_states(rows[:, FIRST]),
            actions=torch.tensor(rows[:, ACTION]).long(),
            rewards=torch.tensor(rows[:, REWARD]).float(),
            next_states=self.decompress_states(rows[:, FIRST] + rows[:, SPAN]),
            terminals=torch.tensor(rows[:, TERMINAL]).float(),
            spans=torch.tensor(rows[:, SPAN]).long(),
            indices=torch.from_numpy(indices),
        )

    def state_dict(self) -> dict[str, Any]:
        """A million tensors would take minutes to save, so the states go in packs of a thousand."""
        indices = list(self.states)
        packs = []
        for start in range(0, len(indices), 1000):
            states = [self.states[index] for index in indices[start : start + 1000]]
            pack = {
                "first": indices[start],
                "bytes": torch.frombuffer(bytearray().join(states), dtype=torch.uint8),
                "lengths": torch.tensor([len(state) for state in states]),
            }
            self.use_pack(pack)  # frees the originals, so that saving does not double the memory
            packs.append(pack)
        table = torch.from_numpy(self.table[: self.count])
        return {"packs": packs, "table": table, "count": self.count, "newest": self.newest}

    def use_pack(self, pack: dict[str, Any]) -> None:
        ends = pack["lengths"].cumsum(dim=0).numpy()
        views = np.split(pack["bytes"].numpy(), ends[:-1])
        self.states.update(enumerate(views, start=pack["first"]))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for pack in state["packs"]:
            self.use_pack(pack)
        self.table[: state["count"]] = state["table"].numpy()
        self.count = state["count"]
        self.newest = state["newest"]


class Compressed(dqn.Agent):
    replay_class = CompressedMemory


if __name__ == "__main__":
    dqn.main(Compressed)
