import json
import shutil
from pathlib import Path

import gymnasium as gym
import migrate
import pytest
import torch
from custom_atari import CustomAtari
from helpers import FIXTURES, PONG, make_config, parameters_equal, read_checkpoint, read_log

import dqn

FORMAT_1_RUNS = ["format-1/cartpole", "format-1/pong"]


def copy_run(name):
    shutil.copytree(FIXTURES / name, "run")


def read_saved_files():
    return {path.name: path.read_bytes() for path in Path("run").glob("*.pt")}


@pytest.mark.parametrize("name", FORMAT_1_RUNS)
def test_a_format_1_network_has_its_logged_values(name):
    copy_run(name)
    migrate.main(["run"])

    agent = dqn.load_agent("run/best.pt", device="cpu")
    agent.held_out = read_checkpoint()["held_out"]

    assert agent.mean_max_q() == pytest.approx(float(read_log("eval")[0]["mean_max_q"]), abs=1e-5)


@pytest.mark.parametrize("name", FORMAT_1_RUNS)
def test_a_format_1_run_resumes_with_its_settings_and_logs(name):
    copy_run(name)
    settings = json.loads(Path("run/config.json").read_text())
    earlier_rows = read_log("train")
    changes = {"steps": settings["steps"] + 8, "out": "run", "sticky": None}

    migrate.main(["run"])
    dqn.resume("run", steps=changes["steps"])

    assert read_checkpoint()["config"].items() >= (settings | changes).items()
    assert read_log("train")[: len(earlier_rows)] == earlier_rows
    assert len(read_log("eval")) == 2


@pytest.mark.parametrize("name", FORMAT_1_RUNS)
def test_format_1_keeps_its_final_states_its_last_evaluation_and_its_best_network(name):
    copy_run(name)
    final_states = read_checkpoint()["replay"]["finals"]
    best_weights = torch.load("run/best.pt")["online"]
    assert final_states

    migrate.main(["run"])
    Path("run/best.pt").unlink()  # The checkpoint's copy must have been converted too.
    replay = dqn.resume("run").replay

    assert replay.final_states.keys() == final_states.keys()
    for index, state in final_states.items():
        assert replay.final_states[index].tolist() == state.tolist()
    assert len(read_log("eval")) == 1
    assert parameters_equal(dqn.load_agent("run/best.pt").online, best_weights)


def test_settings_that_format_1_lacks_stay_off_whatever_the_preset_now_sets():
    saved = torch.load(FIXTURES / "format-1/pong/best.pt")
    saved["config"]["preset"] = "nips2013"
    torch.save(saved, "pong.pt")
    copy_run("format-1/cartpole")

    migrate.main(["pong.pt"])
    migrate.main(["run"])

    assert dqn.PRESETS["nips2013"]["crop"]
    assert not dqn.load_agent("pong.pt").config.crop

    config = dqn.load_agent("run").config
    assert not (config.rescale or config.standardize or config.layer_norm)


def test_format_1_keeps_its_ids_stickiness_and_the_screen_of_a_ram_id(monkeypatch):
    kwargs = {"game": "pong", "obs_type": "ram", "repeat_action_probability": 0.25}
    spec = gym.envs.registration.EnvSpec("RamPong-v0", "ale_py.env:AtariEnv", kwargs=kwargs)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    saved = torch.load(FIXTURES / "format-1/pong/best.pt")
    saved["config"]["env"] = spec.id
    torch.save(saved, "best.pt")

    migrate.main(["best.pt"])

    env = dqn.make_env(dqn.load_agent("best.pt").config, training=False)
    assert env.observation_space.shape == (4, 84, 84)
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25


def test_a_format_2_run_on_a_custom_atari_id_is_assigned_to_its_script():
    copy_run("format-2/pong")
    checkpoint = read_checkpoint()
    checkpoint["config"]["env_kwargs"] = {"max_episode_steps": 20}
    torch.save(checkpoint, "run/checkpoint.pt")

    migrate.main(["run"])
    dqn.resume("run", CustomAtari, steps=40)

    assert read_checkpoint()["config"]["env"] == PONG
    assert 1 <= int(read_log("train")[0]["length"]) <= 20 / 4


@pytest.mark.parametrize("name", ["format-1/cartpole", "format-2/cartpole", "format-3/acrobot"])
def test_a_second_conversion_changes_nothing_and_later_formats_need_none(name):
    copy_run(name)
    if name in FORMAT_1_RUNS:
        migrate.main(["run"])
    expected = read_saved_files()

    migrate.main(["run"])

    assert read_saved_files() == expected


def test_a_corrupt_file_is_refused_and_left_unchanged():
    copy_run("format-1/pong")
    contents = bytearray(Path("run/best.pt").read_bytes())
    contents[len(contents) // 2] ^= 0xFF
    Path("run/best.pt").write_bytes(contents)
    expected = read_saved_files()

    with pytest.raises(SystemExit, match="best.pt"):
        migrate.main(["run"])

    assert read_saved_files() == expected


@pytest.mark.parametrize("path", ["missing.pt", "."])
def test_a_path_with_no_saved_file_is_refused(path):
    with pytest.raises(SystemExit, match=r"\.pt"):
        migrate.main([path])


def test_a_run_in_progress_is_refused():
    class MigratingAgent(dqn.Agent):
        def sync_target(self):
            migrate.main(["run"])

    with pytest.raises(SystemExit, match="lock"):
        dqn.train(make_config(target_every=10), MigratingAgent)
