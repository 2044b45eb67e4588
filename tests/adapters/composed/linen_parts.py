"""Parts for Flax linen. Each runs inside the model's compact method."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import mcbn_jax as mcbn
from tests.adapters.composed import parts
from tests.adapters.composed.parts import ARITHMETIC, STRUCTURE, SUPPORTED, WIDTH, Built, Call
from tests.helpers import KEY

PARTS = parts.Parts()
STACKED = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}


class Model(nn.Module):
    forwards: tuple
    rate: float

    @nn.compact
    def __call__(self, x, train=False):
        field = getattr(self, "use_running_average", None)
        call = Call(train, self.rate, parts.mask_of(x), field)
        for forward in self.forwards:
            h = nn.Dense(WIDTH)(x)
            x = x + jnp.tanh(forward(h, call))
        return x


class ModelWithField(Model):
    use_running_average: bool = True


def build(chosen, rate, seed):
    forwards = tuple(part.forward for part in chosen)
    cls = ModelWithField if frozen_by_model_field in forwards else Model
    model = cls(forwards, rate)
    shapes = jax.eval_shape(lambda: model.init(KEY, jnp.ones((8, WIDTH)), True))
    variables = parts.randomize(shapes, seed)

    def run(batch, train):
        def apply(variables, batch):
            rngs = {"dropout": KEY}
            return model.apply(variables, batch, train, rngs=rngs, mutable="batch_stats")[0]

        return jax.jit(apply)(variables, batch)

    return Built(lambda: (mcbn.from_linen(model), variables), run)


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, h):
        h = nn.Dense(WIDTH)(h)
        return h + jnp.tanh(nn.BatchNorm(not self.train)(h))


class Step(Block):
    def __call__(self, h, _):
        return super().__call__(h), None


class Backbone(nn.Module):
    use_running_average: bool

    @nn.compact
    def __call__(self, h, train):
        h = nn.BatchNorm(self.use_running_average)(h)
        return nn.BatchNorm(not train)(jnp.tanh(h))


class Outer(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, h, train):
        h = nn.Dropout(self.rate, deterministic=not train)(h)
        return nn.Sequential([Block(train), nn.BatchNorm(True)])(h)


class Subclass(nn.BatchNorm):
    def __call__(self, h):
        return 2 * super().__call__(jnp.sin(h))


class HandWritten(nn.Module):
    names: tuple[str, str]

    @nn.compact
    def __call__(self, h, train):
        mean = self.variable("batch_stats", self.names[0], jnp.zeros, WIDTH)
        var = self.variable("batch_stats", self.names[1], jnp.ones, WIDTH)
        if not train:
            return parts.standardize(h, mean.value, var.value)
        mean.value = 0.9 * mean.value + 0.1 * h.mean(0)
        var.value = 0.9 * var.value + 0.1 * h.var(0)
        return parts.standardize(h, h.mean(0), h.var(0))


class DropPath(nn.Module):
    rate: float

    def __call__(self, h, train):
        if not train:
            return h
        return parts.drop_rows(self.make_rng("dropout"), self.rate, h)


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)

    def __call__(self, h, train):
        return self.norm(jnp.sin(h), use_running_average=not train)


def carry(h, train, length):
    """The first call makes the variables, which `nn.scan` cannot do for a carried collection."""
    block = Block(train)
    scan = nn.scan(
        lambda block, h, _: (block(h), None),
        variable_broadcast="params",
        variable_carry="batch_stats",
        split_rngs={"params": False},
        length=length,
    )
    return scan(block, block(h), None)[0]


@PARTS.add(SUPPORTED)
def plain(h, call):
    return nn.BatchNorm(not call.train)(h)


@PARTS.add(SUPPORTED)
def live_by_argument(h, call):
    return nn.BatchNorm(momentum=0.5, use_scale=False)(h, use_running_average=not call.train)


@PARTS.add(SUPPORTED)
def shared(h, call):
    norm = nn.BatchNorm(not call.train)
    return norm(h) + norm(h * h)


@PARTS.add(SUPPORTED, live=False)
def frozen_by_attribute(h, call):
    return nn.BatchNorm(use_running_average=True)(h)


@PARTS.add(SUPPORTED, live=False)
def frozen_by_argument(h, call):
    return nn.BatchNorm()(h, use_running_average=True)


@PARTS.add(SUPPORTED, live=False)
def frozen_by_model_field(h, call):
    return nn.BatchNorm(call.field)(h)


@PARTS.add(SUPPORTED, norms=2)
def frozen_by_inner_field(h, call):
    return Backbone(use_running_average=True)(h, call.train)


@PARTS.add(SUPPORTED)
def masked(h, call):
    return nn.BatchNorm(not call.train)(h, mask=call.mask)


@PARTS.add(SUPPORTED)
def scan_stacked(h, call):
    return nn.scan(Step, length=3, **STACKED)(call.train)(h, None)[0]


@PARTS.add(SUPPORTED)
def scan_carried(h, call):
    return carry(h, call.train, 2)


@PARTS.add(SUPPORTED)
def vmapped(h, call):
    members = nn.vmap(Block, in_axes=None, axis_size=2, **STACKED)
    return members(call.train)(h).mean(0)


@PARTS.add(SUPPORTED)
def remat(h, call):
    return nn.remat(Block)(call.train)(h)


@PARTS.add(SUPPORTED)
def jit(h, call):
    return nn.jit(Block)(call.train)(h)


@PARTS.add(SUPPORTED)
def subclass(h, call):
    return Subclass(not call.train)(h)


@PARTS.add(SUPPORTED, norms=2)
def nested(h, call):
    return Outer(call.rate)(h, call.train)


@PARTS.add(SUPPORTED, norms=0)
def dropout(h, call):
    return nn.Dropout(call.rate, deterministic=not call.train)(h)


@PARTS.add(SUPPORTED, norms=0)
def drop_path(h, call):
    return nn.Dropout(call.rate, broadcast_dims=(1,), deterministic=not call.train)(h)


@PARTS.add(SUPPORTED, norms=0)
def drop_path_by_hand(h, call):
    return DropPath(call.rate)(h, call.train)


@PARTS.add(STRUCTURE, live=False)
def bridged_live(h, call):
    return nnx.bridge.ToLinen(NNXBlock)(h, call.train)


@PARTS.add(STRUCTURE, live=False)
def bridged_bare_layer(h, call):
    norm = nnx.bridge.ToLinen(nnx.BatchNorm, args=(WIDTH,))
    return norm(h, use_running_average=not call.train)


@PARTS.add(STRUCTURE, live=False)
def bridged_frozen(h, call):
    return nnx.bridge.ToLinen(NNXBlock)(h, False)


@PARTS.add(STRUCTURE, live=False)
def hand_written(h, call):
    return HandWritten(("mean", "var"))(h, call.train)


@PARTS.add(STRUCTURE, live=False)
def hand_written_other_names(h, call):
    return HandWritten(("mu", "sigma2"))(h, call.train)


@PARTS.add(STRUCTURE)
def mask_in_training(h, call):
    return nn.BatchNorm(not call.train)(h, mask=call.mask if call.train else None)


@PARTS.add(STRUCTURE)
def mask_in_inference(h, call):
    return nn.BatchNorm(not call.train)(h, mask=None if call.train else call.mask)


@PARTS.add(STRUCTURE)
def mask_changes_calls(h, call):
    norm = nn.BatchNorm(not call.train)
    first, second = (call.mask, None) if call.train else (None, call.mask)
    return norm(h, mask=first) + norm(h * h, mask=second)


@PARTS.add(STRUCTURE)
def ghost_halves(h, call):
    return parts.by_halves(nn.BatchNorm(not call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_chunks(h, call):
    return parts.by_chunks(nn.BatchNorm(not call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_reshape(h, call):
    return parts.by_reshape(nn.BatchNorm(not call.train), h, call.train)


@PARTS.add(STRUCTURE)
def ghost_vmap(h, call):
    members = nn.vmap(Block, **STACKED)
    return parts.by_members(members(call.train), h, call.train)


@PARTS.add(STRUCTURE)
def other_shape(h, call):
    return parts.with_extra_rows(nn.BatchNorm(not call.train), h, call.train)


@PARTS.add(STRUCTURE)
def live_and_frozen(h, call):
    norm = nn.BatchNorm()
    return norm(h, not call.train) + norm(h * h, True)


@PARTS.add(STRUCTURE)
def auxiliary_head(h, call):
    head = Block(call.train)
    if call.train:
        head(h)
    return h


@PARTS.add(STRUCTURE)
def second_call_in_training(h, call):
    norm = nn.BatchNorm(not call.train)
    h = norm(h)
    return norm(h * h) if call.train else h


@PARTS.add(STRUCTURE)
def second_call_in_inference(h, call):
    norm = nn.BatchNorm(not call.train)
    h = norm(h)
    return h if call.train else norm(h * h)


@PARTS.add(STRUCTURE)
def longer_scan_in_training(h, call):
    return carry(h, call.train, 3 if call.train else 2)


@PARTS.add(ARITHMETIC, norms=0)
def scale_in_training(h, call):
    return 2 * h if call.train else h


@PARTS.add(ARITHMETIC, norms=0)
def activation_in_training(h, call):
    return jnp.cos(h) if call.train else h
