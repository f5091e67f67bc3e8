"""Q-learning on Fourier features (Konidaris et al. 2011): DQN with a linear Q.

    python extras/variants/linear.py --env MountainCar-v0 --steps 75000 --eval-every 5000

    Q(s, a) = w_a · φ(s)

Both DQN papers compare with linear learners on features that a person designed. A network learns
its φ; here only w is learned. To design your own φ, rewrite `LinearNetwork.features`.
Replay and the target network are still DQN's, and `hidden` and `layer_norm` have no effect.
"""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

import dqn

MAX_FEATURE_COUNT = 25_000
ADVANTAGE_SCALE = 0.02  # Under Adam, this scales the learning rate of each action's own weights.


@dataclass
class LinearConfig(dqn.Config):
    order: int = 11  # the highest frequency: D inputs give (order + 1)^D features

    # Declared here, these override the preset's. They were tuned on MountainCar.
    lr: float = 0.1
    n_step: int = 16
    epsilon_end: float = 0.2
    batch_size: int = 64


class LinearNetwork(dqn.QNetwork):
    frequencies: Tensor  # [F, D]; every vector c of D integers from 0 to `order`

    def __init__(self, config: LinearConfig, shape: tuple, n_actions: int):
        dqn.require(len(shape) == 1, "Fourier features need a vector state, but env has screens")
        dqn.require(config.order >= 1, "order must be at least 1")
        dqn.require(
            (config.order + 1) ** shape[0] <= MAX_FEATURE_COUNT,
            f"order {config.order} on {shape[0]} inputs gives {config.order + 1}^{shape[0]}"
            f" features, and the limit is {MAX_FEATURE_COUNT:,}: lower --order, or design others",
        )
        super().__init__(config, shape, n_actions)
        del self.body, self.dense, self.norm  # Of QNetwork, only `scale` is used.

        vectors = list(product(range(config.order + 1), repeat=shape[0]))
        self.register_buffer("frequencies", torch.tensor(vectors, dtype=torch.float32))

        feature_count = self.features(torch.zeros(1, *shape)).shape[1]
        self.shared = nn.Linear(feature_count, 1, bias=False)  # c = 0 is a constant feature.
        self.head = nn.Linear(feature_count, n_actions, bias=False)
        for weights in self.parameters():
            nn.init.zeros_(weights)

    def forward(self, states: Tensor) -> Tensor:
        """w_a = shared + ADVANTAGE_SCALE · head_a, which is still linear in φ

        Actions differ little in value. Fitted separately, their errors would decide the argmax.
        """
        features = self.features(states)  # [B, F]
        return self.shared(features) + ADVANTAGE_SCALE * self.head(features)  # [B, A]

    def features(self, states: Tensor) -> Tensor:
        """φ_c(s) = cos(π c · x) / max(1, |c|), where x is s scaled to [0, 1]

        Any function from [B, D] to [B, F] can replace this one.
        """
        # `scale` maps the warm-up's states to about ±1, and a better policy reaches further.
        x = (self.scale(states) / 8 + 0.5).clamp(0, 1)  # [B, D]
        norms = self.frequencies.norm(dim=1).clamp(min=1)  # High frequencies learn more slowly.
        return torch.cos(torch.pi * x @ self.frequencies.T) / norms


class Linear(dqn.Agent):
    config_class = LinearConfig
    network_class = LinearNetwork


if __name__ == "__main__":
    dqn.main(Linear)
