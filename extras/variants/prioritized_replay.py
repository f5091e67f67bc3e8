"""Prioritised replay (Schaul et al. 2016): DQN with another way to sample.

    python extras/variants/prioritized_replay.py --env CartPole-v1

Most transitions teach nothing new. Here each is sampled in proportion to its priority p, which
grows with its last TD error. That biases the gradient, so a weight w scales each one back down:

    p = (|δ| + 0.001)^α
    w = p^−β, divided by the batch's largest; β rises to 1, where the bias is gone
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import dqn


@dataclass
class PrioritizedConfig(dqn.Config):
    alpha: float = 0.6  # how much the error matters to sampling; 0 is uniform
    beta: float = 0.4  # how much of the bias is corrected at the start


class PrioritizedMemory(dqn.ReplayMemory):
    """A sum tree samples from a million priorities in 20 steps. A node is its children's sum:

            10              Node k has the children 2k and 2k + 1, and the root is node 1.
         4       6          To sample, pick a point in [0, 10), say 7. It is past the left 4, so go
       3   1   2   4        right with 3; that is past the left 2, so go right again.
    """  # fmt: skip

    def __init__(self, config: dqn.Config, shape: tuple[int, ...]) -> None:
        super().__init__(config, shape)
        self.depth = (self.size - 1).bit_length()
        self.first_leaf = 2**self.depth
        self.tree = np.zeros(2 * self.first_leaf)
        self.max_priority = 1.0  # A new transition gets this priority, so that it is soon sampled.

    def get_leaves(self, indices: Any) -> Any:
        return self.first_leaf + indices % self.size

    def prioritize(self, indices: Any, priorities: Any) -> None:
        nodes = self.get_leaves(indices)
        self.tree[nodes] = priorities
        self.max_priority = max(self.max_priority, float(np.max(priorities)))
        for _ in range(self.depth):
            nodes = nodes // 2
            self.tree[nodes] = self.tree[2 * nodes] + self.tree[2 * nodes + 1]

    def add(self, *transition: Any) -> None:
        super().add(*transition)
        self.prioritize(self.count - 1, self.max_priority)

    def choose(self, n: int, rng: np.random.Generator) -> np.ndarray:
        points = rng.random(n) * self.tree[1]
        nodes = np.ones(n, np.int64)
        for _ in range(self.depth):
            left = self.tree[2 * nodes]
            go_right = (points >= left) & (self.tree[2 * nodes + 1] > 0)  # Never into empty slots.
            points -= left * go_right
            nodes = 2 * nodes + go_right

        # Which transition is in that leaf now? The newest whose index maps to it.
        newest = self.count - 1
        return newest - (newest - (nodes - self.first_leaf)) % self.size

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "tree": torch.from_numpy(self.tree),
            "highest": self.max_priority,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.max_priority = state["highest"]

        # A run that is given more steps may get a larger replay, and so a larger tree.
        saved = state["tree"].numpy()
        indices = np.arange(min(self.count, self.size))
        if self.count:
            self.prioritize(indices, saved[len(saved) // 2 + indices])


class Prioritized(dqn.Agent):
    config_class = PrioritizedConfig
    replay_class = PrioritizedMemory
    config: PrioritizedConfig
    replay: PrioritizedMemory

    def __init__(self, config: PrioritizedConfig, shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__(config, shape, n_actions)
        self.beta = config.beta
        self.mean_error: float | None = None  # of the last batch

    def td_errors(self, batch: dqn.Batch) -> Tensor:
        """The same δ, but each transition's gradient is scaled by w, whatever the loss."""
        errors = super().td_errors(batch)
        indices = batch.indices.cpu().numpy()

        weights = self.replay.tree[self.replay.get_leaves(indices)] ** -self.beta
        scale = torch.from_numpy(weights / weights.max()).float().to(self.device)
        scale = scale.view(-1, *[1] * (errors.ndim - 1))  # A transition may have many errors.
        errors.register_hook(lambda gradient: scale * gradient)

        magnitudes = errors.detach().abs().reshape(len(indices), -1).mean(dim=1).cpu().numpy()
        self.replay.prioritize(indices, (magnitudes + 0.001) ** self.config.alpha)
        self.mean_error = float(magnitudes.mean())
        return errors

    def learn(self, batch: dqn.Batch, step: int) -> Tensor:
        updates_left = (self.config.steps - step) // self.config.train_every
        self.beta += (1 - self.beta) / (updates_left + 1)  # linear, from its current value to 1
        loss = super().learn(batch, step)
        dqn.require(self.mean_error is not None, "priorities need a loss that calls td_errors")
        return loss

    def metrics(self) -> dict[str, float | None]:
        return {"mean_td_error": self.mean_error, "beta": self.beta}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"beta": self.beta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]


if __name__ == "__main__":
    dqn.main(Prioritized)
