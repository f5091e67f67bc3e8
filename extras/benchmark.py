"""Times dqn.py and Stable-Baselines3 alternately. Use an idle Linux or macOS machine.

    python extras/benchmark.py [--rounds 3] [--device cuda] [ENV...]
    python extras/benchmark.py --parallel --peer-envs 1,8,16 [ENV...]
    python extras/benchmark.py --lunar-lander

Each side runs in a fresh process with its own default threading: a warm-up, then learning at
ε = 0.1, then evaluation. Games are truncated at 1,000 steps. Each figure is the median over the
rounds, as is each ratio.

--parallel times extras/parallel.py. With several --peer-envs, Stable-Baselines3 runs at each count,
with the same updates per step, and the count that learns fastest is reported.

--lunar-lander instead lets each side solve that task with its own values, on one thread, with the
round's number as its seed. It needs Box2D: see the README's Limits.
"""

import argparse
import importlib.util
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, median
from typing import Any
from unittest.mock import patch

WARMUP_STEPS = 2_048
UNTIMED_STEPS = 256  # The first updates are slow on both sides.
MAX_GAME_STEPS = 1_000  # on both sides: an untrained policy may never end a game
LANDER = "LunarLander-v3"

# Each side returns the time at which each training step ended, and its evaluation's steps/s.
type Timing = tuple[list[float], float]


def time_dqn(settings: dict, agent_name: str, is_parallel: bool) -> Timing:
    import dqn

    # isort: split
    import numpy as np

    if is_parallel:
        import parallel

        agent_class: Any = parallel.combine_with_parallel(dqn.import_agent(agent_name))
    else:
        agent_class = dqn.import_agent(agent_name)

    step_times = []
    owner = next(base for base in agent_class.__mro__ if "q_learning" in vars(base))
    q_learning = owner.q_learning

    def run_timed_loop(*arguments: Any) -> Iterator[dqn.Step]:
        for step in q_learning(*arguments):
            step_times.append(time.time())
            yield step

    with tempfile.TemporaryDirectory() as out, patch.object(owner, "q_learning", run_timed_loop):
        config = agent_class.config_class(**settings | {"out": out, "eval_episodes": 0})
        agent: Any = dqn.train(config, agent_class)

    agent.config.eval_episodes = settings["eval_episodes"]
    with agent.make_env(agent.config, False) as env:
        started_at = time.time()
        games = agent.play_games(env, np.random.default_rng(0))
        step_count = sum(env.get_wrapper_attr("episode_lengths") for _ in games)
        return step_times, step_count / (time.time() - started_at)


def time_sb3(settings: dict, env_count: int) -> Timing:
    from stable_baselines3 import DQN
    from stable_baselines3.common import env_util, evaluation, vec_env

    vec_env_class = vec_env.SubprocVecEnv if env_count > 1 else vec_env.DummyVecEnv
    options = {"n_envs": env_count, "env_kwargs": settings["env_kwargs"]}
    if settings["preset"] == "nature":
        env_id = "ale_py:" + settings["env"]  # Each process must import it.
        env: Any = env_util.make_atari_env(env_id, vec_env_cls=vec_env_class, **options)
        env = vec_env.VecFrameStack(env, 4)
        policy, policy_kwargs = "CnnPolicy", None
    else:
        env = env_util.make_vec_env(settings["env"], **options)
        policy, policy_kwargs = "MlpPolicy", {"net_arch": [settings["hidden"]] * 2}

    # It keeps its default optimiser, Adam: it has no DeepMind RMSProp.
    model = DQN(
        policy,
        env,
        learning_rate=settings["lr"],
        buffer_size=settings["replay_size"],
        learning_starts=settings["warmup_steps"],
        batch_size=settings["batch_size"],
        gamma=settings["gamma"],
        train_freq=max(1, settings["train_every"] // env_count),
        gradient_steps=max(1, env_count // settings["train_every"]),
        target_update_interval=settings["target_every"],
        exploration_initial_eps=settings["epsilon_start"],
        exploration_final_eps=settings["epsilon_end"],
        policy_kwargs=policy_kwargs,
        device=settings["device"],
    )
    step_times: list[float] = []

    def record_time(*_: Any) -> Any:
        step_times.extend([time.time()] * env_count)
        return True

    model.learn(settings["steps"], record_time)
    model.exploration_rate = settings["eval_epsilon"]
    started_at = time.time()
    lengths: Any = evaluation.evaluate_policy(
        model, env, settings["eval_episodes"], deterministic=False, return_episode_rewards=True
    )[1]
    seconds = time.time() - started_at
    env.close()

    # On Atari, these lengths count frames.
    return step_times, sum(lengths) / seconds / (4 if policy == "CnnPolicy" else 1)


def train_dqn(seed: int, steps: int | None) -> dict[str, float]:
    import dqn

    with tempfile.TemporaryDirectory() as out_directory:
        started_at = time.time()
        length = {"steps": steps} if steps else {}
        dqn.train(dqn.Config(env=LANDER, seed=seed, out=out_directory, device="cpu", **length))  # type: ignore[arg-type]
        seconds = time.time() - started_at
        best, last = (
            mean(dqn.evaluate(dqn.load_agent(f"{out_directory}/{file}", eval_episodes=100)))
            for file in ("best.pt", "checkpoint.pt")
        )
    return {"seconds": seconds, "last network's score": last, "best.pt's score": best}


def train_sb3(seed: int, steps: int | None) -> dict[str, float]:
    """With values tuned for this task by RL Baselines3 Zoo, and no evaluation on the way."""
    from stable_baselines3 import DQN
    from stable_baselines3.common import env_util, evaluation

    started_at = time.time()
    model = DQN(
        "MlpPolicy",
        LANDER,
        learning_rate=6.3e-4,
        buffer_size=50_000,
        learning_starts=0,
        batch_size=128,
        train_freq=4,
        gradient_steps=-1,
        target_update_interval=250,
        exploration_fraction=0.12,
        exploration_final_eps=0.1,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
        device="cpu",
    ).learn(steps or 100_000)
    seconds = time.time() - started_at
    score: Any = evaluation.evaluate_policy(
        model, env_util.make_vec_env(LANDER, seed=seed + 1), 100
    )[0]
    return {"seconds": seconds, "last network's score": score}


def compare_on_lander(rounds: int, steps: int | None) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for seed in range(1, rounds + 1):
        for name, function_name in (("dqn.py", "train_dqn"), ("SB3", "train_sb3")):
            result = call_in_subprocess(function_name, seed, steps)
            figures = "  ".join(f"{key} {value:.0f}" for key, value in result.items())
            print(f"seed {seed}  {name:7} {figures}", flush=True)


def measure_side(side: str, launched_at: float, *arguments: Any) -> dict[str, float]:
    time_side: Any = {"dqn": time_dqn, "sb3": time_sb3}[side]
    step_times, evaluation_speed = time_side(*arguments)

    def compute_speed(first_step: int, last_step: int) -> float:
        return (last_step - first_step) / (step_times[last_step - 1] - step_times[first_step - 1])

    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "learning steps/s": compute_speed(WARMUP_STEPS + UNTIMED_STEPS, len(step_times)),
        "warm-up steps/s": compute_speed(UNTIMED_STEPS, WARMUP_STEPS),
        "evaluation steps/s": evaluation_speed,
        "start-up seconds": step_times[0] - launched_at,
        "peak memory MB": peak_memory * (1 if sys.platform == "darwin" else 1024) / 1e6,
    }


def get_settings(env: str) -> dict:
    from dataclasses import asdict

    import dqn

    return asdict(dqn.Config(env=env))


def call_in_subprocess(function_name: str, *arguments: Any) -> Any:
    """Calls a function of this file. Importing dqn in this process would set SB3's threads."""
    program = (
        "import json, sys; sys.path.append(sys.argv[1]); import benchmark;"
        f" print(json.dumps(benchmark.{function_name}(*json.loads(sys.argv[2]))))"
    )
    command = [sys.executable, "-c", program, str(Path(__file__).parent), json.dumps(arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"error: {result.stderr.strip().splitlines()[-1]}")
    return json.loads(result.stdout.splitlines()[-1])


def compare_speed(env: str, args: argparse.Namespace) -> None:
    settings = call_in_subprocess("get_settings", env)
    if settings["preset"] == "nature":
        timed_steps = args.steps or 2_048
        env_kwargs = {"max_num_frames_per_episode": MAX_GAME_STEPS * settings["frame_skip"]}
    else:
        timed_steps = args.steps or 8_192
        env_kwargs = {"max_episode_steps": MAX_GAME_STEPS}
    settings |= {
        "env_kwargs": env_kwargs,
        "steps": WARMUP_STEPS + UNTIMED_STEPS + timed_steps,
        "warmup_steps": WARMUP_STEPS,
        "replay_size": 100_000,
        "lr_steps": 0,
        "epsilon_start": 0.1,
        "epsilon_end": 0.1,
        "eval_episodes": args.eval_episodes,
        "device": args.device,
        "layer_norm": False,  # SB3's network has neither of these two.
        "standardize": False,
    }
    for count in args.peer_envs:
        if count < 1 or max(count, settings["train_every"]) % min(count, settings["train_every"]):
            sys.exit(
                f"error: --peer-envs {count} cannot keep train_every={settings['train_every']}"
            )

    def measure(side: str, *arguments: Any) -> dict[str, float]:
        return call_in_subprocess("measure_side", side, time.time(), settings, *arguments)

    dqn_results = []
    results_by_count: dict[int, list] = {count: [] for count in args.peer_envs}
    for _ in range(args.rounds):
        dqn_results.append(measure("dqn", args.agent or "dqn:Agent", args.parallel))
        for count, results in results_by_count.items():
            results.append(measure("sb3", count))

    speeds = {
        count: median(result["learning steps/s"] for result in results)
        for count, results in results_by_count.items()
    }
    best_count = max(speeds, key=lambda count: speeds[count])
    print(f"{env:29}{'parallel.py' if args.parallel else 'dqn.py':>12}{'SB3':>9}   ratio  by round")
    print_comparison(dqn_results, results_by_count[best_count])
    if len(speeds) > 1:
        print("  SB3's learning steps/s by env count:", {n: round(x) for n, x in speeds.items()})


def print_comparison(dqn_results: list[dict], sb3_results: list[dict]) -> None:
    for name in dqn_results[0]:
        dqn_values = [result[name] for result in dqn_results]
        sb3_values = [result[name] for result in sb3_results]
        ratios = [a / b for a, b in zip(dqn_values, sb3_values, strict=True)]
        medians = f"{median(dqn_values):9.1f}{median(sb3_values):9.1f}{median(ratios):8.2f}"
        print(f"  {name:30}{medians} ", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def parse_counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    default_envs = ["PongNoFrameskip-v4", "SeaquestNoFrameskip-v4", "CartPole-v1"]
    parser.add_argument("envs", metavar="ENV", nargs="*", default=default_envs)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each side [3]")
    parser.add_argument(
        "--steps", type=int, help="learning steps to time [2048 on Atari, 8192 elsewhere]"
    )
    parser.add_argument("--eval-episodes", type=int, default=30, help="games to time [30]")
    parser.add_argument("--agent", metavar="MODULE:CLASS", default="", help="time your subclass")
    parser.add_argument("--device", default="cpu", help="for both sides [cpu]")
    parser.add_argument("--parallel", action="store_true", help="time extras/parallel.py")
    parser.add_argument(
        "--peer-envs", type=parse_counts, default=[1], help="SB3's environment counts to try [1]"
    )
    parser.add_argument("--lunar-lander", action="store_true", help="time and score whole runs")
    args = parser.parse_args(argv)
    if min(args.rounds, args.eval_episodes) < 1 or (args.steps is not None and args.steps < 2):
        sys.exit("error: --rounds and --eval-episodes must be at least 1, and --steps at least 2")
    if not importlib.util.find_spec("stable_baselines3"):
        sys.exit('error: Stable-Baselines3 is missing: pip install -e ".[benchmark]"')
    if args.lunar_lander:
        if args.agent or args.parallel or args.envs is not default_envs or args.device != "cpu":
            sys.exit("error: --lunar-lander takes no ENV, --agent, --parallel or --device")
        compare_on_lander(args.rounds, args.steps)
        return
    if args.parallel and args.envs is default_envs:
        args.envs = default_envs[:2]  # Atari only
    for env in args.envs:
        compare_speed(env, args)


if __name__ == "__main__":
    main()
