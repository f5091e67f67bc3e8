"""Dueling networks (Wang et al. 2016): DQN with another network.

    python extras/variants/dueling.py --env CartPole-v1

In many states the action hardly matters. DQN must learn a state's value once for each action.
Here one output learns the state's value V, from every transition, and the others learn only each
action's advantage A. The paper gives each a hidden layer of its own; ours share one.
"""

from torch import Tensor, nn

import dqn


class DuelingNetwork(dqn.QNetwork):
    def __init__(self, config: dqn.Config, shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__(config, shape, n_actions)
        self.value = nn.Linear(config.hidden, 1)

    def forward(self, states: Tensor) -> Tensor:
        """Q(s, a) = V(s) + A(s, a) − mean A(s, ·)

        Without the mean, V could rise and every A fall by as much, with no change in the loss.
        """
        features = self.features(states)  # [B, hidden]
        values = self.value(features)  # [B, 1]
        advantages = self.head(features)  # [B, A]
        return values + advantages - advantages.mean(dim=1, keepdim=True)


class Dueling(dqn.Agent):
    network_class = DuelingNetwork


if __name__ == "__main__":
    dqn.main(Dueling)
