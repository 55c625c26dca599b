"""A `pallas_call`, and what its body needs of an interpreter."""

import dataclasses
import functools
import types
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from faketools._jax import jaxprs, meshes
from faketools._jax.hooks.patch import wrapped
from faketools._jax.names import Names, private
from faketools._jax.types import Aval, Equation, Jaxpr

# These are what `pl.pallas_call` binds, and `pl.kernel` and `pl.core_map`.
PRIMITIVES = ("pallas_call", "mpmd_map")
_SYNCHRONISING = ("dma_", "semaphore_", "get_barrier_semaphore", "emit_pipeline")


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """Holds the parameters of a `pallas_call`, with `interpret` apart."""

    params: Mapping[str, Any]
    interpret: object

    @staticmethod
    def of(params: Mapping[str, Any], operands: Sequence[Aval]) -> "Kernel":
        """Takes the parameters of either of `PRIMITIVES`."""
        if "meshes" in params:
            # Only a lowering rule restates it. Of its context, that reads the types.
            context = types.SimpleNamespace(avals_in=operands)
            with wrapped(Names.lower_pallas_call, lambda *_, **restated: restated):
                params = private.mpmd_map_as_pallas_call(context, *operands, **params)
        params = dict(params)
        interpret = params.pop("interpret")
        return Kernel(params, interpret)

    def __str__(self) -> str:
        return f"the kernel {self.body.debug_info.func_src_info}"

    @property
    def body(self) -> Jaxpr:
        body: Jaxpr = self.params["jaxpr"]
        return body

    @property
    def mapping(self) -> Any:
        """Pallas's `GridMapping`: the grid, and each operand's blocks."""
        return self.params["grid_mapping"]

    @functools.cached_property
    def equations(self) -> list[Equation]:
        """Those of the body and of the index maps, at every depth."""
        maps = [block.index_map_jaxpr for block in self.mapping.block_mappings]
        return [e for jaxpr in (self.body, *maps) for e in jaxprs.equations(jaxpr)]

    def uses(self, *prefixes: str) -> bool:
        return any(e.primitive.name.startswith(prefixes) for e in self.equations)

    @property
    def synchronises(self) -> bool:
        return self.uses(*_SYNCHRONISING)

    @property
    def has_debug_checks(self) -> bool:
        is_on = private.debug_checks_on()
        return is_on and any(e.primitive.name == "check" for e in self.equations)

    @property
    def asked_axes(self) -> set[Hashable]:
        """The axes, of the mesh or of the grid, on which it asks for its position."""
        asking = [e for e in self.equations if e.primitive.name == "axis_index"]
        return {e.params["axis_name"] for e in asking}

    @property
    def talks(self) -> bool:
        """Whether it copies to another device, or signals one."""
        return any(map(_names_a_device, self.equations))

    @property
    def first_contact(self) -> Equation | None:
        """Where it first talks to another device, or else asks for its position."""
        asking = (e for e in self.equations if e.primitive.name == "axis_index")
        return next(filter(_names_a_device, self.equations), next(asking, None))

    @property
    def devices(self) -> int:
        """How many the map around it has."""
        shardings = (meshes.sharding_in_type(v.aval) for v in self.body.invars)
        return max((each.mesh.size for each in shardings if each), default=1)

    def writes(self, number: int) -> bool:
        """Whether it writes to that one of its arguments."""
        reference = self.body.invars[number]
        return any(
            isinstance(effect, private.write_effect) and effect.input is reference
            for effect in self.body.effects
        )

    @property
    def writes_prefetched_scalars(self) -> bool:
        return any(map(self.writes, range(self.mapping.num_index_operands)))


def _names_a_device(equation: Equation) -> bool:
    operands, params = equation.invars, equation.params
    if equation.primitive.name == "dma_start":
        return jax.tree.unflatten(params["tree"], operands)[-1] is not None
    if equation.primitive.name == "semaphore_signal":
        return jax.tree.unflatten(params["args_tree"], operands)[-2] is not None
    return False
