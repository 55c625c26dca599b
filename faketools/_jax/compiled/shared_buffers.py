"""Finds the arrays that are views of one device buffer."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np

from faketools._jax.arrays import has_one_buffer
from faketools._jax.names import private


def sharing(arrays: Mapping[int, object]) -> dict[int, int]:
    """Maps each array that shares a buffer with others to one of those."""
    latest: dict[Hashable, tuple[int, jax.Array]] = {}
    twins: dict[int, int] = {}
    for i, array in arrays.items():
        for place, piece in _pieces(array):
            twin, other = latest.get(place, (i, piece))
            if twin != i and _is_one_buffer(piece, other):
                twins[i] = twin
                twins.setdefault(twin, i)
                break
            latest[place] = i, piece
    return twins


def _pieces(array: object) -> Iterator[tuple[Hashable, jax.Array]]:
    """Yields the array and each of its buffers, after a key that a twin has too."""
    array = getattr(array, "_base_array", array)
    if not isinstance(array, jax.Array) or not array.size:
        return
    if has_one_buffer(array):
        array = cast(jax.Array, getattr(array, "buffer"))  # noqa: B009
    yield id(array), array
    if type(array) is private.ArrayImpl:
        # Asking a pending array for its address can deadlock, as it holds the GIL.
        for piece in getattr(array.block_until_ready(), "_arrays"):  # noqa: B009
            yield (piece.device, piece.unsafe_buffer_pointer()), piece


def _is_one_buffer(a: jax.Array, b: jax.Array) -> bool:
    """Takes two arrays at one address.

    A CPU wraps a NumPy array without copying it, so two buffers can have one address
    where an accelerator would have two. Only XLA's check of a call tells them apart.
    jaxlib shows no identity of a buffer but its address, and to donate or delete one
    and look at the other would destroy the caller's state.

    The call below always fails that check, at `b` or at the second `spare`, so nothing
    runs and nothing is deleted; XLA logs the refusal. Both errors have one type and
    code, so only the text says which it was. If a release rewords it, the arrays count
    as one buffer, and the assertion fails rather than passes.
    """
    if a is b or cast(Any, a.device).platform != "cpu":
        return True
    spare = jax.device_put(np.zeros((), np.int8), a.device) + np.int8(1)
    with jax.disable_jit(False), jax.set_mesh(None):
        try:
            _donate_twice(a, b, spare, spare)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            return "argument 3" not in str(error)
    raise AssertionError("XLA ran a call that uses a donated buffer.")


_donate_twice = jax.jit(
    lambda a, b, c, d: (a, c), donate_argnums=(0, 2), keep_unused=True
)
