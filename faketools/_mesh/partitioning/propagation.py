"""Finds shardings and donation where the partitioner is not asked, or cannot be.

JAX 0.10 cannot partition for more devices than a CPU client can have. XLA chooses
shardings with Shardy's propagation passes, which jaxlib lets us run by themselves.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from faketools._hardware.opaque import text_of
from faketools._jax.compiled.types import (
    HloSharding,
    Module,
    Operation,
    PassManager,
    SymbolTable,
)
from faketools._jax.names import private
from faketools._jax.releases import TAKES_EVERY_DONOR


class Signature(NamedTuple):
    """One of XLA's `HloSharding`s for each argument and each result."""

    arguments: list[HloSharding]
    results: list[HloSharding]


class _Part(NamedTuple):
    """A mesh axis, or the factor `stop // start` of it, counted from its major end."""

    axis: str
    start: int
    stop: int


# XLA first expands operations such as `square`, which Shardy does not know. It also
# simplifies, which may open a way for a sharding, as when two reshapes cancel.
_PASSES = (
    "builtin.module(func.func(chlo-legalize-to-hlo), "
    "stablehlo-legalize-to-hlo, canonicalize, "
    "hlo-legalize-to-stablehlo, sdy-propagation-pipeline)"
)
# XLA treats these in ways of its own before Shardy, with other shardings as a result.
_REWRITTEN_BY_XLA = re.compile(
    r"chlo\.(erf|ragged_dot)\b|stablehlo\.(composite|custom_call|scatter)\b"
)


def is_sure(module: Module) -> bool:
    """Whether `propagate` gives what XLA would."""
    return not _REWRITTEN_BY_XLA.search(text_of(module))


def propagate(module: Module) -> Signature | None:
    """Returns None if the passes do not accept the program."""
    with module.context:
        program = module.operation.clone()
        try:
            _pass_manager().run(program)
        except private.ir.MLIRError:
            return None
        arguments, results = _signature_of(program)
        main = private.ir.SymbolTable(program)["main"]
        for i, result in enumerate(main.type.results):
            if 0 in getattr(result, "shape", ()):  # XLA splits no empty result.
                results[i] = private.HloSharding.replicate()
        return Signature(arguments, results)


def _pass_manager() -> PassManager:
    parse: Callable[[str], PassManager] = private.passmanager.PassManager.parse
    try:
        return parse(_PASSES)
    except ValueError:
        private.mhlo.register_mhlo_passes()
        return parse(_PASSES)


def declared(module: Module) -> Signature:
    """Returns what the program itself says. Where it is silent, that is replicated."""
    with module.context:
        return _signature_of(module.operation)


def donated(module: Module, signature: Signature) -> frozenset[int]:
    """Returns the arguments that JAX gave a result, or whose shards fit one left."""
    with module.context:
        main = private.ir.SymbolTable(module.operation)["main"]
        if "arg_attrs" not in main.attributes:
            return frozenset()
        arguments = dict(enumerate(main.attributes["arg_attrs"]))
        taken = {
            i: each["tf.aliasing_output"].value
            for i, each in arguments.items()
            if "tf.aliasing_output" in each
        }
        donors = [i for i, each in arguments.items() if "jax.buffer_donor" in each]
        if TAKES_EVERY_DONOR:
            return frozenset({*taken, *donors})
        free = collections.Counter(
            _bits_on_a_device(result, signature.results[i])
            for i, result in enumerate(main.type.results if donors else ())
            if i not in taken.values()
        )
        for i in donors:
            size = _bits_on_a_device(main.type.inputs[i], signature.arguments[i])
            if free[size]:
                free[size] -= 1
                taken[i] = None
    return frozenset(taken)


def _bits_on_a_device(tensor: Any, sharding: HloSharding) -> int:
    if not hasattr(tensor, "shape"):  # A token.
        return 0
    element = str(tensor.element_type)
    bits = max(8, int(re.findall(r"\d+", element)[0])) * (1 + ("complex" in element))
    tiles = sharding.tile_assignment_dimensions() if sharding.is_tiled() else []
    return bits * math.prod(tensor.shape) // math.prod(tiles[: len(tensor.shape)])


def _signature_of(program: Operation) -> Signature:
    symbols = private.ir.SymbolTable(program)
    main = symbols["main"]

    def read(name: str, count: int) -> list[HloSharding]:
        listed = main.attributes[name] if name in main.attributes else [{}] * count
        return [_hlo_sharding(attributes, symbols) for attributes in listed]

    return Signature(
        read("arg_attrs", len(main.type.inputs)),
        read("res_attrs", len(main.type.results)),
    )


def _hlo_sharding(attributes: Any, symbols: SymbolTable) -> HloSharding:
    sdy = private.sdy
    if "sdy.sharding" not in attributes:
        return private.HloSharding.replicate()
    sharding = sdy.TensorShardingAttr(attributes["sdy.sharding"])
    mesh = sharding.mesh_or_ref
    if not sdy.MeshAttr.isinstance(mesh):
        mesh = symbols[mesh.value].attributes["mesh"]
    mesh = sdy.MeshAttr(mesh)
    sizes = {axis.name: axis.size for axis in map(sdy.MeshAxisAttr, mesh.axes)}

    def parts(references: Iterable[object]) -> Iterable[_Part]:
        for axis in map(sdy.AxisRefAttr, references):
            if axis.sub_axis_info is None:
                yield _Part(axis.name, 1, sizes[axis.name])
            else:
                sub = sdy.SubAxisInfoAttr(axis.sub_axis_info)
                yield _Part(axis.name, sub.pre_size, sub.pre_size * sub.size)

    dimensions = map(sdy.DimensionShardingAttr, sharding.dimension_shardings)
    tiles = [list(parts(dimension.axes)) for dimension in dimensions]
    return _tiled(sizes, tiles, list(parts(sharding.unreduced_axes)), mesh.device_ids)


def _tiled(
    sizes: dict[str, int],
    tiles: list[list[_Part]],
    unreduced: list[_Part],
    device_ids: list[int],
) -> HloSharding:
    """Splits each dimension over its parts of the mesh, and copies over the rest."""
    used = [p for p in itertools.chain(*tiles, unreduced) if p.stop > p.start]
    if not used:
        return private.HloSharding.replicate()
    factors = []
    for axis, size in sizes.items():
        cuts = {1, size, *(end for p in used if p.axis == axis for end in p[1:])}
        factors += [_Part(axis, *ends) for ends in itertools.pairwise(sorted(cuts))]
    rest = [factor for factor in factors if factor not in used]
    kinds = private.OpSharding.Type
    subgroups = {kinds.REPLICATED: rest, kinds.UNREDUCED: unreduced}
    subgroups = {k: group for k, group in subgroups.items() if _size(group) > 1}
    groups = [*tiles, *subgroups.values()]
    shape = [_size(group) for group in groups]
    order = [factors.index(p) for p in itertools.chain(*groups) if p in factors]
    mesh_shape = [_size([factor]) for factor in factors]
    if not device_ids:
        return private.HloSharding.iota_tile(shape, mesh_shape, order, list(subgroups))
    devices = np.reshape(device_ids, mesh_shape).transpose(order).reshape(shape)
    return private.HloSharding.subgroup_with_device_ordering(devices, list(subgroups))


def _size(parts: Iterable[_Part]) -> int:
    return math.prod(part.stop // part.start for part in parts)
