"""Soft target updates (Lillicrap et al. 2016): DQN with another update of its target network.

    python extras/variants/soft_updates.py --env CartPole-v1 --tau 0.02

A hard copy leaves the target fixed for a long time, and then changes it abruptly. Here it moves
towards Q continually, and lags by about target_every / τ steps.
"""

from dataclasses import dataclass

import torch

import dqn


@dataclass
class SoftConfig(dqn.Config):
    tau: float = 0.02  # fraction of the distance to Q that the target moves each time
    target_every: int = 4  # Declared here, it overrides the preset's.


class SoftUpdates(dqn.Agent):
    config_class = SoftConfig
    config: SoftConfig

    @torch.no_grad()
    def sync_target(self) -> None:
        """θ_target ← (1 − τ) · θ_target + τ · θ"""
        for target, online in zip(self.target.parameters(), self.online.parameters(), strict=True):
            target.lerp_(online, self.config.tau)

        # Buffers, such as BatchNorm's statistics, are not learned, and are simply copied.
        for target, online in zip(self.target.buffers(), self.online.buffers(), strict=True):
            target.copy_(online)


if __name__ == "__main__":
    dqn.main(SoftUpdates)
