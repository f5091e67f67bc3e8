from math import cos, hypot, pi

import linear
import pytest
import torch
from helpers import PONG, get_exit_message, make_config, make_flags, parameters_equal, read_log

import dqn


def make_network(network_class=linear.LinearNetwork, **changes):
    return network_class(make_config(linear.Linear, env="MountainCar-v0", **changes), (2,), 3)


def test_features_are_the_fourier_basis():
    features = make_network(order=2).features(torch.tensor([[-2, 0.8]]))  # x = (0.25, 0.6)
    expected = [
        cos(pi * (0.25 * i + 0.6 * j)) / max(1, hypot(i, j)) for i in range(3) for j in range(3)
    ]
    assert features[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_q_is_linear_in_features_that_a_subclass_designs():
    class Squares(linear.LinearNetwork):
        def features(self, states):
            return torch.cat([states, states**2], dim=1)

    network = make_network(Squares)
    assert sorted(weights.shape for weights in network.parameters()) == [(1, 4), (3, 4)]
    with torch.no_grad():
        network.shared.weight[0] = torch.tensor([1, 10, 100, 1000])
        network.head.weight[1, 0] = 1 / linear.ADVANTAGE_SCALE
    assert network(torch.tensor([[2.0, 3.0]]))[0].tolist() == pytest.approx([9432, 9434, 9432])


def test_run_updates_its_weights_resumes_and_evaluates(capsys):
    dqn.main(linear.Linear, make_flags(env="MountainCar-v0", order=3))
    agent = dqn.resume("run", linear.Linear, steps=220)
    assert agent.online.head.weight.shape == (3, 16)
    assert float(read_log("eval")[-1]["mean_max_q"]) < 0  # Every reward is -1.
    assert parameters_equal(dqn.load_agent("run/checkpoint.pt", linear.Linear).online, agent.online)

    dqn.main(linear.Linear, ["--evaluate", "run", "--eval-episodes", "1"])
    assert "games 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"env": PONG}, "screens"), ({"env": "Acrobot-v1"}, "lower --order"), ({"order": 0}, "order")],
)
def test_screens_and_invalid_orders_are_refused(changes, cause):
    assert cause in get_exit_message(*make_flags(**changes), agent_class=linear.Linear)
