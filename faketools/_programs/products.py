"""Finds the matrix products and convolutions of a traced or lowered program."""

import collections
import os
import re
from collections.abc import Hashable, Set
from typing import NamedTuple

import jax

from faketools._jax.compiled.operations import Function, Operand, Origin, main_function
from faketools._programs.sources import own_frames, own_line

_TWO_OPERANDS, _AFTER_ACCUMULATOR = (0, 1), (1, 2)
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
    "matmul_push_rhs": (0,),
    "matmul_acc_lhs": (1,),
    "matmul_lhs_fifo": (0,),
    # A sparse matrix comes as its values, and then one or two arrays of indices.
    "bcoo_dot_general_sampled": _TWO_OPERANDS,
    **dict.fromkeys(("bcoo_dot_general", "bcoo_spdot_general"), (0, 2)),
    **dict.fromkeys(
        ("bcsr_dot_general", "coo_matvec", "coo_matmat", "csr_matvec", "csr_matmat"),
        (0, 3),
    ),
}
_FUSED_ATTENTION = re.compile(r"dot_product_attention_\w*wrapper")
_COMPILED_KERNEL = re.compile(
    r"tpu_custom_call|mosaic_gpu|triton|__cudnn|__op\$|sparse_"
)


class Product(NamedTuple):
    """A product or, without `operands`, a kernel or call that may hold some."""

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
                given = operation.operands()
                operands = tuple(given[i] for i in _PRODUCTS.get(name, _TWO_OPERANDS))
                inner[Product(name.rpartition(".")[2], operands, None, frozenset())] = 1
            elif (
                _COMPILED_KERNEL.search(name)
                or (callees := operation.callees()) is None
            ):
                inner[Product(name, None, None, frozenset())] = 1
            else:
                for callee in callees:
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
