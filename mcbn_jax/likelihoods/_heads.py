"""A pytree of likelihoods as one likelihood, for a model with several heads."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey, KeyPath, keystr
from jaxtyping import Array

from mcbn_jax._base import pytrees
from mcbn_jax._base.types import ArrayLike, Outputs, PyTree, Samples, Shape, Shapes
from mcbn_jax._data.frames import Columns
from mcbn_jax._data.targets import Masked
from mcbn_jax.likelihoods._classification import Classification
from mcbn_jax.likelihoods._evidence import Evidence
from mcbn_jax.likelihoods._fields import is_number_list
from mcbn_jax.likelihoods._protocol import (
    Likelihood,
    LikelihoodTree,
    check_likelihood,
    is_custom,
    unsupported,
)
from mcbn_jax.likelihoods._reducers import Mean, call_finish, call_reduce
from mcbn_jax.network import Stats

_Result = TypeVar("_Result")


class Heads(Likelihood[Any]):
    """Gives each likelihood of `tree` its part of the outputs. Results have the tree's structure.

    `as_likelihood` makes one, and users never see it. Lists of heads follow the tree's leaves.
    """

    tree: LikelihoodTree

    def _parts(self, outputs: Outputs) -> list[Outputs]:
        """Each head's part of the outputs, or of anything else that has their structure."""
        parts = _matched(self.tree, outputs)
        if parts is None:
            raise ValueError(
                f"likelihood has the structure {_sketch(self.tree)}, which does not fit that of "
                f"the outputs, {_sketch(outputs)}. Put each likelihood in the place of its "
                "output. To skip an output, put None there, or leave its key out of a dict."
            )
        return parts

    def _each(self, function: Callable[..., _Result], *lists: Sequence[PyTree]) -> list[_Result]:
        """`function(head, *entries)` for each head. A refusal names the head."""
        results = []
        heads = jax.tree.leaves_with_path(self.tree, is_leaf=_is_likelihood)
        for (path, head), *entries in zip(heads, *lists, strict=True):
            with _naming(path):
                results.append(function(head, *entries))
        return results

    def _as_tree(self, results: Sequence[PyTree]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(self.tree, is_leaf=_is_likelihood), results)

    def reduce(self, outputs: Outputs) -> list[PyTree]:
        return self._each(call_reduce, self._parts(outputs))

    def finish(self, reduced: list[PyTree]) -> PyTree:
        return self._as_tree(self._each(call_finish, reduced))

    def _influence(self, samples: Samples, prediction: PyTree) -> PyTree:
        def influence(head: Likelihood, part: Samples, own: PyTree) -> dict[str, Array]:
            return head._influence(part, own)

        return self._as_tree(self._each(influence, self._parts(samples), self._parts(prediction)))

    def _mixture_log_probs(self, samples: Samples, y: ArrayLike, where: ArrayLike | None) -> Masked:
        raise TypeError("A score is of one head. Pass its samples, targets and likelihood.")

    @property
    def _columns(self) -> Columns:
        known = set(self._each(lambda head: head._columns)) - {()}
        if len(known) > 1:
            raise ValueError(
                "The heads of likelihood were fitted on frames with different columns, but share "
                "one input. Fit them on the same columns, in the same order."
            )
        return next(iter(known), ())

    def _for_draws(self, stats: Stats) -> Self:
        return type(self)(self._as_tree(self._each(lambda head: head._for_draws(stats))))

    def _read(self, samples: Samples) -> Samples:
        """The heads' samples in the structure of the tree. Skipped ones are not read."""
        read = self._as_tree(self._each(lambda head, part: head._read(part), self._parts(samples)))
        if len({leaf.shape[:2] for leaf in jax.tree.leaves(read)}) > 1:
            raise ValueError(
                "samples needs the same draws and rows, [T, N, ...], for every head, but has "
                f"shapes {pytrees.shapes(read)}. Summarize such heads one at a time."
            )
        return read

    def _check_models(self, shapes: Shapes, activations: Sequence[str | None]) -> None:
        """`_check_model` of each head, given the activation that each leaf of `shapes` ends in."""
        numbers = jax.tree.unflatten(jax.tree.structure(shapes), range(len(activations)))

        def check(head: Likelihood, part: Shapes, own_numbers: PyTree) -> None:
            head._check_model(part, activations[jax.tree.leaves(own_numbers)[0]])

        self._each(check, self._parts(shapes), self._parts(numbers))

    def _evidence(self, samples: Samples, mask: Array | None = None) -> Evidence | None:
        """With a last axis over the heads, so that one transfer reads it all."""
        found = self._each(lambda head, part: head._evidence(part, mask), self._parts(samples))
        some = next((evidence for evidence in found if evidence is not None), None)
        if some is None:
            return None
        # A head without evidence checks none, so any fills its place.
        filled = [some if evidence is None else evidence for evidence in found]
        return Evidence(*(jnp.stack(field, axis=-1) for field in zip(*filled, strict=True)))

    def _check_evidence(self, seen: Evidence) -> None:
        by_head = [Evidence(*fields) for fields in zip(*seen, strict=True)]
        self._each(lambda head, own: head._check_evidence(own), by_head)

    def _check_prediction(self, prediction: PyTree) -> None:
        self._each(lambda head, own: head._check_prediction(own), self._parts(prediction))


class Averaged(Likelihood[Any]):
    """A head for what a wrapper adds to a model's outputs. It gives their mean over the draws."""

    def reduce(self, outputs: Outputs) -> PyTree:
        return jax.tree.map(Mean, outputs)

    def finish(self, reduced: PyTree) -> PyTree:
        return reduced


def as_likelihood(likelihood: Likelihood[Any] | LikelihoodTree) -> Likelihood[Any]:
    """A likelihood as it is, and a pytree of them as `Heads`."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    leaves = jax.tree.leaves_with_path(likelihood, is_leaf=_is_likelihood)
    if likelihood is None or [path for path, _ in leaves] == [()]:
        check_likelihood(likelihood)
    if not leaves:
        raise ValueError(
            f"likelihood is {likelihood!r}, which skips every head. Pass at least one."
        )
    for path, leaf in leaves:
        with _naming(path):
            check_likelihood(leaf)
    return Heads(likelihood)


def cov_rows(likelihood: Likelihood[Any], outputs: Outputs, leading_axes: int) -> list[Shape]:
    """The shape of one row for each head that `full_cov` applies to. It refuses if none does."""
    if isinstance(likelihood, Heads):
        parts = list(itertools.compress(likelihood._parts(outputs), likelihood._each(_has_cov)))
        if not parts:
            raise ValueError("full_cov is for regression, and no head is one. Leave it out.")
    elif _has_cov(likelihood):
        parts = [outputs]
    else:
        raise ValueError("full_cov is for regression. Leave it out for a classifier.")
    return [jax.tree.leaves(part)[0].shape[leading_axes:] for part in parts]


def _is_likelihood(node: object) -> bool:
    return isinstance(node, Likelihood)


def _has_cov(head: Likelihood) -> bool:
    """Whether it is a regression. A user's class is refused, since nothing tells."""
    if is_custom(type(head)):
        raise unsupported(head, "full_cov", "Leave it out, and reduce the products that you need.")
    return not isinstance(head, Classification | Averaged)


@contextmanager
def _naming(path: KeyPath) -> Iterator[None]:
    """Puts the head's name before a refusal, which keeps its type."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"For the head likelihood{keystr(path)}: {error}",)
        raise


def _matched(tree: PyTree, outputs: Outputs) -> list[Outputs] | None:
    """The outputs under each likelihood, or None if `tree` does not fit them.

    Tuples and lists match by position, and the rest by name.
    """
    if tree is None:
        return []
    if isinstance(tree, Likelihood):
        return None if outputs is None else [outputs]
    if isinstance(tree, tuple | list) and not hasattr(tree, "_fields"):
        if not isinstance(outputs, tuple | list) or len(tree) != len(outputs):
            return None
        pairs = list(zip(tree, outputs, strict=True))
    else:
        children = _children(tree)
        parts = outputs if isinstance(outputs, Mapping) else _children(outputs)
        if any(name not in parts for name in children):
            return None
        pairs = [(child, parts[name]) for name, child in children.items()]
    matched: list[Outputs] = []
    for child, part in pairs:
        found = _matched(child, part)
        if found is None:
            return None
        matched += found
    return matched


def _children(node: PyTree) -> dict[object, PyTree]:
    """A node's children by their key or attribute, in the order of its leaves. A leaf has none."""
    children: dict[object, PyTree] = {}
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
        match path:
            case (DictKey(key=name) | GetAttrKey(name=name),) | (name,):
                children[name] = child
    return children


class _Word(str):
    """Text that a container prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _sketch(tree: PyTree) -> str:
    """The containers of a tree, with a word for each likelihood and array."""

    def is_leaf(node: PyTree) -> bool:
        return _is_likelihood(node) or is_number_list(node)

    def word(leaf: PyTree) -> _Word:
        return _Word(type(leaf).__name__ if _is_likelihood(leaf) else "array")

    return repr(jax.tree.map(word, tree, is_leaf=is_leaf))
