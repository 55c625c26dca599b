"""Checks that every weight gets a gradient, and says why one does not."""

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey, KeyPath, SequenceKey

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.common.tree_prefix import expected_per_leaf
from faketools._asserts.compare import device_copies
from faketools._asserts.compare.rules import widened
from faketools._asserts.placement.host_exchange import gathered
from faketools._asserts.placement.readable import DELETED
from faketools._jax.tracing import is_staging
from faketools._jax.unknowns import Aspect
from faketools._training.dependence import Dependence
from faketools._util.text import brief, describe, listing, table

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_FIND_THE_NAN = (
    "To find the operation that makes a NaN, call value_and_grad under "
    "chexify(..., async_check=False, errors=ChexifyChecks.nan)."
)


@assertion
def assert_gradients_flow(
    loss: Callable[..., object],
    params: object,
    /,
    *args: object,
    frozen: object = None,
    **options: Unpack[Options],
) -> None:
    """Checks that `loss(params, *args)` gives each weight a finite, nonzero gradient.

    For a gradient of zeros it says why: the loss never reads the leaf, an operation at
    some line cuts it off, or it is zero on this input.

    Args:
        loss: Returns a scalar, or a tuple that starts with one.
        params: A tree or a model, sharded or not. Its floats are the weights, but not
            an NNX variable that is no `nnx.Param`, nor a Python number in a model.
        *args: The other arguments. Neither they nor `params` are changed.
        frozen: The weights that must get no gradient: a part of their paths, such as
            "encoder", or several; a function of the path; or a prefix of `params`
            with True over them.
        **options: The options that every assertion takes.

    Raises:
        AssertionError: If the loss or a gradient is not finite, a gradient is all
            zeros, or a frozen weight gets one, now or once the others have moved.
        MisuseError: If there are no weights, or a name in `frozen` matches none.

    Example:
        >>> params = {"w": jnp.ones(3), "scale": jnp.ones(())}
        >>> def loss(params, x):
        ...     return params["w"] @ x * jnp.round(params["scale"])
        >>> faketools.assert_gradients_flow(loss, params, np.ones(3), frozen="scale")
        >>> faketools.assert_gradients_flow(loss, params, np.ones(3))
        Traceback (most recent call last):
        AssertionError: ... ['scale']  f32[]  all zeros: round at ... cuts it off
    """
    if not callable(loss):
        raise Misuse(f"loss must be a function, got {brief(loss)}.")
    flat = jax.tree.leaves((params, args))
    if is_staging() or any(isinstance(x, jax.core.Tracer) for x in flat):
        raise Misuse("it needs known values. Call it outside jit, grad and vmap.")
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in flat):
        raise Misuse(f"an argument {DELETED}.")
    leaves.refuse_unknown((params, args), Aspect.VALUES)
    owners, paths = _owners(params), leaves.paths(params)
    if not owners:
        raise Misuse("params holds no weights, so nothing would be checked.")
    is_frozen = _frozen(params, paths, list(owners), frozen)
    frozen_weights = {owners[i] for i in owners if is_frozen[i]}

    subject = _Loss(loss, (params, args), owners, frozen_weights)
    value, gradients = subject.at(subject.weights, subject.others)
    leaves.refuse_unknown((value, gradients), Aspect.VALUES, Aspect.COPIES)
    rows, advice = [], list[str]()
    for n, (i, gradient) in enumerate(zip(subject.positions, gradients, strict=True)):
        values, problem = _values(gradient), ""
        if i in frozen_weights:
            if values.any():
                problem = (
                    f"is frozen, but gets a gradient of up to {abs(values).max():.3g}"
                )
            elif subject.wakes_in_training(n):
                problem = "is frozen, but gets a gradient once other weights change"
        elif not (finite := np.isfinite(values)).all():
            problem = f"not finite: it holds {values[~finite][0]}"
            advice = [_FIND_THE_NAN] if np.isnan(values).any() else advice
        elif not values.any():
            problem = f"all zeros: {subject.why_zero(n)}"
        if problem:
            rows.append((paths[i], describe(gradient), problem))
    if rows:
        summary = f"{len(rows)} of {len(gradients)} weights have a bad gradient"
        raise Failure(summary, *table(rows, len(rows)), *advice)
    if bad := [x for x in _values(value) if not np.isfinite(x)]:
        summary = f"the gradients are finite, but the loss is {bad[0]}"
        raise Failure(summary, *[_FIND_THE_NAN] * bool(np.isnan(bad[0])))


def _owners(params: object) -> dict[int, int]:
    """Maps the position of each weight among the leaves to that of its first use.

    They differ for an `nnx.Param` that two layers share.
    """
    nnx = sys.modules.get("flax.nnx")

    def is_variable(node: object) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    owners, first, position = {}, dict[tuple[int, int], int](), 0
    for path, node in jax.tree.leaves_with_path(params, is_variable):
        for i, leaf in enumerate(jax.tree.leaves(node)):
            if nnx is not None and is_variable(node):
                if isinstance(node, nnx.Param) and _is_weight(leaf, ()):
                    owners[position] = first.setdefault((id(node), i), position)
            elif _is_weight(leaf, path):
                owners[position] = position
            position += 1
    return owners


def _is_weight(leaf: object, path: KeyPath[object]) -> bool:
    if type(leaf) is float:  # As an attribute it is a setting, such as a dropout rate.
        return all(isinstance(key, DictKey | SequenceKey) for key in path[-1:])
    return (
        _is_array(leaf) and _is_float(leaf) and 0 not in (leaves.shape_of(leaf) or ())
    )


def _is_array(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):  # A batch may hold names or dates.
        return leaf.dtype.kind not in "OSUTMm"
    return isinstance(leaf, jax.Array | jax.Ref)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _frozen(
    params: object, paths: list[str], weights: list[int], frozen: object
) -> list[bool]:
    """Returns whether each leaf of `params` is frozen."""
    names = [frozen] if isinstance(frozen, str) else () if frozen is None else frozen
    if isinstance(names, list | tuple | set | frozenset) and all(
        isinstance(x, str) for x in names
    ):
        for name in names:
            if not any(_is_part(name, paths[i]) for i in weights):
                raise Misuse(
                    f"frozen names {name!r}, which is in no weight's path. They are "
                    f"{listing([paths[i] for i in weights])}."
                )
        return [any(_is_part(name, path) for name in names) for path in paths]
    if callable(frozen) and jax.tree.leaves(frozen) == [frozen]:
        if isinstance(frozen, type):
            raise Misuse(f"frozen takes a function of a path, not {brief(frozen)}.")
        return [bool(frozen(path)) for path in paths]

    def is_flag(node: object) -> bool:
        return isinstance(node, bool | np.bool_)

    try:
        return expected_per_leaf(params, frozen, is_flag, "True or False")
    except Failure as error:
        raise Misuse(str(error).replace("expected", "frozen")) from None


def _is_part(name: str, path: str) -> bool:
    """Compares whole keys, so "layer1" is no part of "layer10", however it is spelt."""
    part, whole = ("/".join(["", *re.findall(r"[\w-]+", x), ""]) for x in (name, path))
    return part != "/" and part in whole


def _values(array: jax.Array) -> np.ndarray:
    """Returns the elements of every device's copy."""
    parts = device_copies.read(gathered(array)).values()
    return np.concatenate([widened(c.value) for part in parts for c in part], axis=None)


def _is_nonzero(samples: list[list[jax.Array]], weight: int) -> bool:
    return any(np.nan_to_num(_values(each[weight])).any() for each in samples)


class _Loss:
    """The loss as a function of two lists of arrays: the weights, and all others."""

    def __init__(
        self,
        loss: Callable[..., object],
        arguments: tuple[object, Sequence[object]],
        owners: dict[int, int],
        frozen: set[int],
    ) -> None:
        self._loss, self._owners, self._frozen = loss, owners, frozen
        self._structure: Any
        flat, self._structure = jax.tree.flatten(arguments)
        self._refs = {i for i, x in enumerate(flat) if isinstance(x, jax.Ref)}
        self._flat = [x[...] if i in self._refs else x for i, x in enumerate(flat)]
        self.positions = sorted(set(owners.values()))
        self._rest = [
            i for i, x in enumerate(self._flat) if _is_array(x) and i not in owners
        ]
        self.weights = [self._flat[i] for i in self.positions]
        self.others = [self._flat[i] for i in self._rest]
        # An argument that no gradient depends on may be all that names the mesh.
        self._compiled = jax.jit(jax.value_and_grad(self._scalar), keep_unused=True)

    def _scalar(self, weights: Sequence[object], others: Sequence[object]) -> jax.Array:
        # The trees are built anew, so that a model may update its state in here.
        given = dict(zip(self.positions + self._rest, [*weights, *others], strict=True))
        flat = (given.get(self._owners.get(i, i), x) for i, x in enumerate(self._flat))
        params, args = self._structure.unflatten(
            jax.new_ref(x) if i in self._refs else x for i, x in enumerate(flat)
        )
        result = self._loss(params, *args)
        value = result[0] if isinstance(result, tuple) and result else result
        if leaves.shape_of(value) != () or not jnp.issubdtype(
            leaves.dtype_of(value), jnp.floating
        ):
            raise Misuse(f"loss must return one float, got {describe(value)}.")
        return jnp.asarray(value)

    def at(
        self, weights: Sequence[object], others: Sequence[object]
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Returns the loss and its gradients."""
        try:
            value, gradients = self._compiled(weights, others)
        except _NEEDS_VALUES:  # The loss branches on its data.
            value, gradients = jax.value_and_grad(self._scalar)(weights, others)
        return value, list(gradients)

    def wakes_in_training(self, weight: int) -> bool:
        """A weight behind a layer that starts as zeros has no gradient at first."""
        return _is_nonzero(self._after_training, weight)

    def why_zero(self, weight: int) -> str:
        if self._dependence and not self._dependence.is_read(weight):
            return "the loss never reads it"
        if self._dependence and (cuts := self._dependence.cuts(weight)):
            return f"{listing(cuts, 2)} {'cut' if cuts[1:] else 'cuts'} it off"
        if _is_nonzero(self._elsewhere, weight):
            return "on this input only; other weights and data give it a gradient"
        if self._dependence is None:
            return "the loss cannot be traced, so the cause is not known"
        return (
            "no operation cuts it off, but a factor of 0, a mask, a branch, saturation "
            "or underflow may"
        )

    @functools.cached_property
    def _dependence(self) -> Dependence | None:
        try:
            return Dependence(jax.make_jaxpr(self._scalar)(self.weights, self.others))
        except _NEEDS_VALUES:
            return None

    @functools.cached_property
    def _elsewhere(self) -> list[list[jax.Array]]:
        return self._at_random({*self.positions, *self._rest})

    @functools.cached_property
    def _after_training(self) -> list[list[jax.Array]]:
        # The data stays, since it may hold the mask that freezes a weight.
        return self._at_random({*self.positions} - self._frozen)

    def _at_random(self, chosen: set[int]) -> list[list[jax.Array]]:
        """Returns the gradients for random floats in place of the chosen leaves.

        At one point they are all positive, which wakes any `relu`.
        """
        random = np.random.default_rng(0)

        def redrawn(i: int, change: Callable[[np.ndarray], np.ndarray]) -> object:
            x: Any = self._flat[i]
            if i not in chosen or (type(x) is not float and not _is_float(x)):
                return x
            value = change(random.normal(0, 0.5, np.shape(x)))
            if isinstance(x, jax.Array) and x.committed:
                return jax.device_put(np.asarray(value, x.dtype), x.sharding)
            return np.asarray(value, jnp.result_type(x))

        points = (
            [[redrawn(i, change) for i in xs] for xs in (self.positions, self._rest)]
            for change in (np.positive, np.abs)
        )
        return [self.at(*point)[1] for point in points]
