"""What watch.py and tsne.py share: their flags, and play that records the network's outputs."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

import dqn


class RolloutStep(NamedTuple):
    screen: np.ndarray  # [height, width, 3]; None when playing in a window
    features: np.ndarray  # the last hidden layer
    value: float  # max Q
    reward: float  # for the action taken in this state


@torch.no_grad()
def inspect_network(agent: dqn.Agent, state: np.ndarray) -> tuple[np.ndarray, float]:
    """The last hidden layer, which in any network is the input of its last weights, and max Q."""
    inputs = []
    with ExitStack() as hooks:
        for layer in agent.online.modules():
            if list(layer.parameters(recurse=False)):
                hook = layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
                hooks.enter_context(hook)
        values = agent.online(torch.as_tensor(state[None], device=agent.device))
    return inputs[-1].flatten().cpu().numpy(), values.max().item()


def capture_screen(env: Any, config: Any) -> np.ndarray:
    """On Atari, the maximum of the step's last two frames: some objects are in only one of them."""
    if config.is_atari and env.has_wrapper_attr("screens"):
        earlier, later = env.get_wrapper_attr("screens")
        if later.shape == env.render().shape:  # A custom id may observe RAM or a grey screen.
            return np.maximum(earlier, later)
    return env.render()


def play_steps(agent: Any, epsilon: float, render_mode: str = "rgb_array") -> Iterator[RolloutStep]:
    """Plays games indefinitely. At epsilon = 1 the network only evaluates a random policy."""
    config = agent.config
    subject = f"{config.env} does not support render_mode {render_mode}"
    with dqn.convert_errors(subject, TypeError):
        env = agent.make_env(config, False, render_mode=render_mode)

    with env:
        dqn.require(env.render_mode and env.metadata.get("render_modes"), subject)
        rng = np.random.default_rng([config.seed, 3])
        state, _ = env.reset(seed=int(rng.integers(2**32)))
        while True:
            features, value = inspect_network(agent, state)
            screen: Any = capture_screen(env, config) if render_mode == "rgb_array" else None
            state, reward, terminated, truncated, _ = env.step(agent.act(state, epsilon, rng))
            yield RolloutStep(screen, features, value, reward)
            if terminated or truncated:
                state, _ = env.reset()


def parse_count(text: str) -> int:
    """A positive integer, which may be written 1e3 as in dqn.py."""
    if not (float(text) >= 1 and float(text).is_integer()):
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text}")
    return int(float(text))


def make_parser(description: str | None, out: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "network", metavar="NETWORK", help="a run directory, a best.pt or a checkpoint.pt"
    )
    parser.add_argument("--agent", metavar="MODULE:CLASS", help="your subclass of Agent")
    parser.add_argument("--out", default=out, help=f"file to write [{out}]")
    parser.add_argument("--steps", type=parse_count, default=steps, help=f"steps to play [{steps}]")
    parser.add_argument("--seed", default=0, help="selects the games [0]")
    return parser


def run_script(action: Callable[[Any, argparse.Namespace], None], args: argparse.Namespace) -> None:
    """Loads the agent that `args` names, and passes both to `action`."""
    try:
        agent_class = dqn.import_agent(args.agent) if args.agent else dqn.Agent
        action(dqn.load_agent(args.network, agent_class, seed=args.seed), args)
    except (dqn.Refusal, gym.error.DependencyNotInstalled) as error:
        sys.exit(f"error: {error}")
