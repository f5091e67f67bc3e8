"""Agents and functions that several files of runner tests share."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from helpers import read_log

import dqn


@dataclass
class ExtendedConfig(dqn.Config):
    tau: float = 1  # fraction of Q in each soft update
    floor: int = -10
    gamma: float = 0.5
    target_every: int = 10_000


class CountingAgent(dqn.Agent):
    """It has settings, a metric and saved state of its own."""

    config_class = ExtendedConfig
    update_count = 0

    def learn(self, batch, step):
        self.update_count += 1
        return super().learn(batch, step)

    def metrics(self):
        return {"updates, total": self.update_count} if self.update_count else {}

    def state_dict(self):
        return super().state_dict() | {"step": self.update_count}  # also a key of the checkpoint

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.update_count = state["step"]


class StochasticAgent(dqn.Agent):
    """Samples from its device's generator whenever it acts, as a noisy layer does."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.samples = []

    def act(self, state, epsilon, rng):
        self.samples.append(torch.rand((), device=self.device).item())
        return (super().act(state, epsilon, rng) + (self.samples[-1] < 0.5)) % self.n_actions

    def mean_max_q(self):
        torch.rand((), device=self.device)
        return super().mean_max_q()


def make_callback_agent(callbacks):
    """An agent class that calls callbacks[step]() at the start of the update of that step."""

    class CallbackAgent(dqn.Agent):
        def learn(self, batch, step):
            if step in callbacks:
                callbacks[step]()
            return super().learn(batch, step)

    return CallbackAgent


def make_scripted_agent(scores):
    """An agent class whose evaluations have these scores, in order."""
    remaining_scores = iter(scores)

    class ScriptedAgent(dqn.Agent):
        def play_games(self, env, rng):
            yield next(remaining_scores)

    return ScriptedAgent


@contextmanager
def start_python(*arguments, **options):
    """A Python process with piped output, which is killed if it outlives the block."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def count_logged_games():
    return len(read_log("train")) if os.path.exists("run/train.csv") else 0


def read_column(log_name, column, directory="run"):
    return [float(row[column]) for row in read_log(log_name, directory)]


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}


def assert_logs_are_consistent():
    """No row is incomplete, repeated or out of order."""
    for log_name in "train", "eval":
        for row in read_log(log_name):
            assert None not in (*row, *row.values())

        steps = read_column(log_name, "step")
        assert steps == sorted(set(steps))
