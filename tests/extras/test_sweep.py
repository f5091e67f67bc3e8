import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from threading import Event

import plot
import pytest
import sweep
from helpers import SHORT_RUN, make_config, posix_only, read_checkpoint, read_log

import dqn

FLAGS = [f"--{name.replace('_', '-')}={x}" for name, x in SHORT_RUN.items() if name != "out"]

AGENTS = """
import torch

import dqn


class Failing(dqn.Agent):
    def learn(self, batch, step):
        raise RuntimeError("injected failure")


class ThreadCounter(dqn.Agent):
    def metrics(self):
        return {"thread_count": torch.get_num_threads()}
"""


def plan_runs(*specifications):
    grid = sweep.parse_grid(list(specifications), FLAGS)
    return sweep.plan_runs(Path("sweep"), grid, range(1), FLAGS)


def test_grid_has_every_combination_with_booleans_json_and_either_spelling():
    runs = plan_runs("target-every=1,250", "layer_norm=True,false")
    combinations = {(run.settings["target_every"], run.settings["layer_norm"]) for run in runs}
    assert combinations == {(1, True), (1, False), (250, True), (250, False)}
    assert runs[0].directory == Path("sweep/layer_norm-true_target_every-1_seed0")

    runs = plan_runs('env_kwargs={},{"max_episode_steps": 5, "sutton_barto_reward": true}')
    assert [len(run.settings["env_kwargs"]) for run in runs] == [0, 2]


def test_directory_names_are_valid_and_distinct_on_windows():
    values = ["a:b", "a/b", "a\\b", "a-b", "A-b", "..", "*?", "é", "x" * 300, "y" + "x" * 300]
    names = [sweep.format_path_part("agent", value) for value in values]
    assert len({name.lower() for name in names}) == len(values)
    assert all(re.fullmatch(r"[A-Za-z0-9.+-]{1,40}", name) for name in names)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--vary traget_every=1,2", "traget-every"),
        ("--vary target=1,2", "no such setting"),
        ("--gama 0.9", "gama"),
        ("--vary gamma=0.9,2", "gamma"),
        ("--vary gamma", "NAME=VALUE"),
        ("--vary gamma=0.5,5e-1", "repeats"),
        ("--vary hidden=4,8", "twice"),
        ("--vary seed=1,2", "--seeds"),
        ("--vary agent=dqn:Agent,missing.py:Agent", "missing.py"),
        ("--resume run", "--resume"),
        ("--seeds 0", "--seeds"),
    ],
)
def test_invalid_argument_is_reported_once_before_any_run(arguments, cause, capsys):
    with pytest.raises(SystemExit) as exit_info:
        sweep.main(["--out", "sweep", *FLAGS, *arguments.split()])
    lines = [*capsys.readouterr().err.splitlines(), str(exit_info.value.code)]
    assert sum(cause in line for line in lines) == 1
    assert not Path("sweep").exists()


def test_failed_run_is_named_with_its_cause_and_the_rest_finish(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    Path("agents.py").write_text(AGENTS)
    varied = "agent=agents.py:Failing,agents.py:ThreadCounter"
    with pytest.raises(SystemExit, match="1 of 2 runs failed: .*Failing"):
        sweep.main(["--out", "sweep", "--seeds", "1", "--jobs", "1", "--vary", varied, *FLAGS])
    assert re.search("Failing.* failed: RuntimeError: injected failure", capsys.readouterr().err)

    (directory,) = Path("sweep").glob("*ThreadCounter*")
    assert read_checkpoint(directory)["step"] == 200
    assert read_log("train", directory)[0]["thread_count"] == "1.0"

    plot.main(["sweep"])
    assert "agent=ThreadCounter" in capsys.readouterr().out


def test_second_call_skips_finished_runs_resumes_the_others_and_adds_seeds():
    class Interrupted(dqn.Agent):
        def learn(self, batch, step):
            raise KeyboardInterrupt

    Interrupted.__name__ = "Agent"
    dqn.train(make_config(out="sweep/seed0"))
    with pytest.raises(KeyboardInterrupt):
        dqn.train(make_config(out="sweep/seed1", seed=1), Interrupted)

    sweep.main(["--out", "sweep", "--seeds", "3", *FLAGS])
    directories = [f"sweep/seed{seed}" for seed in range(3)]
    assert [read_checkpoint(directory)["step"] for directory in directories] == [200] * 3
    starts = [[row["step"] for row in read_log("code", directory)] for directory in directories]
    assert starts == [["0"], ["0", "51"], ["0"]]


@pytest.mark.parametrize("flags", [["--gamma", "0.7"], []])
def test_directory_of_another_experiment_is_refused_before_any_run(flags):
    dqn.train(make_config(out="sweep/seed1", seed=1, gamma=0.5))
    with pytest.raises(SystemExit, match="seed1 has gamma=0.5"):
        sweep.main(["--out", "sweep", *FLAGS, *flags])
    assert os.listdir("sweep") == ["seed1"]


def test_more_steps_make_a_finished_run_unfinished():
    dqn.train(make_config(out="sweep/seed0"))
    (run,) = plan_runs()
    assert run.is_finished()
    run.settings["steps"] = 300
    assert not run.is_finished()


def test_directory_that_cannot_be_created_fails_only_its_run():
    Path("sweep").mkdir()
    Path("sweep/seed0").touch()
    assert sweep.execute_runs(plan_runs(), 1, Event()) == ["seed0"]


@posix_only
@pytest.mark.parametrize(
    ("send", "number"),
    [("killpg", signal.SIGINT), ("kill", signal.SIGTERM)],
    ids=["ctrl-c", "term"],
)
def test_stop_saves_the_active_run_and_starts_no_other(send, number):
    arguments = ["--out", "sweep", "--jobs", "1", *FLAGS, "--steps", "1e9"]
    process = subprocess.Popen(
        [sys.executable, sweep.__file__, *arguments], stderr=subprocess.PIPE, start_new_session=True
    )
    try:
        log = Path("sweep/seed0/train.csv")
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 2):
            time.sleep(0.05)
        getattr(os, send)(process.pid, number)
        _, errors = process.communicate(timeout=120)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)

    assert process.returncode == 1
    assert b"repeat the command" in errors
    assert os.listdir("sweep") == ["seed0"]
    last_logged_step = int(read_log("train", "sweep/seed0")[-1]["step"])
    assert read_checkpoint("sweep/seed0")["step"] >= last_logged_step > 0
