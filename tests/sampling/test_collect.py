import itertools

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest

import mcbn_jax as mcbn
from tests.helpers import close, draw, normal, numpy_mlp, problem, randomized, same
from tests.sampling.rows import ROWS, numbered


def test_collect_skips_a_shorter_last_batch():
    net, params, _, _, data = problem()
    stats = mcbn.collect_stats(net, params, (data[i : i + 25] for i in range(0, 60, 25)))
    assert len(stats["norm_0"].mean) == 2
    close(draw(stats, 1), numpy_mlp(params, data[25:50])[1])
    close(jax.jit(mcbn.collect_stats)(net, params, data[:50].reshape(2, 25, 4)), stats)


def test_collect_takes_no_more_than_asked_from_a_loader_that_reuses_its_buffer():
    def loader(buffer):
        for i in itertools.count():
            buffer[:] = i
            yield buffer

    batches = loader(np.zeros((2, 1), np.float32))
    stats = mcbn.collect_stats(ROWS, None, batches, num_samples=3)
    same(stats["rows"].mean[:, 0], [0, 1, 2])
    assert next(batches)[0] == 3


@pytest.mark.parametrize(
    ("sizes", "options", "match"),
    [
        ([4, 3, 4], {}, "Batch 1 of batches.*first had 4"),
        ([4, 5], {}, "Batch 1 of batches"),
        ([4, 3, 3], {}, "Batch 1 of batches"),
        ([], {}, "batches is empty"),
        ([1, 1], {}, "at least 2"),
        ([4, 4, 3], {"num_samples": 3}, "only 2 full batches"),
    ],
)
def test_collect_refuses(sizes, options, match):
    with pytest.raises(ValueError, match=match):
        mcbn.collect_stats(ROWS, None, map(numbered, sizes), **options)


def test_collect_names_a_bad_row():
    with pytest.raises(ValueError, match="Row 1 of batch 1"):
        mcbn.collect_stats(ROWS, None, [[[0.0], [1.0]], [[0.0], [np.nan]]])


@pytest.mark.usefixtures("rank_promotion")
@pytest.mark.parametrize("form", [np.asarray, list, iter, np.ndarray.tolist])
@pytest.mark.parametrize(
    ("model", "row"),
    [
        (mcbn.models.MLP(), (2,)),
        (mcbn.models.MLP(), (3,)),
        (nn.Sequential([nn.Conv(2, (3, 3)), nn.BatchNorm(False)]), (5, 5, 1)),
    ],
    ids=["two features", "three features", "images"],
)
def test_rows_are_not_taken_for_batches(model, row, form):
    x = normal(8, *row)
    net, params = mcbn.from_linen(model), randomized(model, x)
    with pytest.raises(ValueError, match="Cut the rows into batches"):
        mcbn.collect_stats(net, params, form(x))
    stats = mcbn.collect_stats(net, params, form(x.reshape(2, 4, *row)))
    close(draw(stats, 1), net.batch_stats(params, x[4:]))


@pytest.mark.parametrize("batches", [pd.DataFrame(numbered(4)), {"x": numbered(4)}, np.ones(4)])
def test_what_yields_keys_or_numbers_is_refused(batches):
    with pytest.raises(TypeError, match="must yield batches of rows"):
        mcbn.collect_stats(ROWS, None, batches)


def test_scalar_rows_an_auxiliary_output_and_other_inputs_to_apply_are_no_mistake():
    def batch_stats(_, batch):
        return {"a": (jax.tree.leaves(batch)[0].mean(keepdims=True),) * 2}

    batches = normal(3, 4)
    with_scalar = mcbn.from_functions(batch_stats, lambda _, stats, x: (x.sum(), 2 * x))
    close(mcbn.collect_stats(with_scalar, None, batches)["a"].mean[:, 0], batches.mean(1))
    masked = [{"a": batch, "mask": batch > 0} for batch in batches]
    close(mcbn.collect_stats(with_scalar, None, masked)["a"].mean[:, 0], batches.mean(1))
