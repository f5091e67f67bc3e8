import nfq
import torch
from helpers import make_config, parameters_equal, read_log
from numpy.random import default_rng

import dqn
from test_dqn import fill_replay


def test_it_fits_a_new_network_to_every_transition():
    config = make_config(preset="nfq")
    replay = fill_replay(nfq.FullBatchReplay(config, (4,)), (4,), steps=20)
    assert replay.choose(8, default_rng(0)).tolist() == list(range(20))

    first, second = (nfq.NFQ(config, (4,), 2) for _ in range(2))
    second.target = first.target
    for agent in first, second:  # They have different weights, and the same targets.
        torch.manual_seed(0)
        agent.learn(replay.sample(8, default_rng(0)), 1)
    assert parameters_equal(first.online, second.online)


def test_it_learns_cartpole():
    dqn.train(dqn.Config(env="CartPole-v1", preset="nfq", steps=8_000, out="run"), nfq.NFQ)
    assert max(float(row["mean_score"]) for row in read_log("eval")) > 150  # random play: 22
