"""Learning curves and a table of scores, from finished or unfinished runs.

    python plot.py runs/target --out curves.png
    python plot.py runs/target --against target_every --column mean_score
    python plot.py --label DQN runs/plain* --label "Double DQN" runs/double*

Runs with the same settings and code are one configuration, whatever their seeds. It is shown as
their mean, with a 95% confidence interval from Student's t distribution.
"""

import argparse
import sys
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from run_logs import Run, get_sort_key, group_runs, read_beside, read_runs, read_table
from scipy.special import stdtrit

import dqn

MILESTONES = (10_000_000, 50_000_000, 100_000_000, 200_000_000)  # frames, from Machado et al. 2018
WINDOW = 10  # training games in a running mean
MAX_POINT_COUNT = 500  # in a curve
TITLES = {
    "score": f"Training score (last {WINDOW} games)",
    "mean_score": "Evaluation score",
    "mean_max_q": "Mean max Q on held-out states",
}
NATURE_LINES = {"random": ":", "human": "--", "DQN of 2015, 200M frames": "-."}
STYLE: dict = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def compute_interval(values: pd.Series) -> tuple[float, float]:
    """The 95% interval of the mean. seaborn's own, a bootstrap, is too narrow for a few seeds."""
    margin = stdtrit(values.count() - 1, 0.975) * values.sem()
    return values.mean() - margin, values.mean() + margin


def format_mean(values: list[float], run_count: int) -> str:
    series = pd.Series(values, dtype=float).dropna()
    if series.empty:
        return "-"
    margin = compute_interval(series)[1] - series.mean()
    text = f"{series.mean():.2f}" + (f" ± {margin:.2f}" if len(series) > 1 else "")
    return text if len(series) == run_count else f"{text} (n={len(series)})"


def summarize_runs(runs: list[Run]) -> dict:
    """A row of the table. It has the last evaluation: the highest of many is biased upwards."""
    last_rows = pd.concat([run.evaluations.tail(1) for run in runs])
    scores, frames = last_rows["mean_score"], last_rows["frames"]
    row = {"runs": len(runs), "last evaluation": format_mean(list(scores), len(runs))}
    if len(frames):
        row["at frames"] = " to ".join(f"{x:,.0f}" for x in sorted({frames.min(), frames.max()}))
        if paper := runs[0].get_nature_scores():
            fraction = (scores.mean() - paper["random"]) / (paper["human"] - paper["random"])
            row["human-normalised"] = f"{fraction:.0%}"

    for limit in np.inf, *MILESTONES:
        logs = [run.games for run in runs if limit == np.inf or run.has_reached(limit)]
        if means := [log["score"][log["frames"] <= limit].tail(100).mean() for log in logs]:
            heading = "last 100 games" + (f" at {limit / 1e6:g}M" if limit < np.inf else "")
            row[heading] = format_mean(means, len(runs))
    return row


def print_table(runs_by_env: dict[str, list[Run]]) -> None:
    for env, runs in runs_by_env.items():
        rows = {label: summarize_runs(group) for label, group in group_runs(runs).items()}
        table = pd.DataFrame(list(rows.values()), list(rows)).fillna("-").rename_axis(columns=env)
        encoding = sys.stdout.encoding or "utf-8"  # A Windows pipe cannot encode every label.
        print(table.to_string().encode(encoding, "replace").decode(encoding), end="\n\n")
    print("± is a 95% confidence interval. The paper's score is that of best.pt on fresh games:")
    print("    python dqn.py --evaluate RUN    (with --agent, if a subclass trained it)")


def draw_mean(panel: Axes, curves: list[pd.Series], color: Any, end: float = np.inf) -> None:
    """The mean and its interval, from where every curve has begun, over those yet to finish."""
    if not (curves := [curve for curve in curves if len(curve)]):
        return
    start = max(curve.index[0] for curve in curves)
    grid = np.unique(np.concatenate([curve.index for curve in curves]).clip(start, end))
    grid = grid[np.linspace(0, len(grid) - 1, min(len(grid), MAX_POINT_COUNT)).round().astype(int)]
    y = np.concatenate([np.interp(grid, curve.index, curve, np.nan, np.nan) for curve in curves])
    x, marker = np.tile(grid, len(curves)), "." if len(grid) < 30 else ""
    interval = compute_interval if len(curves) > 1 else None
    sns.lineplot(x=x, y=y, errorbar=interval, color=color, marker=marker, mew=0, ax=panel)


def draw_against(panel: Axes, groups: dict, column: str, name: str, palette: dict) -> None:
    """The last value of each run's curve, against the setting `name`."""
    rows = [
        (str(run.settings.get(name)), value, label)
        for label, runs in groups.items()
        for run in runs
        for value in run.get_curve(column, WINDOW).tail(1)
    ]
    if rows:
        x, y, hue = map(list, zip(*rows, strict=True))
        options = {"order": sorted(set(x), key=get_sort_key), "dodge": 0.2 * (len(set(hue)) > 1)}
        options |= {"errorbar": compute_interval, "palette": palette, "legend": False}
        sns.pointplot(x=x, y=y, hue=hue, linewidth=1.5, ax=panel, **options)
    panel.set(xlabel=name, ylabel="last value")


def make_legend_entry(label: str, run_count: int, color: Any) -> tuple[str, Line2D]:
    text = f"{label} ({run_count} run{'s' * (run_count > 1)})"
    return fill(text, width=90), Line2D([], [], color=color)


def draw_row(
    row: SubFigure, runs: list[Run], columns: list[str], against: str, beside: Path
) -> None:
    groups = group_runs(runs, against)
    colors = sns.color_palette("tab10" if len(groups) <= 10 else "husl", len(groups))
    palette = dict(zip(groups, colors, strict=True))
    legend = [make_legend_entry(x, len(groups[x]), palette[x]) for x in groups]
    others = read_beside(beside, runs[0]) if beside else {}
    if others:
        legend.append(make_legend_entry(beside.stem, max(map(len, others.values())), "0.6"))
    end = max(run.logged_frames for run in runs)  # The other program may have run far longer.
    has_nature_scores = all(run.get_nature_scores() for run in runs)

    panels = row.subplots(1, len(columns), sharex=not against, squeeze=False)[0]
    for panel, column in zip(panels, columns, strict=True):
        panel.set_title(TITLES.get(column, column))
        if against:
            draw_against(panel, groups, column, against, palette)
        else:
            draw_mean(panel, others.get(column, []), "0.6", end)
            for label, group in groups.items():
                draw_mean(panel, [run.get_curve(column, WINDOW) for run in group], palette[label])
            panel.set_xlabel("frames")
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))

        if has_nature_scores and column in ("score", "mean_score"):
            scores = runs[0].get_nature_scores().values()
            for (label, style), score in zip(NATURE_LINES.items(), scores, strict=True):
                legend.append((label, panel.axhline(score, color="grey", lw=1, linestyle=style)))

    entries = dict(legend)
    column_count = max(1, min(5, 40 * max(2, len(columns)) // (max(map(len, entries)) + 6)))
    row.legend(entries.values(), entries, loc="outside lower center", ncols=column_count)


@rc_context(STYLE)
def draw_figure(runs_by_env: dict, columns: list[str], against: str, beside: Path) -> Figure:
    """One row of panels for each environment, because their scores share no scale."""
    figure = Figure(figsize=(4 * max(2, len(columns)), 4 * len(runs_by_env)), layout="constrained")
    rows = figure.subfigures(len(runs_by_env), squeeze=False).flat
    for row, (env, runs) in zip(rows, runs_by_env.items(), strict=True):
        row.suptitle(env, fontweight="bold")
        draw_row(row, runs, columns, against, beside)
    return figure


@rc_context(STYLE)
def save_figure(figure: Figure, path: str) -> None:
    with dqn.convert_errors(f"--out {path}", (OSError, ValueError)):
        figure.savefig(Path(path).expanduser())


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="*", help="a run directory, or the directory of a sweep")
    add("--out", default="curves.png", help="a .png, .svg or .pdf [curves.png]")
    add("--column", action="append", help="a column of train.csv or eval.csv to draw; may repeat")
    add("--against", metavar="SETTING", default="", help="draw last values against this setting")
    add("--label", metavar=("TEXT", "RUN"), nargs="+", action="append", help="runs to call TEXT")
    add("--beside", metavar="CSV", type=Path, help="another program's scores: run,frames,score")
    add("--agent", metavar="MODULE:CLASS", help="a script whose presets shorten the labels")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    columns, against = [x.lower() for x in args.column or TITLES], args.against.replace("-", "_")
    try:
        if args.agent:
            dqn.import_agent(args.agent)
        runs = read_runs(args.runs, args.label or [], columns)
        logged = {name: 0 for run in runs for name in [*run.games, *run.evaluations]}
        for column in columns if args.column else ():
            dqn.require(column in logged, f"--column {column}: the logs have {', '.join(logged)}")
        is_setting = any(against in run.settings for run in runs)
        dqn.require(is_setting or not against, f"--against {against}: no such setting")

        envs = sorted({run.settings["env"] for run in runs})
        runs_by_env = {env: [run for run in runs if run.settings["env"] == env] for env in envs}
        if args.beside:
            dqn.require(not against, "--beside cannot be combined with --against")
            is_unambiguous = len(envs) == 1 or "game" in read_table(args.beside, [])
            dqn.require(is_unambiguous, "--beside needs a game column, or runs of one environment")

        print_table(runs_by_env)
        save_figure(draw_figure(runs_by_env, columns, against, args.beside), args.out)
    except dqn.Refusal as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
