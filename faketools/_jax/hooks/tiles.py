"""Keeps tiles away from XLA's CPU backend, and carries them as labels instead.

Given a tile, that backend may expect a padded buffer, refuse to copy it, or abort the
process on a matrix product. So XLA gets only the order of the axes. Executables
report the tiles that were asked for and label their results, and `Array.format` adds
the label, so that JAX's own checks and caches see them. jit's C++ fast path would
not, so executables that are compiled here stay off it.
"""

import contextlib
import enum
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from faketools._jax.cache_scopes import Scope
from faketools._jax.compiled.buffers import returned
from faketools._jax.compiled.layouts import (
    constrained_layouts,
    is_plain,
    laid_out,
    row_major,
    stored_layout,
)
from faketools._jax.hooks.patch import Wrapper, wrapped
from faketools._jax.hooks.transfers import laid_out_by_a_program
from faketools._jax.names import Names, private
from faketools._jax.types import Aval, Jaxpr, LoweringRuleContext
from faketools._util.shared_patch import SharedPatch

_Layout = TypeVar("_Layout")
_LABEL = "_faketools_tiled_layout"
_COMBINE_AXES = -1  # XLA's `*` in a tile.


def shows_tiles_to_cpu(lowered: jax.stages.Lowered) -> bool:
    """Whether compiling `lowered` could abort the process."""
    devices = lowered._lowering._device_list  # type: ignore[attr-defined]
    if not devices or devices[0].platform != "cpu":
        return False
    text = lowered.as_text()
    return ":T(" in text or "result_tilings" in text


def safe_on(sharding: Sharding, layout: _Layout) -> _Layout | Layout:
    """Returns `layout`, without its tiles if they would reach XLA's CPU backend."""
    if not _is_tiled(layout) or _PATCHES.settings():
        return layout
    device: Any = next(iter(sharding.device_set))
    return _untiled(layout) if device.platform == "cpu" else layout


@contextlib.contextmanager
def tiles_as_labels() -> Iterator[None]:
    with _PATCHES.on(None), _COMPILED_WITH_LABELS.opened():
        yield


@contextlib.contextmanager
def _patches(_: None) -> Iterator[None]:
    with _hidden_from_xla(), _reported_by_executables(), _reported_by_arrays():
        yield


_PATCHES: SharedPatch[None] = SharedPatch(_patches)
_COMPILED_WITH_LABELS = Scope()


def _is_tiled(layout: object) -> TypeGuard[Layout]:
    return isinstance(layout, Layout) and bool(layout.tiling)


def _untiled(layout: _Layout) -> _Layout | Layout:
    if not _is_tiled(layout):
        return layout
    for tile in layout.tiling or ():
        sizes = list(map(operator.index, tile))
        if not sizes or any(size < 1 and size != _COMBINE_AXES for size in sizes):
            raise ValueError(
                f"{layout} has an invalid tile, {tile}: a tile needs one or more "
                "sizes, all positive."
            )
    return Layout(layout.major_to_minor)


@contextlib.contextmanager
def _hidden_from_xla() -> Iterator[None]:
    def convert(real_convert: Wrapper, layout: Layout, dtype: object) -> object:
        return real_convert(_untiled(layout), dtype)

    def constraint(
        real_constraint: Wrapper,
        ctx: LoweringRuleContext,
        x: object,
        aval_out: Aval,
        layout: Layout,
        aval: Aval,
    ) -> object:
        return real_constraint(ctx, x, aval_out, _untiled(layout), aval)

    with (
        wrapped(Names.to_xla_layout, convert),
        wrapped(Names.wrap_with_layout_op, constraint),
    ):
        yield


@contextlib.contextmanager
def _reported_by_executables() -> Iterator[None]:

    def lower(
        real_lower: Callable[..., Any], jaxpr: Jaxpr, *args: object, **kwargs: object
    ) -> object:
        # JAX 0.10 turns a constraint on a result into AUTO, which forgets its tiles.
        lowering = real_lower(jaxpr, *args, **kwargs)
        outputs = list(lowering.compile_args["out_layouts"])
        for i, hint in enumerate(constrained_layouts(jaxpr)):
            if outputs[i] is Layout.AUTO and _is_tiled(hint):
                outputs[i] = hint
        lowering.compile_args["out_layouts"] = tuple(outputs)
        return lowering

    def layouts(
        real_layouts: Callable[..., Sequence[Sequence[object]]],
        executable: object,
        inputs: Sequence[object],
        outputs: Sequence[object],
        *rest: object,
    ) -> list[list[object]]:
        untiled = (list(map(_untiled, side)) for side in (inputs, outputs))
        chosen = real_layouts(executable, *untiled, *rest)
        return [
            [a if _is_tiled(a) else b for a, b in zip(asked, given, strict=True)]
            for asked, given in zip((inputs, outputs), chosen, strict=True)
        ]

    def load(real_load: Callable[..., Any], parts: object) -> object:
        executable = real_load(parts)
        executable.build_unsafe_call = lambda: _labelling_call(parts)
        return executable

    with (
        wrapped(Names.lower_sharding_computation, lower),
        wrapped(Names.get_layouts_from_executable, layouts),
        wrapped(Names.load_executable, load),
    ):
        yield


def _labelling_call(parts: Any) -> Callable[..., object]:
    run = parts.build_unsafe_call()
    inputs = zip(parts.xla_in_layouts, parts.input_shardings, strict=True)
    wanted = dict(zip(sorted(parts.kept_var_idx), inputs, strict=False))
    layouts = returned(parts, parts.xla_out_layouts)

    def call(*args: object) -> object:
        safe = (
            _readable(x, *wanted[i]) if i in wanted else x for i, x in enumerate(args)
        )
        results = run(*safe)
        for result, layout in zip(results, layouts, strict=True):
            if _is_tiled(layout):
                _label(result, layout)
        return results

    return call


def _readable(x: object, layout: Layout, sharding: Sharding) -> object:
    """JAX takes an uncommitted array to be row-major, and a CPU then misreads it."""
    if not _is_array(x) or x.committed:
        return x
    own = stored_layout(x)
    if own is None or is_plain(own) or (own, x.sharding) == (layout, sharding):
        return x
    return np.asarray(x)


def _is_array(x: object) -> TypeGuard[jax.Array]:
    return type(x) is private.ArrayImpl


def _label(array: object, layout: Layout) -> None:
    array = getattr(array, "buffer", array)  # An array of fake_mesh has one buffer.
    if _is_array(array):
        for each in array, *getattr(array, "_arrays"):  # noqa: B009
            vars(each)[_LABEL] = layout


@contextlib.contextmanager
def _reported_by_arrays() -> Iterator[None]:

    def labelled_format(real_format: Wrapper, array: jax.Array) -> object:
        label = vars(array).get(_LABEL)
        if label is None or array.is_deleted():
            return real_format(array)
        return Format(label, array.sharding)

    def assemble(
        real_init: Wrapper,
        array: jax.Array,
        aval: Aval,
        sharding: Sharding,
        arrays: Sequence[jax.Array],
        *a: object,
        **k: object,
    ) -> None:
        real_init(array, aval, sharding, arrays, *a, **k)
        labels = {getattr(piece, _LABEL, None) for piece in arrays}
        if len(labels) == 1 and (label := labels.pop()):
            _label(array, label)

    def put(
        real_put: Callable[..., object],
        x: jax.Array,
        *,
        device: Sharding | None,
        copy: enum.Enum,
        **rest: object,
    ) -> object:
        layout = stored_layout(x) if _is_array(x) else None
        if layout and not is_plain(layout) and _makes_a_copy(x, device, copy):
            return _copy(x, layout, device)
        return real_put(x, device=device, copy=copy, **rest)

    with (
        wrapped(Names.array_format, labelled_format),
        wrapped(Names.array_init, assemble),
        wrapped(Names.device_put_any, put),
        laid_out_by_a_program(lambda _, layout: _is_tiled(layout)),
    ):
        yield


def _makes_a_copy(x: jax.Array, target: object, semantics: enum.Enum) -> bool:
    if isinstance(target, Format) or not x.is_fully_addressable:
        return False
    stays = target is None or (x.committed and target == x.sharding)
    return not (stays and semantics.name == "REUSE_INPUT")


def _copy(x: jax.Array, layout: Layout, target: Sharding | None) -> jax.Array:
    """A direct copy loses the label and, on JAX 0.10, mixes up the elements."""
    copy: jax.Array = jax.device_put(laid_out(x, row_major(x.ndim)), target)
    # Pieces that are copied whole keep their layout; others are cut anew.
    whole = copy.sharding.shard_shape(x.shape) == x.sharding.shard_shape(x.shape)
    return laid_out(copy, layout) if whole else copy
