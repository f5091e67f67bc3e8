import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_exit_message, make_config, parameters_equal, read_checkpoint
from runner_helpers import read_files
from small_envs import FinalReward, StepCounter

import dqn


def test_the_saved_files_have_the_documented_keys():
    agent = dqn.train(make_config())
    best = torch.load("run/best.pt")
    checkpoint = read_checkpoint()

    for saved in best, checkpoint:
        assert saved["dqn_format"] == 3
        assert saved["step"] == 200
        assert saved["config"]["env"] == "CartPole-v1"
        assert "LayerNorm" in saved["network"]
        assert parameters_equal(saved["online"], agent.online)

    assert checkpoint.keys() >= {"agent", "target", "optimizer", "held_out", "replay", "history"}
    assert checkpoint.keys() >= {"rng", "torch_rng", "seconds", "evaluated_at"}
    assert checkpoint["replay"].keys() == {"count", "chunks", "final_indices", "final_states"}
    assert checkpoint["history"].keys() >= {"train.csv", "eval.csv", "recent", "best"}
    assert checkpoint["history"]["best"]["score"] == best["score"]


def test_a_flipped_byte_is_refused_or_changes_nothing():
    dqn.train(make_config(steps=60))
    original = Path("run/best.pt").read_bytes()
    expected = dqn.load_agent("run/best.pt")

    with zipfile.ZipFile("run/best.pt") as archive:
        directory_offset = archive.start_dir
    entry_offsets = [i for i in range(len(original)) if original.startswith(b"PK\1\2", i)]
    attribute_offsets = [offset + 38 for offset in entry_offsets]

    # Some flips in the zip directory raise an exception in torch's C++, and those crash Wine.
    end = directory_offset if sys.platform == "win32" else len(original)
    random_offsets = np.random.default_rng(0).integers(end, size=100)

    refused_count = 0
    for offset in {*random_offsets, *attribute_offsets}:
        corrupted = bytearray(original)
        corrupted[offset] ^= 0xFF
        Path(f"{offset}.pt").write_bytes(corrupted)

        try:
            agent = dqn.load_agent(f"{offset}.pt")
        except dqn.Refusal:
            refused_count += 1
        else:
            assert parameters_equal(agent.online, expected.online)
            assert agent.config == expected.config

    assert refused_count > 50


CORRUPTIONS = {
    "truncated": lambda path: os.truncate(path, 5000),
    "not a zip file": lambda path: Path(path).write_text("{}"),
    "another program's": lambda path: torch.save({"weight": torch.ones(3)}, path),
    "a newer format": lambda path: torch.save(read_checkpoint() | {"dqn_format": 99}, path),
    "unsafe to load": lambda path: torch.save(read_checkpoint() | {"extra": np.ones(2)}, path),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_an_unusable_checkpoint_is_refused_and_no_file_changes(corruption):
    dqn.train(make_config())
    CORRUPTIONS[corruption]("run/checkpoint.pt")
    files = read_files("run")

    assert "checkpoint.pt" in get_exit_message("--resume", "run")
    assert read_files("run") == files


def test_a_corrupt_best_pt_is_restored_from_the_checkpoint():
    agent = dqn.train(make_config())
    os.truncate("run/best.pt", 100)

    dqn.resume("run")

    assert parameters_equal(dqn.load_agent("run/best.pt").online, agent.online)


def test_a_state_that_could_not_be_loaded_is_refused_at_the_first_save():
    class NumpyState(dqn.Agent):
        def state_dict(self):
            return super().state_dict() | {"counts": np.zeros(3)}

    with pytest.raises(dqn.Refusal, match="numpy"):
        dqn.train(make_config(), NumpyState)

    assert not read_files("run")


def test_truncated_episodes_add_no_entries_to_a_checkpoint(register_env):
    def count_entries(directory):
        with zipfile.ZipFile(f"{directory}/checkpoint.pt") as archive:
            return len(archive.namelist())

    dqn.train(make_config(env=register_env(FinalReward, length=7), out="terminated"))
    dqn.train(make_config(env=register_env(StepCounter, max_episode_steps=7), out="truncated"))

    assert count_entries("truncated") == count_entries("terminated")


def test_a_saved_file_never_chooses_an_agent_to_import():
    dqn.train(make_config())
    Path("saved_agent.py").write_text("open('imported', 'w').close()")
    checkpoint = read_checkpoint()
    checkpoint["config"]["agent"] = "saved_agent:Agent"
    torch.save(checkpoint, "run/checkpoint.pt")

    dqn.main(argv=["--evaluate", "run/checkpoint.pt"])

    assert "--agent" in get_exit_message("--resume", "run")
    assert not os.path.exists("imported")
