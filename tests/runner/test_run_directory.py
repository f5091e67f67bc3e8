"""Creating and locking the run directory, and writes that fail."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from helpers import get_exit_message, make_config, make_flags, posix_only, read_checkpoint
from runner_helpers import (
    count_logged_games,
    make_callback_agent,
    read_column,
    read_files,
    start_python,
    wait_until,
)

import dqn

# ---- Creating and locking ----


def test_each_run_without_out_gets_a_new_directory_and_leaves_the_config_unchanged():
    config = make_config(out="")

    directories = {dqn.train(config).config.out for _ in range(2)}

    assert len(directories) == 2
    assert directories == {str(path.parent) for path in Path().glob("runs/*/checkpoint.pt")}


@pytest.mark.parametrize(
    "name",
    ["checkpoint.pt", "best.pt", "writing.tmp", "config.json", "train.csv", "eval.csv", "code.csv"],
)
def test_an_existing_file_is_never_overwritten(name):
    Path(name).write_bytes(b"the user's")

    assert name in get_exit_message(*make_flags(out="."))
    assert read_files(".") == {name: b"the user's"}


def test_a_directory_that_cannot_be_created_is_refused():
    Path("file").touch()

    with pytest.raises(dqn.Refusal, match="directory"):
        dqn.train(make_config(out="file/run"))


def test_a_directory_admits_one_process_and_a_kill_unlocks_it():
    with start_python(dqn.__file__, *make_flags(steps=10**6)) as process:
        wait_until(count_logged_games, process)
        assert "lock" in get_exit_message("--resume", "run", "--steps", "10")

    dqn.resume("run", steps=10)

    assert read_checkpoint()["step"] == 10


def test_a_resumed_run_holds_the_lock():
    messages = []
    agent_class = make_callback_agent(
        {204: lambda: messages.append(get_exit_message("--resume", "run"))}
    )

    dqn.train(make_config(), agent_class)
    dqn.resume("run", agent_class, steps=210)

    assert "lock" in messages[0]


def test_a_stale_marker_on_a_file_system_without_flock_is_named(monkeypatch):
    dqn.train(make_config())
    monkeypatch.setattr(dqn, "FileLock", filelock.SoftFileLock)
    marker = Path("run/.dqn.lock")
    marker.write_text("12345\nanother-node\n")

    assert marker.name in get_exit_message("--resume", "run")

    marker.unlink()
    assert dqn.resume("run", steps=210).replay.count == 210


# ---- Failed writes ----


def assert_run_is_complete():
    assert read_checkpoint()["step"] == 200
    assert torch.load("run/best.pt")["score"] == max(read_column("eval", "mean_score"))
    assert read_column("eval", "step") == [50, 100, 150, 200]
    assert np.cumsum(read_column("train", "length")).tolist() == read_column("train", "step")


@pytest.mark.parametrize("name", ["checkpoint.pt", "best.pt", "train.csv", "eval.csv"])
def test_a_failed_write_is_reported_once_and_repaired_later(name, monkeypatch, capsys):
    path = Path("run", name)

    def replace_with_directory():
        path.unlink()
        path.mkdir()

    agent_class = make_callback_agent({60: replace_with_directory, 160: path.rmdir})
    monkeypatch.setattr(dqn, "monotonic", itertools.count().__next__)
    dqn.train(make_config(eval_every=50, save_seconds=30), agent_class)

    assert sum(name in line for line in capsys.readouterr().err.splitlines()) == 1
    assert_run_is_complete()


@posix_only  # Windows cannot move a directory that has an open file.
@pytest.mark.parametrize(
    "remove_directory",
    [lambda: shutil.rmtree("run"), lambda: os.rename("run", "moved")],
    ids=["removed", "renamed"],
)
def test_a_run_whose_directory_disappears_is_still_saved(remove_directory):
    dqn.train(make_config(eval_every=50), make_callback_agent({120: remove_directory}))

    assert_run_is_complete()


@posix_only
def test_a_removed_directory_gets_a_checkpoint_without_waiting_for_save_seconds():
    saved_steps = []
    callbacks = {
        60: lambda: shutil.rmtree("run"),
        200: lambda: saved_steps.append(read_checkpoint()["step"]),
    }

    dqn.train(make_config(), make_callback_agent(callbacks))

    assert 60 <= saved_steps[0] < 200


def test_a_run_stays_in_its_directory_when_the_working_directory_changes(tmp_path):
    Path("other").mkdir()

    dqn.train(make_config(), make_callback_agent({60: lambda: os.chdir("other")}))

    assert read_checkpoint(tmp_path / "run")["step"] == 200


def raise_disk_full(_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_first_save_is_an_error_before_any_training(monkeypatch):
    monkeypatch.setattr(os, "fsync", raise_disk_full)

    assert "No space left" in get_exit_message(*make_flags())
    assert not read_files("run")


def test_a_failed_last_save_is_an_error_and_leaves_the_previous_checkpoint(monkeypatch):
    agent_class = make_callback_agent(
        {204: lambda: monkeypatch.setattr(os, "fsync", raise_disk_full)}
    )
    dqn.train(make_config(), agent_class)

    with pytest.raises(dqn.Refusal, match="No space left"):
        dqn.resume("run", agent_class, steps=300)

    assert read_checkpoint()["step"] == 200
    assert not os.path.exists("run/writing.tmp")


@posix_only
def test_a_write_that_the_system_truncates_is_reported_with_its_cause():
    import resource

    dqn.train(make_config())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        message = get_exit_message("--resume", "run", "--steps", "400")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert os.strerror(errno.EFBIG) in message
    assert read_checkpoint()["step"] == 200
