"""Lets code that names layouts run with jit off, and decides `Layout.AUTO`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format, Layout
from jax.typing import ArrayLike

from faketools._jax.compiled.layouts import constrained_layouts
from faketools._jax.hooks.launching import on_compiled_call
from faketools._jax.hooks.patch import wrapped
from faketools._jax.hooks.tiles import safe_on
from faketools._jax.hooks.transfers import on_device_puts, on_layout_constraint
from faketools._jax.names import Names
from faketools._jax.types import Aval, Jaxpr


@contextlib.contextmanager
def layouts_without_jit() -> Iterator[None]:
    """Keeps working, under `jax.disable_jit`, what JAX does for layouts through jit.

    Otherwise `device_put` would ignore a `Format`, `with_layout_constraint` would
    refuse the NumPy arguments of a jitted function, and no executable could run.
    """

    def put(
        real_put: Callable[..., object],
        *arrays: object,
        devices: Sequence[object],
        **rest: object,
    ) -> object:
        if not (
            jax.config.jax_disable_jit and any(isinstance(d, Format) for d in devices)
        ):
            return real_put(*arrays, devices=devices, **rest)
        with jax.disable_jit(False):
            return real_put(*arrays, devices=tuple(map(_safe, devices)), **rest)

    def constraint(
        real_constraint: Callable[..., object], x: ArrayLike, *, layout: Layout
    ) -> object:
        if not jax.config.jax_disable_jit:
            return real_constraint(x, layout=layout)
        array = jnp.asarray(x)
        # A layout would commit it to one device, which inside jit it is free to leave.
        if not array.committed:
            return array
        with jax.disable_jit(False):
            return real_constraint(array, layout=safe_on(array.sharding, layout))

    def call(
        real_call: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        with jax.disable_jit(False):
            return real_call(*args, **kwargs)

    with (
        on_device_puts(put),
        on_layout_constraint(constraint),
        on_compiled_call(call),
    ):
        yield


def _safe(target: object) -> object:
    if not isinstance(target, Format) or target.sharding is None:
        return target
    return Format(safe_on(target.sharding, target.layout), target.sharding)


@contextlib.contextmanager
def auto_reversed() -> Iterator[None]:
    """Makes `Layout.AUTO` the reverse of the default order of axes.

    This step of lowering comes after JAX has checked AUTO against donation.
    """

    def lower(
        real_lower: Callable[..., object],
        ctx: object,
        name: str,
        jaxpr: Jaxpr,
        *args: object,
        **kwargs: Any,
    ) -> object:
        inputs, outputs = kwargs.get("arg_layouts"), kwargs.get("result_layouts")
        if inputs is not None and outputs is not None and kwargs.get("main_function"):
            # JAX 0.10 turns a constraint on a result into AUTO, for XLA to honour.
            hints = constrained_layouts(jaxpr)
            results = zip(outputs, jaxpr.out_avals, hints, strict=True)
            outputs = [_resolved(*result) for result in results]
            aliases = kwargs.get("input_output_aliases") or [None] * len(inputs)
            shared = [None if i is None else outputs[i] for i in aliases]
            arguments = zip(inputs, kwargs["in_avals"], shared, strict=True)
            inputs = [_resolved(*argument) for argument in arguments]
            kwargs.update(arg_layouts=inputs, result_layouts=outputs)
        return real_lower(ctx, name, jaxpr, *args, **kwargs)

    with wrapped(Names.lower_jaxpr_to_fun, lower):
        yield


def _resolved(layout: object, aval: Aval, hint: object) -> object:
    if (
        layout is not Layout.AUTO
        or not isinstance(aval, jax.core.ShapedArray)
        or aval.dtype == jax.dtypes.float0
        # JAX cannot move keys to a layout, so users could not supply such an input.
        or jnp.issubdtype(aval.dtype, jax.dtypes.extended)
    ):
        return layout
    return hint or Layout(tuple(reversed(range(aval.ndim))))
