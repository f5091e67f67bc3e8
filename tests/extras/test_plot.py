"""plot.py, and run_logs.py, which reads for it."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import plot
import pytest
import run_logs
from helpers import FIXTURES, PONG, ROOT, make_config
from PIL import Image

import dqn

T_QUANTILE = 4.3027  # Student's t at 0.975, with 2 degrees of freedom


def write_run(name, games=(), evaluations=(), hashes=(), **changes):
    """A run directory whose logs have these (frames, score) rows."""
    preset = changes.get("preset", "nature")
    settings = run_logs.DEFAULTS | {"preset": preset, "agent": "Agent"} | dqn.PRESETS[preset]
    directory = Path(name)
    directory.mkdir(parents=True)
    (directory / "config.json").write_text(json.dumps(settings | changes))
    for file_name, header, rows in [
        ("train.csv", "frames,score", games),
        ("eval.csv", "frames,mean_score", evaluations),
        ("code.csv", "step,hash", list(enumerate(hashes))),
    ]:
        if rows or file_name != "code.csv":
            lines = [header, *(f"{first},{second}" for first, second in rows)]
            (directory / file_name).write_text("\n".join(lines) + "\n")
    return run_logs.read_run(directory)


def count_groups(*runs):
    return {label: len(group) for label, group in run_logs.group_runs(list(runs)).items()}


@pytest.fixture
def draw_figure(monkeypatch):
    """Runs the command line, and returns the figure that it would save."""

    def run_main(*arguments):
        figures = []
        with monkeypatch.context() as context:
            context.setattr(plot, "save_figure", lambda figure, _: figures.append(figure))
            plot.main(list(arguments))
        return figures[0]

    return run_main


def get_points(line):
    return line.get_xydata().tolist()


def get_legend(figure):
    return [text.get_text() for text in figure.subfigs[0].legends[0].texts]


def test_seeds_merge_and_labels_name_what_differs():
    runs = write_run("a"), write_run("b", seed=1, steps=5), write_run("c", gamma=0.5)
    assert count_groups(*runs) == {"gamma=0.5": 1, "gamma=0.99": 2}
    quick, double = write_run("d", preset="quick"), write_run("e", agent="Double", tau=1)
    assert list(count_groups(runs[0], quick)) == ["preset=nature", "preset=quick"]
    assert list(count_groups(runs[0], double)) == ["agent=Agent", "agent=Double, tau=1"]


def test_scaled_schedules_are_labelled_by_steps():
    short = write_run("a", preset="classic", steps=15_000, lr_steps=15_000, epsilon_steps=6_000)
    assert list(count_groups(write_run("b", preset="classic"), short)) == [
        "steps=15000",
        "steps=150000",
    ]


def test_only_runs_with_the_same_set_of_hashes_merge():
    histories = [["aa"], ["aa", "aa"], ["bb"], ["aa", "bb"], ["bb", "aa"], [], []]
    runs = [write_run(f"run{index}", hashes=hashes) for index, hashes in enumerate(histories)]
    expected = {"code=aa": 2, "code=aa+bb": 2, "code=bb": 1, "code=unrecorded": 2}
    assert count_groups(*runs) == expected


def test_curve_is_the_mean_with_a_t_interval_over_unfinished_runs(draw_figure):
    write_run("a", evaluations=[(1, 0), (2, 3), (3, 9)])
    write_run("b", evaluations=[(1, 1), (2, 6)])
    write_run("c", evaluations=[(1, 2), (2, 9)])
    panel = draw_figure("a", "b", "c").axes[1]
    mean, *published = panel.lines
    assert get_points(mean) == [[1, 1], [2, 6], [3, 9]]
    assert [line.get_ydata()[0] for line in published] == [-20.7, 9.3, 18.9]

    bounds = sorted({y for x, y in panel.collections[0].get_paths()[0].vertices if x == 2})
    margin = T_QUANTILE * 3 / 3**0.5
    assert bounds == pytest.approx([6 - margin, 6 + margin], abs=1e-3)


def test_run_stays_in_the_mean_through_its_unfinished_last_game(draw_figure):
    write_run("a", [(1, 0), (8, 0)], [(10, 0)])
    write_run("b", [(1, 4), (9, 4)], [(10, 0)])
    assert get_points(draw_figure("a", "b").axes[0].lines[0]) == [[1, 2], [8, 2], [9, 2], [10, 2]]


def test_games_that_end_on_the_same_frame_each_count():
    run = write_run("a", [(4, 0), (4, 0), (4, 0), (8, 8)], agent="Parallel", num_envs=3)
    assert run.get_curve("score", 10).to_dict() == {4: 0, 8: 2}
    assert plot.summarize_runs([run])["last 100 games"] == "2.00"


def test_column_selects_from_either_log(draw_figure):
    write_run("a", evaluations=[(2, 7)])
    Path("a/train.csv").write_text("frames,score,TD\n1,0,\n2,0,0.5\n")
    figure = draw_figure("a", "--column", "TD", "--column", "mean_score")
    assert [get_points(panel.lines[0]) for panel in figure.axes] == [[[2, 0.5]], [[2, 7]]]


def test_against_draws_last_values_in_numeric_order_with_a_line_for_other_settings(draw_figure):
    for gamma in 0.5, 0.9:
        for period in 2000, 1, 250:
            evaluations = [(1, 9999), (2, period * gamma)]
            write_run(f"sweep/{gamma}_{period}", [], evaluations, target_every=period, gamma=gamma)
    figure = draw_figure("sweep", "--against", "target-every", "--column", "mean_score")
    (panel,) = figure.axes
    assert [label.get_text() for label in panel.get_xticklabels()] == ["1", "250", "2000"]
    lines = [list(line.get_ydata()) for line in panel.lines if line.get_marker() == "o"]
    assert lines == [[0.5, 125, 1000], [0.9, 225, 1800]]
    assert get_legend(figure)[:2] == ["gamma=0.5 (3 runs)", "gamma=0.9 (3 runs)"]


def test_labels_are_literal_text_and_do_not_merge_configurations(draw_figure):
    write_run("a", [(1, 0)])
    write_run("b", [(1, 0)])
    write_run("c", [(1, 0)], gamma=0.5)
    figure = draw_figure("--label", "_base", "a", "--label", r"$\bad$", "b", "c")
    assert get_legend(figure)[:3] == [
        r"$\bad$, gamma=0.5 (1 run)",
        r"$\bad$, gamma=0.99 (1 run)",
        "_base (1 run)",
    ]
    figure.savefig("curves.png")  # Invalid mathtext would raise here.


def test_table_has_the_last_evaluation_and_the_milestones_reached(capsys):
    games = [(50_000 * index, index) for index in range(1, 300)]
    runs = [
        write_run(name, games, [(1000, 20), (2000, score)])
        for name, score in zip("abc", [-6.7, -5.7, -4.7], strict=True)
    ]
    assert plot.summarize_runs(runs) == {
        "runs": 3,
        "last evaluation": f"-5.70 ± {T_QUANTILE / 3**0.5:.2f}",
        "at frames": "2,000",
        "human-normalised": "50%",
        "last 100 games": "249.50 ± 0.00",
        "last 100 games at 10M": "150.50 ± 0.00",
    }
    plot.print_table({PONG: runs})
    assert "dqn.py --evaluate" in capsys.readouterr().out


def test_milestone_counts_if_the_run_ended_there_in_mid_game():
    dqn.train(make_config(eval_episodes=0))
    run = run_logs.read_run(Path("run"))
    assert run.logged_frames < 200
    assert run.has_reached(200)
    assert not run.has_reached(201)


@pytest.mark.parametrize(
    "changes",
    [
        {"preset": "machado2018"},
        {"sticky": True},
        {"env": "ALE/Pong-v5"},
        {"env_kwargs": {"repeat_action_probability": 0.1}},
    ],
)
def test_sticky_run_is_not_compared_with_the_2015_scores(changes, draw_figure, capsys):
    write_run("a", evaluations=[(1, 0)], **changes)
    assert len(draw_figure("a").axes[1].lines) == 1
    assert "human" not in capsys.readouterr().out


def test_all_49_games_have_their_2015_scores():
    run = write_run("a", sticky=False)
    match_count = 0
    for env in (env for env in gym.registry if env.startswith("ALE/")):
        run.settings["env"] = env
        match_count += bool(run.get_nature_scores())
    assert match_count == 49


def test_beside_draws_the_other_mean_only_as_far_as_our_runs(draw_figure):
    write_run("a", [(1, 0), (6, 0)])
    Path("other.csv").write_text("run,frames,score\na,11,7\na,1,-3\nb,1,1\nb,11,11")
    figure = draw_figure("a", "--beside", "other.csv")
    assert get_points(figure.axes[0].lines[0]) == [[1, -1], [6, 4]]
    assert "other (2 runs)" in get_legend(figure)


def test_beside_selects_the_game_and_the_panel(draw_figure):
    write_run("a", [(1, 0)], env="BeamRiderNoFrameskip-v4")
    write_run("b", [(1, 0)])
    rows = "game,run,frames,training_score,evaluation_score\nbeam_rider,1,1,3,4\npong,1,1,5,6\n"
    Path("other.csv").write_text(rows)
    panels = draw_figure("a", "b", "--beside", "other.csv").axes
    assert [panels[index].lines[0].get_ydata()[0] for index in (0, 1, 3, 4)] == [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("frames,score\n1,2\n", "run"),
        ("run,frames,reward\n0,1,2\n", "training_score"),
        ("run,frames,score\n0,1,high\n", "row 2: score is 'high'"),
        ("run;frames;score\n0;1;16,7\n", "decimal comma"),
        ("run,frames,score\n0,1,16,7\n", "decimal points"),
        ("run;frames;score\n0;250.000;16\n", "thousands separator"),
        ("game,run,frames,score\nqbert,0,1,2\n", "no score for pong"),
        ("agent,run,frames,score\nDQN,0,1,2\nC51,0,1,3\n", "repeats"),
    ],
)
def test_beside_names_the_fault_in_its_file(text, cause):
    write_run("a", [(1, 0)])
    Path("other.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"other.csv.*{cause}|{cause}.*other.csv"):
        plot.main(["a", "--beside", "other.csv"])


@pytest.mark.parametrize(
    "transform",
    [
        str.rstrip,
        str.title,
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,\r\n",
    ],
)
def test_logs_are_read_as_editors_and_spreadsheets_save_them(transform):
    shutil.copytree(ROOT / "docs/pong", "run")
    expected = plot.summarize_runs([run_logs.read_run(Path("run"))])
    for path in Path("run/eval.csv"), Path("run/train.csv"):
        path.write_bytes(transform(path.read_text()).encode())
    assert "last evaluation" in expected and "last 100 games at 10M" in expected
    assert plot.summarize_runs([run_logs.read_run(Path("run"))]) == expected


def test_partial_last_row_is_ignored():
    dqn.train(make_config())
    with open("run/train.csv", "a") as file:
        file.write("999,999,12")
    assert run_logs.read_run(Path("run")).logged_frames == 200


@pytest.mark.parametrize(
    "patterns", [["sweep"], ["sweep/*"], ["sweep/a", "sweep/notes.txt", "sweep"]]
)
def test_sweep_directory_may_have_stray_files_and_runs_that_never_started(patterns, capsys):
    write_run("sweep/a")
    write_run("sweep/b")
    Path("sweep/failed").mkdir()
    Path("sweep/notes.txt").touch()
    assert [run.directory.name for run in run_logs.read_runs(patterns, [], [])] == ["a", "b"]
    assert "failed" in capsys.readouterr().err


def test_old_formats_empty_logs_and_uninstalled_environments_are_drawn(capsys):
    write_run("a", env="missing_module:Maze-v0")
    patterns = [str(FIXTURES / "format-[12]" / name) for name in ("cartpole", "pong")]
    plot.main(["a", *patterns, "--out", "all.png"])
    assert Image.open("all.png").size == (1200, 1200)
    assert "standardize=False" in capsys.readouterr().out  # Format 1 predates this setting.


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "run directory"),
        ("a nowhere", "nowhere"),
        ("a --column scor", "scor: .*mean_score"),
        ("a --against gama", "gama"),
        ("a --label text", "--label"),
        ("a --out missing/curves.png", "--out"),
        ("a b --beside other.csv", "one environment"),
    ],
)
def test_invalid_argument_is_named(arguments, cause):
    write_run("a")
    write_run("b", env="CartPole-v1")
    Path("other.csv").write_text("run,frames,score\n0,1,2\n")
    with pytest.raises(SystemExit, match=cause):
        plot.main(arguments.split())
