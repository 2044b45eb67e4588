"""The shift benchmark's peers and scores, against independent forms of them."""

import io
import zipfile

import flax.linen as nn
import jax
import numpy as np
import pytest
from PIL import Image
from scipy import special, stats
from scipy.spatial import distance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score

import mcbn_jax as mcbn
from benchmarks.common import version
from benchmarks.shift import cifar, detection, drift_tests, rows, watching
from benchmarks.shift.tent import tent
from tests.helpers import KEY, ROOT, benchmark, close, normal

needs_frouros = pytest.mark.skipif(not version("frouros"), reason="Frouros is not installed")


def mmd(x, y, width=1.0):
    def kernel(squared):
        return np.exp(-squared / (2 * width**2)).mean()

    within = kernel(distance.pdist(x, "sqeuclidean")) + kernel(distance.pdist(y, "sqeuclidean"))
    return within - 2 * kernel(distance.cdist(x, y, "sqeuclidean"))


def test_auroc_counts_ties_half():
    usual, odd = np.array([0, 1, 1, 2, 5]), np.array([1, 2, 3])
    close(rows.auroc(usual, odd), roc_auc_score([0] * 5 + [1] * 3, [*usual, *odd]))


def test_mahalanobis_is_to_the_nearest_class():
    y = np.arange(60) % 3
    x = np.random.default_rng(0).normal(size=(60, 2)) + 2 * y[:, None]
    fitted = LinearDiscriminantAnalysis(store_covariance=True).fit(x, y)
    distances = distance.cdist(
        x, fitted.means_, "mahalanobis", VI=np.linalg.inv(fitted.covariance_)
    )
    close(rows.Mahalanobis.fit(x, y).squared_distance(x), distances.min(1) ** 2)


def test_the_mmd_of_subsets_is_that_of_its_definition():
    x = np.random.default_rng(0).normal(size=(12, 3))
    gram = distance.squareform(np.exp(-distance.pdist(x, "sqeuclidean") / 2))
    subsets = np.array([[0, 5, 7], [11, 2, 3]])
    expected = [mmd(x[subset], np.delete(x, subset, 0)) for subset in subsets]
    close(drift_tests.mmd_of_subsets(gram, gram.sum(1), subsets), expected)


@needs_frouros
def test_the_peers_p_values():
    rng = np.random.default_rng(0)
    reference, batches = rng.normal(size=(30, 2)), rng.normal(0.5, size=(3, 5, 2))
    smallest = [stats.ks_2samp(reference, batch).pvalue.min() for batch in batches]
    close(drift_tests.kolmogorov_smirnov(reference, batches), np.minimum(1, 2 * np.array(smallest)))

    test = drift_tests.MMDTest(reference, size=5, permutations=49, seed=0)
    width = np.median(distance.pdist(reference))
    for batch, p_value in zip(batches, test(batches), strict=True):
        pooled = np.concatenate([reference, batch])
        permuted = [mmd(pooled[s], np.delete(pooled, s, 0), width) for s in test.subsets]
        close(p_value, (1 + np.sum(permuted >= mmd(reference, batch, width))) / 50)


def test_a_mixed_batch_holds_the_classes_asked_for():
    y = np.arange(200) % 10
    batch = detection.mixed_batch(np.random.default_rng(0), y, 16, num_favoured=1, share=1.0)
    assert len(set(batch)) == 16 and len(set(y[batch])) == 1


def test_calls_of_one_size_cover_every_row_once():
    close(cifar.in_calls(lambda x: x.reshape(3) * 2, np.arange(7), 3), np.arange(7) * 2)


def test_looking_up_each_images_statistics_gives_the_real_monitors_p_values():
    model, x = mcbn.models.ResNet(), normal(216, 8, 8, 3)
    net, params = mcbn.from_linen(model), model.init(KEY, x[:2])

    def p_values(net, params, rows):
        monitor = mcbn.shift.fit(KEY, net, params, rows[:200], batch_size=4, num_samples=100)
        return [mcbn.shift.detect(net, params, monitor, b).p_value for b in np.split(rows[200:], 4)]

    table = watching.own_statistics(net, params, x, len(x))
    looked_up = p_values(watching.LOOKUP, table, np.arange(len(x)))
    close(np.array(looked_up), p_values(net, params, x), 0.011)


def test_tent_lowers_the_entropy_by_the_normalization_alone():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            return nn.Dense(3, name="head")(nn.BatchNorm(not train, name="norm")(x))

    def entropy(params):
        logits, _ = Model().apply(params, x, train=True, mutable="batch_stats")
        return special.entr(special.softmax(logits, -1)).sum()

    x = normal(8, 4)
    before = Model().init(jax.random.key(0), x)
    after = tent(Model(), before, x, num_steps=1)
    assert entropy(after) < entropy(before)
    close(after["params"]["head"]["kernel"], before["params"]["head"]["kernel"])
    for name, weight in before["params"]["norm"].items():  # Adam's first step has the full size.
        np.testing.assert_allclose(abs(after["params"]["norm"][name] - weight), 1e-3, rtol=0.01)


@pytest.mark.torch
def test_the_downloaded_part_writes_its_committed_table(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(36, 12, 12, 3), dtype=np.uint8)
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for i, image in enumerate(images):
            content = io.BytesIO()
            Image.fromarray(image).save(content, "PNG")
            archive.writestr(f"{i}.png", content.getvalue())
        labels = [f"{i}.png,{i % 3}" for i in range(len(images))]
        archive.writestr("labels.csv", "\n".join(["file,label", *labels]))
    folders = ["--data", tmp_path, "--work", tmp_path]
    printed = benchmark("shift", "--parts", "downloaded", *folders)
    written = {path.name for path in tmp_path.glob("quick/shift_downloaded/results/*")}
    assert written == {path.name for path in ROOT.glob("benchmarks/results/shift_downloaded_*")}
    assert "nan" not in printed
