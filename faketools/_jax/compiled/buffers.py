"""Lists the arrays that a program takes and returns, and sizes them on one device."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.experimental.layout import Layout
from jax.sharding import NamedSharding, Sharding

from faketools._jax.compiled.types import Lowering, UnloadedMeshExecutable
from faketools._jax.names import private

_Output = TypeVar("_Output")

# An entry of `input_output_alias`: `{result}: (parameter, {element}, may-alias)`.
_ALIAS = re.compile(r"\{(\d*)\}: \((\d+), \{(\d*)\}, (?:may|must)-alias\)")


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An argument or a result of a program.

    Attributes:
        name: Its pytree path, such as `state['w']`.
        shape: The shape of the whole array. That of keys includes their data.
        dtype: The type of its elements.
        sharding: How it is spread over the devices.
        layout: How one shard lies in memory, if that is known.
        reused: Whether it is a donated argument, or the result that takes its place.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    sharding: Sharding
    layout: Layout | None
    reused: bool

    @functools.cached_property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(self.sharding.shard_shape(self.shape))

    @functools.cached_property
    def bytes(self) -> int:
        """What it takes of one device's own memory, with padding."""
        if in_host_memory(self.sharding):
            return 0
        return stored_bytes(self.shard_shape, self.dtype, self.layout)


def in_host_memory(sharding: Sharding) -> bool:
    return (sharding.memory_kind or "").endswith("_host")


def stored_bytes(
    shape: Sequence[int], dtype: np.dtype[np.generic], layout: Layout | None
) -> int:
    """Returns the size of one shard, whose minor axes are padded to whole tiles."""
    if layout is None:
        return math.prod(shape) * dtype.itemsize
    sizes = [shape[axis] for axis in layout.major_to_minor]
    for tile in layout.tiling or ():
        sizes = [1] * (len(tile) - len(sizes)) + sizes
        outer, inner = sizes[: -len(tile)], sizes[-len(tile) :]
        counts = [-(-size // step) for size, step in zip(inner, tile, strict=True)]
        sizes = [*outer, *counts, *tile]
    packed = getattr(layout, "sub_byte_element_size_in_bits", None)
    bits = packed or getattr(layout, "_sub_byte_element_size_in_bits", 0)
    return -(-math.prod(sizes) * (bits or 8 * dtype.itemsize) // 8)


def default_layout(
    device: jax.Device, shape: tuple[int, ...], dtype: np.dtype[np.generic]
) -> Layout:
    """Returns the layout that a device gives a shard unless it is told another."""
    found = device.client.get_default_layout(dtype, shape, device)
    layout: Layout = Layout.from_pjrt_layout(found)
    return layout


def as_stored(aval: ShapedArray, sharding: Sharding) -> tuple[ShapedArray, Sharding]:
    """Returns the type and sharding of the plain array that holds a value."""
    if aval is private.abstract_token:
        return private.get_token_aval(), sharding
    if aval.dtype == jax.dtypes.float0:
        return aval.update(dtype=np.dtype(bool)), sharding
    if jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        sharding = private.physical_sharding(aval, sharding)
    return private.physical_aval(aval), sharding


def executable_of(compiled: jax.stages.Compiled) -> UnloadedMeshExecutable:
    loaded = compiled._executable
    executable: UnloadedMeshExecutable | None = getattr(
        loaded, "_unloaded_executable", None
    )
    if executable is None:
        raise ValueError("JAX does not describe this kind of executable.")
    return executable


def returned(
    executable: UnloadedMeshExecutable, outputs: Iterable[_Output]
) -> list[_Output]:
    """Leaves out the writes to Refs, which are outputs for XLA but not for a caller."""
    if not executable.mut:
        return list(outputs)
    pairs = zip(outputs, executable.mut.out_mut, strict=True)
    return [each for each, ref in pairs if ref is None]


def compiled_buffers(
    executable: UnloadedMeshExecutable,
) -> tuple[list[Buffer], list[Buffer]]:
    """Returns the arguments that a compiled program uses, and its results."""
    reused = _reused(executable)
    names = _names(executable.all_args_info, executable.kept_var_idx)
    arguments = _buffers(
        names[0],
        executable.input_avals,
        executable.input_shardings,
        executable.xla_in_layouts,
        set(reused.values()),
    )
    results = _buffers(
        names[1],
        executable.output_avals,
        executable.output_shardings,
        executable.xla_out_layouts,
        set(reused),
    )
    return list(arguments), list(results)


def lowered_buffers(
    lowering: Lowering, devices: Sequence[jax.Device]
) -> tuple[list[Buffer], list[Buffer]]:
    """Estimates `compiled_buffers` for a program that the compiler has refused.

    A result whose sharding was left to the compiler is taken to be like an argument
    of its type, and is left out if there is none.
    """
    given = lowering.compile_args
    names = _names(given["all_args_info"], given["kept_var_idx"])
    everywhere = private.GSPMDSharding.get_replicated(devices)
    inputs = [
        each if isinstance(each, Sharding) else everywhere
        for each in given["in_shardings"]
    ]
    donated = {i for i, given_up in enumerate(lowering._donated_invars) if given_up}
    avals, layouts = given["global_in_avals"], given["in_layouts"]
    arguments = list(_buffers(names[0], avals, inputs, layouts, donated, devices[0]))

    def kind(aval: ShapedArray) -> object:
        return getattr(aval, "shape", None), getattr(aval, "dtype", None)

    unmatched: dict[object, list[int]] = {}
    for index in sorted(range(len(avals)), key=lambda i: i not in donated):
        unmatched.setdefault(kind(avals[index]), []).append(index)
    results: list[Buffer] = []
    for name, aval, sharding, layout in zip(
        names[1],
        given["global_out_avals"],
        given["out_shardings"],
        given["out_layouts"],
        strict=False,
    ):
        alike = unmatched.get(kind(aval))
        twin = alike.pop(0) if alike else None
        if not isinstance(sharding, Sharding):
            if twin is None and len(devices) > 1:
                continue
            sharding = everywhere if twin is None else inputs[twin]
        reused = {0} if twin in donated else set()
        results += _buffers(
            iter([name]), [aval], [sharding], [layout], reused, devices[0]
        )
    return arguments, results


def _buffers(
    names: Iterator[str],
    avals: Sequence[ShapedArray],
    shardings: Sequence[Sharding],
    layouts: Sequence[object],
    reused: set[int],
    device: jax.Device | None = None,
) -> Iterator[Buffer]:
    for index, (aval, given, layout) in enumerate(
        zip(avals, shardings, layouts, strict=True)
    ):
        stored, sharding = as_stored(aval, given)
        shape, dtype = stored.shape, stored.dtype
        if not isinstance(layout, Layout):
            layout = device and default_layout(
                device, sharding.shard_shape(shape), dtype
            )
        yield Buffer(next(names), shape, dtype, sharding, layout, index in reused)


def _names(info: object, kept: set[int]) -> tuple[Iterator[str], Iterator[str]]:
    """Returns endless names, for the arguments that are used and for the results."""

    def endless(known: Sequence[str], otherwise: str) -> Iterator[str]:
        for name in known:
            yield name or otherwise
        while True:
            yield otherwise

    debug = getattr(info, "debug_info", None)
    arguments = getattr(debug, "arg_names", None) or ()
    results = getattr(debug, "result_paths", None)
    return (
        endless([name for i, name in enumerate(arguments) if i in kept], "(unnamed)"),
        endless(results if isinstance(results, tuple) else (), "result"),
    )


def _reused(executable: UnloadedMeshExecutable) -> dict[int, int]:
    """Maps each result that overwrites a donated argument to that argument."""
    compiled = executable.xla_executable
    stats = compiled.get_compiled_memory_stats()
    if not (stats.alias_size_in_bytes or stats.host_alias_size_in_bytes):
        return {}
    header = compiled.hlo_modules()[0].to_string().partition("\n")[0]
    # Tokens come first, and very many arguments are passed as one tuple.
    tokens = len(executable.ordered_effects)
    return {
        int(result or 0) - tokens: int(element or parameter) - tokens
        for result, parameter, element in _ALIAS.findall(header)
    }


def sharding_text(sharding: Sharding) -> str:
    """Returns `P('x', None)`, `replicated` or `on one device`."""
    spec = getattr(sharding, "spec", None)
    if spec is not None and (spec.unreduced or spec.reduced):
        return repr(spec)
    if sharding.num_devices == 1:
        return "on one device"
    if sharding.is_fully_replicated:
        return "replicated"
    if isinstance(sharding, NamedSharding):
        return f"P({', '.join(map(repr, sharding.spec))})"
    return "sharded"
