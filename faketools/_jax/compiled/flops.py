"""Counts the arithmetic of a program's matrix products and convolutions.

XLA's own count takes a loop for one turn, which leaves out all but one of a model's
scanned layers, and the compile-only GPU client has no count.
"""

import math

from faketools._jax import jaxprs
from faketools._jax.types import Equation, Jaxpr


def product_flops(jaxpr: Jaxpr) -> int:
    """Returns the count over all devices. A while loop is taken for one turn."""
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: Equation) -> int:
    name, params = equation.primitive.name, equation.params
    shapes = [getattr(each.aval, "shape", ()) for each in equation.invars[:2]]
    if name in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        results: int = math.prod(getattr(equation.outvars[0].aval, "shape", ()))
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            return 2 * results * math.prod(shapes[0][axis] for axis in contracted)
        if name == "conv_general_dilated":
            features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
            return 2 * results * (math.prod(shapes[1]) // max(features, 1))
        # Each element on the left meets one group of those on the right.
        numbers = params["ragged_dot_dimension_numbers"]
        (_, contracted), (_, batch) = numbers.dot_dimension_numbers
        taken = {*contracted, *batch, *numbers.rhs_group_dimensions}
        free = [size for axis, size in enumerate(shapes[1]) if axis not in taken]
        return 2 * math.prod([*shapes[0], *free])
    inner = [product_flops(each) for each in jaxprs.inner_jaxprs(params)]
    if name == "cond":
        return max(inner)
    return sum(inner) * _repeats(equation)


def _repeats(equation: Equation) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return int(params["length"])
    if name == "shard_map":
        manual = params["newly_manual_axes"]
        return int(math.prod(params["mesh"].shape[axis] for axis in manual))
    if name == "pallas_call":
        return math.prod(n for n in params["grid_mapping"].grid if isinstance(n, int))
    return 1
