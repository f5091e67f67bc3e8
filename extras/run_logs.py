"""Reads the settings and logs of run directories, and groups the runs by configuration.

Nothing here creates an environment, so a run's own need not be installed.
nature_scores.csv is Extended Data Table 2 of Mnih et al. 2015.
"""

import csv
import glob
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, fields
from math import ceil
from pathlib import Path

import gymnasium as gym
import pandas as pd

import dqn

DEFAULTS: dict = {field.name: field.default for field in fields(dqn.Config)} | {"env_kwargs": {}}
LEGACY_DEFAULTS = DEFAULTS | {"rescale": False, "soft_clip": False}  # for an older config.json
IGNORED_SETTINGS = {"seed", "out", "device", "steps", "save_seconds"}  # These may vary in a group.
SCHEDULES = {"lr_steps", "epsilon_steps"}  # A preset scales these with `steps`.
BESIDE_COLUMNS = {"score": "score", "training_score": "score", "evaluation_score": "mean_score"}
MAX_GAME_FRAMES = 108_000
NATURE_SCORES = pd.read_csv(Path(__file__).with_name("nature_scores.csv"), index_col="game")


@dataclass
class Run:
    directory: Path
    settings: dict
    code: str  # the hashes of all the code that trained it, abbreviated
    games: pd.DataFrame  # train.csv
    evaluations: pd.DataFrame  # eval.csv
    label: str = ""  # the user's

    @property
    def game(self) -> str:
        """The emulator's name for it, such as beam_rider. Outside Atari it is empty."""
        return get_env_keywords(self.settings).get("game", "")

    @property
    def logged_frames(self) -> float:
        return max([0, *self.games["frames"].tail(1), *self.evaluations["frames"].tail(1)])

    def get_values(self, column: str) -> pd.Series:
        """A column of either log, indexed by frames. Several games may end on the same frame."""
        for table in self.evaluations, self.games:
            if column in table:
                return table.set_index("frames", drop=False)[column].dropna()
        return pd.Series(dtype=float)

    def get_curve(self, column: str, window: int) -> pd.Series:
        """One value a frame. A column of train.csv is the mean of the last `window` games."""
        values = self.get_values(column)
        if column in self.evaluations:
            return values.groupby(level=0).last()

        curve = values.rolling(window, min_periods=1).mean().groupby(level=0).last()
        # It continues through the unfinished game, or a mean over runs would jump at its end.
        return curve.reindex(curve.index.union(self.evaluations["frames"].tail(1))).ffill().dropna()

    def has_reached(self, frames: float) -> bool:
        """The last game usually ends before the last step, which then only the checkpoint has."""
        logged_frames = self.logged_frames
        if len(self.games) and logged_frames < frames <= logged_frames + MAX_GAME_FRAMES:
            with suppress(dqn.Refusal, KeyError):
                frame_skip = self.games["frames"].iloc[0] / self.games["step"].iloc[0]
                logged_frames = dqn.load_file(self.directory / "checkpoint.pt")["step"] * frame_skip
        return logged_frames >= frames

    def get_nature_scores(self) -> dict[str, float]:
        """The random, human and DQN scores of 2015, if this run plays their game by their rules."""
        settings = self.settings
        is_variation = any(settings["env_kwargs"].get(name) for name in ("mode", "difficulty"))
        if settings["sticky"] or settings["preset"] == "machado2018" or is_variation:
            return {}
        return NATURE_SCORES.loc[self.game].to_dict() if self.game in NATURE_SCORES.index else {}


def get_env_keywords(settings: dict) -> dict:
    spec = gym.registry.get(settings["env"].rpartition(":")[2])
    return (spec.kwargs if spec else {}) | settings["env_kwargs"]


def read_table(path: Path, required: Iterable[str], numeric: Iterable[str] = ()) -> pd.DataFrame:
    """A CSV file. It must have the `required` columns; those in `numeric` become numbers."""
    error_types = OSError, ValueError, csv.Error, pd.errors.ParserWarning
    with (
        dqn.convert_errors(f"cannot read {path} as UTF-8 CSV with decimal points", error_types),
        warnings.catch_warnings(action="error", category=pd.errors.ParserWarning),  # extra cells
    ):
        table = pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", index_col=False, dtype=str
        )
    table = table.rename(columns=lambda name: name.strip().lower()).dropna(how="all")

    for column in required:
        dqn.require(column in table, f"{path} has no column named {column} in its first line")
    for column in table.columns.intersection(list(numeric)):
        text = table[column].str.strip()
        table[column] = pd.to_numeric(text, errors="coerce").astype(float)
        is_invalid = table[column].isna() & (text.fillna("") != "")
        if column == "frames":  # 250.000 is not 250.
            is_invalid |= text.str.fullmatch(r"[1-9]\d{0,2}\.\d{3}", na=False)
        for index, value in text[is_invalid].head(1).items():
            raise dqn.Refusal(
                f"{path}, row {index + 2}: {column} is {value!r}. A number needs a decimal point,"
                " not a decimal comma, and no thousands separator"
            )
    return table


def read_log(path: Path, score_column: str, columns: Iterable[str]) -> pd.DataFrame:
    table = read_table(path, ["frames", score_column], ["step", "frames", score_column, *columns])
    # A crash may leave a partial row, whose score could be a partial number.
    table = table.dropna(subset=table.columns.intersection(["frames", "seconds", "std_score"]))
    return table.sort_values("frames", kind="stable")


def read_run(directory: Path, columns: Iterable[str] = (), label: str = "") -> Run:
    """Besides the scores, `columns` are read as numbers."""
    with dqn.convert_errors(f"cannot read {directory / 'config.json'}"):
        saved = json.loads((directory / "config.json").read_bytes())
        settings = LEGACY_DEFAULTS | saved

    # None means "as the id is registered", and so did False in format 1, which has no env_kwargs.
    keywords = get_env_keywords(settings)
    for name, keyword in (
        ("sticky", "repeat_action_probability"),
        ("all_actions", "full_action_space"),
    ):
        is_unset = settings[name] is None or not (settings[name] or "env_kwargs" in saved)
        if is_unset or keyword in settings["env_kwargs"]:
            settings[name] = bool(keywords.get(keyword))

    hashes = set()
    if (directory / "code.csv").exists():
        hashes = set(read_table(directory / "code.csv", ["hash"])["hash"].dropna())
    code = "+".join(sorted(value[:8] for value in hashes)) or "unrecorded"

    games = read_log(directory / "train.csv", "score", columns)
    evaluations = read_log(directory / "eval.csv", "mean_score", columns)
    return Run(directory, settings, code, games, evaluations, label)


def find_runs(patterns: list[str]) -> list[Path]:
    """Each is a run directory, the parent of some, or a wildcard that the shell did not expand."""
    directories = []
    for pattern in (Path(pattern).expanduser() for pattern in patterns):
        paths = [pattern] if pattern.exists() else sorted(map(Path, glob.glob(str(pattern))))
        dqn.require(paths, f"{pattern}: no such directory")

        for path in filter(Path.is_dir, paths):
            is_parent = not (path / "config.json").exists()
            children = sorted(filter(Path.is_dir, path.iterdir())) if is_parent else []
            for directory in children or [path]:
                if (directory / "config.json").exists():
                    directories.append(directory)
                else:
                    print(f"skipped {directory}: it has no config.json", file=sys.stderr)

    dqn.require(directories, f"no run directory in {' '.join(patterns)}")
    return directories


def read_runs(patterns: list[str], labelled: list[list[str]], columns: list[str]) -> list[Run]:
    """Each list in `labelled` is a label and its patterns. It overrides an earlier match."""
    dqn.require(patterns or labelled, "name at least one run directory")
    matches: dict[Path, tuple[Path, str]] = {}
    for label, *group in ([["", *patterns]] if patterns else []) + labelled:
        dqn.require(group, f"--label {label}: expected run directories after the label")
        matches |= {directory.resolve(): (directory, label) for directory in find_runs(group)}
    return [read_run(directory, columns, label) for directory, label in matches.values()]


def read_beside(path: Path, run: Run) -> dict[str, list[pd.Series]]:
    """Another program's curves on this run's game, by the column of our logs that they match."""
    table = read_table(path, ["run", "frames"], ["frames", *BESIDE_COLUMNS])
    if "game" in table:  # beam_rider, BeamRider and the run's id all match.
        names = {re.sub(r"[\W_]", "", name.lower()) for name in (run.game, run.settings["env"])}
        table = table[table["game"].str.lower().replace(r"[\W_]", "", regex=True).isin(names)]
    columns = table.columns.intersection(list(BESIDE_COLUMNS))
    table = table.dropna(subset="frames").dropna(subset=columns, how="all").sort_values("frames")

    dqn.require(len(columns), f"{path} needs one of the columns {', '.join(BESIDE_COLUMNS)}")
    dqn.require(len(table), f"{path} has no score for {run.game or run.settings['env']}")
    dqn.require(not table.duplicated(["run", "frames"]).any(), f"{path} repeats a run and frames")
    runs = table.set_index("frames").groupby("run", dropna=False)
    return {BESIDE_COLUMNS[name]: [rows[name].dropna() for _, rows in runs] for name in columns}


def get_preset_value(settings: dict, name: str) -> object:
    preset = dqn.PRESETS.get(settings["preset"], {})
    if name in SCHEDULES and name in preset and "steps" in preset:
        return ceil(preset[name] * settings["steps"] / preset["steps"])
    return (DEFAULTS | {"sticky": False, "all_actions": False} | preset).get(name)


def find_differences(runs: list[Run]) -> list[str]:
    """The settings that differ between these runs, apart from those that their presets explain."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [
        name
        for name in names
        if name not in IGNORED_SETTINGS
        and any(run.settings.get(name) != runs[0].settings.get(name) for run in runs)
    ]
    shown = [
        name
        for name in differing
        if any(run.settings.get(name) != get_preset_value(run.settings, name) for run in runs)
    ]

    # If one preset ran for several lengths, its schedules differ because `steps` does.
    lengths = {(run.settings["preset"], run.settings["steps"]) for run in runs}
    if len(lengths) > len(dict(lengths)) and SCHEDULES & set(differing) - set(shown):
        shown.append("steps")
    return shown


def get_sort_key(text: str) -> list:
    """Numbers in the text sort by value: 250 precedes 2000."""
    parts = re.split(r"((?:(?<!\w)-)?\d+(?:\.\d+)?(?:e-?\d+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]


def group_runs(runs: list[Run], omitted_name: str = "") -> dict[str, list[Run]]:
    """Runs of one environment, by label. Those in a group share their settings and their code.

    A label is the user's, followed by whatever differs between the runs that have it. The setting
    `omitted_name` may vary within a group.
    """
    groups = defaultdict(list)
    for label in {run.label for run in runs}:
        peers = [run for run in runs if run.label == label]
        names = [name for name in find_differences(peers) if name != omitted_name]

        # Each agent class has its own hash, so a label needs one only if a class has several.
        versions = {(run.settings["agent"], run.code) for run in peers}
        shows_code = len(versions) > len(dict(versions))

        for run in peers:
            parts = [label] if label else []
            parts += [f"{name}={run.settings[name]}" for name in names if name in run.settings]
            parts += [f"code={run.code}"] if shows_code else []
            default = "other" if names else run.settings["preset"]
            groups[", ".join(parts) or default].append(run)
    return {label: groups[label] for label in sorted(groups, key=get_sort_key)}
