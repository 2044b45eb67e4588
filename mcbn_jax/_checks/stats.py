"""Reading statistics: those of one batch, and sets of draws."""

from collections.abc import Mapping

from mcbn_jax._base.pytrees import length
from mcbn_jax._base.types import PyTree, Shape
from mcbn_jax._checks.errors import ModelError, no_batch_norm
from mcbn_jax.network import LayerStats, Stats


def as_stats(stats: PyTree, name: str = "stats") -> Stats:
    """`Stats`, also from the nested dicts that a checkpoint gives back without a template."""
    if isinstance(stats, Mapping) and not stats:
        raise no_batch_norm()
    check_keys(stats, name)
    try:
        layers = {
            path: LayerStats(**layer) if isinstance(layer, Mapping) else LayerStats(*layer)
            for path, layer in stats.items()
        }
        if all(layer.mean.shape == layer.var.shape for layer in layers.values()):
            return layers
    except (AttributeError, TypeError):
        pass
    raise ModelError(
        f"{name} must be a dict from layer paths to LayerStats(mean, var) of one shape, as "
        f"`sample_stats` returns, but got a {type(stats).__name__} that is not. Check the order "
        "of the arguments: net, params, stats."
    )


def check_keys(stats: PyTree, name: str = "stats") -> None:
    """Refuses keys that JAX cannot sort, as it must to pass a dict to a compiled function."""
    if isinstance(stats, dict) and len({isinstance(key, str) for key in stats}) > 1:
        raise ModelError(
            f"{name} has the keys {list(stats)}, of which only some are strings. Name every layer "
            "by a string, as in str(key)."
        )


def as_draws(stats: PyTree) -> tuple[Stats, int]:
    """A set of draws, and their number."""
    stats = as_stats(stats)
    lengths = {layer.mean.shape[:1] for layer in stats.values()}
    if len(lengths) > 1 or () in lengths:
        raise ValueError(
            "stats needs the same leading axis of draws in every layer, but has shapes "
            f"{ {path: layer.mean.shape for path, layer in stats.items()} }. Make it with "
            "`sample_stats`, and slice it with jax.tree.map."
        )
    if lengths == {(0,)}:
        raise ValueError("stats holds no draws. Draw it again with num_samples of at least 1.")
    return stats, length(stats)


def check_layers(given: dict[str, Shape], wanted: dict[str, Shape]) -> None:
    """Compares each layer's shape in one draw with what the network needs."""
    if given != wanted:
        key = min(key for key in given | wanted if given.get(key) != wanted.get(key))
        raise ModelError(
            f"stats come from another architecture or another `layers=`: for one draw of layer "
            f"{key!r} they hold {given.get(key, 'nothing')}, and this network needs "
            f"{wanted.get(key, 'nothing')}. Draw them with `sample_stats` from this network."
        )
