"""Makes loops and branches pass arrays when jit is off, as they do when it is on.

JAX hands Python numbers through as they are. Then `i.astype(...)` raises on a loop's
index, and `~(i == 0)` is -1 or -2 where it should be a boolean.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax

from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names

_Function = Callable[..., object]


@contextlib.contextmanager
def numbers_made_arrays() -> Iterator[None]:
    with (
        wrapped(Names.cond, functools.partial(_branch, 3)),
        wrapped(Names.switch, functools.partial(_branch, 2)),
        wrapped(Names.scan, _scan),
        wrapped(Names.scan_of_fori_loop, _scan),  # As `fori_loop` finds it.
    ):
        yield


def _as_arrays(tree: object) -> object:
    def convert(leaf: object) -> object:
        is_number = type(leaf) in (bool, int, float, complex)
        return jax.numpy.asarray(leaf) if is_number else leaf

    return jax.tree.map(convert, tree)


def _branch(
    first_operand: int, original: _Function, *args: object, **kwargs: object
) -> object:
    if not jax.config.jax_disable_jit:
        return original(*args, **kwargs)
    operands = map(_as_arrays, args[first_operand:])
    return _as_arrays(original(*args[:first_operand], *operands, **kwargs))


def _scan(
    original: _Function, /, f: _Function, init: object, *args: object, **kwargs: object
) -> object:
    if not jax.config.jax_disable_jit:
        return original(f, init, *args, **kwargs)

    def turn(carry: object, row: object) -> object:
        return _as_arrays(f(carry, row))

    return original(turn, _as_arrays(init), *args, **kwargs)
