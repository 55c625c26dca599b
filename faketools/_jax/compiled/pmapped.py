"""A pmapped function with its static arguments, however this JAX holds them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
from jax.tree_util import PyTreeDef

from faketools._jax.names import private


class _Static(Protocol):
    """Compares by the type of `val` too, so that 1 and 1.0 are traced apart."""

    val: object


class Pmapped(NamedTuple):
    function: Callable[..., object]
    # Each static argument with its position, in order.
    statics: tuple[tuple[int, _Static], ...]
    # The structure of the other arguments.
    in_tree: PyTreeDef

    def call(self, leaves: Sequence[object]) -> object:
        dynamic, kwargs = jax.tree.unflatten(self.in_tree, leaves)
        args = list(dynamic)
        for position, static in self.statics:
            args.insert(position, static.val)
        return self.function(*args, **kwargs)


def pmapped_from(
    in_tree: PyTreeDef,
    function: Callable[..., object],
    dynamic: Sequence[int] | None = None,
    fixed: Sequence[_Static] = (),
) -> Pmapped:
    """Before JAX 0.12.2, `function` is a wrapper that holds the last two arguments."""
    if isinstance(function, private.WrappedFun):
        if function.transforms:
            _, (dynamic, fixed) = function.transforms[0]
        function = function.f
    taken = dynamic or ()
    positions = [i for i in range(len(taken) + len(fixed)) if i not in taken]
    return Pmapped(function, tuple(zip(positions, fixed, strict=True)), in_tree)
