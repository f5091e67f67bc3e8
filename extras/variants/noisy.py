"""Noisy networks (Fortunato et al. 2018): DQN with other layers, and no ε.

    python extras/variants/noisy.py --env CartPole-v1

ε explores as much in a state that the agent knows as in one that it does not. Here the noise is in
the weights, and its scale is learned, so it can decay wherever it only adds error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dqn


@dataclass
class NoisyConfig(dqn.Config):
    sigma: float = 0.5  # scale of the noise at the start
    epsilon_start: float = 0.0
    epsilon_end: float = 0.0


class NoisyLinear(nn.Linear):
    """A linear layer in which each weight has a mean, and a learned noise scale, σ."""

    def __init__(self, in_features: int, out_features: int, sigma: float) -> None:
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(
            torch.full((out_features, in_features), sigma / in_features**0.5)
        )
        self.bias_sigma = nn.Parameter(torch.full((out_features,), sigma / in_features**0.5))

    def sample_noise(self, size: int) -> Tensor:
        """sign(z) · √|z|, for z drawn from a standard normal"""
        z = torch.randn(size, device=self.weight.device)
        return z.sign() * z.abs().sqrt()

    def forward(self, x: Tensor) -> Tensor:
        """y = (W + σ_W · e_out e_inᵀ) x + b + σ_b · e_out, with fresh noise e at each call"""
        if not self.training:
            return super().forward(x)

        # One sample for each input and each output is far cheaper than one for each weight.
        noise_in = self.sample_noise(self.in_features)
        noise_out = self.sample_noise(self.out_features)
        weight = self.weight + self.weight_sigma * torch.outer(noise_out, noise_in)
        bias = self.bias + self.bias_sigma * noise_out
        return F.linear(x, weight, bias)


class NoisyNetwork(dqn.QNetwork):
    def __init__(self, config: NoisyConfig, shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__(config, shape, n_actions)
        feature_count = self.dense.in_features
        self.dense = NoisyLinear(feature_count, config.hidden, config.sigma)
        self.head = NoisyLinear(config.hidden, n_actions, config.sigma)


class Noisy(dqn.Agent):
    config_class = NoisyConfig
    network_class = NoisyNetwork

    def __init__(self, config: NoisyConfig, shape: tuple[int, ...], n_actions: int) -> None:
        super().__init__(config, shape, n_actions)
        # Agent would have the noise on only while learning. It must act and bootstrap with it too.
        self.online.train()
        self.target.train()


if __name__ == "__main__":
    dqn.main(Noisy)
