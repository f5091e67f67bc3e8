"""DQN in one file: Mnih et al. 2015, "Human-level control through deep reinforcement learning".

Q(s, a) predicts the sum of the rewards after action a in state s, each step discounted by γ.
Screens are too many for a table, so Q is a network, and a gradient step on the error y − Q(s, a)
replaces the table's Q ← Q + α (y − Q). Q_target is an older, frozen copy of Q. At each step:

    1. Act: take the action with the highest Q or, with probability ε, a random one.
    2. Store the transition (s, a, r, s') in a replay memory.
    3. Learn: every 4 steps, sample 32 old transitions and move each one's Q(s, a) towards
       y = r + γ · max Q_target(s', a').
    4. Copy: every 10,000 steps, Q_target becomes a copy of Q.

Replay and the target network are what DQN adds to Q-learning. Replay breaks the correlation between
consecutive transitions, and the target network keeps y fixed while Q moves towards it.

    python dqn.py --env PongNoFrameskip-v4

Part 1 is all of DQN, and runs by itself: the hyperparameters, the network, the agent, the loop,
replay, Atari, RMSProp and evaluation. A first reading can skip the lines marked "Option", and the
last section, which has their code.
Part 2 runs it for days: presets, other environments, logs, checkpoints and the command line.

A *frame* is one tick of the emulator, a *step* is one decision (4 frames), and an *update* is one
minibatch. We count steps, as DeepMind's code does: where the paper's ε falls over "1M frames", they
are 1M steps. Each step yields one grey 84×84 *image*, and a *state* is the last four images.
A *game* is what a player scores; an *episode* is what the learner sees, one life on Atari.
In shapes, B is the batch size, A the number of actions and S a state: [4, 84, 84] on Atari.
"""

import os

# Speed only, and safe to skip: idle threads spin briefly, then sleep. Long spins slow a busy
# machine tenfold. It comes first because torch reads this variable on import.
os.environ.setdefault("GOMP_SPINCOUNT", "2000")

# Part 1: DQN ======================================================================================

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import ale_py  # Importing it registers the Atari ids with Gymnasium.
import gymnasium as gym
import numpy as np
import torch
from gymnasium import Env, Wrapper, spaces, wrappers
from numpy import ndarray
from numpy.random import Generator, default_rng
from torch import Tensor, nn
from torch.nn import functional as F

# ---- The hyperparameters ----

STACK_SIZE = 4  # images in a state
IMAGE_SIZE = 84  # height and width of an image, in pixels


@dataclass
class Hyperparameters:
    """The defaults are the paper's, from its Extended Data Table 1 and its Methods.

    Editing one? Outside Atari, as on CartPole, a preset overrides most of these defaults: see
    PRESETS and NON_ATARI_DEFAULTS in Part 2, or --help. A run's first line has the preset's values.
    """

    env: str = "PongNoFrameskip-v4"  # the game's Gymnasium id, or module:Name-v0 for your own
    steps: int = 50_000_000  # length of the run, in steps
    device: str = "cpu"  # the torch device of the networks; Part 2 replaces this default

    # Acting
    warmup_steps: int = 50_000  # steps of random play before the first update
    epsilon_start: float = 1.0  # probability of a random action as the warm-up ends
    epsilon_end: float = 0.1  # final probability of a random action
    epsilon_steps: int = 1_000_000  # steps from epsilon_start to epsilon_end

    # Learning
    replay_size: int = 1_000_000  # transitions that replay holds
    batch_size: int = 32  # transitions in an update
    train_every: int = 4  # steps between updates
    target_every: int = 10_000  # steps between copies to the target network
    gamma: float = 0.99  # discount per step
    lr: float = 0.00025  # learning rate
    hidden: int = 512  # units in the last hidden layer

    # Atari
    frame_skip: int = 4  # frames for which an action is repeated
    noop_max: int = 30  # maximum no-op frames at the start of a game
    life_terminal: bool = True  # a lost life ends the episode, in training
    max_pool: bool = True  # an image is the maximum of the last two frames

    # Evaluation
    eval_every: int = 250_000  # steps between evaluations
    eval_episodes: int = 30  # games in an evaluation; 0 is no evaluation
    eval_epsilon: float = 0.05  # probability of a random action in evaluation
    eval_cap: int = 4_500  # maximum steps in an evaluation game: five minutes of Atari

    # Options that are not in the paper. At these defaults each is off, or is the paper's choice.
    loss: Literal["huber", "squared"] = "huber"  # penalty on the TD error
    optimizer: Literal["rmsprop", "adam"] = "rmsprop"  # rmsprop is DeepMind's
    lr_steps: int = 0  # steps over which lr falls to a twentieth; 0 keeps it constant
    n_step: int = 1  # steps of real reward in a target
    convs: Literal["nature", "nips"] = "nature"  # the convolutions of 2015, or the two of 2013
    crop: bool = False  # crop the score off the screen, as in 2013
    center: bool = False  # subtract the mean warm-up image from pixels
    standardize: bool = False  # shift and scale vector states to the warm-up's mean and range
    soft_clip: bool = True  # with standardize, compress values far outside that range
    layer_norm: bool = False  # normalise each fully connected hidden layer

    def find_device(self) -> torch.device:
        return torch.device(self.device)


# ---- The network ----


class QNetwork(nn.Module):
    """The paper's Figure 1: pixels, three convolutions, one dense layer, one output an action.

    The action is not an input, so a single pass gives Q(s, a) for every a, and hence their maximum.
    """

    mean_state: Tensor  # Option: the input statistics that `fit_scale` measures
    spread: Tensor

    def __init__(self, config: Hyperparameters, shape: tuple, n_actions: int):
        super().__init__()
        self.config = config
        self.has_images = len(shape) == 3

        if self.has_images and config.convs == "nature":
            layers = [
                nn.Conv2d(shape[0], 32, kernel_size=8, stride=4),  # [B, S] → [B, 32, 20, 20]
                nn.Conv2d(32, 64, kernel_size=4, stride=2),  # → [B, 64, 9, 9]
                nn.Conv2d(64, 64, kernel_size=3, stride=1),  # → [B, 64, 7, 7]
            ]
        else:  # Option
            layers = build_small_encoder(config, shape)
        self.body = nn.ModuleList(layers)

        # A pass over an all-zero state, only to count the body's outputs: 64 · 7 · 7 = 3,136.
        feature_count = nn.Sequential(*layers).eval()(torch.zeros(1, *shape)).numel()
        self.dense = nn.Linear(feature_count, config.hidden)  # → [B, 512]
        self.head = nn.Linear(config.hidden, n_actions)  # → [B, A]

        # Options. A buffer is saved with the weights, but never trained.
        self.norm = nn.LayerNorm(config.hidden) if config.layer_norm else nn.Identity()
        self.register_buffer("mean_state", torch.zeros(1, *shape))
        self.register_buffer("spread", torch.ones(1, *shape) if config.standardize else None)

    def forward(self, states: Tensor) -> Tensor:
        return self.head(self.features(states))  # [B, A]; no ReLU, because a value can be negative

    def features(self, states: Tensor) -> Tensor:
        """The last hidden layer, [B, hidden]. From the states, in order:

        scale → each layer of body, with a ReLU after it → flatten → dense → norm → ReLU
        """
        x = self.scale(states)
        for layer in self.body:
            x = F.relu(layer(x), inplace=True)
        x = self.dense(x.flatten(start_dim=1))
        return F.relu(self.norm(x))  # In the paper's network, norm is the identity.

    def scale(self, states: Tensor) -> Tensor:
        """Bytes from 0 to 255 become floats from 0 to 1, here and nowhere else."""
        if self.config.center or not self.has_images:  # Option
            return apply_scale(self, states)
        return states / 255


# ---- The agent ----


class Batch(NamedTuple):
    """B transitions (s, a, r, s') sampled from replay."""

    states: Tensor  # [B, S]
    actions: Tensor  # [B]
    rewards: Tensor  # [B]
    next_states: Tensor  # [B, S]
    terminals: Tensor  # [B]; 1 if the episode terminated, 0 if it continued or was truncated
    spans: Tensor = torch.tensor(1)  # [B]; steps from s to s', always 1 in the paper
    indices: Tensor = torch.tensor([])  # [B]; each transition's t; only subclasses use it

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device) for part in self))


class Agent:
    """Two networks, an optimiser and a replay memory. `online` is Q, and `target` is Q_target.

    To try an idea, write a subclass that overrides one method.
    """

    # The classes of the settings, of Q and of replay. A subclass may replace any of them.
    config_class: Any = Hyperparameters  # Part 2 sets this to its subclass, Config.
    network_class: Any = QNetwork
    replay_class: Any = None  # None stands for ReplayMemory, which is defined below

    def __init__(self, config: Hyperparameters, shape: tuple, n_actions: int):
        self.config = config
        self.shape = shape
        self.n_actions = n_actions
        self.device = config.find_device()

        # eval() turns off layers such as dropout, should you add any. `learn` turns them on.
        self.online = self.network_class(config, shape, n_actions).to(self.device).eval()
        self.target = copy.deepcopy(self.online).requires_grad_(False)

        parameters = self.online.parameters()
        if config.optimizer == "rmsprop":
            self.optimizer: Any = RMSProp(parameters, config.lr)
        else:  # Option
            self.optimizer = torch.optim.Adam(parameters, config.lr, eps=1e-4, fused=True)

        self.held_out: Tensor | None = None  # the paper's "held-out" states; see `hold_out`

    @cached_property  # self.replay is created on first use: an agent that only plays needs none.
    def replay(self) -> "ReplayMemory":
        return (self.replay_class or ReplayMemory)(self.config, self.shape)

    @torch.no_grad()
    def act(self, state: ndarray, epsilon: float, rng: Generator) -> int:
        """a = any of the n_actions with probability ε, and otherwise argmax Q(s, a)"""
        if rng.random() < epsilon:  # Sample first: a random action needs no forward pass.
            return int(rng.integers(self.n_actions))

        states = torch.as_tensor(state[None], device=self.device)  # [1, S], a batch of one
        return int(self.online(states).argmax())

    @torch.no_grad()  # y is a label: no gradient may flow into it.
    def td_target(self, batch: Batch) -> Tensor:
        """y = r + γ · (1 − terminal) · max Q_target(s', a')

        y is what Q(s, a) should be, estimated one step later: the reward received, plus the value
        of the best action from there on. Nothing follows a terminal.

        Option: with n-step returns, s' is `span` steps after s, and γ becomes γ^span.
        """
        next_values = self.target(batch.next_states).amax(dim=1)  # [B]
        discounts = self.config.gamma**batch.spans  # [B]; just γ in the paper
        return batch.rewards + discounts * (1 - batch.terminals) * next_values

    def td_errors(self, batch: Batch) -> Tensor:
        """δ = y − Q(s, a), the temporal-difference (TD) error of each transition"""
        values = self.online(batch.states)  # [B, A]
        chosen = values.gather(dim=1, index=batch.actions[:, None])  # [B, 1]; row i's a_i-th value
        chosen = chosen.squeeze(dim=1)  # [B]; left as [B, 1], it would silently broadcast to [B, B]
        return self.td_target(batch) - chosen

    def loss(self, batch: Batch) -> Tensor:
        """L = Σ huber(δ), or Σ δ² if config.loss is "squared"

        huber(δ) = δ² / 2 where |δ| ≤ 1, and |δ| − 1/2 elsewhere

        It is a square for small errors and a line for large ones, so that one outlier cannot cause
        a huge update. Its slope never passes ±1, which is what the paper calls clipping the error.
        L is a sum and not a mean, as in DeepMind's code. The class RMSProp says why that matters.
        """
        errors = self.td_errors(batch)  # [B]
        if self.config.loss == "squared":  # Option
            return errors.square().sum()
        return F.huber_loss(errors, torch.zeros_like(errors), reduction="sum")

    def learn(self, batch: Batch, step: int) -> Tensor:
        """One update, which moves Q's weights θ against the gradient ∇L. It returns L, detached.

        The simplest optimiser would set θ ← θ − lr · ∇L. RMSProp also scales each weight's step.
        Q is in train mode only while L is computed, in case you add dropout.
        Option: if lr_steps is set, the optimiser's lr first becomes learning_rate(step).
        """
        if self.config.lr_steps:
            self.optimizer.param_groups[0]["lr"] = self.learning_rate(step)

        was_training = self.online.training
        self.online.train()
        loss = self.loss(batch.to(self.device))
        self.online.train(was_training)

        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def learning_rate(self, step: int) -> float:
        """Option: lr · max(0.05, 1 − step / lr_steps), which lets a short run converge"""
        return max(0.05, 1 - step / self.config.lr_steps) * self.config.lr

    def sync_target(self) -> None:
        """Q_target ← Q, as a copy of the values: the two must never share their weights."""
        self.target.load_state_dict(self.online.state_dict())

    def hold_out(self, states: Tensor) -> None:
        """Keeps a fixed sample of states, on which `mean_max_q` measures progress."""
        self.held_out = states
        for module in *self.online.modules(), *self.target.modules():  # Option: input scaling
            fit_scale(module, states)

    @torch.no_grad()
    def mean_max_q(self) -> float | None:
        """The mean value of the held-out states. It rises more smoothly than the score."""
        if self.held_out is None:
            return None
        values = self.online(self.held_out.to(self.device))  # [500, A]
        return float(values.amax(dim=1).mean())

    def metrics(self) -> dict:
        """Further columns to log as each game ends, for a subclass. None is an empty cell."""
        return {}

    def state_dict(self) -> dict:
        """All that the agent needs to resume, apart from replay, which has its own."""
        return {
            "online": self.online.state_dict(),
            "target": self.target.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "held_out": self.held_out,
        }

    def load_state_dict(self, state: dict) -> None:
        self.online.load_state_dict(state["online"])
        self.target.load_state_dict(state["target"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.held_out = state["held_out"]

    def __init_subclass__(cls) -> None:
        """A check on subclasses, which a first reading can skip.

        In `class Both(A, B)`, Python would use A's network_class and silently ignore B's.
        """
        for name in "config_class", "network_class", "replay_class":
            first, *others = (base for base in cls.__mro__ if name in vars(base))
            assert set(others) < set(first.__mro__), f"set a {name} that combines the bases' own"


# ---- The loop ----


def epsilon_at(step: int, config: Hyperparameters) -> float:
    """ε = 1 while step ≤ warmup_steps

    Over the next epsilon_steps it falls linearly from epsilon_start to epsilon_end, and then it
    stays constant.
    """
    if step <= config.warmup_steps:
        return 1.0
    progress = min(1.0, (step - config.warmup_steps) / max(1, config.epsilon_steps))
    return (1 - progress) * config.epsilon_start + progress * config.epsilon_end


class Step(NamedTuple):
    """What the loop reports after each step."""

    number: int  # from 1
    info: dict  # from the environment, such as lives
    loss: Tensor | None  # None on a step without an update
    epsilon: float  # the ε with which the action was chosen

    @property
    def score(self) -> float | None:
        """The raw score if this step ended a game, when info["dqn_game"] is {"r": score, …}"""
        return self.info.get("dqn_game", {}).get("r")


def q_learning(agent: Agent, env: Env, rng: Generator, start: int = 0) -> Iterator[Step]:
    """Algorithm 1 of the paper. It yields after each step, so the caller can log, save or stop.

    These five lines train Pong at the paper's settings:

        config = Hyperparameters()
        env = stack_images(make_atari(config, training=True), config)
        agent = Agent(config, env.observation_space.shape, env.action_space.n)
        for step in q_learning(agent, env, np.random.default_rng(0)):
            if step.score is not None: print(step.number, step.score)
    """
    config = agent.config
    state, _ = env.reset(seed=int(rng.integers(2**32)))

    for step in range(start + 1, config.steps + 1):
        # 1. Act. An episode is `terminated` by the game's rules, or `truncated` by a time limit.
        # Only the first is a terminal: after a time limit, s' still has a value.
        epsilon = epsilon_at(step, config)
        action = agent.act(state, epsilon, rng)
        next_state, reward, terminated, truncated, info = env.step(action)

        # 2. Store.
        agent.replay.add(state, action, float(reward), next_state, bool(terminated), truncated)
        state = next_state
        if terminated or truncated:
            state, _ = env.reset()

        if step > config.warmup_steps and agent.held_out is None:  # once, to measure progress
            agent.hold_out(agent.replay.sample(500, rng).states)

        # 3. Learn, once random play has given replay enough to sample from.
        loss = None
        if step > config.warmup_steps and step % config.train_every == 0:
            batch = agent.replay.sample(config.batch_size, rng)
            loss = agent.learn(batch, step)

        # 4. Copy.
        if step % config.target_every == 0:
            agent.sync_target()

        yield Step(step, info, loss, epsilon)


# ---- Replay ----


class ReplayMemory:
    """The last `replay_size` transitions. Each has an index t, from 0, in the order of arrival.

    They are in a ring buffer: an array in which transition t takes slot t mod the array's length,
    and so overwrites the oldest. Storing s and s' whole would take 56 GB for a million. But a state
    is the last four images, three of which the previous state also had. So a slot keeps only the
    newest image of s (7 GB in all), and how many steps of its episode came before it.

        t              10  11  12  13  14 | 15  16  17      | is where a time limit ended an episode
        image           A   B   C   D   E |  F   G   H
        episode_step    0   1   2   3   4 |  0   1   2

        s of 13 = [A B C D]    its own image and the three before
        s of 16 = [0 0 F G]    only one earlier image is of its episode

    The s' of 13 is just the s of 14. That fails for two kinds of transition: 14, because 15 belongs
    to a new episode, and 17, because 18 has not arrived. For those few, the dict `final_states`
    keeps s' whole. A terminal transition needs no s', since its target is the reward alone.
    """

    count = 0  # transitions ever added, and so the t of the next
    episode_step = 0  # of the next transition

    def __init__(self, config: Hyperparameters, shape: tuple):
        self.config = config
        self.shape = shape
        # A short run needs fewer slots: its steps, and a margin for any that are repeated.
        self.size = min(config.replay_size, config.steps + 100)

        if len(shape) == 3:
            self.stack_size = shape[0]
            image_dtype = ("uint8", shape[1:])  # 84×84 bytes
        else:  # Option: a vector is a stack of one "image".
            self.stack_size = 1
            image_dtype = ("float32", shape)

        # A slot has named columns: ring["reward"][3] is the reward in slot 3.
        columns = [
            ("image", image_dtype),
            ("action", "int64"),
            ("reward", "float32"),
            ("terminal", "float32"),
            ("span", "int32"),
            ("episode_step", "int32"),
        ]
        # The 3 extra slots hold the earlier images of the oldest state.
        self.ring = np.zeros(self.size + self.stack_size - 1, dtype=columns)
        self.final_states: dict = {}  # s' by t

    def add(
        self,
        state: ndarray,
        action: int,
        reward: float,
        next_state: ndarray,
        terminated: bool,
        truncated: bool,
    ) -> None:
        t = self.count
        image = state[-1] if state.ndim == 3 else state
        # One value for each column, in order. The span is 1.
        self.ring[t % len(self.ring)] = image, action, reward, terminated, 1, self.episode_step
        extend_spans(self, reward, terminated)  # Option

        # Each s' stays in `final_states` until the next step puts it in the ring. After a time
        # limit that never happens. So the dict holds the newest s', and that of each truncated t.
        if not terminated:
            self.final_states[t] = next_state
        if self.episode_step > 0:  # The episode continued, so the s' of t − 1 is now in the ring.
            del self.final_states[t - 1]
        self.final_states.pop(t - self.size, None)  # That transition has just been evicted.

        self.count += 1
        self.episode_step = 0 if terminated or truncated else self.episode_step + 1

    def choose(self, n: int, rng: Generator) -> ndarray:
        """Samples n indices t, uniformly with replacement: max(0, count − size) ≤ t < count"""
        oldest = max(0, self.count - self.size)
        return rng.integers(oldest, self.count, size=n)

    def states(self, indices: ndarray) -> ndarray:
        """The s of each transition t, [B, S]: the images of t − 3, t − 2, t − 1 and t

        An offset greater than t's episode_step is in another episode, so that image becomes zeros.
        """
        offsets = np.arange(self.stack_size)[::-1]  # [3, 2, 1, 0]
        slots = (indices[:, None] - offsets) % len(self.ring)  # [B, 4]
        images = self.ring["image"][slots]  # [B, 4, 84, 84]

        episode_steps = self.ring["episode_step"][indices % len(self.ring)]  # [B]
        is_padding = offsets > episode_steps[:, None]  # [B, 4]; at 1, [True, True, False, False]
        images[is_padding] = 0
        return images.reshape(len(indices), *self.shape)

    def sample(self, n: int, rng: Generator) -> Batch:
        """A Batch of tensors for the n transitions t that `choose` picks

        s  = states(t)
        s' = zeros              after a terminal,
             final_states[t]    if it has t,
             states(t + 1)      otherwise

        The action, reward and terminal are in t's slot of the ring.

        Option: so is the span. With n-step returns, s' is that of transition t + span − 1.
        """
        indices = self.choose(n, rng)  # [B]
        slots = indices % len(self.ring)
        actions, rewards, terminals, spans = (
            self.ring[column][slots] for column in ("action", "reward", "terminal", "span")
        )

        # In the paper every span is 1, so this is states(t + 1), and the loop's t is each index.
        next_states = self.states(indices + spans)  # correct, except in the next two cases
        next_states[terminals == 1] = 0
        for row, t in enumerate(indices + spans - 1):
            if t in self.final_states:
                next_states[row] = self.final_states[t]

        arrays = self.states(indices), actions, rewards, next_states, terminals, spans, indices
        return Batch(*map(torch.from_numpy, arrays))

    # The remaining three methods are for checkpoints.

    def split_ring(self) -> list:
        """The filled slots as bytes, in 100 chunks that are views and not copies."""
        return np.array_split(self.ring[: self.count].view("uint8"), 100)

    def state_dict(self) -> dict:
        """The contents, as tensors."""
        return {
            "count": self.count,
            "chunks": list(map(torch.from_numpy, self.split_ring())),
            "final_indices": torch.tensor(list(self.final_states)),
            "final_states": torch.from_numpy(np.array(list(self.final_states.values()))),
        }

    def load_state_dict(self, state: dict) -> None:
        self.count = state["count"]
        self.episode_step = 0  # The episode in progress is truncated.
        for chunk in self.split_ring():
            chunk[:] = state["chunks"].pop(0)  # freed one by one: 7 GB, never 14

        indices = state["final_indices"].tolist()
        self.final_states = dict(zip(indices, state["final_states"].numpy()))  # noqa: B905


# ---- Atari ----

NOOP = 0  # the action that presses nothing
LUMINANCE = np.array([0.299, 0.587, 0.114], "float32")  # how bright red, green and blue look


def make_atari(config: Hyperparameters, training: bool, **options: Any) -> Env:
    """A game under the rules in the paper's Methods. `options` go to gym.make.

    A wrapper is an environment that contains another, self.env, and alters its step or its reset.
    The emulator's output passes through them in this order:

        FrameSkip → TimeLimit → RecordEpisodeStatistics → EpisodicLife → ClipReward → `stack_images`
    """
    # FrameSkip needs every frame. The emulator itself truncates a game at 108,000 frames.
    env = gym.make(config.env, frameskip=1, **options)

    has_noop = "NOOP" in env.get_wrapper_attr("get_action_meanings")()  # Backgammon has none.
    env = FrameSkip(env, config.frame_skip, config.noop_max if has_noop else 0)

    if config.eval_cap and not training:  # Some policies never end a game.
        env = wrappers.TimeLimit(env, config.eval_cap)

    # As a game ends, this puts its score "r" and length "l" in info["dqn_game"]. It precedes the
    # next two, so it records whole games and unclipped rewards.
    env = wrappers.RecordEpisodeStatistics(env, stats_key="dqn_game")

    if training and config.life_terminal:
        env = EpisodicLife(env)
    if training:  # Rewards of one scale let one learning rate serve every game.
        env = wrappers.ClipReward(env, -1, 1)
    return env


class FrameSkip(Wrapper):
    """One step repeats an action for 4 frames, and each game starts with 1 to 30 no-op frames.

    frame         1     2     3     4
    reward        r1  + r2  + r3  + r4
    observation              (earlier, later), the screens of the last two
    """

    def __init__(self, env: Env, frame_skip: int, noop_max: int):
        super().__init__(env)
        self.frame_skip = frame_skip
        self.noop_max = noop_max

    def step(self, action: int) -> tuple:
        return self.repeat_action(action, self.frame_skip)

    def repeat_action(self, action: int, frame_count: int) -> tuple:
        total_reward = 0.0
        screens = []
        for _ in range(frame_count):
            screen, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            screens.append(screen)
            if terminated or truncated:
                break

        earlier = screens[-2] if len(screens) > 1 else screen
        self.screens = earlier, screen
        return self.screens, total_reward, terminated, truncated, info

    def reset(self, **keywords: Any) -> tuple:
        screen, info = self.env.reset(**keywords)

        # The emulator is deterministic: without random starts, an agent could memorize one game.
        if self.noop_max:
            noop_count = 1 + int(self.np_random.integers(self.noop_max))
            screens, _, terminated, truncated, info = self.repeat_action(NOOP, noop_count)
            if not (terminated or truncated):
                return screens, info
            screen, info = self.env.reset()  # The game ended during the no-ops: start without them.

        self.screens = screen, screen
        return self.screens, info


class EpisodicLife(Wrapper):
    """A lost life ends the episode, so that its cost is learned at once. The game continues."""

    is_mid_game = False  # whether the episode that just ended left its game unfinished

    def reset(self, **keywords: Any) -> tuple:
        # The loop calls this after a lost life too. Then the game continues from the
        # `screens` that FrameSkip saved, unless a seed requests a new game.
        if self.is_mid_game and keywords.get("seed") is None:
            return self.get_wrapper_attr("screens"), {}

        screens, info = self.env.reset(**keywords)
        self.lives = info["lives"]
        return screens, info

    def step(self, action: int) -> tuple:
        screens, reward, terminated, truncated, info = self.env.step(action)
        lost_life = info["lives"] < self.lives
        self.lives = info["lives"]
        self.is_mid_game = lost_life and not (terminated or truncated)
        return screens, reward, terminated or lost_life, truncated, info


def stack_images(env: Env, config: Hyperparameters) -> Env:
    """Makes the state: the last four steps' images, [4, 84, 84], since one cannot show motion.

    At the start of an episode, zeros replace the images that do not exist yet.
    """

    def convert_to_image(screens: tuple) -> ndarray:
        earlier, later = screens
        return preprocess(earlier if config.max_pool else later, later, config.crop)

    image_space = spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE), np.uint8)  # range, shape and dtype
    env = wrappers.TransformObservation(env, convert_to_image, image_space)
    return wrappers.FrameStackObservation(env, STACK_SIZE, padding_type="zero")


def preprocess(earlier: ndarray, later: ndarray, crop: bool = False) -> ndarray:
    """Two consecutive RGB screens become one grey 84×84 image of bytes.

    image = round(resize_image(max(earlier, later) · LUMINANCE, crop))
    """
    screen = np.maximum(earlier, later)  # [210, 160, 3]; some objects show on alternate frames only
    grey = screen.astype("float32") @ LUMINANCE  # [210, 160]
    image = resize_image(grey, crop)  # [84, 84]
    return image.round().astype("uint8")


def resize_image(grey: ndarray, crop: bool = False) -> ndarray:
    """Each of the 84×84 new pixels is the average of the box of old pixels that it covers."""
    height, width = grey.shape
    rows = box_average(height, IMAGE_SIZE)  # [84, 210]
    columns = box_average(width, IMAGE_SIZE)  # [84, 160]
    if crop:  # Option: resize to 110 rows, and drop the top 18 (Pong's score) and bottom 8.
        rows = box_average(height, IMAGE_SIZE + 26)[18:-8]
    return (rows @ torch.from_numpy(grey).float() @ columns.T).numpy()


@cache
def box_average(old: int, new: int) -> Tensor:
    """The [new, old] matrix that resizes a line of pixels. Row i holds the weights of new pixel i.

    An old pixel counts by how much of it lies in the new one's box. From 5 pixels to 2:

        old pixels    |  0  |  1  |  2  |  3  |  4  |
        boxes         |      0       |       1      |
        row 0           0.4   0.4   0.2   0     0
        row 1           0     0     0.2   0.4   0.4
    """
    edges = np.linspace(0, old, new + 1)  # of the boxes: 0, 2.5, 5

    # The fraction of each old pixel that is left of each edge. For the edge 2.5: 1, 1, 0.5, 0, 0.
    distances = edges[:, None] - np.arange(old)  # [new + 1, old]
    left_of_edge = np.clip(distances, 0, 1)

    inside_box = left_of_edge[1:] - left_of_edge[:-1]  # [new, old]
    return torch.from_numpy(inside_box / (old / new)).float()  # old / new is the width of a box


# ---- The optimiser ----


class RMSProp(torch.optim.Optimizer):
    """DeepMind's RMSProp divides each weight's gradient by its recent standard deviation.

    So weights with large, noisy gradients take no larger steps than the rest. The 0.01 in `step`
    keeps that from amplifying tiny gradients. It is also why the loss is a sum: a mean's gradients
    are 32× smaller, so 0.01 would dominate their variance. torch.optim.RMSprop adds it outside the
    root, and takes steps up to 10× too large.
    """

    def __init__(self, params: Iterable, lr: float):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """For each weight θ that has a gradient g, with m and v starting at 0:

        m ← 0.95 m + 0.05 g
        v ← 0.95 v + 0.05 g²
        θ ← θ − lr · g / √(v − m² + 0.01)

        m and v are running means of g and g², so v − m² is g's variance.
        Each of self.param_groups has its "params" and its "lr". self.state[θ] is a dict for m, v.
        """
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["m"] = torch.zeros_like(weight)
                    state["v"] = torch.zeros_like(weight)
                g, m, v = weight.grad, state["m"], state["v"]

                # A method whose name ends in _ changes its tensor in place.
                m.lerp_(g, 0.05)  # m ← 0.95 m + 0.05 g
                v.mul_(0.95).addcmul_(g, g, value=0.05)  # v ← 0.95 v + 0.05 g²
                variance = torch.addcmul(v, m, m, value=-1)  # v − m²
                deviation = variance.add_(0.01).sqrt_()
                weight.addcdiv_(g, deviation, value=-group["lr"])  # θ ← θ − lr · g / deviation


# ---- Evaluation ----


def play_games(agent: Agent, env: Env, rng: Generator) -> Iterator[float]:
    """The raw scores of 30 games, on an environment of its own, made with training=False.

    The paper does this every 250,000 steps and reports the network that did best. A little ε keeps
    the agent from repeating one game, or from waiting forever for a ball that it never serves.
    """
    config = agent.config
    seed: Any = int(rng.integers(2**32))

    for _ in range(config.eval_episodes):
        state, info = env.reset(seed=seed)
        seed = None  # Later games continue from the first one's seed.

        while "dqn_game" not in info:
            action = agent.act(state, config.eval_epsilon, rng)
            state, *_, info = env.step(action)
        yield info["dqn_game"]["r"]


# ---- Options that are not in the paper ----


def build_small_encoder(config: Hyperparameters, shape: tuple) -> list:
    """Other layers for `QNetwork.body`."""
    if len(shape) == 3:  # --convs nips, the network of 2013
        return [
            nn.Conv2d(shape[0], 16, 8, stride=4),  # → [B, 16, 20, 20]
            nn.Conv2d(16, 32, 4, stride=2),  # → [B, 32, 9, 9]
        ]

    layer = nn.Linear(shape[0], config.hidden)  # for a vector, such as CartPole's state
    return [nn.Sequential(layer, nn.LayerNorm(config.hidden)) if config.layer_norm else layer]


def fit_scale(network: nn.Module, states: Tensor) -> None:
    """--center and --standardize: measures the input statistics, once."""
    if not isinstance(network, QNetwork):
        return
    if network.has_images and network.config.center:
        network.mean_state[:] = states[:, -1].float().mean(dim=0)  # of the newest images
    elif not network.has_images and network.config.standardize:
        ranges = states.amax(dim=0) - states.amin(dim=0)
        ranges[ranges == 0] = 1  # for an input that has not varied yet
        network.mean_state[:] = states.mean(dim=0)
        network.spread[:] = ranges / 2


def apply_scale(network: QNetwork, states: Tensor) -> Tensor:
    if network.has_images:  # Without the static background, moving objects dominate the input.
        floats = states.to(torch.float32, copy=True)  # The next line works in place.
        return floats.sub_(network.mean_state).div_(64)  # so that their pixels are of order 1
    if not network.config.standardize:
        return states

    x = (states - network.mean_state) / network.spread  # Each input now spans about ±1.
    if not network.config.soft_clip:
        return x

    # An input that barely varied in the warm-up may later be 100,000 spreads from its mean. Beyond
    # ±3, x grows only logarithmically, so that becomes 7, and larger values are still larger.
    clipped = x.clamp(-3, 3)
    return clipped + (x - clipped).asinh() / 3


def extend_spans(replay: ReplayMemory, reward: float, terminated: bool) -> None:
    """--n-step: n-step returns, which propagate a reward to the action that caused it sooner.

    Each of the n − 1 transitions before the newest is extended to include this step. In the end its
    r is r₀ + γ r₁ + γ² r₂ + …, and its s' is `span` steps after its s.
    """
    for offset in range(1, min(replay.config.n_step, replay.episode_step + 1, replay.size)):
        slot = replay.ring[(replay.count - offset) % len(replay.ring)]
        slot["reward"] += replay.config.gamma**offset * reward
        slot["terminal"] = terminated
        slot["span"] = offset + 1


# Part 2: the runner ===============================================================================
#
# Nothing from here on is DQN, and Part 1's code uses none of it. In order: settings, environments,
# files, a run, the Python interface and the command line. docs/runs.md is its manual.

import atexit
import csv
import io
import json
import random
import re
import shlex
import signal
import sys
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, field, fields
from datetime import datetime
from hashlib import sha256
from importlib import import_module
from inspect import getsource
from math import ceil, inf, isfinite, nan, prod
from pathlib import Path
from pydoc import importfile
from time import monotonic
from typing import get_args, get_origin, get_type_hints
from zipfile import ZipFile

from filelock import FileLock

sys.path.append("")  # The module in --env or --agent module:Name may be in the working directory.

# ---- Errors and output ----


class Refusal(Exception):
    """Invalid input, or a resource failure. The command line prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(message)


@contextmanager
def convert_errors(subject: str, error_types: Any = Exception) -> Iterator:
    try:
        yield
    except error_types as error:
        raise Refusal(f"{subject}: {error}") from error


def print_line(text: str, stream_name: str = "stdout") -> None:
    """A full disk or a closed terminal must not end the run, or change its exit status."""
    try:
        print(text, file=getattr(sys, stream_name), flush=True)
    except Exception:
        atexit.register(setattr, sys, stream_name, None)  # Python would flush it again on exit.


print_once = cache(print_line)


# ---- Settings ----

# fmt: off
PRESETS: dict = {  # docs/presets.md has the reasons for these values.
    "nature": {},
    # The default for vector states: CartPole, LunarLander, a board game.
    "classic": {
        "steps": 150_000, "warmup_steps": 2_000, "replay_size": 30_000,
        "batch_size": 128, "target_every": 250,
        "hidden": 128, "layer_norm": True, "standardize": True,
        "loss": "squared", "optimizer": "adam", "lr": 0.002, "lr_steps": 150_000,
        "epsilon_end": 0.05, "epsilon_steps": 60_000,
        "eval_every": 15_000, "eval_episodes": 100, "eval_epsilon": 0.0,
        "device": "cpu",  # So small a network is slower on a GPU.
    },
    # Atari on a CPU. This length suits Pong; other games need more steps.
    "quick": {
        "steps": 640_000, "warmup_steps": 5_000, "replay_size": 200_000, "target_every": 500,
        "batch_size": 64, "train_every": 8, "gamma": 0.98, "n_step": 4,
        "convs": "nips", "hidden": 256, "center": True,
        "optimizer": "adam", "lr": 0.0005, "lr_steps": 640_000,
        "epsilon_end": 0.02, "epsilon_steps": 30_000,
        "eval_every": 40_000, "eval_episodes": 5,
    },
    # The default for screens outside Atari. Repeating an action would break a turn-based game.
    "screen": {
        "steps": 200_000, "warmup_steps": 5_000, "replay_size": 100_000, "target_every": 500,
        "center": True, "frame_skip": 1,
        "optimizer": "adam", "lr_steps": 200_000,
        "epsilon_end": 0.05, "epsilon_steps": 40_000,
        "eval_every": 20_000, "eval_episodes": 5, "eval_epsilon": 0.0,
    },
    # Mnih et al. 2013. It gives no lr, gamma or RMSProp constants: ours are from 2015.
    "nips2013": {
        "steps": 10_000_000, "train_every": 1, "target_every": 1, "loss": "squared",
        "convs": "nips", "hidden": 256, "crop": True, "life_terminal": False, "noop_max": 0,
    },
    # The protocol of Machado et al. 2018. The other hyperparameters are those of 2015.
    "machado2018": {
        "sticky": True, "all_actions": True, "life_terminal": False, "noop_max": 0,
        "eval_episodes": 0, "frame_skip": 5, "epsilon_end": 0.01,
    },
    # Q-learning with neither of DQN's additions: one update from each transition, as it happens.
    "online": {
        "replay_size": 1, "batch_size": 1, "train_every": 1, "target_every": 1, "warmup_steps": 0,
    },
}
# fmt: on

# Under every preset. The maximum of two frames would erase a dark object that moves, and an
# eval_cap of 0 leaves the limit to `get_step_limit`.
NON_ATARI_DEFAULTS = {"max_pool": False, "eval_cap": 0}

SETTING_RANGES = {  # (minimum, maximum): the names of the settings
    (0, 1): "gamma epsilon_start epsilon_end eval_epsilon",
    (0, 1e16): "warmup_steps epsilon_steps lr_steps noop_max eval_episodes eval_cap seed",
    (1, 1e16): "steps replay_size batch_size train_every target_every eval_every hidden n_step"
    " frame_skip",
    (1e-16, 1e16): "lr save_seconds",
}


@dataclass
class Config(Hyperparameters):
    """The settings of a run. A keyword overrides the preset, which overrides the default."""

    preset: str = ""  # a set of values; if empty, nature on Atari, otherwise screen or classic
    seed: int = 0  # seeds the weights, the environment and all sampling
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto is cuda if it works, otherwise cpu
    out: str = ""  # run directory; if empty, a new one under runs/
    agent: str = ""  # module:Class or file.py:Class, a subclass of Agent; a run saves only Class
    save_seconds: float = 3600.0  # seconds between checkpoints
    env_kwargs: dict = field(default_factory=dict)  # keywords for gym.make, as JSON
    sticky: bool | None = None  # Atari's sticky actions; None is as the id is registered
    all_actions: bool | None = None  # all 18 Atari actions; None is as the id is registered
    rescale: bool = True  # scale a vector's elements to [-1, 1] if their bounds exceed 10

    def __new__(cls, **overrides: Any) -> Any:
        config: Any = object.__new__(cls)
        config.overrides = overrides  # A dataclass does not record which keywords it was given.
        return config

    def __post_init__(self) -> None:
        """Applies the preset."""
        self.parse_settings()
        self.inspect_env()
        if not self.preset:
            self.preset = "nature" if self.is_atari else "screen" if self.has_images else "classic"

        # A saved run, which names its agent, may have a preset that only its script defines.
        require(self.preset in PRESETS or self.agent, f"preset must be in {[*PRESETS]}")
        values = PRESETS.get(self.preset, {})
        if not self.is_atari:
            values = NON_ATARI_DEFAULTS | values

        # A subclass that declares a setting again has chosen its value, as a keyword does. An
        # inherited field is the same object as Config's, and a redeclared one is not.
        redeclared_names = {setting.name for setting in set(fields(Config)) - set(fields(self))}
        names = values.keys() - vars(self).pop("overrides") - redeclared_names
        for name in names:
            require(hasattr(self, name), name + " in the preset is not a setting")
            setattr(self, name, values[name])

        if "steps" in values:  # Its schedules keep their fraction of a longer or shorter run.
            for name in names & {"lr_steps", "epsilon_steps"}:
                setattr(self, name, ceil(values[name] * self.steps / values["steps"]))
        self.parse_settings()  # now with the preset's values

    def parse_settings(self) -> None:
        """Gives each value its declared type and checks its range, for Python and flags alike."""
        settings = vars(self)
        for name, annotation in get_type_hints(type(self)).items():
            if settings[name] is not None:
                with convert_errors(f"{name} must be {annotation}"):
                    settings[name] = parse_value(settings[name], annotation)

        for (low, high), names in SETTING_RANGES.items():
            for name in names.split():
                require(low <= settings[name] <= high, f"{name} must be from {low} to {high}")

    def inspect_env(self) -> None:
        """Sets is_atari, is_plain_atari, has_images, time_limit, scaling and game_lengths."""
        # A TypeError may come from env_kwargs. Without any, it is a bug, and keeps its traceback.
        error_types = gym.error.Error, ImportError, TypeError if self.env_kwargs else Refusal
        with convert_errors(self.env, error_types):
            env: Any = gym.make(self.env, **self.env_kwargs)
        env.close()
        spec, space = env.spec, env.observation_space

        self.env = re.sub("[^:]+$", spec.id, self.env)  # A saved run must keep the id's version.
        self.is_atari = isinstance(env.unwrapped, ale_py.AtariEnv)
        self.time_limit = spec.max_episode_steps
        self.has_images = sum(size >= 60 for size in space.shape or ()) >= 2  # not a small grid
        is_wrapped = spec.additional_wrappers or self.time_limit
        self.is_plain_atari = "game" in spec.kwargs and self.has_images and not is_wrapped

        # These two are saved with the network.
        self.scaling = [0, 1] if self.has_images else measure_scaling(space)
        self.game_lengths = [0]  # of the last ten training games that we did not truncate

    def find_device(self) -> torch.device:
        """auto never picks MPS, where several releases of torch silently compute wrong values."""
        for name in ("cuda", "cpu") if self.device == "auto" else [self.device]:
            with suppress(Exception):  # torch lists even a GPU that it has no kernels for.
                return torch.ones(1, device=name).device
        raise Refusal("this device is not available: " + name)


def parse_value(value: Any, annotation: Any) -> Any:
    if annotation is int:  # It may be written 1e6 or 1_000_000.
        require(float(value) % 1 == 0, value)
        return int(float(value))
    if annotation is float:
        return float(value)
    if annotation in (str, str | None):
        return str(value)
    if get_origin(annotation) is Literal:
        return {str(choice): choice for choice in get_args(annotation)}[str(value)]
    return json.loads(value) if isinstance(value, str) else value


# ---- Environments ----


def make_env(config: Config, training: bool, **options: Any) -> Any:
    """Any environment, as the loop needs it. `options` go to gym.make.

    A state is uint8 [4, 84, 84] or a float32 vector, actions start at 0, and a game's last step has
    its raw score and length in info["dqn_game"].
    """
    if config.is_atari:
        require(
            config.is_plain_atari,
            "for Atari with RAM observations, wrappers, max_episode_steps or a function as its"
            " entry point, use extras/custom_atari.py",
        )
        env = make_atari(config, training, **get_atari_options(config) | options)
    else:
        env = CheckedEnv(gym.make(config.env, **config.env_kwargs | options))
        if config.has_images:
            env = FrameSkip(env, config.frame_skip, noop_max=0)
        env = wrappers.TimeLimit(env, get_step_limit(config, training))
        env = wrappers.RecordEpisodeStatistics(env, stats_key="dqn_game")

    return convert_screens(env, config) if config.has_images else convert_vectors(env, config)


def get_step_limit(config: Config, training: bool) -> int:
    """The steps after which we truncate a game. The environment's own limit also applies."""
    if config.eval_cap and not training:
        return config.eval_cap
    if config.time_limit or config.is_atari:
        return sys.maxsize
    return 27_000 if training else max(Hyperparameters.eval_cap, 1 + max(config.game_lengths))


def get_atari_options(config: Config) -> dict:
    """The keywords of gym.make for --sticky and --all-actions. --env-kwargs overrides them."""
    options = {}
    if config.sticky is not None:
        options["repeat_action_probability"] = 0.25 * config.sticky
    if config.all_actions is not None:
        options["full_action_space"] = config.all_actions
    return options | config.env_kwargs


class CheckedEnv(Wrapper):
    """Numbers the actions from 0, and gives the results of a step their declared types."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.inner_space = env.action_space
        require(
            isinstance(self.inner_space, spaces.Discrete),
            "the actions must be discrete: use the DiscretizeAction wrapper",
        )
        require(
            not env.has_wrapper_attr("update_running_mean"),
            "NormalizeObservation and NormalizeReward would restart their statistics in evaluation"
            " and on resume. Remove the wrapper: --standardize scales observations",
        )
        self.action_space = spaces.Discrete(self.inner_space.n)

        for space in self.inner_space, env.unwrapped.observation_space:  # It may sample from these.
            space.seed(random.getrandbits(32))

    def step(self, action: int) -> tuple:
        state, reward, terminated, truncated, info = self.env.step(
            int(self.inner_space.start + action)
        )
        reward = np.asarray(reward, float).item()
        require(abs(reward) < 3.4e38, f"the reward is not a finite float32: {reward}")
        return state, reward, bool(terminated), bool(truncated), dict(info)


def convert_screens(env: Any, config: Config) -> Env:
    """The paper's states, from FrameSkip's pairs of RGB or grey screens of any size."""
    space = env.observation_space  # of one screen
    channel_count = prod(space.shape[2:])
    require(
        space.dtype == "uint8" and channel_count in (1, 3),
        "a screen must be uint8 [height, width, 3] or [height, width]: use TransformObservation",
    )
    if channel_count == 1:
        env = wrappers.TransformObservation(
            env, lambda pair: [np.dstack([x] * 3) for x in pair], None
        )
    return stack_images(env, config)


def measure_scaling(space: Any) -> list:
    """--rescale's offset and scale, which map bounds such as [0, 255] or [1000, 2000] to [0, 1]."""
    require(spaces.flatdim(space) <= 100_000, "an observation may have at most 100,000 elements")
    space = spaces.flatten_space(space)
    low, high = np.array([space.low, space.high], float)

    magnitude = np.maximum(-low, high)
    is_large = (magnitude > 10) & (magnitude < 1e9)  # 1e9 means unbounded.
    offset = is_large * np.clip(0, low, high)
    scale = np.where(is_large, magnitude - abs(offset), 1).clip(1)
    return [offset.tolist(), scale.tolist()]


def convert_vectors(env: Env, config: Config) -> Env:
    """Flattens grids, dicts and tuples to a float32 vector. A discrete value becomes one-hot."""
    offset, scale = np.array(config.scaling)

    def convert_to_vector(observation: Any) -> ndarray:
        vector = flatten_value(env.observation_space, observation)
        require(vector.shape == scale.shape, "the observation's size is not that of the space")
        vector = np.array((vector - offset) / scale if config.rescale else vector, "float32")
        require(np.isfinite(vector).all(), "the observation is not a finite float32")
        return vector

    return wrappers.TransformObservation(env, convert_to_vector, spaces.Box(-inf, inf, scale.shape))


def flatten_value(space: Any, value: Any) -> Any:
    """As spaces.flatten, but without its cast to a Box's dtype, which could turn 0.25 into 0."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys: Any = space if isinstance(value, dict) else range(len(space))
        return np.concatenate([flatten_value(space[key], value[key]) for key in keys])
    return np.ravel(value) if isinstance(space, spaces.Box) else spaces.flatten(space, value)


@contextmanager
def fork_global_rngs(*entropy: int) -> Iterator:
    """Seeds the global generators, which some environments and layers use, then restores them."""
    gpus = range(torch.cuda.device_count() * torch.cuda.is_initialized())
    with torch.random.fork_rng(gpus), ExitStack() as cleanup:
        cleanup.callback(random.setstate, random.getstate())
        cleanup.callback(np.random.set_state, np.random.get_state())
        seed = int(default_rng(entropy).integers(2**32))
        for set_seed in random.seed, np.random.seed, torch.manual_seed:
            set_seed(seed)
        yield


Agent.config_class = Config

# The runner calls these three through the agent, so that a subclass can replace them.
Agent.make_env = staticmethod(make_env)  # type: ignore[attr-defined]
Agent.q_learning = q_learning  # type: ignore[attr-defined]
Agent.play_games = play_games  # type: ignore[attr-defined]

# ---- Memory and files ----

FORMAT_VERSION = 3
LOG_HEADERS: dict = {
    "train.csv": ["step,frames,score,length,epsilon,loss,seconds\n"],
    "eval.csv": ["step,frames,mean_score,std_score,mean_max_q\n"],
    "code.csv": ["step,frames,hash\n"],
}


def get_memory_limit() -> float:
    """The machine's memory in bytes, or a container's or a scheduler's limit if that is lower."""
    limits = [1e18]
    with suppress(Exception):  # Windows has neither, and does not overcommit memory.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for line in Path("/proc/self/cgroup").read_text().split():
            _, controller, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controller else "memory.max"  # cgroup v1, or v2
            for directory in Path("/sys/fs/cgroup/" + controller + group, name).parents:
                with suppress(Exception):  # The limit of every ancestor applies, if it has one.
                    limits.append(int((directory / name).read_text()))
    return min(limits)


def lock_directory(directory: Path) -> Any:
    """Creates and locks a run directory. It returns a context manager that unlocks it."""
    with convert_errors("cannot lock the run directory (if no process holds this lock, delete it)"):
        return FileLock(directory / ".dqn.lock").acquire(timeout=0)


def save_file(path: Path, contents: dict) -> None:
    """Writes a temporary file and renames it, so that a failure leaves the old file intact."""
    temporary_path = path.parent / "writing.tmp"
    try:
        with temporary_path.open("wb") as file:
            torch.save(contents, file)
            os.fsync(file)

        # torch.load would refuse these, because loading them could run code.
        unsafe_types = torch.serialization.get_unsafe_globals_in_checkpoint(temporary_path)
        require(not unsafe_types, f"a state_dict may hold tensors and plain values: {unsafe_types}")
        temporary_path.replace(path)
    except RuntimeError as error:  # torch.save wraps the OSError of a failed write.
        raise OSError(error.__context__) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def load_file(path: Path, mmap: bool = True) -> dict:
    """A best.pt or a checkpoint.pt. With mmap, only the tensors that are used take memory."""
    with convert_errors(f"cannot load {path} as a file of dqn.py"), ZipFile(path) as archive:
        # torch.load verifies no checksum, and skips an entry that has the directory flag.
        require(not archive.testzip(), "a checksum is wrong")
        for entry in archive.filelist:
            require(not entry.external_attr & 0x10, "an entry is corrupt")
        saved = torch.load(path, "cpu", weights_only=True, mmap=mmap)

        require(
            2 <= saved["dqn_format"] <= FORMAT_VERSION,
            "it is from a newer dqn.py, or has format 1: convert that with extras/migrate.py RUN",
        )
    return saved


def restore_config(saved: dict, config_class: Any, changes: dict, mutable_names: str) -> Config:
    """The saved settings with these changes. Only those in mutable_names may differ."""
    settings = {"max_pool": True, "soft_clip": False} | saved["config"]  # Format 2 lacks both.
    settings = {name: settings[name] for name in settings.keys() & get_type_hints(config_class)}
    config = config_class(**settings | changes)
    for name in changes.keys() - mutable_names.split():
        require(getattr(config, name) == settings.get(name), name + " must keep its saved value")

    # Format 2's scaling is that of the environment in which it trained.
    config.scaling = saved.get("scaling") or config_class(**settings).scaling
    config.game_lengths = saved.get("game_lengths", [0])
    return config


def describe_network(network: nn.Module) -> str:
    """The module classes. The same weights compute something else in other classes."""
    names = {type(module).__name__ for module in network.modules()}
    return " ".join(sorted(names - {"QNetwork", "Linear"}))


def read_source(subclass: type) -> str:
    """The source of dqn.py and of the other files that define this class and its bases."""
    source = ""
    for base in reversed(subclass.__mro__):
        with suppress(Exception):  # A notebook's class has no source file.
            source += getsource(sys.modules[base.__module__])
    return source


def format_csv_line(values: Iterable) -> str:
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(values)
    return buffer.getvalue()


# ---- A run ----


class Run:
    """Logs, evaluates and saves around `q_learning`. It has no effect on what is learned."""

    step = printed_step = evaluated_at = 0  # the last step finished, printed and evaluated
    phase = "training"  # or "evaluating" or "saving"
    stop_requested = False

    # Since the last game ended. A list of the loss tensors would fragment the heap, at up to 1 MB
    # an update, and converting each to a float would wait for the GPU.
    loss_sum: Any = 0
    update_count = 0

    def __init__(self, agent: Any):
        self.agent = agent
        self.config = agent.config
        self.directory = Path(self.config.out).absolute()
        self.rng = default_rng([self.config.seed, 1])  # for ε and replay
        self.cleanup = ExitStack()

        # One evaluation environment for each step limit. They stay open until the run ends, because
        # close() may shut a window that training also uses.
        self.get_eval_env = cache(
            lambda step_limit: self.cleanup.enter_context(agent.make_env(self.config, False))
        )

        # The lines of each log, the last ten scores, and the contents of best.pt
        self.history: dict = copy.deepcopy(LOG_HEADERS) | {"recent": [], "best": {}}
        self.started_at = self.saved_at = self.printed_at = monotonic()

    def train(self, env: Env) -> None:
        """Trains to the last step, and saves however that ends."""
        agent, config = self.agent, self.config
        preset = {name: getattr(config, name) for name in PRESETS.get(config.preset, ())}
        print_line(f"out {config.out}  device {agent.device}  preset {config.preset} {preset}")

        with self.cleanup:
            for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK":
                with suppress(Exception):  # another platform, or not the main thread
                    number = getattr(signal, name)
                    if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                        previous_handler = signal.signal(number, self.request_stop)
                        self.cleanup.callback(signal.signal, number, previous_handler)

            self.save_checkpoint()  # A resume's new settings must survive a SIGKILL.
            versions = {module.__name__: module.__version__ for module in (torch, gym, ale_py, np)}
            code_hash = sha256(read_source(type(agent)).encode()).hexdigest()
            self.log_row("code.csv", hash=code_hash, **versions)

            try:
                self.evaluate_if_due()  # A stop may have interrupted it.
                for step in agent.q_learning(env, self.rng, self.step):
                    self.record_step(step)
            finally:
                self.save_checkpoint()
                print_line(f"saved at step {self.step}")

        print_line("finished" if self.step > config.warmup_steps else "finished with no update")

    def request_stop(self, signal_number: int, _: object) -> None:
        """Training stops after this step, or at once on a second Ctrl-C. A save always finishes."""
        is_forced = self.stop_requested and signal_number == signal.SIGINT
        self.stop_requested = True
        if self.phase == "evaluating" or is_forced and self.phase == "training":
            self.phase = "saving"
            raise KeyboardInterrupt(self.config.out)
        print_line("stopping after this step; press Ctrl-C again if it hangs", "stderr")

    def record_step(self, step: Step) -> None:
        self.step = step.number
        if step.loss is not None:
            self.loss_sum += step.loss
            self.update_count += 1
        if step.score is not None:
            self.log_game(step)
        if self.stop_requested:
            raise KeyboardInterrupt(self.config.out)

        now = monotonic()
        if now > self.printed_at + 5:
            speed = (self.step - self.printed_step) / (now - self.printed_at)
            self.printed_step, self.printed_at = self.step, now
            print_line(
                f"training   step {self.step:10,}"
                f"  score {np.mean(self.history['recent'] or nan):7.1f}"
                f"  epsilon {step.epsilon:.3f}  {speed:5.0f} steps/s"
                f"  {(self.config.steps - self.step) / speed / 3600:.2f} hours left"
            )

        self.evaluate_if_due()
        if now > self.saved_at + self.config.save_seconds:
            self.save_checkpoint(is_required=False)

    def log_game(self, step: Step) -> None:
        config = self.config
        length = step.info["dqn_game"]["l"]
        self.history["recent"] = [*self.history["recent"][-9:], step.score]
        if length < get_step_limit(config, training=True):
            config.game_lengths = [*config.game_lengths[-9:], length]
        else:
            print_line(
                "a game was truncated at 27,000 steps: set max_episode_steps in --env-kwargs"
            )

        loss = float(self.loss_sum / self.update_count) if self.update_count else None
        require(isfinite(loss or 0), "the loss is not finite")
        self.loss_sum = self.update_count = 0

        self.log_row(
            "train.csv",
            score=step.score,
            length=length,
            epsilon=step.epsilon,
            loss=loss,
            seconds=f"{monotonic() - self.started_at:.3f}",
            **{name: x if x is None else float(x) for name, x in self.agent.metrics().items()},
        )

    def log_row(self, file_name: str, **values: Any) -> None:
        config = self.config
        frame_skip = config.frame_skip if config.has_images or config.is_atari else 1
        row = dict(step=self.step, frames=self.step * frame_skip, **values)

        lines = self.history[file_name]
        columns = next(csv.reader(lines))
        if new_columns := [name for name in row if name not in columns]:
            columns += new_columns
            lines[:] = [line[:-1] + "," * len(new_columns) + "\n" for line in lines]
            lines[0] = format_csv_line(columns)
            self.write_file(file_name, lines)

        lines.append(format_csv_line(map(row.get, columns)))
        self.write_file(file_name, lines[-1], "a")

    def evaluate_if_due(self) -> None:
        agent, config, step = self.agent, self.config, self.step
        is_due = step % config.eval_every == 0 or step == config.steps
        if not (is_due and config.eval_episodes and step > self.evaluated_at):
            return

        self.phase = "evaluating"
        with fork_global_rngs(config.seed):  # Nothing here may advance training's generators.
            env = self.get_eval_env(get_step_limit(config, training=False))
            scores = evaluate(agent, step, env)
            max_q = agent.mean_max_q()
        self.phase = "training"

        mean = float(np.mean(scores))
        self.log_row("eval.csv", mean_score=mean, std_score=np.std(scores), mean_max_q=max_q)
        self.evaluated_at = step
        self.update_best(self.snapshot_network() | {"score": mean})
        print_line(f"evaluated  step {step:10,}  score {mean:7.1f}")

    def update_best(self, candidate: dict) -> None:
        if candidate["score"] >= self.history["best"].get("score", -inf):
            self.history["best"] = candidate
            self.write_file("best.pt", candidate)

    def snapshot_network(self) -> dict:
        """The keys that best.pt and checkpoint.pt share. A diverged network overwrites neither."""
        online, config = self.agent.online, self.config
        for tensor in *online.parameters(), torch.as_tensor(self.loss_sum):
            require(tensor.isfinite().all(), "a weight or loss is not finite, so nothing was saved")
        return {
            "dqn_format": FORMAT_VERSION,
            "config": {name: x for name, x in asdict(config).items() if not callable(x)},
            "scaling": config.scaling,
            "game_lengths": config.game_lengths,
            "step": self.step,
            "network": describe_network(online),
            "online": {name: x.to("cpu", copy=True) for name, x in online.state_dict().items()},
        }

    def save_checkpoint(self, is_required: bool = True) -> None:
        """Writes every file of the run, which also repairs any earlier write that failed."""
        self.phase = "saving"
        agent_state, history = self.agent.state_dict(), self.history
        checkpoint = {
            **agent_state,
            **self.snapshot_network(),
            "agent": agent_state,
            "replay": self.agent.replay.state_dict(),
            "rng": self.rng.bit_generator.state,
            "torch_rng": torch.get_rng_state(),
            "seconds": monotonic() - self.started_at,
            "evaluated_at": self.evaluated_at,
            "history": history,
        }
        self.write_file("checkpoint.pt", checkpoint, is_required=is_required)

        if history["best"]:
            self.write_file("best.pt", history["best"])
        self.write_file("config.json", json.dumps(checkpoint["config"], indent=2))
        for file_name in LOG_HEADERS:
            self.write_file(file_name, history[file_name])
        self.saved_at = monotonic()
        self.phase = "training"

    def load_checkpoint(self, saved: dict) -> None:
        agent = self.agent
        agent.load_state_dict(saved["agent"])
        agent.replay.load_state_dict(saved["replay"])

        # Fused Adam ignores strides, so each moment must have its parameter's memory layout.
        for parameter, state in agent.optimizer.state.items():
            for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
                state[name] = torch.empty_like(parameter).copy_(state[name])

        self.rng.bit_generator.state = saved["rng"]
        torch.set_rng_state(saved["torch_rng"])
        self.step = self.printed_step = saved["step"]
        self.evaluated_at = saved["evaluated_at"]
        self.started_at -= saved["seconds"]
        self.history |= saved["history"]
        with suppress(Exception):  # After a crash, best.pt may be newer than the checkpoint.
            self.update_best(load_file(self.directory / "best.pt", mmap=False))

    def write_file(
        self, name: str, contents: Any, mode: str = "w", is_required: bool = False
    ) -> None:
        """Saves a dict, or writes text. Unless is_required, a failure is only a warning."""
        path = self.directory / name
        try:
            if not self.directory.exists():  # It was renamed or removed.
                os.makedirs(self.directory)
                self.saved_at = -inf  # The next step writes every file.
            if isinstance(contents, dict):
                save_file(path, contents)
            else:
                with path.open(mode, encoding="utf-8", newline="") as file:
                    file.writelines(contents)
        except OSError as error:
            message = f"cannot write {path}: {error}"
            require(not is_required, message)
            print_once(message, "stderr")


# ---- The Python interface ----


def make_agent(config: Any, env: Any, agent_class: Any = Agent) -> Any:
    return agent_class(config, env.observation_space.shape, int(env.action_space.n))


@contextmanager
def set_up(config: Config, agent_class: Any = Agent, start: int = 0) -> Iterator:
    """Yields a seeded agent and its training environment, for `q_learning` from step `start`."""
    with fork_global_rngs(config.seed, 4, start), ExitStack() as cleanup:
        env = cleanup.enter_context(agent_class.make_env(config, True))

        # docs/results.md has what each of these gains.
        if not config.has_images and "OMP_NUM_THREADS" not in os.environ:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)  # A small network is faster on one thread.
        torch.set_flush_denormal(True)  # The moments of dead units decay to slow denormals.

        torch.backends.cudnn.deterministic = True  # Otherwise a seed would not repeat on a GPU.
        torch.manual_seed(config.seed + start)
        agent = make_agent(config, env, agent_class)

        # Pages are committed as replay fills, so an oversized one would fail only hours later. A
        # new run leaves the system a fifth of the memory, and torch takes 0.6 GB.
        with convert_errors("lower --replay-size", MemoryError):
            replay = agent.replay
        if isinstance(replay, ReplayMemory):
            available_bytes = max(5e7, (1 if start else 0.8) * get_memory_limit() - 6e8)
            capacity = available_bytes // replay.ring.itemsize
            require(
                replay.size <= capacity, f"low memory: use --replay-size {capacity:.0f} or less"
            )

        # --standardize needs a sample of states. If the warm-up is shorter than a game or two, or
        # replay cannot hold it, a separate warm-up provides them.
        if config.standardize and not 32 <= config.warmup_steps <= config.replay_size:
            warmup_agent = make_agent(Hyperparameters(steps=2_001, warmup_steps=2_000), env)
            list(q_learning(warmup_agent, env, default_rng([config.seed, 1])))
            agent.hold_out(warmup_agent.held_out)
        yield agent, env


def train(config: Config, agent_class: Any = Agent) -> Agent:
    """Starts a run, and returns the final agent. Its config.out is the run directory."""
    require(config.agent in ("", agent_class.__name__), "pass the class as agent_class")
    directory = Path(config.out or f"runs/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}").expanduser()
    for name in "checkpoint.pt", "best.pt", "writing.tmp", "config.json", *LOG_HEADERS:
        require(not (directory / name).exists(), name + " exists: change --out, or use --resume")

    config_class = agent_class.config_class
    if isinstance(config, config_class):  # It may have more settings than the agent declares.
        config_class = type(config)
    config = config_class(**asdict(config) | {"agent": agent_class.__name__, "out": directory})

    with set_up(config, agent_class) as (agent, env), lock_directory(directory):
        Run(agent).train(env)
    return agent


def resume(folder: str | Path, agent_class: Any = Agent, **changes: Any) -> Agent:
    """Continues the run in this directory, or in this checkpoint.pt."""
    directory = Path(str(folder).removesuffix("checkpoint.pt")).expanduser()
    path = directory / "checkpoint.pt"
    require(path.exists(), f"{path}: no such file")

    with lock_directory(directory):
        saved = load_file(path, mmap=False)
        mutable_names = "steps device save_seconds eval_episodes eval_every"
        config = restore_config(saved, agent_class.config_class, changes, mutable_names)
        config.out = str(directory)
        require(
            config.agent == agent_class.__name__,
            "use the script and --agent that started this run. Its class is " + config.agent,
        )
        require(config.steps >= saved["step"], "steps is less than the run has already taken")

        with set_up(config, agent_class, saved["step"]) as (agent, env):
            run = Run(agent)
            run.load_checkpoint(saved)
            run.train(env)
    return agent


def load_agent(path: str | Path, agent_class: Any = Agent, **changes: Any) -> Any:
    """The agent in a best.pt, a checkpoint.pt or a run directory, set up for evaluation.

    The device and the eval_ settings are the standard ones, not the run's, unless changed.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path /= "best.pt" if (path / "best.pt").exists() else "checkpoint.pt"
    saved = load_file(path)

    saved["config"] |= {"device": "auto", "eval_episodes": 30, "eval_epsilon": 0, "eval_cap": 0}
    if "env" in changes and not saved["config"]["sticky"]:  # Another id may be sticky.
        changes = {"sticky": None} | changes
    mutable_names = """
        device seed env env_kwargs sticky noop_max frame_skip eval_episodes eval_epsilon eval_cap
    """
    config = restore_config(saved, agent_class.config_class, changes, mutable_names)
    if config.is_atari:  # the paper's protocol
        for name in {"eval_epsilon", "eval_cap"} - set(changes):
            setattr(config, name, getattr(Hyperparameters, name))

    agent = make_agent(config, agent_class.make_env(config, False), agent_class)
    with convert_errors("this network needs the env, code and --agent used for " + config.agent):
        require(saved["network"] in (None, describe_network(agent.online)), "its classes differ")
        agent.online.load_state_dict(saved["online"])
    if config.agent != agent_class.__name__:
        print_line("another agent trained this network: add --agent if it overrides act", "stderr")
    return agent


def evaluate(agent: Any, step: int = 0, env: Any = None) -> list:
    """Raw scores of whole games, from an environment and generators that training does not use.

    `step` selects the games. Training passes 1 or more, so those of 0 never choose best.pt.
    It closes no environment, because close() may shut a window that training also uses.
    """
    config = agent.config
    if not config.eval_epsilon:  # Every greedy evaluation in a run has the same initial states.
        step = min(step, 1)
    step_limit = get_step_limit(config, training=False)
    scores = []
    truncated_count = 0

    with fork_global_rngs(config.seed, 3, step):
        env = env or agent.make_env(config, False)
        for score in agent.play_games(env, default_rng([config.seed, 2, step])):
            scores.append(score)
            truncated_count += env.get_wrapper_attr("episode_lengths") >= step_limit
            if not step:
                print_line(f"game {len(scores)}: {score}", "stderr")

    if truncated_count:
        print_line(f"{truncated_count} games were truncated at --eval-cap {step_limit}", "stderr")
    return scores


# ---- The command line ----


def parse_flags(config_class: Any, argv: Any) -> dict:
    """One flag per setting. Its help is the comment beside the field, and each preset's value."""
    parser = ArgumentParser(
        usage="%(prog)s [options]",
        description="A flag overrides a preset, which overrides the default. Outside Atari, the"
        " preset is classic or screen, max-pool is off, and eval-cap follows the games' length.",
        argument_default=SUPPRESS,
    )
    parser.add_argument("--resume", help="continue the run in this directory")
    parser.add_argument("--evaluate", help="score this run directory's best.pt, or this file")

    comments = dict(re.findall(r"\n {4}(\w+): .* = .*?  # (.*)", read_source(config_class)))
    for name, annotation in get_type_hints(config_class).items():
        values = {"default": getattr(config_class, name, None)}
        values |= {key: preset[name] for key, preset in PRESETS.items() if name in preset}
        parser.add_argument(
            "--" + name.replace("_", "-"),
            action=BooleanOptionalAction if annotation in (bool, bool | None) else "store",
            help=f"{comments.get(name, '')} {values}".replace("%", "%%"),
        )
    return vars(parser.parse_args(argv))


def import_agent(name: str) -> Any:
    """The class that `module:Class` or `path/to/file.py:Class` names."""
    from unittest.mock import patch

    source, _, class_name = name.rpartition(":")
    sys.path.insert(0, os.path.dirname(source))  # for the file's own imports

    # A script that ends in dqn.main(…) must not start a run as it is imported.
    with patch(__name__ + ".main"), convert_errors(name, (OSError, ImportError, AttributeError)):
        module = importfile(source) if source.endswith(".py") else import_module(source or name)
        return getattr(module, class_name)


def refuse_unused_flags(config: Config, flags: dict) -> None:
    """A flag that has no effect on this environment would look like an experiment."""
    names = "standardize soft_clip rescale" if config.has_images else "convs crop center max_pool"
    if not config.is_atari:
        names += " noop_max life_terminal sticky all_actions"
        if not config.has_images:
            names += " frame_skip"
    if "repeat_action_probability" in config.env_kwargs:
        names += " sticky"
    for name in names.split():
        require(name not in flags, name + " has no effect with this env and env_kwargs")


def main(agent_class: Any = Agent, argv: list | None = None) -> None:
    """The command line, for Agent or for a subclass. In a notebook, pass the flags as argv."""
    command = sys.argv[:1]

    try:
        agent_parser = ArgumentParser(add_help=False)  # The class may add flags.
        agent_parser.add_argument("--agent")
        agent_flag, argv = agent_parser.parse_known_args(argv)
        if agent_flag.agent:
            agent_class = import_agent(agent_flag.agent)
            command += ["--agent", agent_flag.agent]
        flags = parse_flags(agent_class.config_class, argv)

        if "resume" in flags:
            resume(flags.pop("resume"), agent_class, **flags)
        elif "evaluate" in flags:
            agent = load_agent(flags.pop("evaluate"), agent_class, **flags)
            refuse_unused_flags(agent.config, flags)
            scores = evaluate(agent)
            require(scores, "eval_episodes must be at least 1")
            print(
                f"mean_score {np.mean(scores):.2f}  std {np.std(scores):.2f}"
                f"  min {min(scores):g}  max {max(scores):g}  games {len(scores)}"
            )
        else:
            config = agent_class.config_class(**flags)
            refuse_unused_flags(config, flags)
            train(config, agent_class)
    except Refusal as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as interrupt:  # It has the run directory if a run was saved.
        quote = '"{}"'.format if os.name == "nt" else shlex.quote
        arguments = " ".join(map(quote, [*command, "--resume", *interrupt.args]))
        sys.exit("continue with: python " + arguments if interrupt.args else "stopped")


if __name__ == "__main__":
    sys.modules["dqn"] = sys.modules[__name__]  # An --agent's `import dqn` must get this module.
    main()
