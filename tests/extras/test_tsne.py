import linear
import numpy as np
import pytest
import rollout
import tsne
from helpers import make_config
from PIL import Image

import dqn


def test_both_policies_states_are_colored_by_value_on_one_scale():
    rng, screen = np.random.default_rng(0), np.zeros((4, 4, 3))
    steps = [rollout.RolloutStep(screen, rng.normal(size=8), value, 0) for value in range(40)]
    policy, _, random, _ = tsne.draw_figure(steps[:20], steps[20:], 0).axes[0].collections
    assert [*policy.get_array(), *random.get_array()] == list(range(40))
    assert policy.get_clim() == random.get_clim() == (0, 39)


def test_another_network_needs_its_agent():
    dqn.train(make_config(linear.Linear, order=1), linear.Linear)
    with pytest.raises(SystemExit, match="--agent"):
        tsne.main(["run", "--steps", "10"])
    tsne.main(["run", "--steps", "10", "--seed", "1e10", "--agent", "linear:Linear"])
    assert Image.open("tsne.png").size == (1100, 700)


def test_missing_network_and_invalid_output_path_are_named():
    with pytest.raises(SystemExit, match="nothing.pt"):
        tsne.main(["nothing.pt"])
    dqn.train(make_config())
    with pytest.raises(SystemExit, match="--out"):
        tsne.main(["run", "--steps", "5", "--out", "missing/tsne.png"])
