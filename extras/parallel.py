"""The same DQN from many emulators at once, with replay and CUDA graphs on the GPU.

    python extras/parallel.py --env BreakoutNoFrameskip-v4
    python extras/parallel.py --env BreakoutNoFrameskip-v4 --agent extras/double_dqn.py:DoubleDQN

It takes dqn.py's flags, and --num-envs. While the emulators take one step each on their threads,
the device makes the updates for their previous step. With 32 emulators:

    emulators       | step 1    |     | step 2    |     | step 3    |
    device      act |           | act | 8 × learn | act | 8 × learn |

Steps count the decisions of all emulators, so every period and schedule is dqn.py's. docs/paper.md
lists the differences. It also runs on a CPU, without graphs. cuda_graphs.py says what a graph
cannot do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, dataclass, make_dataclass
from functools import cached_property
from typing import Any

import dqn  # before torch, which reads dqn's setting for speed as it loads

# isort: split
import numpy as np
import torch
from cuda_graphs import Graph, UpdateGraph, check_schedule, get_addresses, run_main
from device_replay import DeviceReplay, ImageRing, gather_states
from layouts import optimize_layouts
from torch import Tensor
from vector_atari import Preprocessor, VectorAtari, count_cores

MAX_EVAL_EMULATOR_COUNT = 32

# Attributes of Agent that Parallel replaces, or captures in a graph
UNSUPPORTED_OVERRIDES = "act learn replay replay_class make_env q_learning play_games"


@dataclass
class ParallelConfig(dqn.Config):
    num_envs: int = 32  # emulators that play at once


class Actor:
    """Writes the newest screens to an ImageRing, and chooses an action for each of its states."""

    def __init__(self, agent: dqn.Agent, ring: ImageRing, screen_shape: tuple[int, ...]):
        self.agent = agent
        self.ring = ring
        if ring.images.is_cuda:
            height, width, _ = screen_shape
            self.preprocess = Preprocessor(height, width, agent.config.crop, agent.device)
            self.graph = Graph(self.store_and_act, agent.device)

    @torch.no_grad()
    def act(self, screens: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        """Agent.act, for every emulator."""
        actions = rng.integers(self.agent.n_actions, size=len(screens))
        is_greedy = rng.random(len(screens)) >= epsilon
        indices = torch.from_numpy(self.ring.state_indices)

        if self.ring.images.is_cuda:  # Copies from pinned memory are asynchronous; .cpu() waits.
            greedy_actions = self.graph(
                torch.from_numpy(screens).pin_memory(), indices.pin_memory()
            )
            return np.where(is_greedy, greedy_actions.cpu().numpy(), actions)

        for index, screen in zip(self.ring.state_indices[:, -1], screens, strict=True):
            image = dqn.preprocess(screen, screen, self.agent.config.crop)  # already max-pooled
            self.ring.images[index] = torch.from_numpy(image)
        if is_greedy.any():
            greedy_actions = self.compute_greedy_actions(indices[torch.from_numpy(is_greedy)])
            actions[is_greedy] = greedy_actions.cpu().numpy()
        return actions

    def store_and_act(self, screens: Tensor, indices: Tensor) -> Tensor:
        self.ring.images[indices[:, -1]] = self.preprocess(screens)
        return self.compute_greedy_actions(indices)

    def compute_greedy_actions(self, indices: Tensor) -> Tensor:
        states = gather_states(self.ring.images, indices.to(self.agent.device))
        return self.agent.online(states).argmax(dim=1)


class Parallel(dqn.Agent):
    config_class: Any = ParallelConfig
    config: ParallelConfig

    def __init_subclass__(cls) -> None:
        """Another base's settings are added to ParallelConfig's."""
        classes = [base.config_class for base in cls.__bases__ if issubclass(base, dqn.Agent)]
        others = [other for other in classes if not issubclass(ParallelConfig, other)]
        if "config_class" not in vars(cls) and others:
            bases = dict.fromkeys([*others, ParallelConfig])
            cls.config_class = make_dataclass("Config", [], bases=tuple(bases))
        super().__init_subclass__()

    def __init__(self, config: ParallelConfig, shape: tuple[int, ...], n_actions: int):
        for base in set(type(self).__mro__) - set(Parallel.__mro__):
            names = sorted(vars(base).keys() & UNSUPPORTED_OVERRIDES.split())
            dqn.require(not names, f"parallel.py cannot use {names} of {base.__name__}")
        super().__init__(config, shape, n_actions)
        optimize_layouts(self)

        self.eval_actors: dict[int, Actor] = {}  # by emulator count; each has a graph to reuse
        self.is_cuda = self.device.type == "cuda"
        if self.is_cuda:
            check_schedule(config)
            torch.cuda.set_device(self.device)  # Pinned memory belongs to the current device.
        self.thread_count = count_cores() if self.is_cuda else torch.get_num_threads()

    @cached_property
    def replay(self) -> Any:
        return DeviceReplay(self.config, self.config.num_envs, self.device)

    @staticmethod
    def make_env(config: ParallelConfig, training: bool, **options: Any) -> Any:
        if options:  # A script needs a single emulator, to render it.
            return dqn.make_env(config, training, **options)
        dqn.require(1 <= config.num_envs <= 1024, f"num_envs is {config.num_envs}, not 1 to 1024")
        eval_count = min(config.eval_episodes, MAX_EVAL_EMULATOR_COUNT)
        return VectorAtari(config, config.num_envs if training else eval_count)

    def q_learning(
        self, env: VectorAtari, rng: np.random.Generator, start: int = 0
    ) -> Iterator[dqn.Step]:
        """dqn.q_learning, with its stages 1 (act) and 2 (store) for all emulators at once."""
        config, replay = self.config, self.replay
        learn = self.learn_from_transitions
        update = UpdateGraph(self, learn) if self.is_cuda else learn
        scores = np.zeros(config.num_envs)
        lengths = np.zeros(config.num_envs, int)

        screens = env.start(int(rng.integers(2**32)), self.thread_count)
        replay.start_episodes()
        actor = Actor(self, replay.ring, screens.shape[1:])

        # 1. Act. The loop stays one step ahead, so its stages are in the order 2, 1, 3, 4.
        epsilon = dqn.epsilon_at(start + 1, config)
        actions = actor.act(screens, epsilon, rng)
        env.send(actions)

        for first_step in range(start + 1, config.steps + 1, config.num_envs):
            steps = range(first_step, min(first_step + config.num_envs, config.steps + 1))

            # 2. Store.
            result = env.receive()
            terminated = result.terminated | (result.lost_life & config.life_terminal)
            replay.add(actions, result.rewards.clip(-1, 1), terminated, result.truncated)

            scores += result.rewards
            lengths += 1
            infos: list[dict] = [{} for _ in range(config.num_envs)]
            for index in np.flatnonzero(result.terminated | result.truncated):
                infos[index]["dqn_game"] = {"r": float(scores[index]), "l": int(lengths[index])}
                scores[index] = lengths[index] = 0

            # The host samples while the device is still busy with the previous updates.
            update_steps = [
                step
                for step in steps
                if step > config.warmup_steps and step % config.train_every == 0
            ]
            minibatches = self.choose_minibatches(len(update_steps), rng)

            # 1. Act. On a GPU, the emulators take this next step during the updates below.
            next_epsilon = dqn.epsilon_at(steps.stop, config)
            actions = actor.act(result.screens, next_epsilon, rng)
            env.send(actions)
            if not self.is_cuda:  # They would compete with torch for the same cores.
                env.finish_step()

            for step, info in zip(steps, infos, strict=False):
                if step > config.warmup_steps and self.held_out is None:
                    self.hold_out(replay.sample(500, rng).states.cpu())

                # 3. Learn, and 4. copy.
                loss = update(step, *next(minibatches)) if step in update_steps else None
                if step % config.target_every == 0:
                    with self.forbid_rebinding("sync_target"):
                        self.sync_target()
                yield dqn.Step(step, info, loss, epsilon)
            epsilon = next_epsilon

    def choose_minibatches(self, update_count: int, rng: np.random.Generator) -> Iterator[tuple]:
        """The arguments of replay.gather_batch for each update, on the device."""
        if not update_count:
            return iter(())
        tensors = self.replay.sample_transitions(update_count * self.config.batch_size, rng)
        if self.is_cuda:
            tensors = [tensor.pin_memory() for tensor in tensors]
        tensors = [tensor.to(self.device, non_blocking=self.is_cuda) for tensor in tensors]
        return zip(*(tensor.chunk(update_count) for tensor in tensors), strict=True)

    def learn_from_transitions(self, step: int, integers: Tensor, floats: Tensor) -> Tensor:
        with self.forbid_rebinding("an update"):
            return self.learn(self.replay.gather_batch(integers, floats), step)

    @contextmanager
    def forbid_rebinding(self, operation: str) -> Iterator[None]:
        """A graph captures numbers and addresses, so it would silently ignore new ones."""
        attributes = dict(vars(self))
        addresses = get_addresses(self.target)
        yield
        names = [name for name, x in vars(self).items() if attributes.get(name, MISSING) is not x]
        if addresses != get_addresses(self.target):
            names.append("target")
        dqn.require(
            not names, f"{operation} rebinds {names}: a graph needs in-place tensor changes"
        )

    def play_games(self, env: VectorAtari, rng: np.random.Generator) -> Iterator[float]:
        """Scores each emulator's first game: the first 30 games to end would be the short ones."""
        games: list[tuple[float, int]] = []
        while len(games) < self.config.eval_episodes:
            games += self.play_first_games(env, rng)
        for score, length in games[: self.config.eval_episodes]:
            env.episode_lengths = length  # dqn.evaluate reads it, to count the truncated games.
            yield score

    def play_first_games(self, env: VectorAtari, rng: np.random.Generator) -> list[tuple]:
        """The score and the length of one game on each emulator."""
        screens = env.start(int(rng.integers(2**32)), self.thread_count)
        if len(screens) not in self.eval_actors:
            ring = ImageRing(dqn.STACK_SIZE, len(screens), self.device)
            self.eval_actors[len(screens)] = Actor(self, ring, screens.shape[1:])
        actor = self.eval_actors[len(screens)]

        scores = np.zeros(len(screens))
        lengths = np.zeros(len(screens), int)
        is_playing = np.ones(len(screens), bool)
        step_limit = dqn.get_step_limit(self.config, training=False)

        while is_playing.any():
            actor.ring.append_row(is_new_episode=lengths == 0)
            env.send(actor.act(screens, self.config.eval_epsilon, rng))
            screens, rewards, _, terminated, truncated = env.receive()
            scores += rewards * is_playing
            lengths += is_playing
            is_playing &= ~(terminated | truncated) & (lengths < step_limit)
        return list(zip(scores.tolist(), lengths.tolist(), strict=True))


def combine_with_parallel(agent_class: Any) -> type:
    if agent_class is dqn.Agent:
        return Parallel
    if "num_envs" in agent_class.config_class.__dataclass_fields__:  # It is combined already.
        return agent_class
    return type("Parallel" + agent_class.__name__, (Parallel, agent_class), {})


def main(argv: list[str] | None = None) -> None:
    run_main(Parallel, combine_with_parallel, argv)


if __name__ == "__main__":
    main()
