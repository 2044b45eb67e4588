import jax
import keras
import numpy as np
import pytest
from keras import layers

import mcbn_jax as mcbn
from tests.helpers import KEY, close, normal

pytestmark = pytest.mark.usefixtures("rank_promotion")
X = normal(8, 4)


def sequential(*stack, shape=(4,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *stack])


def test_a_keras_application():
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNet((32, 32, 3), 0.25, dropout=0.0, weights=None, classes=3)
    net, params = mcbn.from_keras(model)
    x = normal(16, 32, 32, 3)
    stats = mcbn.sample_stats(KEY, net, params, x, batch_size=16, num_samples=1)
    assert len(stats) == 27
    with pytest.raises(ValueError, match=r"ends in a softmax.*from_logits=False"):
        mcbn.predict(net, params, stats, x, mcbn.Categorical())
    expected = jax.jit(lambda p: model.stateless_call(*p, x, training=True)[0])(params)
    close(
        mcbn.predict(net, params, stats, x, mcbn.Categorical(from_logits=False)).probs,
        expected,
        2e-3,
    )


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (lambda: layers.Dense(3, "softmax"), mcbn.Categorical),
        (layers.Softmax, mcbn.Categorical),
        (lambda: layers.Dense(1, "sigmoid"), mcbn.Bernoulli),
    ],
)
def test_probabilities_are_not_taken_for_logits(head, kind):
    model = sequential(layers.BatchNormalization(), head())
    net, params = mcbn.from_keras(model)
    stats = mcbn.sample_stats(KEY, net, params, X, batch_size=8, num_samples=2)
    with pytest.raises(ValueError, match="from_logits=False"):
        jax.jit(mcbn.predict)(net, params, stats, X, kind())
    close(
        mcbn.predict(net, params, stats, X, kind(from_logits=False)).probs, model(X, training=True)
    )


def test_params_outlive_further_training_and_the_model_still_trains():
    inner = keras.Sequential([layers.BatchNormalization(name="bn")], name="inner")
    model = sequential(inner, layers.Dense(1))
    net, params = mcbn.from_keras(model)
    before = net.apply(params, net.batch_stats(params, X), X)
    model.compile("sgd", "mse")
    model.fit(X + 5, X[:, :1], verbose=0)
    close(np.array(inner.layers[0].moving_mean), 0.01 * (X + 5).mean(0))
    stats = net.batch_stats(params, X)
    assert list(stats) == ["inner/bn"]
    close(net.apply(params, stats, X), before)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
def test_bfloat16_layers_keep_float32_statistics(policy):
    """Statistics kept in bfloat16 would round the mean of 257 to 256."""
    model = sequential(layers.BatchNormalization(epsilon=0, dtype=policy), shape=(1,))
    net, params = mcbn.from_keras(model)
    assert net.apply(params, net.batch_stats(params, [[256.0], [258.0]]), [[258.0]]).item() == 1


def test_a_propagated_mask_keeps_rows_out_of_the_statistics():
    model = sequential(layers.Masking(1000.0), layers.BatchNormalization(name="bn"), shape=(2,))
    net, params = mcbn.from_keras(model)
    close(
        net.batch_stats(params, [[1.0] * 2, [3.0] * 2, [1000.0] * 2])["bn"],
        (np.full(2, 2), np.ones(2)),
    )


def test_several_inputs():
    a, b = keras.Input((4,)), keras.Input((4,))
    model = keras.Model([a, b], layers.BatchNormalization()(a * b))
    net, params = mcbn.from_keras(model)
    x = (X, X + 1)
    close(net.apply(params, net.batch_stats(params, x), x), model(list(x), training=True))


def test_refusals(monkeypatch):
    with pytest.raises(ValueError, match="'bn' has renorm=True"):
        mcbn.from_keras(sequential(layers.BatchNormalization(renorm=True, name="bn")))
    with pytest.raises(ValueError, match="no batch normalization"):
        mcbn.from_keras(sequential(layers.Dense(2)))

    class AlwaysOn(layers.Dropout):
        def call(self, x, training=False):
            return super().call(x, training=True)

    with pytest.raises(ValueError, match="draws random numbers"):
        mcbn.check(*mcbn.from_keras(sequential(AlwaysOn(0.5), layers.BatchNormalization())), X)

    class Cell(layers.SimpleRNNCell):
        def build(self, shape):
            self.bn = layers.BatchNormalization(name="bn")
            self.bn.build(shape)
            super().build(shape)

        def call(self, x, states, training=False):
            return super().call(self.bn(x, training=training), states)

    with pytest.raises(ValueError, match=r"^Layer '.*bn' runs inside an RNN"):
        mcbn.check(*mcbn.from_keras(sequential(layers.RNN(Cell(2)), shape=(3, 4))), normal(5, 3, 4))

    model = sequential(layers.BatchNormalization())
    monkeypatch.setattr(keras.backend, "backend", lambda: "torch")
    with pytest.raises(ValueError, match=r"torch backend.*KERAS_BACKEND=jax"):
        mcbn.from_keras(model)
