"""parallel.py's replay against a naive list."""

import re
from itertools import count

import numpy as np
import pytest
import torch
from device_replay import DeviceReplay, ImageRing, gather_states
from helpers import needs_cuda

import dqn

CPU = torch.device("cpu")
EMULATOR_COUNT = 3


class NaiveEmulator:
    """Keeps each episode's steps as (row, state, action, reward, next_state, terminated)."""

    def __init__(self):
        self.episodes = []

    def start_episode(self, image):
        self.state = (0, 0, 0, image)
        self.episodes.append([])

    def add(self, row, action, reward, image, terminated, truncated):
        next_state = (0, 0, 0, 0) if terminated else (*self.state[1:], image)
        if not truncated:
            self.episodes[-1].append((row, self.state, action, reward, next_state, terminated))
        self.state = next_state
        if terminated or truncated:
            self.start_episode(image)

    def get_transitions(self, oldest_row, n_step):
        for episode in self.episodes:
            for index, (row, state, action, *_) in enumerate(episode):
                steps = episode[index : index + n_step]
                reward = sum(0.5**offset * step[3] for offset, step in enumerate(steps))
                if row >= oldest_row:
                    yield state, action, reward, *steps[-1][4:], len(steps)


def write_images(replay, image_ids):
    images = [next(image_ids) for _ in range(EMULATOR_COUNT)]
    replay.ring.images[replay.ring.state_indices[:, -1]] = torch.tensor(images).byte()[
        :, None, None
    ]
    return images


def batch_to_set(batch):
    states, next_states = (
        map(tuple, x[:, :, 0, 0].tolist()) for x in (batch.states, batch.next_states)
    )
    actions, rewards, terminals, spans = (
        x.tolist() for x in (batch.actions, batch.rewards, batch.terminals, batch.spans)
    )
    return set(zip(states, actions, rewards, next_states, terminals, spans, strict=True))


@pytest.mark.parametrize("row_count", [2, 7])
@pytest.mark.parametrize("n_step", [1, 3])
def test_it_samples_exactly_what_a_naive_list_holds_through_wraps_and_resumes(row_count, n_step):
    config = dqn.Hyperparameters(replay_size=row_count * EMULATOR_COUNT, n_step=n_step, gamma=0.5)
    emulators = [NaiveEmulator() for _ in range(EMULATOR_COUNT)]
    rng, image_ids = np.random.default_rng(0), count(1)
    replay = DeviceReplay(config, EMULATOR_COUNT, CPU)

    for row in range(80):
        if row % 19 == 0:  # A resume takes a row, and starts new games.
            saved = replay.state_dict()
            replay = DeviceReplay(config, EMULATOR_COUNT, CPU)
            replay.load_state_dict(saved)
            replay.start_episodes()
            for emulator, image in zip(emulators, write_images(replay, image_ids), strict=True):
                emulator.start_episode(image)
            continue

        actions, rewards = rng.integers(9, size=(2, EMULATOR_COUNT))
        endings = rng.choice(["", "terminated", "truncated"], EMULATOR_COUNT, p=[0.75, 0.15, 0.1])
        flags = endings == "terminated", endings == "truncated"
        replay.add(actions, rewards, *flags)
        images = write_images(replay, image_ids)

        expected = set()
        for emulator, *step in zip(emulators, actions, rewards, images, *flags, strict=True):
            emulator.add(row, *step)
            expected |= set(emulator.get_transitions(row + 1 - row_count, n_step))
        assert batch_to_set(replay.sample(300, rng)) == expected


def test_it_samples_uniformly_around_truncated_transitions():
    replay = DeviceReplay(dqn.Hyperparameters(replay_size=100), 2, CPU)
    replay.start_episodes()
    for row in range(3):
        truncated = np.array([row == 1, False])
        replay.add(np.array([row, row + 3]), np.zeros(2), np.zeros(2, bool), truncated)

    integers, _ = replay.sample_transitions(20_000, np.random.default_rng(0))
    fractions = np.bincount(integers[:, -2]) / 20_000
    assert fractions == pytest.approx([0.2, 0, 0.2, 0.2, 0.2, 0.2], abs=0.015)


def test_a_replay_of_only_truncated_transitions_is_an_error_and_not_a_hang():
    replay = DeviceReplay(dqn.Hyperparameters(replay_size=100), 2, CPU)
    replay.start_episodes()
    with pytest.raises(dqn.Refusal, match="truncated"):
        replay.sample(4, np.random.default_rng(0))


def test_a_checkpoint_holds_only_the_images_written_so_far(tmp_path):
    replay = DeviceReplay(dqn.Hyperparameters(replay_size=10_000), 4, CPU)
    replay.start_episodes()
    torch.save(replay.state_dict(), "replay.pt")
    assert (tmp_path / "replay.pt").stat().st_size < 20 * 84 * 84


def get_suggested_size(device):
    with pytest.raises(dqn.Refusal, match="--replay-size") as refusal:
        DeviceReplay(dqn.Hyperparameters(), 32, device)
    size = int(re.search(r"--replay-size (\d+)", str(refusal.value))[1])
    DeviceReplay(dqn.Hyperparameters(replay_size=size), 32, device)
    return size


def test_a_replay_too_large_for_the_host_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(dqn, "get_memory_limit", lambda: 2e9)
    assert 100_000 < get_suggested_size(CPU) < 120_000


@needs_cuda
def test_a_replay_too_large_for_the_gpu_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4e9, 4e9))
    assert 400_000 < get_suggested_size(torch.device("cuda")) < 430_000


@needs_cuda
def test_the_gpu_indexes_images_beyond_a_32_bit_offset():
    images = ImageRing(20_000, 32, torch.device("cuda")).images  # 4.5 GB
    indices = torch.tensor([[1, 310_000, 610_000, 640_000]], device="cuda")
    expected = torch.randint(256, (4, 84, 84), dtype=torch.uint8, device="cuda")

    images[indices[0]] = expected
    assert torch.equal(images[640_000], expected[3])
    assert torch.equal(gather_states(images, indices)[0], expected)
