"""`assert_matmul_dtype`: no product has been promoted to a wider type."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Unpack, cast

import jax
import numpy as np
from jax.typing import DTypeLike

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compiled.jitted_call import ARRAYS, split_last
from faketools._programs.inner_call import unbound
from faketools._programs.products import Product, products_of
from faketools._programs.stages import stage_of, takes_arguments, unwrapped
from faketools._util.arguments import one_or_several
from faketools._util.text import array_name, brief, dtype_name, listing, table


@assertion
def assert_matmul_dtype(
    program: object,
    *args: object,
    dtype: DTypeLike | Sequence[DTypeLike] | None = None,
    allow: str | Iterable[str] = (),
    **options: Unpack[Options],
) -> None:
    """Checks the operands' type in every matrix product and convolution of a program.

    One float32 value, such as an `np.float32` scalar, promotes all that follows it in
    a bfloat16 model. The type of a product's result is not checked, so accumulating in
    float32 with `preferred_element_type` passes; its backward pass, though, has a
    float32 operand. Nothing is compiled.

    Args:
        program: A function from `jax.jit`, `jax.pmap` or a wrapper such as `nnx.jit`,
            or its `Traced` or `Lowered`. A `Lowered` does not show inside kernels.
        *args: The arguments of a call. Give keywords through `functools.partial`.
        dtype: The type that both operands must have, or several to choose from. It
            may also be given last, without its name.
        allow: Places where products may have any type, in the backward pass too. Each
            is the name of a `jax.named_scope`, a function, a class or a file, or is a
            line as a failure shows it: `"model.py:41"`.
        **options: The options of every assertion.

    Raises:
        AssertionError: A product has an operand of another type.
        MisuseError: No product would be checked, or a kernel or an `ffi_call` may hide
            some.

    Example:
        >>> w = jnp.ones((4, 4), jnp.bfloat16)
        >>> faketools.assert_matmul_dtype(jax.jit(lambda w: w @ w), w, dtype="bfloat16")
        >>> scaled = jax.jit(lambda w: (np.float32(2) * w) @ w)
        >>> faketools.assert_matmul_dtype(scaled, w, dtype="bfloat16")
        Traceback (most recent call last):
        AssertionError: assert_matmul_dtype: 1 of 1 products have operands ...
    """
    given, args = split_last("dtype", dtype, args)
    wanted, places = _dtypes(given), _places(allow)
    stage = unwrapped(program)
    if takes_arguments(unbound(program, (), {})[0]) or (stage and args):
        stage = stage_of("assert_matmul_dtype", program, args)
    if not isinstance(stage, jax.stages.Traced | jax.stages.Lowered):
        hint = " A compiler may have changed its types." if stage else ""
        raise Misuse(
            "program must be a Traced or a Lowered, or a function from jax.jit with "
            f"its arguments, got {brief(program)}.{hint}"
        )
    found = products_of(stage, places)
    checked = {product: n for product, n in found.items() if not product.inside}
    if not checked:
        cause = "allow covers every" if found else "the program has no"
        raise Misuse(f"{cause} product or convolution, so nothing would be checked.")
    wrong = {
        product: count
        for product, count in checked.items()
        if any(operand.dtype not in wanted for operand in product.operands or ())
    }
    if wrong:
        cause = "Look before the first for a wider value, such as a NumPy scalar."
        if all(product.is_backward for product in wrong):
            cause = "A product with a wider result gets a gradient of that type."
        advice = [f"{cause} Name the products that are meant to differ in allow=."]
        if unused := places.difference(*(product.inside for product in found)):
            advice.append(f"No product is in {listing(sorted(map(repr, unused)))}.")
        raise Failure(
            f"{sum(wrong.values())} of {sum(checked.values())} products have operands "
            f"that are not {' or '.join(map(dtype_name, wanted))}",
            *_table(wrong),
            *advice,
        )
    if hidden := {p: count for p, count in checked.items() if p.operands is None}:
        raise Misuse(
            "the products inside these kernels and calls cannot be seen",
            *_table(hidden),
            "Name them in allow=. For a Pallas kernel, pass the jitted function and "
            "its arguments in place of a Lowered.",
        )


def _dtypes(dtype: object) -> list[str]:
    given = list(dtype) if isinstance(dtype, list | tuple) else [dtype]
    try:
        # NumPy would take None and `float` for float64, which is rarely meant, and
        # an array, which is the last argument if dtype was forgotten, for its type.
        if given and not any(
            x is None or x is float or isinstance(x, ARRAYS) for x in given
        ):
            return [np.dtype(_in_full(each)).name for each in given]
    except TypeError:
        pass
    raise Misuse(
        f"dtype must be a dtype such as jnp.bfloat16, or several, got {brief(dtype)}."
    )


def _in_full(dtype: object) -> DTypeLike:
    """Takes a name as failures show it, such as "bf16", and in any letter case."""
    if not isinstance(dtype, str) or len(dtype) < 3:  # NumPy's own codes, such as "f4".
        return cast(DTypeLike, dtype)
    name = re.sub(r"^(b?)fp?(?=\d\d|\d_?e)", r"\1float", dtype.lower())
    return re.sub(r"(?<=\d)e(?=\dm)", "_e", name, count=1)


def _places(allow: object) -> set[str]:
    given = one_or_several(allow)
    if not all(isinstance(place, str) and place for place in given):
        raise Misuse(
            "allow must name scopes, functions, classes, files or lines such as "
            f"'model.py:41', got {brief(allow)}."
        )
    return set(map(str, given))


def _table(products: Mapping[Product, int]) -> list[str]:
    """Has a row for each line and pair of types, with the first product's shapes."""
    alike = collections.defaultdict[object, list[Product]](list)
    for product in products:
        dtypes = tuple(operand.dtype for operand in product.operands or ())
        alike[product.source, product.name, dtypes, product.is_backward].append(product)
    rows = []
    for first, *others in alike.values():
        more = sum(products[product] for product in (first, *others)) - 1
        rows.append(
            (
                os.path.basename(first.source or "an unknown line"),
                first.name + " (backward)" * first.is_backward,
                " x ".join(array_name(*operand) for operand in first.operands or ()),
                f"and {more} more" if more else "",
            )
        )
    return table(rows, len(rows))
