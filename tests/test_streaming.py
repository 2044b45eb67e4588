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
def test_ragged_batches_compile_once(form, compiles):
    data, edges = problem().data, [0, 13, 26, 55, 60]
    whole = mcbn.predict(*problem().args[:3], data, NOISE, full_cov=True)
    batches = [form(data[a:b]) for a, b in itertools.pairwise(edges)]
    compiles.clear()
    predictions = list(stream(batches, full_cov=True))
    assert len(compiles) <= 1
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
