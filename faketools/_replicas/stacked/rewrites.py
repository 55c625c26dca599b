"""Lets a feature change an equation while it still has one replica's types.

Once replicas are stacked, nothing shows that a matrix was a vector on each device.
"""

import contextlib
from collections.abc import Callable

from faketools._jax.types import Equation
from faketools._util.shared_patch import SharedPatch

Rewrite = Callable[[Equation], Equation]

REWRITES: SharedPatch[Rewrite] = SharedPatch(lambda _: contextlib.nullcontext())


def rewritten(equation: Equation) -> Equation:
    for rewrite in REWRITES.settings():
        equation = rewrite(equation)
    return equation
