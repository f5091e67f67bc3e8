import os
import re
import weakref
from pathlib import Path

import pytest
import torch
from helpers import PONG, make_config, posix_only, read_checkpoint

import dqn


@posix_only
@pytest.mark.parametrize(
    "cgroup, limit_file",
    [("0::/job/task", "job/memory.max"), ("4:memory:/docker/1", "memory/memory.limit_in_bytes")],
    ids=["cgroup v2", "cgroup v1"],
)
def test_the_memory_limit_of_an_ancestor_cgroup_applies(cgroup, limit_file, monkeypatch):
    files = {
        "/proc/self/cgroup": cgroup + "\n",
        "/sys/fs/cgroup/job/task/memory.max": "max\n",
        "/sys/fs/cgroup/" + limit_file: "1000\n",
    }

    def read_text(path):
        if str(path) not in files:
            raise FileNotFoundError(path)
        return files[str(path)]

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_text", read_text)
        limit = dqn.get_memory_limit()

    assert limit == 1000


def test_an_oversized_replay_is_refused_with_a_size_that_fits(monkeypatch):
    monkeypatch.setattr(dqn, "get_memory_limit", lambda: 1e9)

    with pytest.raises(dqn.Refusal, match="replay.size") as refusal:
        dqn.train(make_config(env=PONG, steps=10**6, replay_size=50_000))
    assert not os.listdir()

    size = int(re.search(r"replay.size (\d+)", str(refusal.value))[1])
    assert size == pytest.approx((0.8 * 1e9 - 0.6e9) / 7100, rel=0.01)

    with dqn.set_up(make_config(env=PONG, steps=10**6, replay_size=size)) as (agent, _):
        assert agent.replay.size == size


def test_a_replay_that_cannot_be_allocated_is_refused():
    with pytest.raises(dqn.Refusal, match="replay.size"):
        dqn.train(make_config(steps=1e15, replay_size=1e15))


def test_a_small_machine_accepts_a_short_run_at_the_default_replay_size(monkeypatch):
    monkeypatch.setattr(dqn, "get_memory_limit", lambda: 5e8)

    dqn.train(make_config(env=PONG, steps=10, eval_episodes=0))

    assert read_checkpoint()["step"] == 10


def test_a_resume_may_use_the_memory_that_a_new_run_leaves_free(monkeypatch):
    monkeypatch.setattr(dqn, "get_memory_limit", lambda: 1e9)
    config = make_config(env=PONG, steps=10**6, replay_size=50_000)  # 0.35 GB

    with dqn.set_up(config, start=1) as (agent, _):
        assert agent.replay.size == 50_000


def test_a_lack_of_memory_in_loading_is_reported_as_such(monkeypatch):
    def fail_to_allocate(*arguments, **options):
        raise RuntimeError("can't allocate memory")

    dqn.train(make_config())
    monkeypatch.setattr(torch, "load", fail_to_allocate)

    with pytest.raises(dqn.Refusal, match="can't allocate memory"):
        dqn.resume("run")


def test_a_run_does_not_retain_the_loss_tensors_of_a_game():
    """Small tensors that outlive their update fragment the heap."""
    references, retained_counts = [], []

    class LossTracking(dqn.Agent):
        def learn(self, batch, step):
            retained_counts.append(sum(reference() is not None for reference in references))
            loss = super().learn(batch, step)
            references.append(weakref.ref(loss))
            return loss

    dqn.train(make_config(env="MountainCar-v0", steps=150), LossTracking)  # within one game

    assert len(retained_counts) > 20
    assert max(retained_counts) <= 1
