"""Neural fitted Q-iteration (Riedmiller 2005), DQN's ancestor. For small tasks only.

    python extras/nfq.py --env CartPole-v1

Collect transitions first, and keep them all. Then, in each iteration, fix every target with the
previous network and fit a new network to them. Where DQN takes one small step for each minibatch,
NFQ solves a whole regression problem, so its cost grows with its experience.

In dqn.py's terms the warm-up is the collection, and each "update" after it is one iteration.
Between iterations the newest network plays `--train-every` more steps, which join the set.
"""

import sys

import numpy as np
import torch

import dqn

EPOCH_COUNT = 60  # passes over all the transitions in one iteration

# The values are ours. Copying at every step keeps the target equal to "the previous network".
dqn.PRESETS["nfq"] = dict(
    warmup_steps=5_000, steps=11_000, train_every=100, target_every=1, gamma=0.95, hidden=32,
    epsilon_steps=0, eval_every=500, eval_episodes=5, eval_epsilon=0.0,
)  # fmt: skip


class FullBatchReplay(dqn.ReplayMemory):
    def choose(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return np.arange(max(0, self.count - self.size), self.count)


class NFQ(dqn.Agent):
    replay_class = FullBatchReplay

    def learn(self, batch: dqn.Batch, step: int) -> torch.Tensor:
        batch = batch.to(self.device)
        targets = self.td_target(batch)
        new_network = self.network_class(self.config, self.shape, self.n_actions)
        self.online.load_state_dict(new_network.state_dict())
        # Rprop follows only the gradient's signs, and so needs whole batches.
        optimizer = torch.optim.Rprop(self.online.parameters())
        for _ in range(EPOCH_COUNT):
            values = self.online(batch.states).gather(1, batch.actions[:, None]).squeeze(1)
            loss = torch.nn.functional.mse_loss(values, targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()


if __name__ == "__main__":
    dqn.main(NFQ, ["--preset", "nfq", *sys.argv[1:]])
