"""One picture of runs on the first DQN paper's seven games, beside that paper's scores.

    python extras/seven_games.py RUN... --out seven.png

The scores are Table 1 of Mnih et al. 2013, "Playing Atari with deep reinforcement learning".
"""

import argparse
import sys
from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from run_logs import Run, read_runs

import dqn

LINE_STYLES = {"random": ":", "best linear learner": "--", "DQN of 2013, after 10M steps": "-."}
SCORES = {  # each game's scores, in the order of LINE_STYLES
    "beam_rider": (354, 1743, 4092),
    "breakout": (1.2, 6, 168),
    "enduro": (0, 159, 470),
    "pong": (-20.4, -17, 20),
    "qbert": (157, 960, 1952),
    "seaquest": (110, 723, 1705),
    "space_invaders": (179, 271, 581),
}
WINDOW = 20  # training games in the running mean
MAX_COLUMN_COUNT = 4


def index_by_game(runs: list[Run]) -> dict[str, Run]:
    runs_by_game: dict[str, Run] = {}
    for run in runs:
        env, game = run.settings["env"], run.game
        dqn.require(game in SCORES, f"{run.directory}: {env} is not one of the seven games")
        dqn.require(
            game not in runs_by_game, f"{run.directory} is a second run of {game}: use plot.py"
        )
        runs_by_game[game] = run
    return dict(sorted(runs_by_game.items()))


def draw_panel(panel: Axes, run: Run) -> None:
    frame_skip = run.settings["frame_skip"]  # The curves count frames, and the paper counts steps.
    training, evaluations = run.get_curve("score", WINDOW), run.get_values("mean_score")
    panel.plot(training.index / frame_skip, training, label=f"training, last {WINDOW} games")
    panel.plot(evaluations.index / frame_skip, evaluations, ".", label="evaluations")
    for (label, style), score in zip(LINE_STYLES.items(), SCORES[run.game], strict=True):
        panel.axhline(score, color="grey", linewidth=1, linestyle=style, label=label)

    panel.set(title=run.game.replace("_", " ").title(), xlabel="steps")
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    panel.spines[["top", "right"]].set_visible(False)


def draw_figure(runs: list[Run]) -> Figure:
    """A panel for each game that has a run. The panels of a row share its whole width."""
    runs = list(index_by_game(runs).values())
    row_count = ceil(len(runs) / MAX_COLUMN_COUNT)
    column_count = ceil(len(runs) / row_count)
    figure = Figure(figsize=(3 * max(3, column_count), 2.6 * row_count + 0.4), layout="constrained")

    for row_index, row in enumerate(figure.subfigures(row_count, squeeze=False).flat):
        row_runs = runs[row_index * column_count :][:column_count]
        panels = row.subplots(1, len(row_runs), squeeze=False)[0]
        for panel, run in zip(panels, row_runs, strict=True):
            draw_panel(panel, run)

    figure.legend(
        handles=list(panel.lines), loc="outside lower center", ncols=5, frameon=False, fontsize=9
    )
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run directory, or their parent")
    parser.add_argument("--out", default="seven.png", help="a .png, .svg or .pdf [seven.png]")
    args = parser.parse_args(argv)
    try:
        figure = draw_figure(read_runs(args.runs, [], []))
        with dqn.convert_errors(f"--out {args.out}", (OSError, ValueError)):
            figure.savefig(args.out)
    except dqn.Refusal as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
