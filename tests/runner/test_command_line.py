import dataclasses
import os

import numpy as np
import pytest
from helpers import (
    PONG,
    copy_directory,
    get_exit_message,
    make_config,
    make_flags,
    posix_only,
    read_checkpoint,
)
from runner_helpers import CountingAgent, ExtendedConfig, read_files

import dqn


def normalize_names(message):
    """A message may name a setting as eval_cap or as --eval-cap."""
    return message.replace("-", "_")


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--env PingNoFrameskip-v4", "PingNoFrameskip"),
        ("--env nowhere:Custom-v0", "nowhere"),
        ("--env no.where:Custom-v0", "no.where"),
        ("--env Pendulum-v1", "discrete"),
        ("--crop", "crop"),
        ("--sticky", "sticky"),
        ("--frame-skip 2", "frame_skip"),
        (f"--env {PONG} --standardize", "standardize"),
        (f'--env {PONG} --sticky --env-kwargs {{"repeat_action_probability":0}}', "sticky"),
        ("--env-kwargs {a:1}", "env_kwargs"),
        ("--env-kwargs [1]", "list"),
        ('--env-kwargs {"colour":2}', "colour"),
        ("--agent nowhere:Custom", "nowhere"),
        ("--agent nowhere.py:Custom", "nowhere.py"),
        ("--agent dqn:Missing", "Missing"),
        ("--agent Custom", "Custom"),
        ("--gamma 1.5", "gamma"),
        ("--preset fast", "quick"),
        ("--device cuda:99", "cuda:99"),
        pytest.param("--device gpu", "gpu", marks=posix_only),  # It would crash Wine.
        ("--resume nothing", "nothing"),
        ("--evaluate nothing.pt", "nothing.pt"),
    ],
)
def test_invalid_input_gets_one_line_and_creates_no_file(command, cause):
    message = get_exit_message(*make_flags(steps=1, eval_cap=1), *command.split())

    assert cause in normalize_names(message)
    assert "\n" not in message
    assert not os.listdir()


def test_an_unknown_flag_is_reported(capsys):
    with pytest.raises(SystemExit) as exit_info:
        dqn.main(argv=make_flags(speed=3))

    assert exit_info.value.code
    assert "--speed" in capsys.readouterr().err


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved") / "run"
    dqn.train(make_config(out=directory), CountingAgent)
    return directory


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--env CartPole-v1 --steps 1 --out run", "resume"),
        ("--resume run --gamma 0.5", "gamma"),
        ("--resume run --out elsewhere", "out"),
        ("--resume run --steps 100", "steps"),
        ("--resume run --agent dqn:Agent", "CountingAgent"),
        ("--resume run/best.pt", "checkpoint.pt"),
        ("--evaluate run --eval-episodes 0", "eval_episodes"),
        ("--evaluate run --preset machado2018", "preset"),
        ("--evaluate run --crop", "crop"),
        ("--evaluate run --sticky", "sticky"),
        ("--evaluate run --env Acrobot-v1", "network"),
    ],
)
def test_a_flag_that_cannot_act_on_a_saved_run_is_refused(saved_run, command, cause):
    copy_directory(saved_run, "run")

    message = get_exit_message(*command.split(), agent_class=CountingAgent)

    assert cause in normalize_names(message)
    assert read_files("run") == read_files(saved_run)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("--resume run --evaluate run", "evaluate"),
        (f'--env {PONG} --env-kwargs {{"frameskip":2}} --steps 1', "frameskip"),
        ("--agent dqn:Config", "Config"),
    ],
)
def test_other_misuse_gets_pythons_own_error_and_changes_no_file(saved_run, command, cause):
    copy_directory(saved_run, "run")

    with pytest.raises((TypeError, AttributeError), match=cause):
        dqn.main(CountingAgent, command.split())

    assert os.listdir() == ["run"]
    assert read_files("run") == read_files(saved_run)


def test_evaluate_prints_one_line_of_results_and_its_progress_separately(saved_run, capsys):
    scores = dqn.evaluate(dqn.load_agent(saved_run, CountingAgent, eval_episodes=5, seed=7))
    capsys.readouterr()

    dqn.main(CountingAgent, ["--evaluate", str(saved_run), "--eval-episodes", "5", "--seed", "7"])

    output = capsys.readouterr()
    words = output.out.split()
    assert words[::2] == ["mean_score", "std", "min", "max", "games"]

    expected = [np.mean(scores), np.std(scores), min(scores), max(scores), 5]
    assert list(map(float, words[1::2])) == pytest.approx(expected, abs=0.005)
    assert "game 1" in output.err


def test_a_boolean_setting_has_a_flag_for_each_value():
    dqn.main(argv=[*make_flags(out="off"), "--no-layer-norm"])
    dqn.main(argv=[*make_flags(out="on", preset="nature"), "--layer-norm"])

    assert read_checkpoint("off")["config"]["layer_norm"] is False
    assert read_checkpoint("on")["config"]["layer_norm"] is True


def test_help_has_a_flag_a_description_and_a_default_for_every_setting(capsys):
    with pytest.raises(SystemExit):
        dqn.main(CountingAgent, ["--help"])
    text = " ".join(capsys.readouterr().out.split())

    for setting in dataclasses.fields(ExtendedConfig):
        assert "--" + setting.name.replace("_", "-") in text
    assert "length of the run" in text
    assert "50000000" in text
    assert "fraction of Q in each soft update" in text
    assert text.isascii()  # A Windows console may have no other characters.
