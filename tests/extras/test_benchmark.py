"""The benchmark runs both sides. No test here depends on a time."""

import benchmark
import pytest

import dqn


def test_both_sides_train_on_lunar_lander(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    benchmark.main(["--lunar-lander", "--rounds", "1", "--steps", "20"])
    scores = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 2
    assert max(scores) < 0  # Twenty steps teach neither.


@pytest.mark.parametrize(
    "arguments", [["CartPole-v1", "--peer-envs", "1,8"], ["--parallel", "QbertNoFrameskip-v4"]]
)
def test_the_ratio_is_that_of_the_two_speeds(arguments, capsys):
    benchmark.main([*arguments, "--rounds", "1", "--steps", "32", "--eval-episodes", "2"])
    learning_line = capsys.readouterr().out.splitlines()[1]
    dqn_speed, sb3_speed, ratio, _ = map(float, learning_line.split()[2:])
    assert ratio == pytest.approx(dqn_speed / sb3_speed, rel=0.02, abs=0.01)


@pytest.mark.parametrize("env_id, frame_skip", [("CliffWalking-v1", 1), ("PongNoFrameskip-v4", 4)])
def test_both_sides_truncate_games_at_the_same_step(env_id, frame_skip, monkeypatch):
    from stable_baselines3.common import evaluation

    lengths = []
    evaluate_policy, play_games = evaluation.evaluate_policy, dqn.Agent.play_games

    def record_sb3_lengths(*arguments, **keywords):
        scores, game_lengths = evaluate_policy(*arguments, **keywords)
        lengths.extend(length / frame_skip for length in game_lengths)
        return scores, game_lengths

    def record_dqn_lengths(agent, env, rng):
        for score in play_games(agent, env, rng):
            lengths.append(env.get_wrapper_attr("episode_lengths"))
            yield score

    def call_in_process(function_name, *arguments):
        return getattr(benchmark, function_name)(*arguments)

    monkeypatch.setattr(evaluation, "evaluate_policy", record_sb3_lengths)
    monkeypatch.setattr(dqn.Agent, "play_games", record_dqn_lengths)
    monkeypatch.setattr(benchmark, "call_in_subprocess", call_in_process)
    for name, value in {"MAX_GAME_STEPS": 50, "WARMUP_STEPS": 16, "UNTIMED_STEPS": 4}.items():
        monkeypatch.setattr(benchmark, name, value)

    benchmark.main([env_id, "--rounds", "1", "--steps", "8", "--eval-episodes", "1"])
    assert lengths == pytest.approx([50, 50], abs=8)  # On Atari, up to 30 frames are no-ops.


def test_an_env_count_that_would_change_the_replay_ratio_is_refused():
    with pytest.raises(SystemExit, match="--peer-envs 6"):
        benchmark.main(["CartPole-v1", "--peer-envs", "6"])
