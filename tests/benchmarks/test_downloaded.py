"""The benchmark and the manual's page on downloaded models, with tiny models in their place."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy import special

from benchmarks.images import downloaded
from tests.helpers import ROOT, benchmark, close
from tests.test_docs import run

PIXELS = np.random.default_rng(0).integers(256, size=(48, 12, 12, 3), dtype=np.uint8)
LABELS = np.arange(48) % 3


@pytest.fixture
def data(tmp_path):
    with zipfile.ZipFile(tmp_path / "photos.zip", "w") as archive:
        for i, pixels in enumerate(PIXELS):
            content = io.BytesIO()
            Image.fromarray(pixels).save(content, "PNG")
            archive.writestr(f"{i}.png", content.getvalue())
        rows = [f'{i}.png,{label},"A, B",' for i, label in enumerate(LABELS)]
        archive.writestr("labels.csv", "\n".join(["file,label,author,source", *rows]))
    return tmp_path


def test_photos_are_standardized_with_the_channels_first(data):
    photos = downloaded.read_photos(data / "photos.zip")
    close(photos.x[:, 2], (PIXELS[..., 2] / 255 - 0.406) / 0.225)
    close(photos.y, LABELS)


def test_the_calibrating_photos_are_not_scored():
    logits = np.random.default_rng(0).normal(size=(2, 48, 3))
    scores = downloaded.score(logits, LABELS, 8, tempered=False)
    probs = special.softmax(logits, -1).mean(0)[8:]
    close(scores.losses, -np.log(probs[np.arange(40), LABELS[8:]]))
    close(scores.hits, 100.0 * (probs.argmax(-1) == LABELS[8:]))


def test_quick_mode_writes_every_committed_table(data):
    printed = benchmark("images.downloaded", "--data", data, "--work", data)
    results = data / "quick" / "downloaded" / "results"
    committed = {path.name for path in ROOT.glob("benchmarks/results/downloaded_*")}
    assert {path.name for path in results.iterdir()} == committed
    assert json.loads((results / "downloaded_run.json").read_text())["photos"] == 48
    assert printed.count("last block, recentered") == 2 and "nan" not in printed


@pytest.mark.filterwarnings("ignore:The fit reached")
def test_the_page_goes_from_a_name_to_probabilities(monkeypatch):
    torch.manual_seed(0)
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "num_labels": 3}
    module = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    module(torch.randn(8, 3, 12, 12))  # Now it has running statistics, and of other data.
    prepare = transformers.ConvNextImageProcessor(size={"shortest_edge": 12})
    stand_ins = {
        transformers.AutoModelForImageClassification: module.eval(),
        transformers.AutoImageProcessor: prepare,
    }
    for loader, loaded in stand_ins.items():
        monkeypatch.setattr(loader, "from_pretrained", lambda name, loaded=loaded: loaded)
    photos = list(map(Image.fromarray, PIXELS))
    given = {"unlabelled": photos, "labelled": photos[:9], "labels": LABELS[:9]}
    with pytest.warns(UserWarning, match="The draws disagree"):
        names = run(ROOT / "docs/guide/downloaded.md", given | {"queries": photos[:2]})
    close(names["prediction"].probs.sum(-1), np.ones(2))
    first_norm = module.resnet.embedder.embedder.normalization
    centre = names["stats"]["resnet/embedder/embedder/normalization"].mean.mean(0)
    close(centre, first_norm.running_mean.numpy())
