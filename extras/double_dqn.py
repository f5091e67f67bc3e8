"""Double DQN (van Hasselt et al. 2016): the worked example of extending Agent.

    python extras/double_dqn.py --env CartPole-v1

DQN's max both selects the next action and evaluates it, so an overestimated action is selected, and
its error is copied into the target. Here one network selects and the other evaluates.
"""

import torch

import dqn


class DoubleDQN(dqn.Agent):
    @torch.no_grad()
    def td_target(self, batch: dqn.Batch) -> torch.Tensor:
        """y = r + γ^span · (1 − terminal) · Q_target(s', argmax Q(s', a'))"""
        next_actions = self.online(batch.next_states).argmax(dim=1, keepdim=True)  # [B, 1]
        next_values = self.target(batch.next_states).gather(1, next_actions).squeeze(1)  # [B]
        discounts = self.config.gamma**batch.spans  # [B]
        return batch.rewards + discounts * (1 - batch.terminals) * next_values


if __name__ == "__main__":
    dqn.main(DoubleDQN)
