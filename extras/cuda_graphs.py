"""The same DQN, faster on an NVIDIA GPU.

    python extras/cuda_graphs.py --env PongNoFrameskip-v4

An update is over a hundred tiny kernels, and Python takes longer to launch each than the GPU takes
to run it. A CUDA graph captures the launches once, and then replays them all with one call.

The Python in `learn`, and in what it calls, runs only until it has been captured. From then on a
counter, a schedule, a print or an `if` that you add there no longer runs, with no error. A graph
also captures each tensor's address: change a tensor in place, and never rebind it. Debug an idea
without graphs first, then add them: --agent module:YourAgent, or class Fast(CudaGraphs, YourAgent).
"""

import gc
import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

import dqn

WARMUP_CALL_COUNT = 3  # eager calls before capture, in which torch creates buffers and handles


class Graph:
    """A function from tensors of fixed shapes to a tensor, captured once and then replayed."""

    def __init__(self, function: Callable[..., Tensor], device: torch.device):
        self.function = function
        self.stream = torch.cuda.Stream(device)  # The default stream cannot be captured.
        self.graph = torch.cuda.CUDAGraph()
        self.call_count = 0

    def __call__(self, *inputs: Tensor) -> Tensor:
        # A graph captures addresses, so each call's inputs are copied to the same buffers.
        if self.call_count == 0:
            self.buffers = [torch.empty_like(x, device=self.stream.device) for x in inputs]
        for buffer, x in zip(self.buffers, inputs, strict=True):
            if x.shape != buffer.shape:  # copy_ would broadcast it
                raise dqn.Refusal(f"a graph's input must be {buffer.shape}, not {x.shape}")
            buffer.copy_(x, non_blocking=True)

        self.call_count += 1
        if self.call_count <= WARMUP_CALL_COUNT:
            return self.warm_up()
        if self.call_count == WARMUP_CALL_COUNT + 1:  # This captures, and runs nothing.
            gc.collect()  # Destroying an unreferenced graph during the capture would invalidate it.
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.output = self.function(*self.buffers)

        self.graph.replay()
        return self.output.clone()  # The next replay overwrites it.

    def warm_up(self) -> Tensor:
        """An eager call on the stream that will be captured, in order with the caller's stream."""
        caller_stream = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            output = self.function(*self.buffers)
        caller_stream.wait_stream(self.stream)
        return output


def check_schedule(config: dqn.Hyperparameters) -> None:
    dqn.require(
        not (config.lr_steps and config.optimizer == "rmsprop"),
        "a graph would capture RMSProp's lr as a constant: use --lr-steps 0, or --optimizer adam",
    )


def get_addresses(network: nn.Module) -> list[int]:
    return [weight.data_ptr() for weight in network.parameters()]


class UpdateGraph:
    """A Graph of learn(step, *inputs), which updates the agent. It follows the lr schedule."""

    def __init__(self, agent: dqn.Agent, learn: Callable[..., Tensor]):
        self.agent = agent
        self.learn = learn
        self.lr = torch.zeros((), device=agent.device)
        self.graph = Graph(self.run_update, agent.device)

    def __call__(self, step: int, *inputs: Tensor) -> Tensor:
        self.step = step
        if self.agent.config.lr_steps:
            self.lr.fill_(self.agent.learning_rate(step))
        return self.graph(*inputs)

    def run_update(self, *inputs: Tensor) -> Tensor:
        agent: Any = self.agent

        # A graph captures a float as a constant, but reads a tensor at each replay. This instance
        # attribute shadows the method until `del`.
        agent.learning_rate = lambda step: self.lr
        for group in agent.optimizer.param_groups:  # Adam requires this while it is captured.
            group["capturable"] = torch.cuda.is_current_stream_capturing()
        try:
            return self.learn(self.step, *inputs)
        finally:
            del agent.learning_rate
            for group in agent.optimizer.param_groups:  # A checkpoint must also load on a CPU.
                group["capturable"] = False


class CudaGraphs(dqn.Agent):
    def __init__(self, config: dqn.Config, shape: tuple[int, ...], n_actions: int):
        super().__init__(config, shape, n_actions)
        self.has_graphs = self.device.type == "cuda"
        if self.has_graphs:
            check_schedule(config)
        else:
            print(f"running without graphs, since the device is {self.device}", file=sys.stderr)

    @cached_property  # created on first use, since a subclass's __init__ may replace the network
    def forward_graph(self) -> Graph:
        return Graph(self.online.forward, self.device)

    @cached_property
    def update_graph(self) -> UpdateGraph:
        return UpdateGraph(self, self.learn_from_tensors)

    def act(self, state: np.ndarray, epsilon: float, rng: np.random.Generator) -> int:
        if not self.has_graphs:
            return super().act(state, epsilon, rng)

        self.online.forward = self.forward_graph  # It shadows the method, for this call only.
        try:
            return super().act(state, epsilon, rng)
        finally:
            del self.online.forward

    def learn(self, batch: dqn.Batch, step: int) -> Tensor:
        if self.has_graphs:
            return self.update_graph(step, *batch)
        return super().learn(batch, step)

    def learn_from_tensors(self, step: int, *tensors: Tensor) -> Tensor:
        return super().learn(dqn.Batch(*tensors), step)

    def sync_target(self) -> None:
        addresses = get_addresses(self.target)
        super().sync_target()
        dqn.require(
            not self.has_graphs or get_addresses(self.target) == addresses,
            "sync_target rebinds the target's weights: a graph needs in-place tensor changes",
        )

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        vars(self).pop("update_graph", None)  # The optimiser's moments have new addresses.


def combine_with_graphs(agent_class: type) -> type:
    """It keeps the class's name, so that a run resumes with or without graphs."""
    if hasattr(agent_class, "update_graph"):  # It is combined already.
        return agent_class
    return type(agent_class.__name__, (CudaGraphs, agent_class), {})


def run_main(default_class: type, combine: Callable[[type], type], argv: list[str] | None) -> None:
    """dqn.main, with combine applied to the class that --agent names."""
    import_agent = dqn.import_agent
    with patch.object(dqn, "import_agent", lambda name: combine(import_agent(name))):
        dqn.main(default_class, argv)


def main(argv: list[str] | None = None) -> None:
    run_main(CudaGraphs, combine_with_graphs, argv)


if __name__ == "__main__":
    main()
