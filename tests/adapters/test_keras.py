import gc
import types
import warnings
import weakref

import flax
import jax
import keras
import numpy as np
import pytest
from keras import layers

import mcbn_jax as mcbn
from mcbn_jax._checks.errors import ArgumentsError
from tests.helpers import KEY, close, normal

pytestmark = pytest.mark.usefixtures("rank_promotion")
X = normal(8, 4)


def sequential(*stack, shape=(4,)):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(shape), *stack])


def training_mode(net, params, x=X):
    return mcbn.sample_outputs(net, params, mcbn.collect_stats(net, params, [x]), x)[0]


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
    assert training_mode(net, params, np.array([[256.0], [258.0]]))[1].item() == 1


def test_a_propagated_mask_keeps_rows_out_of_the_statistics():
    model = sequential(layers.Masking(1000.0), layers.BatchNormalization(name="bn"), shape=(2,))
    net, params = mcbn.from_keras(model)
    batch = np.array([[1.0] * 2, [3.0] * 2, [1000.0] * 2])
    close(jax.jit(net.batch_stats)(params, batch)["bn"], (np.full(2, 2), np.ones(2)))


def test_several_inputs():
    a, b = keras.Input((4,)), keras.Input((4,))
    model = keras.Model([a, b], layers.BatchNormalization()(a * b))
    net, params = mcbn.from_keras(model)
    x = (X, X + 1)
    close(net.apply(params, net.batch_stats(params, x), x), model(list(x), training=True))


def test_another_number_of_inputs_is_refused():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    two = keras.Model({"a": a, "b": b}, layers.BatchNormalization(name="bn")(a * b))
    for model, x, numbers in [
        (two, (X, X, X), "2.* 3"),
        (two, X, "2.* 1"),
        (two, {"a": X}, "2.* 1"),
    ]:
        net, params = mcbn.from_keras(model)
        with pytest.raises(ArgumentsError, match=f"number of inputs is {numbers}"):
            jax.eval_shape(net.batch_stats, params, x)
    with warnings.catch_warnings(action="ignore"):  # Keras's, of the key that it does not use.
        assert list(jax.eval_shape(net.batch_stats, params, {"a": X, "b": X, "id": X})) == ["bn"]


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


def test_a_normalization_layer_follows_adapt_and_the_params():
    scaler = layers.Normalization()
    model = sequential(scaler, layers.Activation("tanh"), layers.BatchNormalization())
    scaler.adapt(X)
    first, old_params = mcbn.from_keras(model)
    before = np.array(model(X, training=True))
    close(training_mode(first, old_params), before)
    scaler.adapt(3 * X + 2)
    second, params = mcbn.from_keras(model)
    for net in (second, first):
        close(training_mode(net, params), model(X, training=True))
    close(training_mode(first, old_params, X[::-1]), before[::-1])


def test_a_changed_attribute_gives_a_new_network_and_training_does_not():
    class Scale(keras.Layer):
        _factor = 1.0

        def call(self, x):
            return self._factor * x

    model = sequential(layers.BatchNormalization(), Scale())
    first = mcbn.from_keras(model)
    training_mode(*first)
    model.compile("sgd", "mse")
    model.fit(X, X, verbose=0)
    assert mcbn.from_keras(model)[0] == first[0]
    model.layers[-1]._factor = 2.0
    close(training_mode(*mcbn.from_keras(model)), model(X, training=True))


def test_the_user_s_layers_are_the_same_while_they_are_traced():
    observed = []

    def snapshot():
        return [(type(layer), {k: id(v) for k, v in vars(layer).items()}) for layer in watched]

    class Watching(layers.BatchNormalization):
        def _moments(self, inputs, mask):
            observed.append(snapshot())
            return super()._moments(inputs, mask)

    model = sequential(Watching(), layers.Dense(1))
    watched = [model, *model.layers]
    observed.clear()
    before = snapshot()
    mcbn.check(*mcbn.from_keras(model), X)
    assert len(observed) > 2 and all(each == before for each in observed)


def test_layers_behind_closures_bound_methods_and_lists_are_hooked():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.norms = {name: layers.BatchNormalization(name=name) for name in "ab"}
            self.steps = [lambda x: self.norms["a"](x) ** 2, self.second]

        def second(self, x):
            return self.norms["b"](x)

        def call(self, x):
            return self.steps[1](self.steps[0](x))

    model = Model()
    expected = model(X, training=True)
    assert mcbn.check(*mcbn.from_keras(model), X, expected=expected).stochastic == ("a", "b")


def test_a_dropped_model_is_freed():
    model = sequential(layers.BatchNormalization(), layers.Dense(1))
    training_mode(*mcbn.from_keras(model))
    alive = weakref.ref(model)
    del model
    keras.backend.clear_session()
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_augmentation_is_off_and_reported():
    tail = [layers.BatchNormalization(), layers.GlobalAveragePooling2D()]
    model = sequential(layers.RandomCrop(4, 4, name="crop"), *tail, shape=(6, 6, 2))
    images = normal(5, 6, 6, 2)
    expected = tail[1](tail[0](model.layers[0](images, training=False), training=True))
    close(training_mode(*mcbn.from_keras(model), images), expected)
    report = mcbn.check(*mcbn.from_keras(model), images)
    assert report.not_compared == ("what 'crop' does in training alone",)


def test_lists_that_a_checkpoint_has_turned_into_dicts():
    model = sequential(layers.BatchNormalization(), *(layers.Dense(4) for _ in range(6)))
    net, params = mcbn.from_keras(model)
    restored = flax.serialization.to_state_dict(params)
    close(training_mode(net, restored), model(X, training=True))


def test_a_stateful_layer_is_refused_with_a_remedy_that_works():
    def build(stateful):
        stack = [layers.LSTM(2, stateful=stateful, name="lstm"), layers.BatchNormalization()]
        return keras.Sequential([keras.Input((3, 4), batch_size=5), *stack])

    with pytest.raises(ValueError, match=r"'lstm' is stateful.*stateful=False"):
        mcbn.from_keras(build(True))
    model = build(False)
    model.set_weights(build(True).get_weights())
    assert mcbn.check(*mcbn.from_keras(model), normal(5, 3, 4)).round_trip_error < 1e-4


def test_remedies_name_no_keyword_that_from_keras_lacks():
    def build(always_on=False, trainable=True):
        x = keras.Input((4,))
        dropout = layers.Dropout(0.5)

        class Block(keras.Layer):
            def __init__(self):
                super().__init__()
                self.dropout = dropout

            def call(self, x, training=False):
                return self.dropout(x, training=always_on or training)

        model = keras.Model(x, layers.BatchNormalization(trainable=trainable)(Block()(x)))
        return mcbn.check(*mcbn.from_keras(model), X)

    for fault, remedy in [({"always_on": True}, "own `training`"), ({"trainable": False}, "=True")]:
        with pytest.raises(ValueError, match=remedy) as refusal:
            build(**fault)
        assert "kwargs" not in str(refusal.value)
    assert build().round_trip_error < 1e-5


@pytest.mark.parametrize("route", ["default", "namespace", "key", "closure of the class"])
def test_a_layer_that_the_model_reaches_indirectly(route):
    norm = layers.BatchNormalization(name="bn")

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = norm
            self.by_default = lambda x, layer=norm: layer(x)
            self.parts = types.SimpleNamespace(norm=norm)
            self.gains = {norm: 2.0}

        def call(self, x):
            return {
                "default": lambda: self.by_default(x),
                "namespace": lambda: self.parts.norm(x),
                "key": lambda: self.gains[self.norm] * self.norm(x),
                "closure of the class": lambda: norm(x),
            }[route]()

    model = Model()
    expected = model(X, training=True)
    assert mcbn.check(*mcbn.from_keras(model), X, expected=expected).stochastic == ("bn",)


def test_steps_of_training_that_do_not_average_out_are_reported():
    spectral = layers.SpectralNormalization(layers.Dense(3), name="spectral")
    model = sequential(
        spectral, layers.BatchNormalization(), layers.AlphaDropout(0.3, name="alpha")
    )
    report = mcbn.check(*mcbn.from_keras(model), X)
    assert report.round_trip_error < 1e-5
    assert [part.split("'")[1] for part in report.not_compared] == ["spectral", "alpha"]
