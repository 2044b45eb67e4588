"""Reference linen networks for the demo, the benchmarks and the notebooks.

MCBN itself never needs them. Each is called as `model(x, train=...)`.
"""

from mcbn_jax.models._encoder_decoder import EncoderDecoder
from mcbn_jax.models._mlp import MLP
from mcbn_jax.models._resnet import ResNet

__all__ = ["MLP", "EncoderDecoder", "ResNet"]
