"""A small module that a test gives a `forward` and further parts."""

import copy

import torch
from torch import nn

from tests.helpers import normal

X = normal(8, 3)


class Module(nn.Module):
    """`forward(self, ...)`, with the parts `dense` and `norm`, both three features wide."""

    def __init__(self, forward, **parts):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.dense, self.norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
        for tensor in (*self.parameters(), self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 1.5, generator=generator)
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)

    def block(self, x):
        return self.norm(self.dense(x))


def in_mode(module, training, *inputs):
    """The outputs of a copy in that mode."""
    with torch.no_grad():
        return copy.deepcopy(module).train(training)(*map(torch.tensor, inputs))


def round_trip(net, params, batch):
    return net.apply(params, net.batch_stats(params, batch), batch)
