"""Quantile regression (Dabney et al. 2018): DQN with another loss.

    python extras/variants/quantile.py --env CartPole-v1

Q is the mean of the return. Here the network predicts the return's whole distribution, as N equally
likely values Z_1 … Z_N: its quantiles. The agent still acts on their mean.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

import dqn


@dataclass
class QuantileConfig(dqn.Config):
    quantiles: int = 16  # N, the values that represent a distribution


class QuantileNetwork(dqn.QNetwork):
    def __init__(self, config: QuantileConfig, shape: tuple[int, ...], n_actions: int) -> None:
        dqn.require(config.quantiles >= 1, f"--quantiles {config.quantiles}: must be at least 1")
        super().__init__(config, shape, n_actions * config.quantiles)
        self.n_actions = n_actions

    def compute_quantiles(self, states: Tensor) -> Tensor:
        return super().forward(states).view(len(states), self.n_actions, -1)  # [B, A, N]

    def forward(self, states: Tensor) -> Tensor:
        """Q(s, a) = mean Z_i(s, a), which is all that acting and the logs need"""
        return self.compute_quantiles(states).mean(dim=2)


class Quantile(dqn.Agent):
    config_class = QuantileConfig
    network_class = QuantileNetwork
    online: QuantileNetwork
    target: QuantileNetwork

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in cls.__mro__:
            is_unrelated = not (issubclass(base, Quantile) or base is dqn.Agent)
            assert not (is_unrelated and "td_target" in vars(base)), (
                f"the td_target of {base.__name__} is one value, not {cls.__name__}'s quantiles"
            )

    @torch.no_grad()
    def td_target(self, batch: dqn.Batch) -> Tensor:
        """y_j = r + γ^span · (1 − terminal) · Z_target_j(s', argmax Q_target(s', a'))"""
        quantiles = self.target.compute_quantiles(batch.next_states)  # [B, A, N]
        best = quantiles.mean(dim=2).argmax(dim=1)  # [B]
        rows = torch.arange(len(best), device=self.device)
        next_values = quantiles[rows, best]  # [B, N]
        discounts = self.config.gamma**batch.spans * (1 - batch.terminals)  # [B]
        return batch.rewards[:, None] + discounts[:, None] * next_values

    def td_errors(self, batch: dqn.Batch) -> Tensor:
        """δ_ij = y_j − Z_i(s, a)"""
        quantiles = self.online.compute_quantiles(batch.states)  # [B, A, N]
        rows = torch.arange(len(quantiles), device=self.device)
        taken = quantiles[rows, batch.actions]  # [B, N]
        return self.td_target(batch)[:, None, :] - taken[:, :, None]  # [B, N for i, N for j]

    def loss(self, batch: dqn.Batch) -> Tensor:
        """L = Σ_batch Σ_i mean_j |τ_i − [δ_ij < 0]| · huber(δ_ij)

        τ_i = (i + ½) / N, for i from 0

        A target above Z_i raises it with weight τ, and one below lowers it with weight 1 − τ. These
        balance where a fraction τ of the targets is below Z_i: at the τ-quantile.
        """
        errors = self.td_errors(batch)  # [B, N, N]
        n = errors.shape[1]
        taus = (torch.arange(n, device=self.device)[:, None] + 0.5) / n  # [N, 1]
        weights = torch.where(errors < 0, 1 - taus, taus)
        penalties = F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return (weights * penalties).mean(dim=2).sum()


if __name__ == "__main__":
    dqn.main(Quantile)
