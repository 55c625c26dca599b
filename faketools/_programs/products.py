"""Finds the matrix products and convolutions of a traced or lowered program."""

import collections
import os
import re
from collections.abc import Hashable, Set
from typing import NamedTuple

import jax

from faketools._jax.compiled.operations import Function, Operand, Origin, main_function
from faketools._programs.sources import own_frames, own_line

_TWO_OPERANDS = slice(2)
_AFTER_ACCUMULATOR = slice(1, 3)
# The operands that are multiplied, for JAX's primitives and StableHLO's operations.
_PRODUCTS = {
    **dict.fromkeys(
        (
            "dot_general",
            "ragged_dot_general",
            "conv_general_dilated",
            "conv",
            "scaled_dot",
            "scaled_matmul_wrapper",
            "stablehlo.dot",
            "stablehlo.dot_general",
            "stablehlo.convolution",
            "stablehlo.dynamic_conv",
            "chlo.ragged_dot",
        ),
        _TWO_OPERANDS,
    ),
    **dict.fromkeys(("wgmma", "wgmma_ref", "mma", "tcgen05_mma"), _AFTER_ACCUMULATOR),
    "matmul_push_rhs": slice(1),
    "matmul_acc_lhs": slice(1, 2),
    "matmul_lhs_fifo": slice(1),
}
_FUSED_ATTENTION = re.compile(r"dot_product_attention_\w*wrapper")
_COMPILED_KERNEL = re.compile(r"tpu_custom_call|mosaic_gpu|triton|__cudnn|__op\$")


class Product(NamedTuple):
    """A product, or a compiled kernel that may hold some and has no `operands`."""

    name: str
    operands: tuple[Operand, ...] | None
    source: str | None
    inside: frozenset[str]
    """Which of the places that were asked about it is in."""
    is_backward: bool = False


def products_of(
    stage: jax.stages.Traced | jax.stages.Lowered, places: Set[str]
) -> collections.Counter[Product]:
    """Counts the products, in program order. A loop's body counts once.

    A place is a named scope, a function, a class, a file, or a `file:line`.
    """
    known: dict[Hashable, collections.Counter[Product]] = {}

    def within(function: Function) -> collections.Counter[Product]:
        if function.key in known:
            return known[function.key]
        found = known[function.key] = collections.Counter[Product]()
        for operation in function.operations():
            name = operation.name
            inner = collections.Counter[Product]()
            if name in _PRODUCTS or _FUSED_ATTENTION.fullmatch(name):
                operands = operation.operands()[_PRODUCTS.get(name, _TWO_OPERANDS)]
                name = name.rpartition(".")[2]
                inner[Product(name, tuple(operands), None, frozenset())] = 1
            elif _COMPILED_KERNEL.search(name):
                inner[Product(name, None, None, frozenset())] = 1
            for callee in operation.callees:
                inner.update(within(callee))
            if not inner:
                continue
            origin = operation.origin()
            source = own_line(own_frames(origin.stack))
            here = _places(origin) & places if places else set()
            for product, count in inner.items():
                placed = product._replace(
                    source=product.source or source,
                    inside=product.inside | here,
                    is_backward=product.is_backward or "transpose(" in origin.scopes,
                )
                found[placed] += count
        return found

    return within(main_function(stage))


def _places(origin: Origin) -> set[str]:
    places = set(re.split(r"[/()]", origin.scopes))
    for frame in origin.stack:
        file, parts = os.path.basename(frame.file), frame.function.split(".")
        places |= {file, f"{file}:{frame.line}", *parts}
        places |= {".".join(parts[i:]) for i in range(len(parts))}
    return places
