"""Which replicas are running an equation, as the rules of the interpreter see it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from faketools._jax.types import Jaxpr
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked.rings import Histories
from faketools._replicas.stacked.values import Axis, Stacked, axes_of, mapped


@dataclasses.dataclass(frozen=True)
class Replicas(abc.ABC):
    """The replicas of the enclosing maps. Outside any map there is just one."""

    grid: Grid
    platform: str
    # A boolean for each replica, or None where all are known to be running.
    active: Stacked | None = None
    histories: Histories = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def run(self, jaxpr: Jaxpr, args: Sequence[Stacked]) -> list[Stacked]:
        """Runs one replica's jaxpr for all of them."""

    @functools.cached_property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.grid.mesh, self.grid.sizes)

    def among_active(self, mask: Stacked) -> Stacked:
        """Returns `mask`, false for the replicas that are not running."""
        if self.active is None:
            return mask
        return mapped(lambda a, b: [a & b], [mask, self.active])[0]

    def only(self, mask: Stacked) -> Self:
        """Returns those of the running replicas for which `mask` is true."""
        return dataclasses.replace(self, active=self.among_active(mask))

    def name_of(self, replica: int) -> str:
        """Returns "replica 3", with its coordinates if there are several axes."""
        if len(self.grid.sizes) < 2:
            return f"replica {replica}"
        position = self.grid.position(replica).items()
        return f"replica {replica} ({', '.join(f'{a}={i}' for a, i in position)})"

    def raise_if(
        self, failed: jax.Array, report: Callable[..., None], *values: Stacked
    ) -> None:
        """When the program runs, calls `report` with a row for each replica."""

        def call() -> None:
            rows = (value.rows(self.axes) for value in values)
            jax.debug.callback(lambda *xs: report(*map(np.asarray, xs)), *rows)

        lax.cond(jnp.any(failed), call, lambda: None)
