"""Replaces a ragged product, which a CPU cannot compile, by plain ones of its cost.

They have the same operands, result and FLOPs, and are sharded in the same ways. Their
values are wrong, which does no harm in a program that never runs.
"""

from collections.abc import Sequence
from typing import Any

from faketools._jax.compiled.types import Operation
from faketools._jax.names import private

_Pairs = tuple[Sequence[int], Sequence[int]]


def replace(product: Operation) -> None:
    """Takes a `chlo.ragged_dot`, and removes it from its module."""
    numbers = private.chlo.RaggedDotDimensionNumbers(
        product.attributes["ragged_dot_dimension_numbers"]
    )
    (lhs, rhs, sizes), element = product.operands, _element(product.results[0])
    contracted = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    with private.ir.InsertionPoint(product), product.location:
        # Each row meets one of the groups' matrices, so one matrix takes their place.
        for group in numbers.rhs_group_dimensions:
            weights = _one_for_each_group(sizes, _element(rhs))
            rhs = _dot(weights, rhs, _element(rhs), ([0], [group]))
            contracted, batch = (
                (left, [dim - (dim > group) for dim in right])
                for left, right in (contracted, batch)
            )
        result = _dot(lhs, rhs, element, contracted, batch)
        if result.type != product.results[0].type:  # It has a product for each group.
            result = _dot(_one_for_each_group(sizes, element), result, element)
    product.results[0].replace_all_uses_with(result)
    product.erase()


def _element(value: Any) -> object:
    return value.type.element_type


def _one_for_each_group(sizes: Any, element: object) -> object:
    *batch, groups = sizes.type.shape
    tensor, hlo = private.ir.RankedTensorType.get, private.hlo
    ones = [1] * len(batch)
    first = hlo.slice(sizes, [0] * (len(batch) + 1), [*ones, groups], [*ones, 1])
    flat = hlo.reshape(tensor([groups], _element(sizes)), first)
    return hlo.convert(tensor([groups], element), flat)


def _dot(
    lhs: Any,
    rhs: Any,
    element: object,
    contracted: _Pairs = ((), ()),
    batch: _Pairs = ((), ()),
) -> Any:
    shape = [lhs.type.shape[dim] for dim in batch[0]]
    for side, operand in enumerate((lhs, rhs)):
        used = {*contracted[side], *batch[side]}
        shape += [n for dim, n in enumerate(operand.type.shape) if dim not in used]
    numbers = private.hlo.DotDimensionNumbers.get(*map(list, (*batch, *contracted)))
    result = private.ir.RankedTensorType.get(shape, element)
    return private.hlo.dot_general(result, lhs, rhs, numbers)
