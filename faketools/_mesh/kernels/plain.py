"""Runs a kernel in Pallas's plain interpreter, and mends what that would hide.

It slices with `lax.dynamic_slice`, which moves an index that is out of bounds to the
nearest valid one, and it keeps outputs in ordinary arrays. So a kernel that misuses
memory would give plausible values. Here such a read gives NaN, and such a write raises.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.typing import DTypeLike

from faketools._jax import jaxprs, meshes
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import Wrapper, around, item_changed, wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import LoweringRuleContext
from faketools._mesh.kernels import masked
from faketools._mesh.kernels.faults import garbage, raise_unless
from faketools._mesh.kernels.kernel import Kernel
from faketools._mesh.kernels.positions import body_that_asks_first

# What `ref.reshape` and `ref.bitcast` make, and what each changes.
_VIEWS = {"ReshapeTransform": "shape", "BitcastTransform": "dtype"}


def lower(
    kernel: Kernel, platform: str, context: LoweringRuleContext, *operands: object
) -> object:
    grid: list[int | jax.Array] = []
    inputs: list[jax.Array] = []

    def run(*args: jax.Array) -> Sequence[jax.Array]:
        count = kernel.mapping.num_dynamic_grid_bounds
        sizes = [size.reshape(()) for size in args[:count]]
        left = iter(sizes)
        grid[:] = [n if isinstance(n, int) else next(left) for n in kernel.mapping.grid]
        inputs[:] = args[count + kernel.mapping.num_index_operands :]
        params = {**kernel.params, "jaxpr": body_that_asks_first(kernel)}
        return list(private.plain_interpreter(*sizes, *args[count:], **params))

    with contextlib.ExitStack() as stack:
        for place, wrapper in (
            (
                Names.block_start,
                functools.partial(_block_start, kernel, platform, grid, inputs),
            ),
            (Names.read_block, _read_block),
            (Names.unwritten, functools.partial(_unwritten, kernel)),
            (
                Names.empty,
                lambda _, shape, dtype, **__: jnp.full(shape, garbage(dtype)),
            ),
            (Names.read_ref, _read),
            (Names.write_ref, _write),
        ):
            stack.enter_context(wrapped(place, in_this_thread(wrapper)))
        for primitive in {equation.primitive for equation in kernel.equations}:
            if rule := masked.RULES.get(primitive.name):
                change = functools.partial(around, in_this_thread(rule))
                table = private.discharge_rules
                stack.enter_context(item_changed(table, primitive, change))
        if kernel.has_debug_checks:
            check = in_this_thread(_debug_check)
            stack.enter_context(on_rule(private.check_p, check, "cpu"))
        # A memory space, as `with_memory_space_constraint` sets, means nothing here.
        device = jax.memory.Space.Device
        avals = [
            meshes.of_array(a).update(memory_space=device) for a in context.avals_in
        ]
        return mlir.lower_fun(run)(context.replace(avals_in=avals), *operands)


def in_this_thread(wrapper: Wrapper) -> Wrapper:
    """Leaves alone what other threads trace meanwhile."""
    thread = threading.get_ident()

    def call(original: Wrapper, *args: object, **kwargs: object) -> object:
        if threading.get_ident() == thread:
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def _unwritten(
    kernel: Kernel, original: Wrapper, shape: Sequence[int], dtype: DTypeLike
) -> object:
    """JAX gives zero for booleans, unsigned types and int16, a semaphore's type."""
    is_semaphore = kernel.synchronises and dtype == jnp.int16
    if (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_) and not is_semaphore:
        return jnp.full(shape, garbage(dtype))
    return original(shape, dtype)


class _Start(tuple[jax.Array, ...]):
    """Where a block starts, and whether its buffer holds nothing yet."""

    is_new: jax.Array | None = None
    source: jax.Array | None = None  # What a new buffer is filled from, if anything.


def _block_start(
    kernel: Kernel,
    platform: str,
    grid: Sequence[int | jax.Array],
    inputs: Sequence[jax.Array],
    original: Callable[..., Sequence[jax.Array]],
    block: Any,
    step: Sequence[jax.Array],
    *scalars: jax.Array,
) -> _Start:
    start = _Start(original(block, step, *scalars))
    if block.has_trivial_window():
        return start
    shape, inside = block.array_aval.shape, []
    for first, dim, length in zip(start, block.block_shape, shape, strict=True):
        size = getattr(dim, "block_size", 1)
        length += sum(getattr(dim, "padding", ()))
        # The last block may overhang, and the interpreter pads the array for that.
        inside.append((first >= 0) & (first + size <= -(-length // size) * size))
    name, origin, count = str(kernel), block.origin, len(step)
    raise_unless(
        functools.reduce(jnp.logical_and, inside),
        lambda *at: (
            f"In step {at[:count]} of {name}, the block of {origin} starts at "
            f"{at[count:]}, which is out of bounds for its shape {shape}. Check its "
            "index map and the grid."
        ),
        *step,
        *start,
    )
    revisit = getattr(block.pipeline_mode, "revisit", None)
    if platform != "tpu" or getattr(revisit, "name", "") == "ANY":
        return start
    # A TPU does not read an output's block back, even if it is aliased to an input,
    # and does not write an input's block back.
    number = [each is block for each in kernel.mapping.block_mappings].index(True)
    argument = kernel.mapping.num_index_operands + number
    if number < len(inputs) and kernel.writes(argument):
        paddings = (getattr(dim, "padding", (0, 0)) for dim in block.block_shape)
        margins = [(low, high, 0) for low, high in paddings]
        start.source = lax.pad(inputs[number], garbage(inputs[number].dtype), margins)
    if number >= len(inputs) or start.source is not None:
        previous, is_first = _step_before(step, grid)
        moved = map(jnp.not_equal, start, original(block, previous, *scalars))
        start.is_new = functools.reduce(jnp.logical_or, moved, is_first)
    return start


def _step_before(
    step: Sequence[jax.Array], grid: Sequence[int | jax.Array]
) -> tuple[list[jax.Array], jax.Array]:
    """Also says whether there is none."""
    previous, borrows = list[jax.Array](), jnp.array(True)
    for index, size in zip(step[::-1], grid[::-1], strict=True):
        previous.insert(0, jnp.where(borrows, (index - 1) % size, index))
        borrows &= index == 0
    return previous, borrows


def _read_block(
    original: Callable[..., jax.Array],
    start: _Start,
    shape: Sequence[int],
    array: jax.Array,
    squeezed: Sequence[bool],
) -> jax.Array:
    block = original(start, shape, array, squeezed)
    if start.is_new is None:
        return block
    new = jnp.asarray(garbage(block.dtype))
    if start.source is not None:
        overhang = np.subtract(array.shape, start.source.shape)
        padded = lax.pad(start.source, new, [(0, int(n), 0) for n in overhang])
        new = original(start, shape, padded, squeezed)
    return jnp.where(start.is_new, new, block)


def unchecked_indices(indexer: Any) -> Iterator[tuple[int, jax.Array, int]]:
    """Yields the dimension, start and extent of each index that tracing left open."""
    for dim, index in enumerate(indexer.indices):
        start, extent = index, 1
        if isinstance(index, private.Slice):
            start, extent = index.start, (index.size - 1) * index.stride + 1
        if not (isinstance(start, int) and 0 <= start <= indexer.shape[dim] - extent):
            yield dim, jnp.asarray(start, jnp.int32), extent


def _read(
    original: Callable[..., jax.Array], array: jax.Array, indexer: Any
) -> jax.Array:
    """Reading too far is no error if the value is unused, as in paged attention."""
    indices, margins = list(indexer.indices), [(0, 0, 0)] * len(indexer.indices)
    for dim, start, extent in unchecked_indices(indexer):
        margins[dim] = (extent, extent, 0)
        start = lax.clamp(np.int32(-extent), start, np.int32(array.shape[dim])) + extent
        is_slice = isinstance(indices[dim], private.Slice)
        indices[dim] = (
            dataclasses.replace(indices[dim], start=start) if is_slice else start
        )
    if not any(map(any, margins)) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return original(array, indexer)
    padded = lax.pad(array, garbage(array.dtype), margins)
    moved = dataclasses.replace(indexer, indices=tuple(indices), shape=padded.shape)
    return original(padded, moved)


def _debug_check(rule: Wrapper, *args: object, debug: bool, **params: object) -> object:
    """A CPU skips it, and makes an ordinary check only with this option."""
    with private.runtime_errors(True):
        return rule(*args, debug=False, **params)


def _write(
    original: Callable[..., tuple[jax.Array, jax.Array]],
    array: jax.Array,
    transforms: Sequence[Any],
    value: jax.Array,
) -> object:
    line = jaxprs.source_line()
    for indexer in transforms:
        if not isinstance(indexer, private.Indexer):
            continue
        for dim, start, extent in unchecked_indices(indexer):
            low, high = start.min(), start.max() + extent
            raise_unless(
                (low >= 0) & (high <= indexer.shape[dim]),
                functools.partial(_write_text, line, dim, indexer.shape),
                low,
                high,
            )
    return swapped(original, array, transforms, value)


def swapped(
    swap: Callable[..., tuple[jax.Array, jax.Array]],
    array: jax.Array,
    transforms: Sequence[Any],
    value: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns the old value and the new array. JAX 0.10 knows only indexers."""
    for i, view in enumerate(transforms):
        if field := _VIEWS.get(type(view).__name__):
            outer = private.transformed(array, transforms[:i])
            inner = private.transformed(outer, [view])
            old, inner = swapped(swap, inner, transforms[i + 1 :], value)
            undo = dataclasses.replace(view, **{field: getattr(outer, field)})
            return old, swap(array, transforms[:i], private.transformed(inner, [undo]))[
                1
            ]
    return swap(array, transforms, value)


def _write_text(line: str, dim: int, shape: Sequence[int], low: int, high: int) -> str:
    return (
        f"A kernel writes out of bounds at {line}: to {low}:{high} in dimension {dim} "
        f"of a reference of shape {shape}."
    )
