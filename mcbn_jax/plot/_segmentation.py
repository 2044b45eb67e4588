"""An image beside its predicted labels and their uncertainty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mcbn_jax._base.types import ArrayLike
from mcbn_jax._checks.inputs import as_array
from mcbn_jax.metrics._elements import check_kind
from mcbn_jax.plot._axes import new_axes
from mcbn_jax.predictions import ClassificationPrediction

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEASURES = ("entropy", "expected_entropy", "mutual_information")


def segmentation(
    images: ArrayLike,
    prediction: ClassificationPrediction,
    *,
    row: int = 0,
    uncertainty: str = "mutual_information",
    palette: ArrayLike | None = None,
    ax: "Sequence[Axes] | np.ndarray | None" = None,
) -> "Sequence[Axes] | np.ndarray":
    """Three panels for one row: the image, the predicted labels and an uncertainty map.

    Args:
        images: The inputs, [N, H, W] or [N, H, W, 1 or 3]. Floats are stretched to full contrast.
        prediction: The dense prediction for them.
        row: Which image to show.
        uncertainty: `"mutual_information"`, `"entropy"` or `"expected_entropy"`.
        palette: An RGB colour for each class, as bytes or as floats up to 1.
        ax: Three axes to draw on.
    """
    check_kind(prediction, ClassificationPrediction)
    if uncertainty not in _MEASURES:
        raise ValueError(f"uncertainty must be one of {_MEASURES}, but got {uncertainty!r}.")
    images = as_array(images, "images")
    labels = np.squeeze(prediction.labels[row])
    if labels.ndim != 2 or len(images) != len(prediction.log_probs):
        raise ValueError(
            "prediction must have labels of shape [N, H, W] for the N images, but has "
            f"{prediction.labels.shape} for images of shape {images.shape}."
        )
    ax = new_axes(3, (10, 2.8)) if ax is None else ax
    if np.array(ax, object).size != 3:
        raise ValueError("ax must be three axes, such as plt.subplots(1, 3)[1].")
    image = np.asarray(images[row])
    if image.dtype != np.uint8:
        image = image.astype(float)  # The difference of two small integers may wrap around.
        image = (image - image.min()) / (np.ptp(image) or 1)
    ax[0].imshow(image, cmap="gray")
    if palette is None:
        top = max(20, prediction._by_class.shape[-1]) - 0.5
        ax[1].imshow(labels, cmap="tab20", vmin=-0.5, vmax=top, interpolation="nearest")
    else:
        ax[1].imshow(np.asarray(palette)[labels], interpolation="nearest")
    values = np.squeeze(getattr(prediction, uncertainty)[row])
    ax[2].figure.colorbar(ax[2].imshow(values, cmap="magma", vmin=0), ax=ax[2], shrink=0.8)
    titles = ("image", "prediction", f"{uncertainty.replace('_', ' ')} (nats)")
    for panel, title in zip(ax, titles, strict=True):
        panel.set(title=title, xticks=[], yticks=[])
    return ax
