import errno
import io
import os
import re
import shlex
import signal
import sys
import threading

import pytest
import torch
from helpers import (
    get_exit_message,
    make_config,
    make_flags,
    posix_only,
    read_checkpoint,
    read_log,
)
from runner_helpers import (
    assert_logs_are_consistent,
    count_logged_games,
    make_callback_agent,
    read_column,
    start_python,
    wait_until,
)
from small_envs import raise_simulator_error

import dqn


@pytest.fixture
def set_handler():
    """Sets a signal's handler for one test."""
    previous_handlers = {}

    def set_handler(number, handler):
        previous_handlers[number] = signal.signal(number, handler)

    yield set_handler
    for number, handler in previous_handlers.items():
        signal.signal(number, handler)


def fail_on_signal(number, frame):
    pytest.fail(f"the run did not handle signal {number}")


def raise_signals(number, count):
    for _ in range(count):
        signal.raise_signal(number)


# ---- Exceptions ----


def test_an_exception_saves_the_run_and_keeps_its_traceback(register_env):
    env_id = register_env(fault=raise_simulator_error, fault_step=125)

    with pytest.raises(RuntimeError, match="the simulator failed"):
        dqn.main(argv=make_flags(env=env_id))

    assert read_checkpoint()["step"] == 124


@pytest.mark.parametrize("save_seconds", [1e-9, 3600])
def test_non_finite_weights_stop_the_run_and_are_never_saved(save_seconds):
    class DivergingAgent(dqn.Agent):
        def learn(self, batch, step):
            return super().learn(batch._replace(rewards=batch.rewards / (step < 8)), step)

    config = make_config(warmup_steps=0, standardize=False, save_seconds=save_seconds, eval_every=8)
    with pytest.raises(dqn.Refusal, match="finite"):
        dqn.train(config, DivergingAgent)

    assert all(weight.isfinite().all() for weight in read_checkpoint()["online"].values())
    assert not os.path.exists("run/best.pt")


def test_a_non_finite_loss_stops_the_run_and_leaves_the_checkpoint_as_it_was():
    class OverflowingLoss(dqn.Agent):
        def learn(self, batch, step):
            return super().learn(batch, step) * torch.inf

    with pytest.raises(dqn.Refusal, match="loss"):
        dqn.train(make_config(), OverflowingLoss)

    assert read_checkpoint()["step"] == 0


# ---- Signals ----


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"])
def test_a_signal_finishes_the_step_saves_and_restores_the_handler(name, set_handler):
    if not hasattr(signal, name):
        pytest.skip(f"this platform has no {name}")
    number = getattr(signal, name)
    set_handler(number, fail_on_signal)

    with pytest.raises(KeyboardInterrupt):
        dqn.train(make_config(), make_callback_agent({60: lambda: raise_signals(number, 1)}))

    assert read_checkpoint()["step"] == 60
    assert signal.getsignal(number) is fail_on_signal


def test_a_repeated_sigterm_does_not_interrupt_an_update(set_handler):
    set_handler(signal.SIGTERM, fail_on_signal)
    agent_class = make_callback_agent({60: lambda: raise_signals(signal.SIGTERM, 3)})

    with pytest.raises(KeyboardInterrupt):
        dqn.train(make_config(), agent_class)

    assert read_checkpoint()["step"] == 60


@posix_only
def test_sighup_stays_ignored_under_nohup(set_handler):
    set_handler(signal.SIGHUP, signal.SIG_IGN)

    dqn.main(make_callback_agent({60: lambda: raise_signals(signal.SIGHUP, 1)}), make_flags())

    assert read_checkpoint()["step"] == 200


def test_a_second_ctrl_c_stops_a_hung_environment_and_saves(register_env):
    def hang(observation, reward):
        raise_signals(signal.SIGINT, 2)
        pytest.fail("the step was not interrupted")

    message = get_exit_message(*make_flags(env=register_env(fault=hang, fault_step=125)))

    assert "--resume" in message
    assert read_checkpoint()["step"] == 124


def test_no_number_of_ctrl_cs_interrupts_a_save():
    class InterruptedSave(make_callback_agent({60: lambda: raise_signals(signal.SIGINT, 1)})):
        def state_dict(self):
            if self.held_out is not None:
                raise_signals(signal.SIGINT, 3)
            return super().state_dict()

    assert "--resume" in get_exit_message(*make_flags(), agent_class=InterruptedSave)
    assert read_checkpoint()["step"] == 60


def test_an_interrupted_evaluation_is_played_again_once():
    class InterruptedEvaluation(dqn.Agent):
        def play_games(self, env, rng):
            signal.raise_signal(signal.SIGINT)
            return super().play_games(env, rng)

    with pytest.raises(KeyboardInterrupt):
        dqn.train(make_config(), InterruptedEvaluation)
    assert not read_log("eval")

    del InterruptedEvaluation.play_games
    dqn.resume("run", InterruptedEvaluation)
    dqn.resume("run", InterruptedEvaluation)
    assert read_column("eval", "step") == [200]


def test_the_resume_command_quotes_a_directory_for_the_platforms_shell():
    agent_class = make_callback_agent({60: lambda: raise_signals(signal.SIGINT, 1)})

    message = get_exit_message(*make_flags(out="a&b c"), agent_class=agent_class)

    assert message.endswith('"a&b c"' if sys.platform == "win32" else "'a&b c'")


def test_train_works_outside_the_main_thread():
    thread = threading.Thread(target=dqn.train, args=[make_config()])
    thread.start()
    thread.join()

    assert read_checkpoint()["step"] == 200


@posix_only
def test_a_terminated_process_prints_the_command_that_continues_its_run():
    agent_name = os.path.join(os.path.dirname(__file__), "runner_helpers.py:CountingAgent")
    with start_python(dqn.__file__, *make_flags(steps=10**6, agent=agent_name)) as process:
        wait_until(lambda: count_logged_games() >= 8, process)
        process.terminate()
        _, errors = process.communicate(timeout=120)
    assert process.returncode

    earlier_rows = read_log("train")
    step = read_checkpoint()["step"]
    assert step >= int(earlier_rows[-1]["step"])

    _, _, *arguments = shlex.split(re.search("python .*", errors)[0])
    dqn.main(argv=[*arguments, "--steps", str(step + 200)])

    assert read_checkpoint()["step"] == step + 200
    assert read_log("train")[: len(earlier_rows)] == earlier_rows
    assert_logs_are_consistent()


def test_a_process_killed_in_a_save_resumes_from_its_last_checkpoint():
    flags = make_flags(steps=10**5, eval_every=70, save_seconds=0.05, hidden=512)
    with start_python(dqn.__file__, *flags) as process:
        wait_until(lambda: count_logged_games() >= 8 and len(read_log("eval")) >= 2, process)
        wait_until(lambda: os.path.exists("run/writing.tmp"), process)
    step = read_checkpoint()["step"]

    dqn.resume("run", steps=step + 100, save_seconds=3600)

    assert read_checkpoint()["step"] == step + 100
    assert_logs_are_consistent()


# ---- Output that cannot be written ----


def test_a_full_disk_under_stdout_and_stderr_does_not_end_training(monkeypatch):
    class FullStream(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", FullStream())
        patch.setattr(sys, "stderr", FullStream())
        patch.setattr("atexit.register", lambda *_: None)  # pytest's own streams must survive.
        dqn.main(argv=make_flags(eval_every=50, eval_cap=2))

    assert read_checkpoint()["step"] == 200


def test_a_closed_pipe_changes_neither_the_run_nor_the_exit_status():
    with start_python(dqn.__file__, *make_flags(eval_every=50)) as process:
        process.stdout.close()
        errors = process.stderr.read()
        assert process.wait(timeout=120) == 0, errors

    assert read_checkpoint()["step"] == 200
