"""An ordinary training loop for image models, with a checkpoint after every epoch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from tqdm.auto import trange

from benchmarks.common import write_whole


@dataclass(frozen=True)
class Recipe:
    """Nesterov SGD with a warm-up and cosine decay, on randomly mirrored images."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float = 1e-4
    seed: int = 0


def scale(images: np.ndarray) -> np.ndarray:
    """Bytes to floats of about unit size."""
    return (images.astype(np.float32) - 120) / 64


def _optimizer(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, steps // 40, steps)
    return optax.chain(
        optax.add_decayed_weights(
            recipe.weight_decay, lambda weights: jax.tree.map(lambda w: w.ndim > 1, weights)
        ),
        optax.sgd(schedule, momentum=0.9, nesterov=True),
    )


def train(
    model: nn.Module, x: np.ndarray, y: np.ndarray, recipe: Recipe, checkpoint: Path
) -> tuple[Any, np.ndarray]:
    """Returns the variables and each epoch's (loss, accuracy). Labels past the last are void."""
    steps = len(x) // recipe.batch_size
    optimizer = _optimizer(recipe, steps * recipe.epochs)

    def loss(weights: Any, running: Any, x: Any, y: Any) -> Any:
        variables = {"params": weights, "batch_stats": running}
        logits: Any
        logits, updated = model.apply(variables, x, train=True, mutable="batch_stats")
        known = y < logits.shape[-1]
        nll = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(known, y, 0))
        scores = jnp.stack([nll.mean(where=known), jnp.mean(logits.argmax(-1) == y, where=known)])
        return scores[0], (updated["batch_stats"], scores)

    @jax.jit
    def step(variables: Any, moments: Any, x: Any, y: Any) -> Any:
        weights = variables["params"]
        grads, (running, scores) = jax.grad(loss, has_aux=True)(
            weights, variables["batch_stats"], x, y
        )
        updates, moments = optimizer.update(grads, moments, weights)
        weights = optax.apply_updates(weights, updates)
        return {"params": weights, "batch_stats": running}, moments, scores

    variables = model.init(jax.random.key(recipe.seed), x[:2])
    state: Any = (variables, optimizer.init(variables["params"]), np.zeros((0, 2)))
    if checkpoint.exists():
        state = serialization.from_bytes(state, checkpoint.read_bytes())
    variables, moments, history = state
    for epoch in trange(len(history), recipe.epochs, desc=checkpoint.stem):
        rng = np.random.default_rng([recipe.seed, epoch])
        scores = []
        for rows in rng.permutation(len(x))[: steps * recipe.batch_size].reshape(steps, -1):
            images, labels = x[rows], y[rows].astype(np.int32)
            mirror = rng.random(len(rows)) < 0.5
            images[mirror] = images[mirror, :, ::-1]
            if labels.ndim > 1:
                labels[mirror] = labels[mirror, :, ::-1]
            variables, moments, score = step(variables, moments, images, labels)
            scores.append(np.asarray(score))
        history = np.vstack([history, np.mean(scores, axis=0)])
        write_whole(checkpoint, serialization.to_bytes((variables, moments, history)))
    return jax.device_put(variables), history
