import dataclasses
import itertools
import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import PONG, make_config, read_log
from runner_helpers import CountingAgent, read_column
from small_envs import DarkBall, FinalReward

import dqn


def test_a_run_that_ends_in_its_warm_up_says_so_and_leaves_loss_and_q_empty(capsys):
    dqn.train(make_config(warmup_steps=200))

    assert "no update" in capsys.readouterr().out
    assert {row["loss"] for row in read_log("train")} == {""}
    assert read_log("eval")[0]["mean_max_q"] == ""


def test_a_run_that_learns_does_not_report_a_lack_of_updates(capsys):
    dqn.train(make_config())

    assert "no update" not in capsys.readouterr().out


def test_the_logs_have_the_documented_columns():
    dqn.train(make_config())

    assert ",".join(read_log("train")[0]) == "step,frames,score,length,epsilon,loss,seconds"
    assert ",".join(read_log("eval")[0]) == "step,frames,mean_score,std_score,mean_max_q"


def test_config_json_has_every_setting():
    config = make_config()
    dqn.train(config)

    settings = json.loads(Path("run/config.json").read_text())

    assert settings == dataclasses.asdict(config) | {"agent": "Agent"}


def test_train_csv_has_each_games_mean_loss_and_last_epsilon(register_env):
    class StepIsLoss(dqn.Agent):
        def learn(self, batch, step):
            return torch.tensor(float(step))

    env_id = register_env(FinalReward, length=10)
    config = make_config(env=env_id, steps=80, epsilon_steps=100, epsilon_end=0)
    dqn.train(config, StepIsLoss)

    rows = read_log("train")[-3:]
    assert [float(row["loss"]) for row in rows] == [56, 66, 76]  # of 52, 56, 60; 64, 68; 72, 76, 80
    assert [float(row["epsilon"]) for row in rows] == pytest.approx([0.9, 0.8, 0.7])


def test_eval_csv_has_the_statistics_of_the_games_and_of_the_held_out_states():
    class TwoScores(dqn.Agent):
        def play_games(self, env, rng):
            yield from (1.0, 7.0)

    agent = dqn.train(make_config(), TwoScores)
    max_q = np.mean([max(agent.online(state[None])[0].tolist()) for state in agent.held_out])

    assert read_column("eval", "mean_score") == [4]
    assert read_column("eval", "std_score") == [3]
    assert read_column("eval", "mean_max_q") == pytest.approx([max_q], abs=1e-5)


def test_a_step_is_one_frame_on_vectors_and_frame_skip_frames_on_screens(register_env):
    dqn.train(make_config(out="vectors"))
    dqn.train(make_config(env=register_env(DarkBall), steps=10, frame_skip=2, out="screens"))

    assert read_column("eval", "frames", "vectors") == [200]
    assert read_column("train", "frames", "screens") == [20]


def test_pong_logs_a_whole_game_with_its_raw_score():
    dqn.train(make_config(env=PONG, steps=1300, warmup_steps=1300, eval_cap=5))

    game = read_log("train")[0]
    assert -21 <= float(game["score"]) <= -17
    assert int(game["frames"]) == 4 * int(game["length"])
    assert read_column("eval", "frames") == [5200]


def test_each_row_is_in_the_file_as_soon_as_its_game_ends(register_env):
    row_counts = {}

    class LogReader(dqn.Agent):
        def learn(self, batch, step):
            row_counts[step] = len(read_log("train"))
            return super().learn(batch, step)

    dqn.train(make_config(env=register_env(FinalReward), steps=56), LogReader)

    assert row_counts == {52: 10, 56: 11}


# ---- Metrics ----


def test_metrics_become_columns_even_if_they_first_appear_late():
    dqn.train(make_config(), CountingAgent)

    first, *_, last = read_log("train")
    assert first["updates, total"] == ""
    assert float(last["updates, total"]) == len(range(52, int(last["step"]) + 1, 4))


@pytest.mark.parametrize("name", ["step", "loss"])
def test_a_metric_cannot_replace_a_standard_column(name):
    class ConflictingMetric(dqn.Agent):
        def metrics(self):
            return {name: 1.0}

    with pytest.raises((TypeError, dqn.Refusal), match=name):
        dqn.train(make_config(), ConflictingMetric)


# ---- code.csv ----


def test_code_csv_has_a_row_for_each_start_with_the_library_versions():
    dqn.train(make_config())
    dqn.resume("run", steps=210)

    first, second = read_log("code")
    assert (first["step"], second["step"]) == ("0", "200")
    assert first["hash"] == second["hash"]
    for module in torch, gym, np:
        assert first[module.__name__] == module.__version__


def test_the_hash_in_code_csv_covers_a_subclasss_file():
    dqn.train(make_config(out="plain"))
    dqn.train(make_config(), CountingAgent)

    assert read_log("code")[0]["hash"] != read_log("code", "plain")[0]["hash"]


# ---- The terminal ----


def test_progress_is_printed_in_the_warm_up_and_in_learning(monkeypatch, capsys):
    monkeypatch.setattr(dqn, "monotonic", itertools.count().__next__)
    dqn.train(make_config())

    first_line, *lines, last_line = capsys.readouterr().out.splitlines()
    steps = [int(re.search(r"step +(\d+)", line)[1]) for line in lines if "steps/s" in line]

    assert {"run", "cpu", "classic"} <= set(first_line.split())
    assert min(steps) < 50 < max(steps)  # warmup_steps
    assert any(line.startswith("evaluated") for line in lines)
    assert last_line == "finished"
