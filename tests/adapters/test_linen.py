import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.adapters.linen_models import X, exact, module, refused, training
from tests.helpers import KEY, close, normal, randomized, same

BN = functools.partial(nn.BatchNorm, epsilon=0)


def answer(model, batch, query):
    net, params = mcbn.from_linen(model), jax.jit(model.init)(KEY, jnp.array(batch))
    stats = mcbn.sample_stats(KEY, net, params, batch, batch_size=len(batch), num_samples=1)
    return mcbn.sample_outputs(net, params, stats, query).item()


def test_the_variance_is_biased():
    """Training divides by the batch size. Dividing by one less would give 0.707 here."""
    assert answer(module(lambda x, train: BN(not train)(x)), [[0.0], [2.0]], [[2.0]]) == 1


def test_dropout_is_off():
    """Dropout would add variance to the statistics that the query, run without it, never has."""
    model = module(lambda x, train: BN(not train)(nn.Dropout(0.5)(x, deterministic=not train)))
    ones = np.ones((6, 1), np.float32)
    (layer,) = mcbn.from_linen(model).batch_stats(model.init(KEY, ones), ones).values()
    assert (layer.mean.item(), layer.var.item()) == (1, 0)


def test_a_shared_layer_has_a_slot_for_each_call():
    """Each call sees other inputs, so one pair of statistics cannot serve both."""

    def forward(x, train):
        bn = BN(not train)
        return bn(x) + bn(10 * x + 5)

    close(answer(module(forward), [[0.0], [2.0]], [[2.0]]), 2.0)


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.BatchNorm(not self.train, name="bn")(nn.Dense(4)(x))), None


def unrolled(block):
    def forward(x, train):
        for i in range(3):
            x, _ = block(train, name=f"block_{i}")(x)
        return x

    return module(forward)


def scanned(block, **axes):
    axes = axes or {
        "variable_axes": {"params": 0, "batch_stats": 0},
        "split_rngs": {"params": True},
    }
    return module(
        lambda x, train: nn.scan(block, length=3, **axes)(train, name="blocks")(x, None)[0]
    )


def test_scan_remat_and_jit_give_the_unrolled_samples():
    """A transform traces a layer apart from its caller, where its statistics are easily lost."""

    def samples(model, params):
        net = mcbn.from_linen(model)
        stats = mcbn.sample_stats(KEY, net, params, X, batch_size=4, num_samples=3)
        return stats, mcbn.sample_outputs(net, params, stats, X)

    params = randomized(unrolled(Block), X)
    stacked = {
        c: {"blocks": jax.tree.map(lambda *v: jnp.stack(v), *p.values())} for c, p in params.items()
    }
    expected = samples(unrolled(Block), params)[1]
    for block in (Block, nn.remat(Block), nn.jit(Block)):
        close(samples(unrolled(block), params)[1], expected)
        stats, outputs = samples(scanned(block), stacked)
        close(outputs, expected)
        assert stats["blocks/bn"].mean.shape == (3, 3, 4)


def test_one_layer_through_a_recurrent_scan():
    model = scanned(
        Block,
        variable_broadcast="params",
        variable_carry="batch_stats",
        split_rngs={"params": False},
    )
    params = randomized(module(lambda x, train: Block(train, name="blocks")(x)[0]), X)
    net = mcbn.from_linen(model)
    stats = jax.jit(net.batch_stats)(params, X)
    assert set(stats) == {"blocks/bn", "blocks/bn#1", "blocks/bn#2"}
    close(jax.jit(net.apply)(params, stats, X), training(model, params)[0])


def test_an_ensemble_under_vmap():
    members = nn.vmap(
        Block, {"params": 0, "batch_stats": 0}, {"params": True}, in_axes=None, axis_size=3
    )
    stats = exact(module(lambda x, train: members(train, name="all")(x)[0].mean(0)))
    assert stats["all/bn"].var.shape == (3, 4)


def test_an_unbound_axis_name_is_dropped():
    """A model that was trained on several devices must also run on one."""
    model = module(lambda x, train: BN(not train, axis_name="batch")(x))
    assert answer(model, [[0.0], [2.0]], [[2.0]]) == 1


def test_a_bound_axis_name_synchronizes():
    model = module(lambda x, train: BN(not train, axis_name="batch", name="bn")(x))
    capture = functools.partial(mcbn.from_linen(model).batch_stats, model.init(KEY, X))
    stats = jax.jit(jax.vmap(capture, axis_name="batch"))(X.reshape(2, 3, 4))
    close(stats["bn"].var[1], X.var(0))


class Masked(nn.Module):
    always: bool = True

    @nn.compact
    def __call__(self, x, mask, train=False):
        return BN(not train, name="bn")(x, mask=mask if train or self.always else None)


def test_masked_rows_stay_out_of_the_statistics():
    batch = (np.array([[1.0], [3.0], [1000.0]]), np.array([[True], [True], [False]]))
    params = Masked().init(KEY, *batch)
    layer = mcbn.from_linen(Masked()).batch_stats(params, batch)["bn"]
    assert (layer.mean.item(), layer.var.item()) == (2, 1)
    with pytest.raises(ValueError, match=r"'bn' gets a mask in only one"):
        mcbn.from_linen(Masked(always=False)).batch_stats(params, batch)


def test_bfloat16_layers_keep_float32_statistics():
    """Statistics kept in bfloat16 would round the mean of 257 to 256."""
    model = module(lambda x, train: BN(not train, dtype=jnp.bfloat16)(x))
    assert answer(model, [[256.0], [258.0]], [[258.0]]) == 1


def test_running_statistics_play_no_part():
    """Statistics worked out from an update of the running averages would depend on them."""
    model = unrolled(Block)
    net, params = mcbn.from_linen(model), randomized(model, X)
    replayed = jax.jit(lambda p: net.apply(p, net.batch_stats(p, X), X))
    for running in (0.0, 7.0, np.inf, np.nan):
        stored = jax.tree.map(
            functools.partial(np.full_like, fill_value=running), params["batch_stats"]
        )
        same(replayed(params | {"batch_stats": stored}), replayed(params))


class DropPath(nn.Module):
    def __call__(self, x):
        return x * jax.random.bernoulli(self.make_rng("path"), 0.5, (len(x), 1))


def test_drop_path_and_attention_dropout_are_off():
    def model(rate):
        def forward(x, train):
            attention = nn.MultiHeadDotProductAttention(
                1, dropout_rate=rate, deterministic=not train
            )
            x = attention(x[..., None].repeat(2, -1)).sum(-1)
            if train and rate:
                x = DropPath()(x)
            return nn.BatchNorm(not train)(x)

        return module(forward)

    with jax.numpy_rank_promotion("allow"):
        exact(model(0.5), reference=model(0.0))


def test_a_stream_of_keys_that_a_transform_names_is_supplied():
    """Outside a transform, Flax falls back on the stream `params`."""

    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return DropPath()(x), None

    def forward(x, train):
        if train:
            x, _ = nn.scan(Step, split_rngs={"path": True}, length=2)()(x, None)
        return nn.BatchNorm(not train)(x)

    exact(module(forward), reference=module(lambda x, train: nn.BatchNorm(not train)(x)))


def test_spectral_norm_is_not_taken_for_batch_norm():
    def forward(x, train):
        return nn.BatchNorm(not train)(nn.SpectralNorm(nn.Dense(3))(x, update_stats=train))

    assert list(exact(module(forward))) == ["BatchNorm_0"]


def test_a_subclass_is_caught_at_its_super_call():
    class Doubling(nn.BatchNorm):
        @nn.compact
        def __call__(self, x, train):
            return 1 + super().__call__(2 * x, use_running_average=not train)

    close(exact(module(lambda x, train: Doubling(name="bn")(x, train)))["bn"].var, 4 * X.var(0))


def test_several_feature_axes():
    model = module(lambda x, train: nn.BatchNorm(not train, axis=(1, 3), name="bn")(x))
    assert exact(model, normal(5, 2, 3, 4))["bn"].mean.shape == (2, 4)


def test_the_cache_of_nn_jit_is_defeated_both_ways():
    model = unrolled(nn.jit(Block))
    params = randomized(model, X)
    expected = training(unrolled(Block), params)
    for _ in range(2):
        exact(model)
        close(model.apply(params, X, True, mutable="batch_stats"), expected)


def test_flags_as_attributes_and_a_list_field():
    class Model(nn.Module):
        widths: list
        training: bool = False

        @nn.compact
        def __call__(self, x):
            for width in self.widths:
                x = nn.Dropout(0.5, deterministic=not self.training)(x) if width == 2 else x
                x = nn.BatchNorm(not self.training)(nn.Dense(width)(x))
            return x

    params = randomized(Model([3, 2]), X)
    assert mcbn.from_linen(Model([3, 2])) == mcbn.from_linen(Model([3, 2]))
    assert mcbn.from_linen(Model([3, 2])) != mcbn.from_linen(Model([3, 3]))
    for flag in (False, True):
        assert len(mcbn.check(mcbn.from_linen(Model([3, 2], flag)), params, X).stochastic) == 2


def test_a_sequential_built_for_training():
    model = nn.Sequential([nn.Dropout(0.5, deterministic=False), BN(use_running_average=False)])
    net, params = mcbn.from_linen(model), model.init(KEY, X)
    close(net.apply(params, net.batch_stats(params, X), X), (X - X.mean(0)) / X.std(0))


def test_a_bare_layer_is_a_model():
    for layer in (BN(), BN(True)):
        params = BN(True).init(KEY, X)
        close(mcbn.from_linen(layer).batch_stats(params, X)[""].mean, X.mean(0))


class Modes(nn.Module):
    def setup(self):
        self.encoder, self.decoder = nn.BatchNorm(), nn.BatchNorm()

    def encode(self, x, mode="eval"):
        return self.encoder(x, use_running_average=mode != "train")

    def __call__(self, x):
        return self.decoder(self.encode(x), use_running_average=True)


def test_a_method_and_flags_of_the_model_s_own():
    refused(Modes(), "pass train_kwargs and eval_kwargs", method="encode")
    net = mcbn.from_linen(Modes(), method=Modes.encode, train_kwargs={"mode": "train"})
    assert mcbn.check(net, Modes().init(KEY, X), X).stochastic == ("encoder",)


def test_a_prefix_matches_whole_components():
    def forward(x, train):
        return Block(train, name="block_10")(Block(train, name="block_1")(x)[0])[0]

    model = module(forward)
    stats = mcbn.from_linen(model, layers=["block_1"]).batch_stats(randomized(model, X), X)
    assert list(stats) == ["block_1/bn"]


def test_no_batch_norm_is_the_first_thing_said():
    model = module(lambda x, train: nn.Dense(2)(x))
    for params in (model.init(KEY, X), model.init(KEY, X)["params"]):
        with pytest.raises(ValueError, match=r"^The model has no batch normalization"):
            mcbn.sample_stats(KEY, mcbn.from_linen(model), params, X, batch_size=99, num_samples=0)


def test_params_need_their_batch_stats():
    model = unrolled(Block)
    whole = randomized(model, X)
    some = whole | {"batch_stats": {"block_0": whole["batch_stats"]["block_0"]}}
    for params in (whole["params"], {"params": whole["params"]}, some):
        refused(model, "params has no batch_stats.*whole variables dict", params)


def test_a_hand_written_layer_is_refused():
    class Own(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean, var = (self.variable("batch_stats", n, jnp.ones, (1, 4)) for n in ("mean", "var"))
            return (x - mean.value) / var.value

    model = module(lambda x, train: nn.BatchNorm(not train)(Own(name="own")(x)))
    refused(model, "'own' keeps a mean and a variance.*from_functions")


def test_a_layer_that_inference_skips_is_refused():
    def forward(x, train):
        x = nn.BatchNorm(not train, name="main")(x)
        return (x, nn.BatchNorm(False, name="aux")(x)) if train else x

    model = module(forward)
    params = model.init(KEY, X, True)
    refused(model, "'aux' is called in training, but.*layers=", params)
    assert list(mcbn.from_linen(model, layers=["main"]).batch_stats(params, X)) == ["main"]


def test_a_layer_in_both_modes_is_refused():
    def forward(x, train):
        bn = nn.BatchNorm(name="bn")
        return bn(x, not train) + bn(x, True)

    refused(module(forward), "'bn' uses batch statistics in some training calls")


def test_a_layer_under_a_data_dependent_branch_is_refused():
    def forward(x, train):
        bn = nn.BatchNorm(not train, name="bn")
        return (
            bn(x) if bn.is_initializing() else nn.cond(x.sum() > 0, lambda m: m(x), lambda m: x, bn)
        )

    refused(module(forward), "'bn' is under a `cond`")


def test_dropout_that_stays_on_is_refused():
    refused(
        module(lambda x, train: nn.BatchNorm(not train)(nn.Dropout(0.5)(x, deterministic=False))),
        "draws random numbers.*eval_kwargs",
    )


def test_check_finds_rows_that_interact():
    model = module(lambda x, train: nn.BatchNorm(not train)(x - x.mean(0, keepdims=True)))
    with pytest.raises(ValueError, match="depends on the other rows"):
        mcbn.check(mcbn.from_linen(model), model.init(KEY, X), X)
