"""Converts an older run or network that dqn.py does not open directly.

    python extras/migrate.py RUN          # its checkpoint.pt and best.pt
    python extras/migrate.py network.pt

It converts file format 1, and assigns a run on a custom Atari id to extras/custom_atari.py.
A file is replaced only once its conversion is complete, and is left as it is if it needs none.
"""

import argparse
import csv
import sys
import zipfile
from dataclasses import asdict
from pathlib import Path

import gymnasium as gym
import torch

import dqn

# A setting that a file of format 1 lacks was off, or at the paper's value.
MISSING_SETTINGS: dict = asdict(dqn.Hyperparameters()) | {"rescale": False, "env_kwargs": {}}


def convert_settings(settings: dict) -> dict:
    settings = MISSING_SETTINGS | settings
    settings["sticky"] = settings["sticky"] or None  # False meant "as the id is registered".

    # Format 1 used Atari's RGB screen, whatever obs_type the id registered.
    spec = gym.spec(dqn.Config(env=settings["env"]).env.rpartition(":")[2])
    if "game" in spec.kwargs and spec.kwargs.get("obs_type", "rgb") != "rgb":
        settings["env_kwargs"] = {"obs_type": "rgb"}
    return settings


def convert_network(saved: dict) -> None:
    """Converts the keys that best.pt and checkpoint.pt share, in place."""
    saved["dqn_format"] = 2
    saved["config"] = convert_settings(saved["config"])
    saved["network"] = None  # Its classes were not recorded.


def convert_checkpoint(saved: dict) -> None:
    saved["agent"] = {name: saved[name] for name in ("online", "target", "optimizer", "held_out")}

    final_states = saved["replay"].pop("finals")
    saved["replay"]["final_indices"] = torch.tensor(list(final_states))
    saved["replay"]["final_states"] = (
        torch.stack(list(final_states.values())) if final_states else torch.empty(0)
    )

    evaluations = csv.DictReader(saved["history"]["eval.csv"])
    saved["evaluated_at"] = max((int(row["step"]) for row in evaluations), default=0)


def needs_custom_atari(saved: dict) -> bool:
    settings = saved["config"]
    if saved["dqn_format"] != 2 or settings["agent"] != "Agent":
        return False
    config = dqn.Config(env=settings["env"], env_kwargs=settings["env_kwargs"])
    return config.is_atari and not config.is_plain_atari


def convert_contents(saved: dict) -> bool:
    """Converts a file's contents in place, and returns whether anything changed."""
    is_format_1 = saved["dqn_format"] == 1
    if is_format_1:
        convert_network(saved)
        if "replay" in saved:
            convert_checkpoint(saved)
    if is_custom := needs_custom_atari(saved):
        saved["config"]["agent"] = "CustomAtari"

    # A checkpoint has a copy of best.pt, which may be older than the checkpoint itself.
    best = saved.get("history", {}).get("best")
    is_best_converted = bool(best) and convert_contents(best)
    return is_format_1 or is_custom or is_best_converted


def migrate_file(path: Path) -> None:
    with dqn.convert_errors(f"cannot convert {path}"):
        with zipfile.ZipFile(path) as archive:  # torch.load verifies no checksum.
            dqn.require(not archive.testzip(), "a checksum is wrong")
        saved = torch.load(path, "cpu", weights_only=True)
        if convert_contents(saved):
            dqn.save_file(path, saved)
            print(f"converted {path}")
        else:
            print(f"{path} needs no conversion")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", metavar="RUN", type=Path, help="a run directory or a .pt file")
    path = parser.parse_args(argv).path.expanduser()

    try:
        if not path.is_dir():
            migrate_file(path)
            return
        files = [file for file in (path / "best.pt", path / "checkpoint.pt") if file.exists()]
        dqn.require(files, f"{path} has no best.pt or checkpoint.pt")
        with dqn.lock_directory(path):
            for file in files:
                migrate_file(file)
    except dqn.Refusal as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
