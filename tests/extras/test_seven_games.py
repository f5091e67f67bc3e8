import json
from pathlib import Path

import pytest
import run_logs
import seven_games
from PIL import Image


def write_run(name, env):
    directory = Path(name)
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps({"env": env}))
    (directory / "train.csv").write_text("frames,score\n40,100\n80,200\n")
    (directory / "eval.csv").write_text("frames,mean_score\n80,300\n")
    return run_logs.read_run(directory)


def test_run_is_drawn_in_steps_beside_its_games_scores():
    (panel,) = seven_games.draw_figure([write_run("a", "ALE/Qbert-v5")]).axes
    training, evaluations, *published = panel.lines
    assert training.get_xydata().tolist() == [[10, 100], [20, 150]]
    assert evaluations.get_xydata().tolist() == [[20, 300]]
    assert [line.get_ydata()[0] for line in published] == [157, 960, 1952]

    seven_games.main(["a"])
    assert Image.open("seven.png").size == (900, 300)


@pytest.mark.parametrize("game_count", [2, 5, 7])
def test_only_games_with_a_run_have_a_panel(game_count):
    titles = ["Beam Rider", "Breakout", "Enduro", "Pong", "Qbert", "Seaquest", "Space Invaders"]
    titles = titles[:game_count]
    runs = [write_run(title, f"ALE/{title.replace(' ', '')}-v5") for title in reversed(titles)]
    assert [panel.get_title() for panel in seven_games.draw_figure(runs).axes] == titles


@pytest.mark.parametrize(
    ("env", "cause"), [("CartPole-v1", "not one of the seven"), ("ALE/Pong-v5", "a second run")]
)
def test_run_without_a_panel_is_refused(env, cause):
    write_run("a", "PongNoFrameskip-v4")
    write_run("b", env)
    with pytest.raises(SystemExit, match=f"error: b.*{cause}"):
        seven_games.main(["a", "b"])
