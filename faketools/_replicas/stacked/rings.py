"""Keeps the blocks that pass round a ring from being stored for each turn.

Under `grad`, a `scan` saves each turn's carry for the backward pass. If that carry only
goes from replica to replica, as the keys of ring attention do, then each replica saves
what all others hold, and memory grows with the square of the ring. But every turn is
the first one in another order, so both loops read the first instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from faketools._jax.extend import core
from faketools._jax.types import Equation, Jaxpr
from faketools._replicas.core import collectives
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked.values import Axis, Stacked, axes_of


class History(NamedTuple):
    """What a carry held at the start of each turn."""

    first: Stacked
    axis: Axis
    # For each turn and each replica, the replica whose first value that is.
    origins: NDArray[np.int32]

    def at(self, origins: jax.Array) -> Stacked:
        """Takes one row of `origins`."""
        dim = self.first.axes.index(self.axis)
        array = jnp.take(self.first.array, origins, dim, mode="clip")
        return self.first._replace(array=array)

    def of_all_turns(self) -> Stacked:
        rows = jax.vmap(lambda row: self.at(row).array, out_axes=len(self.first.axes))
        return self.first._replace(array=rows(self.origins))


Histories = dict[int, tuple[Stacked, History]]
"""By the identity of the array of all turns, which the entry keeps alive."""


def histories_of(
    scan: Equation, grid: Grid, constants: int, start: Sequence[Stacked]
) -> tuple[dict[int, History], dict[int, History]]:
    """Returns the carries that only go round, and the outputs that save them."""
    body: Jaxpr = scan.params["jaxpr"]
    makers = {each.outvars[0]: each for each in body.eqns if each.outvars}
    carries, saved = dict[int, History](), dict[int, History]()
    turn = zip(start, body.invars[constants:], body.outvars, strict=False)
    for index, (first, before, after) in enumerate(turn):
        maker = makers.get(after) if isinstance(after, core.Var) else None
        if (
            not maker
            or maker.primitive.name != "ppermute"
            or maker.invars[0] is not before
        ):
            continue
        if history := _history(first, maker, grid, scan):
            carries[index] = history
            outputs = enumerate(body.outvars[len(start) :])
            saved |= {i: history for i, output in outputs if output is before}
    return carries, saved


def _history(
    first: Stacked, ppermute: Equation, grid: Grid, scan: Equation
) -> History | None:
    names = collectives.axis_names(ppermute.params)
    if len(names) != 1 or not (axes := axes_of(grid.mesh, grid.own(names))):
        return None
    sources, targets = np.array(ppermute.params["perm"], np.int32).reshape(-1, 2).T
    everyone = np.arange(axes[0].size, dtype=np.int32)
    if not all(np.array_equal(np.sort(side), everyone) for side in (sources, targets)):
        return None
    senders = sources[np.argsort(targets)]
    origins = np.empty((scan.params["length"], len(everyone)), np.int32)
    for row in origins[::-1] if scan.params["reverse"] else origins:
        row[:], everyone = everyone, everyone[senders]
    return History(first.widened(axes), axes[0], origins)
