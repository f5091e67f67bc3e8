import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from helpers import make_config

import dqn


@pytest.mark.parametrize("value", ["1e6", "1_000_000", " 1000000 ", 1e6, np.int64(10**6)])
def test_a_count_may_be_written_in_several_ways(value):
    steps = make_config(steps=value).steps

    assert steps == 1_000_000
    assert type(steps) is int


@pytest.mark.parametrize(
    "name, value",
    [
        ("gamma", 1.5),
        ("epsilon_end", -0.1),
        ("lr", 0),
        ("lr", "nan"),
        ("lr", "inf"),
        ("steps", 0),
        ("steps", 1.5),
        ("steps", "1,000"),
        ("train_every", 0),
        ("seed", -1),
        ("optimizer", "sgd"),
        ("layer_norm", "no"),
        ("env_kwargs", "{a: 1}"),
        ("preset", "fast"),
    ],
)
def test_an_invalid_value_is_refused_by_the_name_of_its_setting(name, value):
    with pytest.raises(dqn.Refusal, match=name):
        make_config(**{name: value})


def test_an_unknown_keyword_is_an_error():
    with pytest.raises((TypeError, dqn.Refusal), match="gama"):
        make_config(gama=0.5)


@pytest.mark.parametrize(
    "env_id, expected",
    [("CartPole", "CartPole-v1"), ("ale_py:ALE/Pong", "ale_py:ALE/Pong-v5")],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_an_id_with_no_version_gets_the_latest(env_id, expected):
    assert dqn.Config(env=env_id).env == expected


@pytest.mark.parametrize(
    "copy_config",
    [copy.deepcopy, dataclasses.replace, lambda config: pickle.loads(pickle.dumps(config))],
)
def test_a_copy_of_a_config_keeps_its_values_and_can_make_an_environment(copy_config):
    config = make_config(lr=0.125)
    duplicate = copy_config(config)

    assert duplicate == config
    assert dqn.make_env(duplicate, training=True).observation_space.shape == (4,)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine whose CUDA does not work")
def test_auto_skips_mps_and_a_gpu_that_does_not_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)

    assert make_config(device="auto").find_device().type == "cpu"
