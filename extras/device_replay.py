"""Replay for many emulators, with its images on the device. It is part of parallel.py.

Each step of N emulators adds a row of N images to a ring on the device, and a row of N transitions
to a ring on the host. A state is just the indices of its four images, so the host does all the
index arithmetic, and the device makes a batch with one gather.
"""

import numpy as np
import torch
from torch import Tensor

import dqn

STACK_SIZE = dqn.STACK_SIZE

# A transition is 10 integers and 2 floats, so that a minibatch is two copies to the device.
# These are the columns of DeviceReplay.integers and of DeviceReplay.floats.
STATE = slice(0, STACK_SIZE)
NEXT_STATE = slice(STACK_SIZE, 2 * STACK_SIZE)
ACTION, SPAN = 2 * STACK_SIZE, 2 * STACK_SIZE + 1
REWARD, TERMINAL = 0, 1


class ImageRing:
    """The last row_count images of each emulator. Image 0 is zeros, and pads a new episode."""

    def __init__(self, row_count: int, emulator_count: int, device: torch.device):
        self.row_count = row_count
        self.emulator_count = emulator_count
        shape = (1 + row_count * emulator_count, dqn.IMAGE_SIZE, dqn.IMAGE_SIZE)
        self.images = torch.empty(shape, dtype=torch.uint8, device=device)
        self.images[0] = 0

        self.added_count = 0  # rows
        self.state_indices = np.zeros((emulator_count, STACK_SIZE), np.int64)  # the newest

    def append_row(self, is_new_episode: np.ndarray) -> None:
        """Appends a row's indices to `state_indices`. The caller then writes the images there."""
        first_index = 1 + self.added_count % self.row_count * self.emulator_count
        self.added_count += 1
        self.state_indices = np.roll(self.state_indices, -1, axis=1)
        self.state_indices[is_new_episode] = 0
        self.state_indices[:, -1] = first_index + np.arange(self.emulator_count)


class DeviceReplay:
    """The last replay_size transitions, in whole rows, sampled uniformly with replacement.

    The emulators do not report the screen at which a time limit ends a game, so that transition has
    no s'. It gets a span of 0 and is never sampled, and those before it bootstrap as usual.
    """

    def __init__(self, config: dqn.Config, emulator_count: int, device: torch.device):
        self.config = config
        self.emulator_count = emulator_count
        self.row_count = config.replay_size // emulator_count
        dqn.require(
            self.row_count >= 2,
            f"replay_size is {config.replay_size}: it must be at least twice num_envs",
        )
        check_memory(config, emulator_count, device)

        # The extra rows hold 3 earlier images for the oldest s, and 1 for the newest s'.
        self.ring = ImageRing(self.row_count + STACK_SIZE, emulator_count, device)
        self.integers = np.zeros((self.row_count, emulator_count, SPAN + 1), np.int64)
        self.floats = np.zeros((self.row_count, emulator_count, 2), np.float32)
        self.episode_steps = np.zeros(emulator_count, np.int64)

    def start_episodes(self) -> None:
        """Starts an episode on every emulator, by adding a row of truncated transitions.

        Those are never sampled. The row allocates the indices of the first images.
        """
        zeros = np.zeros(self.emulator_count, bool)
        self.add(zeros, zeros, terminated=zeros, truncated=~zeros)

    def add(
        self,
        actions: np.ndarray,
        rewards: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
    ) -> None:
        """One transition from each emulator. The caller then writes the newest images."""
        t = self.ring.added_count
        row = t % self.row_count
        self.integers[row, :, STATE] = self.ring.state_indices
        self.integers[row, :, ACTION] = actions
        self.integers[row, :, SPAN] = 0
        self.floats[row] = 0

        self.ring.append_row(terminated | truncated)
        next_states = self.ring.state_indices * ~terminated[:, None]  # image 0 after a terminal

        # The step belongs to this transition and, with n-step returns, to those just before it.
        for offset in range(min(self.config.n_step, self.row_count)):
            row = (t - offset) % self.row_count
            (emulators,) = np.nonzero(~truncated & (self.episode_steps >= offset))
            self.integers[row, emulators, NEXT_STATE] = next_states[emulators]
            self.integers[row, emulators, SPAN] = offset + 1
            self.floats[row, emulators, REWARD] += self.config.gamma**offset * rewards[emulators]
            self.floats[row, emulators, TERMINAL] = terminated[emulators]

        self.episode_steps = np.where(terminated | truncated, 0, self.episode_steps + 1)

    def sample_transitions(self, n: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """The integers and floats of n transitions, on the host."""
        integers = self.integers[: self.ring.added_count].reshape(-1, SPAN + 1)
        floats = self.floats[: self.ring.added_count].reshape(-1, 2)

        indices = rng.integers(len(integers), size=n)
        while (is_invalid := integers[indices, SPAN] == 0).any():
            has_valid = not is_invalid.all() or integers[:, SPAN].any()
            dqn.require(has_valid, "every game was truncated at its first step")
            indices[is_invalid] = rng.integers(len(integers), size=is_invalid.sum())
        return torch.from_numpy(integers[indices]), torch.from_numpy(floats[indices])

    def gather_batch(self, integers: Tensor, floats: Tensor) -> dqn.Batch:
        """The Batch of transitions from `sample_transitions`, which must be on the device."""
        return dqn.Batch(
            states=gather_states(self.ring.images, integers[:, STATE]),
            actions=integers[:, ACTION],
            rewards=floats[:, REWARD],
            next_states=gather_states(self.ring.images, integers[:, NEXT_STATE]),
            terminals=floats[:, TERMINAL],
            spans=integers[:, SPAN],
            indices=integers.new_empty(0),  # The default is on the host, which a graph cannot read.
        )

    def sample(self, n: int, rng: np.random.Generator) -> dqn.Batch:
        tensors = self.sample_transitions(n, rng)
        return self.gather_batch(*(x.to(self.ring.images.device) for x in tensors))

    def split_images(self) -> tuple[Tensor, ...]:
        """The images written so far, as 100 views."""
        filled_count = 1 + self.ring.added_count * self.emulator_count
        return self.ring.images[:filled_count].tensor_split(100)

    def state_dict(self) -> dict:
        # torch.save writes a view's whole storage, but from_numpy gives each view its own.
        added_count = self.ring.added_count
        return {
            "row_count": added_count,
            "chunks": [torch.from_numpy(chunk.cpu().numpy()) for chunk in self.split_images()],
            "integers": torch.from_numpy(self.integers[:added_count]),
            "floats": torch.from_numpy(self.floats[:added_count]),
        }

    def load_state_dict(self, state: dict) -> None:
        added_count = self.ring.added_count = state["row_count"]
        self.integers[:added_count] = state.pop("integers").numpy()
        self.floats[:added_count] = state.pop("floats").numpy()
        for chunk in self.split_images():
            chunk.copy_(state["chunks"].pop(0))  # freed one by one


def gather_states(images: Tensor, indices: Tensor) -> Tensor:
    """[B, 4] indices → [B, 4, 84, 84]"""
    if images.is_cuda:
        return images[indices]
    return images.index_select(0, indices.flatten()).unflatten(0, indices.shape)  # faster on a CPU


def check_memory(config: dqn.Config, emulator_count: int, device: torch.device) -> None:
    """A GPU allocates the whole ring at once. The host holds it too, if only to save it."""
    transition_bytes = dqn.IMAGE_SIZE**2 + 8 * (SPAN + 1) + 4 * 2  # image, integers and floats
    reserved_bytes = 1e9  # for torch, the networks and the graphs

    host_bytes = 0.9 * dqn.get_memory_limit() - reserved_bytes  # A tenth is for the system.
    limits = [("memory", min(config.replay_size, config.steps), host_bytes)]
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
        limits.append(("the GPU", config.replay_size, free_bytes - reserved_bytes))

    for name, size, available_bytes in limits:
        capacity = max(available_bytes, 5e7) // transition_bytes - STACK_SIZE * emulator_count
        dqn.require(
            size <= capacity,
            f"replay would not fit in {name}: use --replay-size {capacity:.0f} or less",
        )
