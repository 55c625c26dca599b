"""Counts the arithmetic of a program's matrix products, convolutions and kernels.

XLA's own count takes a loop for one turn, which leaves out all but one of a model's
scanned layers, and the compile-only GPU client has no count.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr

Shape = tuple[int, ...]


class Work(NamedTuple):
    """The arithmetic of one call of a program, over all devices.

    Attributes:
        flops: Takes the larger branch of a cond, and a while loop for one turn.
        least: What is done whatever the data: the smaller branch, and no turn.
        open_ended: Whether the data decides how often some of `flops` is done.
        bits: The width of the narrowest elements that a product may be given.
    """

    flops: int = 0
    least: int = 0
    open_ended: bool = False
    bits: int = 64

    def times(self, count: int) -> "Work":
        return self._replace(flops=self.flops * count, least=self.least * count)

    def any_number_of_times(self) -> "Work":
        return self._replace(least=0, open_ended=self.flops > 0)


def product_flops(jaxpr: Jaxpr) -> Work:
    return _Counter().of(jaxpr)


class _Counter:
    """Visits a jaxpr once, however many layers call it."""

    def __init__(self) -> None:
        self._known: dict[int, Work] = {}

    def of(self, jaxpr: Jaxpr) -> Work:
        if (key := id(jaxpr.eqns)) not in self._known:
            self._known[key] = _total(self._of_equations(jaxpr))
        return self._known[key]

    def _of_equations(self, jaxpr: Jaxpr) -> Iterator[Work]:
        """XLA may compute once what is written twice, so `least` leaves out repeats."""
        first: dict[object, Equation] = {}
        same: dict[object, object] = {}
        for equation in jaxpr.eqns:
            work = self._of_equation(equation)
            operands = [
                str(x) if isinstance(x, core.Literal) else same.get(x, x)
                for x in equation.invars
            ]
            key = equation.primitive, *operands, *_settings(equation)
            if not equation.effects and _is_hashable(key):
                earlier = first.setdefault(key, equation)
                if earlier is not equation:
                    same.update(zip(equation.outvars, earlier.outvars, strict=True))
                    work = work._replace(least=0)
            yield work

    def _of_equation(self, equation: Equation) -> Work:
        name, params = equation.primitive.name, equation.params
        if (own := _own_work(equation)) is not None:
            return own
        inner = [self.of(each) for each in jaxprs.inner_jaxprs(params)]
        if not inner:
            # XLA makes an 8-bit product of one whose operands were widened from fp8.
            narrow = (t for t in _types(equation) if jnp.issubdtype(t, jnp.floating))
            is_cast = name == "convert_element_type"
            return Work(bits=_narrowest(narrow)) if is_cast else Work()
        work = _total(inner)
        if stated := int(getattr(params.get("cost_estimate"), "flops", 0)):
            return Work(stated, stated, bits=work.bits)
        if name == "cond":
            flops, least = max(w.flops for w in inner), min(w.least for w in inner)
            return work._replace(flops=flops, least=least)
        if name == "while":
            return work.any_number_of_times()
        if name == "scan":
            return work.times(int(params["length"]))
        if name == "shard_map":
            manual = params["newly_manual_axes"]
            return work.times(math.prod(params["mesh"].shape[a] for a in manual))
        if name == "pallas_call":
            grid = params["grid_mapping"].grid
            fixed = [size for size in grid if isinstance(size, int)]
            work = work.times(math.prod(fixed))
            return work if len(fixed) == len(grid) else work.any_number_of_times()
        return work


def _settings(equation: Equation) -> Iterable[object]:
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        # Each call, as of relu, is traced anew and has new functions for its rules.
        return [equation.params["call_jaxpr"].debug_info.func_src_info]
    return equation.params.items()


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def _total(parts: Iterable[Work]) -> Work:
    flops, least, open_ended, bits = zip(Work(), *parts, strict=True)
    return Work(sum(flops), sum(least), any(open_ended), min(bits))


def _own_work(equation: Equation) -> Work | None:
    """Returns None for an operation that is not itself a product."""
    name, params = equation.primitive.name.removesuffix("_wrapper"), equation.params
    if name not in _PRODUCTS:
        return None
    left, right, result = (
        tuple(getattr(each.aval, "shape", ()))
        for each in (*equation.invars[:2], equation.outvars[0])
    )
    if not all(isinstance(size, int) for size in (*left, *right, *result)):
        return Work()  # An export with symbolic shapes, which is never called.
    if name in ("dot_general", "scaled_dot"):
        (contracted, _), _ = params["dimension_numbers"]
        products = math.prod(result) * math.prod(left[axis] for axis in contracted)
    elif name == "scaled_matmul":
        products = math.prod(result) * left[-1]
    elif name == "conv_general_dilated":
        products = _convolution(equation, left, right, result)
    elif name == "ragged_dot_general":
        # Each element on the left meets one group of those on the right.
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        taken = {*contracted, *batch, *numbers.rhs_group_dimensions}
        free = [size for axis, size in enumerate(right) if axis not in taken]
        products = math.prod([*left, *free])
    else:
        return _attention(equation, left, right)
    return Work(2 * products, 2 * products, bits=_narrowest(_types(equation)))


_PRODUCTS = {
    "dot_general",
    "scaled_dot",
    "scaled_matmul",
    "conv_general_dilated",
    "ragged_dot_general",
    "dot_product_attention_fwd",
    "dot_product_attention_bwd",
}


def _convolution(equation: Equation, image: Shape, kernel: Shape, result: Shape) -> int:
    """Counts as XLA does: no product with padding, or with the gaps of a dilation."""
    params = equation.params
    (_, _, *in_axes), (_, features, *window), (batch, channels, *out_axes) = params[
        "dimension_numbers"
    ]
    products: int = result[batch] * result[channels] * kernel[features]
    for i, (low, _) in enumerate(params["padding"]):
        gap, stride = params["lhs_dilation"][i], params["window_strides"][i]
        starts = np.arange(result[out_axes[i]]) * stride - low
        met = 0
        for tap in range(kernel[window[i]]):
            places = starts + tap * params["rhs_dilation"][i]
            inside = (places >= 0) & (places < image[in_axes[i]] * gap)
            met += int(np.count_nonzero(inside & (places % gap == 0)))
        products *= met
    return products


def _attention(equation: Equation, query: Shape, key: Shape) -> Work:
    """Counts cuDNN's fused attention, which skips what a mask hides."""
    params = equation.params
    length = key[1 if params["layout"] == 0 else 2]  # The heads come third, or second.
    # Going backward it computes the scores again, and four gradients.
    count = 5 if "bwd" in equation.primitive.name else 2
    flops = 2 * count * math.prod(query) * length
    mask = "other" if params["sliding_window_length"] else params["mask_type"].name
    least = {"NO_MASK": flops, "CAUSAL": flops // 2 * (query[1:3] == key[1:3])}
    return Work(flops, least.get(mask, 0), bits=_narrowest(_types(equation)))


def _types(equation: Equation) -> Iterator[np.dtype[np.generic]]:
    for each in equation.invars[:2]:
        if isinstance(dtype := getattr(each.aval, "dtype", None), np.dtype):
            yield dtype


def _narrowest(types: Iterable[np.dtype[np.generic]]) -> int:
    return min(map(jax.dtypes.itemsize_bits, types), default=64)
