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
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jax.typing import ArrayLike, DTypeLike

from faketools._jax import jaxprs, meshes
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import Wrapper, around, item_changed, wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import LoweringRuleContext
from faketools._mesh.kernels.kernel import Kernel
from faketools._mesh.kernels.positions import body_that_asks_first

# What `ref.reshape` and `ref.bitcast` make, and what each changes.
_VIEWS = {"ReshapeTransform": "shape", "BitcastTransform": "dtype"}


def lower(
    kernel: Kernel, platform: str, context: LoweringRuleContext, *operands: object
) -> object:
    grid: list[int | jax.Array] = []

    def run(*args: jax.Array) -> Sequence[jax.Array]:
        count = kernel.mapping.num_dynamic_grid_bounds
        sizes = [size.reshape(()) for size in args[:count]]
        left = iter(sizes)
        grid[:] = [n if isinstance(n, int) else next(left) for n in kernel.mapping.grid]
        params = {**kernel.params, "jaxpr": body_that_asks_first(kernel)}
        return list(private.plain_interpreter(*sizes, *args[count:], **params))

    with contextlib.ExitStack() as stack:
        for place, wrapper in (
            (
                Names.block_start,
                functools.partial(_block_start, kernel, platform, grid),
            ),
            (Names.read_block, _read_block),
            (Names.unwritten, functools.partial(_unwritten, kernel)),
            (
                Names.empty,
                lambda _, shape, dtype, **__: jnp.full(shape, _garbage(dtype)),
            ),
            (Names.read_ref, _read),
            (Names.write_ref, _write),
        ):
            stack.enter_context(wrapped(place, in_this_thread(wrapper)))
        for primitive in {equation.primitive for equation in kernel.equations}:
            if rule := _MENDED_RULES.get(primitive.name):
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


def _garbage(dtype: DTypeLike) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
        return jnp.array(limits.min or limits.max, dtype)
    return jnp.array(np.nan, dtype)


def _unwritten(
    kernel: Kernel, original: Wrapper, shape: Sequence[int], dtype: DTypeLike
) -> object:
    """JAX gives zero for booleans, unsigned types and int16, a semaphore's type."""
    is_semaphore = kernel.synchronises and dtype == jnp.int16
    if (jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_) and not is_semaphore:
        return jnp.full(shape, _garbage(dtype))
    return original(shape, dtype)


def _raise_unless(ok: ArrayLike, text: Callable[..., str], *values: ArrayLike) -> None:
    def fail(*known: jax.Array) -> None:
        raise IndexError(text(*map(int, known)))

    lax.cond(ok, lambda: None, lambda: jax.debug.callback(fail, *values))


class _Start(tuple[jax.Array, ...]):
    """Where a block starts, and whether its buffer holds nothing yet."""

    is_new: jax.Array | None = None


def _block_start(
    kernel: Kernel,
    platform: str,
    grid: Sequence[int | jax.Array],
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
    _raise_unless(
        functools.reduce(jnp.logical_and, inside),
        lambda *at: (
            f"In step {at[:count]} of {name}, the block of {origin} starts at "
            f"{at[count:]}, which is out of bounds for its shape {shape}. Check its "
            "index map and the grid."
        ),
        *step,
        *start,
    )
    outputs = kernel.mapping.block_mappings_output
    revisit = getattr(block.pipeline_mode, "revisit", None)
    is_read_back = platform != "tpu" or getattr(revisit, "name", "") == "ANY"
    if any(block is each for each in outputs) and not is_read_back:
        # That holds even for an output that is aliased to an input.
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
    original: Callable[..., jax.Array], start: _Start, *args: object
) -> jax.Array:
    block = original(start, *args)
    if start.is_new is None:
        return block
    return jnp.where(start.is_new, _garbage(block.dtype), block)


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
    padded = lax.pad(array, _garbage(array.dtype), margins)
    moved = dataclasses.replace(indexer, indices=tuple(indices), shape=padded.shape)
    return original(padded, moved)


def _with_arrays(original: Callable[..., Any], *args: object, **params: object) -> Any:
    """JAX's rule fails on an index that is a Python number."""
    return original(*(np.int32(x) if _is_int(x) else x for x in args), **params)


def _is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and jax.typeof(value).dtype == np.int32


def _masked_load(
    original: Callable[..., tuple[object, jax.Array]], *args: object, **params: Any
) -> tuple[object, jax.Array]:
    """JAX pads for a slice that reaches too far, but not for an array of indices."""
    updates, value = _with_arrays(original, *args, **params)
    tree = params["args_tree"]
    _, transforms, mask, _ = tree.unflatten(args[-tree.num_leaves :])
    indices = getattr(transforms[-1], "indices", ()) if transforms else ()
    if indices and not any(isinstance(i, private.Slice) for i in indices):
        for dim, index, _ in unchecked_indices(transforms[-1]):
            outside = (index < 0) | (index >= transforms[-1].shape[dim])
            outside &= True if mask is None else mask
            value = jnp.where(outside, _garbage(value.dtype), value)
    return updates, value


def _masked_swap(original: Wrapper, *args: object, **params: Any) -> object:
    """JAX's rule drops a write out of bounds, and does not undo a view."""
    tree = params["args_tree"]
    array, transforms, value, mask = tree.unflatten(args[-tree.num_leaves :])
    if mask is not None:
        if len(transforms) < 2:
            return _with_arrays(original, *args, **params)
        value = jnp.where(mask, value, private.transformed(array, transforms))
    old, new = private.write_ref(array, transforms, value)
    return (new, *[None] * (tree.num_leaves - 1)), old


def _debug_check(rule: Wrapper, *args: object, debug: bool, **params: object) -> object:
    """A CPU skips it, and makes an ordinary check only with this option."""
    with private.runtime_errors(True):
        return rule(*args, debug=False, **params)


_MENDED_RULES: dict[str, Wrapper] = {
    "atomic_rmw": _with_arrays,
    "masked_load": _masked_load,
    "masked_swap": _masked_swap,
}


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
            _raise_unless(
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
