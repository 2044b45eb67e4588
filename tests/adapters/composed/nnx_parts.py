"""Parts for Flax NNX. Models are built in training mode, and also take a `train` argument."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

import mcbn_jax as mcbn
from tests.adapters.composed import parts
from tests.adapters.composed.parts import ARITHMETIC, STRUCTURE, SUPPORTED, WIDTH, Built, Call

PARTS = parts.Parts()


class Stage(nnx.Module):
    def __init__(self, part, rngs, rate):
        self.forward = part.forward
        self.linear = linear(rngs)
        self.layer = part.make(rngs, rate) if part.make else None

    def __call__(self, x, call):
        h = self.linear(x)
        return x + jnp.tanh(self.forward(self.layer, h, call))


class Model(nnx.Module):
    def __init__(self, chosen, rate):
        rngs = nnx.Rngs(0)
        self.rate = rate
        self.stages = nnx.List([Stage(part, rngs, rate) for part in chosen])
        if any(part.forward is frozen_by_model_field for part in chosen):
            self.use_running_average = True

    def __call__(self, x, train=False):
        field = getattr(self, "use_running_average", None)
        call = Call(train, self.rate, parts.mask_of(x), field)
        for stage in self.stages:
            x = stage(x, call)
        return x


def build(chosen, rate, seed):
    model = Model(chosen, rate)
    nnx.update(model, parts.randomize(nnx.state(model), seed))

    def run(batch, train):
        graphdef, state = nnx.split(model)

        def apply(state, batch):
            copy = nnx.merge(graphdef, state, copy=True)
            if not train:
                copy.eval()
            return copy(batch, train)

        return jax.jit(apply)(state, batch)

    return Built(lambda: mcbn.from_nnx(model), run)


class Block(nnx.Module):
    def __init__(self, rngs, rate=None):
        self.linear = linear(rngs)
        self.norm = norm(rngs)

    def __call__(self, h):
        h = self.linear(h)
        return h + jnp.tanh(self.norm(h))


class Backbone(nnx.Module):
    def __init__(self, rngs, rate):
        self.use_running_average = True
        self.body = norm(rngs)
        self.head = norm(rngs)

    def __call__(self, h, train):
        h = self.body(h, use_running_average=self.use_running_average)
        return self.head(jnp.tanh(h), use_running_average=not train)


class Subclass(nnx.BatchNorm):
    def __call__(self, h):
        return 2 * super().__call__(jnp.sin(h))


class HandWritten(nnx.Module):
    def __init__(self, names, variable):
        self.names = names
        for name in names:
            setattr(self, name, variable(jnp.ones(WIDTH)))

    def __call__(self, h, train):
        mean, var = (getattr(self, name) for name in self.names)
        if not train:
            return parts.standardize(h, mean[...], var[...])
        mean[...] = 0.9 * mean[...] + 0.1 * h.mean(0)
        var[...] = 0.9 * var[...] + 0.1 * h.var(0)
        return parts.standardize(h, h.mean(0), h.var(0))


class DropPath(nnx.Module):
    def __init__(self, rngs, rate):
        self.rate = rate
        self.deterministic = False
        self.rngs = rngs.fork()

    def __call__(self, h):
        if self.deterministic:
            return h
        return parts.drop_rows(self.rngs.dropout(), self.rate, h)


class Doubling(nnx.Module):
    def __init__(self, rngs, rate):
        self.deterministic = False

    def __call__(self, h):
        return h if self.deterministic else 2 * h


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, h, use_running_average):
        return nn.BatchNorm(use_running_average)(jnp.sin(h))


def linear(rngs):
    """Every weight is replaced later, and zeros are the quickest to make."""
    return nnx.Linear(WIDTH, WIDTH, kernel_init=nnx.initializers.zeros, rngs=rngs)


def norm(rngs, rate=None):
    return nnx.BatchNorm(WIDTH, rngs=rngs)


def frozen_norm(rngs, rate=None):
    return nnx.BatchNorm(WIDTH, use_running_average=True, rngs=rngs)


def two_blocks(rngs, rate):
    graphdef, state = nnx.split(Block(rngs))
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state)
    return nnx.merge(graphdef, stacked)


def sub_model(rngs, rate):
    inner = nnx.Sequential(Block(rngs), frozen_norm(rngs))
    return nnx.Sequential(nnx.Dropout(rate, rngs=rngs), inner)


def bridge(rngs, rate, module=LinenBlock):
    bridged = nnx.bridge.ToNNX(module(), rngs=rngs)
    return bridged.lazy_init(jnp.ones((8, WIDTH)), use_running_average=True)


def apply_block(block, h):
    return block(h)


JITTED = nnx.jit(apply_block)  # One cache for all models, as a user's function would have.


def carry(block, h, length):
    def step(carried):
        block, h = carried
        return block, block(h)

    scan = nnx.scan(step, in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=length)
    return scan((block, h))[1]


@PARTS.add(SUPPORTED, norm)
def plain(norm, h, call):
    return norm(h)


@PARTS.add(SUPPORTED, norm)
def live_by_argument(norm, h, call):
    return norm(h, use_running_average=not call.train)


@PARTS.add(SUPPORTED, norm)
def shared(norm, h, call):
    return norm(h) + norm(h * h)


@PARTS.add(SUPPORTED, frozen_norm, live=False)
def frozen_by_attribute(norm, h, call):
    return norm(h)


@PARTS.add(SUPPORTED, norm, live=False)
def frozen_by_argument(norm, h, call):
    return norm(h, use_running_average=True)


@PARTS.add(SUPPORTED, norm, live=False)
def frozen_by_model_field(norm, h, call):
    return norm(h, use_running_average=call.field)


@PARTS.add(SUPPORTED, Backbone, norms=2)
def frozen_by_inner_field(backbone, h, call):
    return backbone(h, call.train)


@PARTS.add(SUPPORTED, norm)
def masked(norm, h, call):
    return norm(h, mask=call.mask)


@PARTS.add(SUPPORTED, two_blocks)
def scan_stacked(blocks, h, call):
    return nnx.scan(apply_block, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(blocks, h)


@PARTS.add(SUPPORTED, Block)
def scan_carried(block, h, call):
    return carry(block, h, 2)


@PARTS.add(SUPPORTED, two_blocks)
def vmapped(blocks, h, call):
    return nnx.vmap(apply_block, in_axes=(0, None))(blocks, h).mean(0)


@PARTS.add(SUPPORTED, Block)
def remat(block, h, call):
    return nnx.remat(apply_block)(block, h)


@PARTS.add(SUPPORTED, Block)
def jit(block, h, call):
    return JITTED(block, h)


@PARTS.add(SUPPORTED, lambda rngs, rate: Subclass(WIDTH, rngs=rngs))
def subclass(norm, h, call):
    return norm(h)


@PARTS.add(SUPPORTED, sub_model, norms=2)
def nested(model, h, call):
    return model(h)


@PARTS.add(SUPPORTED, lambda rngs, rate: nnx.Dropout(rate, rngs=rngs), norms=0)
def dropout(drop, h, call):
    return drop(h)


@PARTS.add(SUPPORTED, lambda rngs, rate: nnx.Dropout(rate, broadcast_dims=(1,), rngs=rngs), norms=0)
def drop_path(drop, h, call):
    return drop(h, deterministic=not call.train)


@PARTS.add(SUPPORTED, DropPath, norms=0)
def drop_path_by_hand(drop, h, call):
    return drop(h)


@PARTS.add(STRUCTURE, bridge, live=False)
def bridged_live(norm, h, call):
    mutable = ["batch_stats"] if call.train else False
    return norm(h, use_running_average=not call.train, mutable=mutable)


@PARTS.add(STRUCTURE, lambda rngs, rate: bridge(rngs, rate, nn.BatchNorm), live=False)
def bridged_bare_layer(norm, h, call):
    return bridged_live(norm, h, call)


@PARTS.add(STRUCTURE, bridge, live=False)
def bridged_frozen(norm, h, call):
    return norm(h, use_running_average=True)


@PARTS.add(STRUCTURE, lambda *_: HandWritten(("mean", "var"), nnx.BatchStat), live=False)
def hand_written(norm, h, call):
    return norm(h, call.train)


@PARTS.add(STRUCTURE, lambda *_: HandWritten(("mu", "sigma2"), nnx.Variable), live=False)
def hand_written_other_names(norm, h, call):
    return norm(h, call.train)


@PARTS.add(STRUCTURE, norm)
def mask_in_training(norm, h, call):
    return norm(h, mask=call.mask if call.train else None)


@PARTS.add(STRUCTURE, norm)
def mask_in_inference(norm, h, call):
    return norm(h, mask=None if call.train else call.mask)


@PARTS.add(STRUCTURE, norm)
def mask_changes_calls(norm, h, call):
    first, second = (call.mask, None) if call.train else (None, call.mask)
    return norm(h, mask=first) + norm(h * h, mask=second)


@PARTS.add(STRUCTURE, norm)
def ghost_halves(norm, h, call):
    return parts.by_halves(norm, h, call.train)


@PARTS.add(STRUCTURE, norm)
def ghost_chunks(norm, h, call):
    return parts.by_chunks(norm, h, call.train)


@PARTS.add(STRUCTURE, lambda rngs, rate: nnx.BatchNorm(2 * WIDTH, rngs=rngs))
def ghost_reshape(norm, h, call):
    return parts.by_reshape(norm, h, call.train)


@PARTS.add(STRUCTURE, two_blocks)
def ghost_vmap(blocks, h, call):
    return parts.by_members(lambda groups: nnx.vmap(apply_block)(blocks, groups), h, call.train)


@PARTS.add(STRUCTURE, norm)
def other_shape(norm, h, call):
    return parts.with_extra_rows(norm, h, call.train)


@PARTS.add(STRUCTURE, norm)
def live_and_frozen(norm, h, call):
    return norm(h) + norm(h * h, use_running_average=True)


@PARTS.add(STRUCTURE, Block)
def auxiliary_head(head, h, call):
    if call.train:
        head(h)
    return h


@PARTS.add(STRUCTURE, norm)
def second_call_in_training(norm, h, call):
    h = norm(h)
    return norm(h * h) if call.train else h


@PARTS.add(STRUCTURE, norm)
def second_call_in_inference(norm, h, call):
    h = norm(h)
    return h if call.train else norm(h * h)


@PARTS.add(STRUCTURE, Block)
def longer_scan_in_training(block, h, call):
    return carry(block, h, 3 if call.train else 2)


@PARTS.add(ARITHMETIC, norms=0)
def scale_in_training(_, h, call):
    return 2 * h if call.train else h


@PARTS.add(ARITHMETIC, Doubling, norms=0)
def scale_by_attribute(doubling, h, call):
    return doubling(h)


@PARTS.add(ARITHMETIC, norms=0)
def activation_in_training(_, h, call):
    return jnp.cos(h) if call.train else h
