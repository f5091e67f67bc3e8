"""Memory layouts that make the same arithmetic faster. It is part of parallel.py."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import dqn


def optimize_layouts(agent: dqn.Agent) -> None:
    """Changes the layout of a QNetwork with the default `features`, and on a GPU, of RMSProp.

    Another network might call .view, which needs the usual layout.
    """
    is_cuda = agent.device.type == "cuda"
    has_onednn = agent.device.type == "cpu" and torch.backends.mkldnn.is_available()
    has_avx512 = has_onednn and torch.backends.cpu.get_cpu_capability() == "AVX512"

    for network in agent.online, agent.target:
        has_default_features = getattr(type(network), "features", None) is dqn.QNetwork.features
        if has_default_features and (is_cuda or has_onednn):
            network.to(memory_format=torch.channels_last)
            network.register_forward_pre_hook(convert_to_channels_last)
            if has_avx512 and type(network.dense) is nn.Linear:  # With AVX2, this is 4× slower.
                forward = partial(compute_linear_as_convolution, network.dense)
                network.dense.forward = forward  # type: ignore[method-assign]

    if is_cuda and type(agent.optimizer) is dqn.RMSProp and len(agent.optimizer.param_groups) == 1:
        (group,) = agent.optimizer.param_groups
        agent.optimizer = FlatRMSProp(group["params"], group["lr"])


def convert_to_channels_last(network: nn.Module, inputs: tuple) -> tuple:
    """The same states, with a pixel's values in the four images adjacent in memory."""
    states, *others = inputs
    if states.is_cuda:
        return states.contiguous(memory_format=torch.channels_last), *others
    interleaved = torch.stack(states.unbind(dim=1), dim=3)  # On a CPU this copy is faster.
    return interleaved.permute(0, 3, 1, 2), *others


def compute_linear_as_convolution(layer: nn.Linear, x: Tensor) -> Tensor:
    """layer(x), computed by oneDNN, which is faster than MKL's matrix product on a Zen 5.

    Each input is a filter, and each row of weights an image. oneDNN reorders the filters at every
    call, so the smaller tensor is given that role.
    """
    # The side of the last feature map is 7 in the paper's network, and 9 in that of 2013.
    side = next(side for side in (7, 9, 1) if layer.in_features % side**2 == 0)

    def view_as_images(rows: Tensor) -> Tensor:
        """[n, 3136] → a channels-last [n, 64, 7, 7], with no copy"""
        return rows.reshape(len(rows), side, side, -1).permute(0, 3, 1, 2)

    sums = F.conv2d(view_as_images(layer.weight), view_as_images(x))  # [512, B, 1, 1]
    outputs = sums.flatten(start_dim=1).T
    return outputs if layer.bias is None else outputs + layer.bias


class FlatRMSProp(dqn.RMSProp):
    """dqn.RMSProp on one flat tensor, of which the weights are views: 8 kernels instead of 70."""

    def __init__(self, params: Iterable[Tensor], lr: float):
        self.weights = list(params)
        super().__init__(self.weights, lr)

        self.flat_weights = torch.cat([flatten_in_memory_order(x.data) for x in self.weights])
        for weight, view in zip(self.weights, self.split_views(self.flat_weights), strict=True):
            weight.data = view

        self.flat_optimizer = dqn.RMSProp([self.flat_weights], lr)
        self.flatten_moments()

    def split_views(self, flat: Tensor) -> list[Tensor]:
        """A view for each weight, with its shape and strides."""
        parts = flat.split([weight.numel() for weight in self.weights])
        pairs = zip(parts, self.weights, strict=True)
        return [part.as_strided(weight.shape, weight.stride()) for part, weight in pairs]

    def flatten_moments(self) -> None:
        """self.state becomes views too, so a state_dict is the same as dqn.RMSProp's."""
        for name in "m", "v":
            flat = torch.zeros_like(self.flat_weights)
            self.flat_optimizer.state[self.flat_weights][name] = flat
            for weight, view in zip(self.weights, self.split_views(flat), strict=True):
                self.state[weight][name] = view.copy_(self.state[weight].get(name, view))

    def step(self) -> None:  # type: ignore[override]
        # Autograd gives each gradient its weight's strides, so their memory orders agree.
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in self.weights]
        self.flat_weights.grad = torch.cat([flatten_in_memory_order(x) for x in gradients])
        self.flat_optimizer.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.flat_optimizer.step()

    def load_state_dict(self, state: dict) -> None:
        super().load_state_dict(state)
        self.flatten_moments()


def flatten_in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided([tensor.numel()], [1])
