"""Trains every combination of some settings, on several seeds, on this machine's cores.

    python sweep.py --out runs/target --seeds 5 --vary target_every=1,250,2000 --env CartPole-v1
    python plot.py runs/target

Flags that are not listed here go to dqn.py. Ctrl-C saves the runs in progress, and the same command
then finishes the sweep. What a run prints is in its output.log.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from hashlib import sha256
from itertools import product
from pathlib import Path
from threading import Event
from unittest.mock import Mock, patch

from tqdm import tqdm

import dqn

# These may differ from a saved run's: a resume can change them, or they follow from `steps`.
MUTABLE_SETTINGS = "steps device save_seconds eval_episodes eval_every lr_steps epsilon_steps"
POLL_SECONDS = 0.2


@dataclass
class Run:
    directory: Path
    flags: list[str]  # for dqn.py, without --out or --resume
    settings: dict  # what these flags resolve to, as in config.json
    step: int = 0  # the last one that is known to be logged

    def start(self) -> subprocess.Popen:
        # A resume repeats the flags, so that dqn.py refuses a directory from another experiment.
        mode = "--resume" if (self.directory / "checkpoint.pt").exists() else "--out"
        command = [sys.executable, dqn.__file__, *self.flags, f"{mode}={self.directory}"]
        variables = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONIOENCODING": "utf-8"}

        self.directory.mkdir(parents=True, exist_ok=True)
        with (self.directory / "output.log").open("ab") as log:
            self.log_offset = log.tell()
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
            )

    def is_finished(self) -> bool:
        """Raises Refusal if the directory has a run from another experiment."""
        saved = {}
        with suppress(OSError, ValueError):
            saved = json.loads((self.directory / "config.json").read_bytes())
        if not saved:
            return False

        # dqn.py would notice a changed flag, but not an omitted one.
        changed_names = [name for name, x in self.settings.items() if saved.get(name, x) != x]
        for name in changed_names:
            dqn.require(
                name in MUTABLE_SETTINGS.split(),
                f"{self.directory} has {name}={saved[name]}, but these flags give"
                f" {self.settings[name]}: repeat its flags, or change --out",
            )

        with suppress(dqn.Refusal):  # dqn.py reports a corrupt checkpoint as this run's failure.
            checkpoint = dqn.load_file(self.directory / "checkpoint.pt")
            self.step = checkpoint["step"]
            is_evaluated = checkpoint["evaluated_at"] == self.step or not saved["eval_episodes"]
            return not changed_names and self.step == saved["steps"] and is_evaluated
        return False

    def update_step(self) -> None:
        with suppress(OSError, ValueError, IndexError), open(self.directory / "train.csv") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - 1000))
            self.step = max(self.step, int(log.readlines()[-1].split(",")[0]))

    def describe_failure(self, status: int) -> str:
        """The last line that the process printed, unless a signal killed it."""
        path = self.directory / "output.log"
        lines = []
        with suppress(OSError):
            lines = path.read_bytes()[self.log_offset :].decode(errors="replace").splitlines()
        cause = lines[-1] if lines and status == 1 else f"exit status {status}"
        if status < 0:
            cause = f"signal {-status} ({signal.strsignal(-status)})"
        return f"{cause} (see {path})"


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets, so that a value may be JSON."""
    values, depth = [""], 0
    for character in text:
        depth += (character in "{[") - (character in "]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def parse_grid(specifications: list[str], flags: list[str]) -> dict[str, list[str]]:
    """The values of each varied setting, ordered by name."""
    fixed_names = {re.sub("^--(no-)?|=.*", "", flag) for flag in flags if flag.startswith("--")}
    grid = {}
    for specification in specifications:
        name, _, text = specification.partition("=")
        name, values = name.strip().replace("-", "_"), split_values(text)
        dqn.require(name and all(values), f"--vary {specification}: expected NAME=VALUE,VALUE")
        dqn.require(name not in ("seed", "out"), f"--vary {name}: use --seeds and --out")
        is_repeated = name in grid or name.replace("_", "-") in fixed_names
        dqn.require(not is_repeated, f"--vary {name}: this setting is given twice")
        grid[name] = [x.lower() if x.lower() in ("true", "false") else x for x in values]
    return dict(sorted(grid.items()))


def format_flag(name: str, value: str) -> str:
    name = name.replace("_", "-")
    return {"true": f"--{name}", "false": f"--no-{name}"}.get(value, f"--{name}={value}")


def format_path_part(name: str, value: str) -> str:
    """Valid on Windows, and distinct for each value even where file names ignore case."""
    if not re.fullmatch(r"[a-z0-9.+-]{1,24}", value):
        digest = sha256(value.encode()).hexdigest()[:6]
        value = re.sub(r"[^A-Za-z0-9.]+", "-", value)[-24:].strip("-.") + "-" + digest
    return f"{name}-{value}"


def resolve_settings(flags: list[str]) -> dict:
    """Runs dqn.py's command line up to the start of training. It exits if a flag is invalid."""
    train = Mock()
    refuse = Mock(side_effect=dqn.Refusal("a sweep does not accept --resume or --evaluate"))
    with patch.multiple(dqn, train=train, resume=refuse, load_agent=refuse):
        dqn.main(argv=flags)

    config, agent_class = train.call_args.args
    settings = {name: x for name, x in asdict(config).items() if name != "out" and not callable(x)}
    return json.loads(json.dumps(settings | {"agent": agent_class.__name__}))


def plan_runs(directory: Path, grid: dict, seeds: range, flags: list[str]) -> list[Run]:
    """Ordered by seed, so that an unfinished sweep already covers every combination."""
    combinations = []
    identities = []
    for values in product(*grid.values()):
        varied = dict(zip(grid, values, strict=True))
        varied_flags = [format_flag(*item) for item in varied.items()]
        settings = resolve_settings([*flags, *varied_flags, f"--seed={seeds[0]}"])
        for name in varied:  # argparse also accepts an abbreviation.
            dqn.require(name in settings, f"--vary {name}: no such setting")

        identity = settings, varied.get("agent")
        dqn.require(identity not in identities, f"--vary repeats {' '.join(varied_flags)}")
        identities.append(identity)

        prefix = "".join(format_path_part(*item) + "_" for item in varied.items())
        combinations.append((prefix, [*flags, *varied_flags], settings))

    return [
        Run(directory / f"{prefix}seed{seed}", [*args, f"--seed={seed}"], settings | {"seed": seed})
        for seed in seeds
        for prefix, args, settings in combinations
    ]


def execute_runs(runs: list[Run], job_count: int, stop: Event) -> list[str]:
    """Returns the names of the runs that failed. Once `stop` is set, it starts no further run."""
    pending = [run for run in runs if not run.is_finished()]
    active: dict[subprocess.Popen, Run] = {}
    failed_names = []

    def count_steps() -> int:
        return sum(min(run.step, run.settings["steps"]) for run in runs)

    def report_failure(run: Run, cause: object) -> None:
        failed_names.append(run.directory.name)
        tqdm.write(f"{run.directory.name} failed: {cause}", sys.stderr)

    total = sum(run.settings["steps"] for run in runs)
    with tqdm(total=total, initial=count_steps(), unit="step", unit_scale=True) as progress:
        while active or pending and not stop.is_set():
            while pending and len(active) < job_count and not stop.is_set():
                run = pending.pop(0)
                try:
                    active[run.start()] = run
                except OSError as error:
                    report_failure(run, error)
            time.sleep(POLL_SECONDS)

            for process, run in list(active.items()):
                run.update_step()
                if process.poll() is not None:
                    del active[process]
                    if process.returncode == 0:
                        run.step = run.settings["steps"]
                    elif not stop.is_set():
                        report_failure(run, run.describe_failure(process.returncode))
                elif stop.is_set() and os.name != "nt":
                    # dqn.py saves on SIGTERM. On Windows this call would kill it, and the console
                    # has already sent it Ctrl-C.
                    process.terminate()

            status = "saving" if stop.is_set() else f"{len(pending)} queued"
            progress.set_postfix_str(f"{len(active)} running, {status}", refresh=False)
            progress.update(count_steps() - progress.n)
    return failed_names


def make_parser() -> argparse.ArgumentParser:
    has_affinity = hasattr(os, "sched_getaffinity")  # It respects a scheduler's allocation.
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.allow_abbrev = False  # An abbreviation may be one of dqn.py's flags.
    parser.add_argument("--out", required=True, type=Path, help="the parent of the run directories")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each combination [3]")
    parser.add_argument("--seed", type=int, default=0, help="the first seed [0]")
    parser.add_argument(
        "--vary",
        metavar="NAME=VALUE,VALUE",
        action="append",
        default=[],
        help="a setting and its values; may repeat. For example lr=0.001,0.01 or"
        " layer_norm=true,false or agent=dqn:Agent,my_agent.py:MyAgent",
    )
    parser.add_argument(
        "--jobs",
        type=int,
        default=core_count,
        help=f"simultaneous runs, each with one thread and its own replay memory [{core_count}]",
    )
    return parser


def main(argv: list[str] | None = None) -> None:
    args, flags = make_parser().parse_known_args(argv)
    stop = Event()
    try:
        dqn.require(args.seeds > 0 and args.jobs > 0, "--seeds and --jobs must be at least 1")
        directory = args.out.expanduser()
        seeds = range(args.seed, args.seed + args.seeds)
        runs = plan_runs(directory, parse_grid(args.vary, flags), seeds, flags)
        with dqn.convert_errors(f"--out {directory}", OSError):
            directory.mkdir(parents=True, exist_ok=True)

        with ExitStack() as cleanup:
            for number in signal.SIGINT, signal.SIGTERM:
                previous_handler = signal.signal(number, lambda *_: stop.set())
                cleanup.callback(signal.signal, number, previous_handler)
            failed_names = execute_runs(runs, args.jobs, stop)

        dqn.require(not stop.is_set(), "the sweep was stopped: repeat the command to finish it")
        dqn.require(
            not failed_names,
            f"{len(failed_names)} of {len(runs)} runs failed: {', '.join(failed_names)}",
        )
    except dqn.Refusal as error:
        sys.exit(f"error: {error}")
    print(f"finished {len(runs)} runs in {directory}")


if __name__ == "__main__":
    main()
