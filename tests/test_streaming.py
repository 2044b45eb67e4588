import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, draw, problem

NOISE = mcbn.Gaussian(2.0)


def stream(batches, **options):
    return mcbn.predict_batches(*problem().args[:3], batches, NOISE, **options)


@pytest.mark.parametrize("form", [np.asarray, jnp.asarray])
def test_ragged_batches_share_the_programs_of_predict(form, compiles):
    data, edges = problem().data, [0, 13, 26, 55, 60]
    whole = mcbn.predict(*problem().args[:3], data, NOISE, full_cov=True)
    batches = [form(data[a:b]) for a, b in itertools.pairwise(edges)]
    compiles.clear()
    predictions = list(stream(batches, full_cov=True))
    assert len(compiles) <= 2  # For 5 rows, and for up to 32.
    for prediction, (a, b) in zip(predictions, itertools.pairwise(edges), strict=True):
        close(prediction, draw(whole, slice(a, b)))


def test_it_reads_one_ahead_and_survives_a_reused_buffer():
    read = []

    def loader(buffer):
        for i in itertools.count():
            read.append(i)
            buffer[:] = problem().x + i
            yield buffer

    first = next(stream(loader(np.zeros((7, 4), np.float32))))
    assert read == [0, 1]
    close(first, mcbn.predict(*problem().args, NOISE))


def test_a_failing_loader_loses_no_finished_batch():
    def loader():
        yield problem().x
        raise OSError("disk")

    predictions = stream(loader())
    assert next(predictions).mean.shape == (7, 3)
    with pytest.raises(OSError, match="disk"):
        next(predictions)


def test_empty_batches_and_the_progress_bar(capsys):
    x = problem().x
    assert [len(p.mean) for p in stream([x[:0], x, x[:0]], progress=True)] == [0, 7, 0]
    assert "3/3" in capsys.readouterr().err
    assert not list(stream([]))
    with pytest.raises(TypeError, match="likelihood must be"):
        mcbn.predict_batches(*problem().args[:3], [], None)


def outputs_of(batches):
    """A stream of a model whose outputs are its inputs, taken as logits."""
    net = mcbn.from_functions(lambda _, b: {"a": (b.mean(0), b.var(0))}, lambda _, stats, x: x)
    stats = {"a": mcbn.LayerStats(np.zeros((2, 1)), np.ones((2, 1)))}
    return mcbn.predict_batches(net, None, stats, batches, mcbn.Bernoulli())


INSIDE = np.linspace(0.05, 0.95, 40)[:, None]


@pytest.mark.filterwarnings("ignore:The outputs all lie")
def test_single_rows_add_up_to_a_refusal_and_nothing_comes_after_it():
    got = []
    with pytest.raises(ValueError, match="look like probabilities"):
        got.extend(outputs_of(INSIDE[:, None]))
    assert 19 <= len(got) < 40
    close(np.concatenate([p.probs for p in got]), 1 / (1 + np.exp(-INSIDE[: len(got)])))


@pytest.mark.filterwarnings("error")
def test_logits_once_seen_settle_the_stream_and_padding_is_no_evidence():
    assert len(list(outputs_of([INSIDE - 1, INSIDE]))) == 2
    assert len(list(outputs_of([INSIDE * np.nan, INSIDE[[0, -1]]]))) == 2


def test_the_limit_on_covariances_is_for_each_batch_s_own_rows():
    data = problem().data
    predictions = stream([data[:7], data[:14]], full_cov=True, max_result_bytes=7 * 36)
    assert next(predictions).cov.shape == (7, 3, 3)
    with pytest.raises(ValueError, match=r"for 14 rows.*smaller batches"):
        next(predictions)
