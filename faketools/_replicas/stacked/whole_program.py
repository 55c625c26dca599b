"""Runs a program that was written for a mesh on one device.

JAX has already traced and transformed the program, so its types, errors and gradients
are JAX's own. Here its shardings are dropped, and each `shard_map` is cut into blocks.
"""

from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh

from faketools._jax import jaxprs, meshes
from faketools._jax.types import Aval, Jaxpr
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked import blocks
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.values import Stacked

_NO_MAP = Grid(AbstractMesh((), ()))


def evaluate(jaxpr: Jaxpr, args: Sequence[Stacked], platform: str) -> list[Stacked]:
    """Applies a closed jaxpr to whole arrays, whose types name no mesh.

    Call it while tracing. An argument or result has axes only where devices hold
    different things for the same elements: parts of an unreduced value, or copies
    that may differ. References, as arguments or constants, are updated in place.
    """
    with jax.disable_jit(False), jax.debug_key_reuse(False), meshes.no_mesh():
        interpreter = Interpreter(_NO_MAP, platform)
        if not any(jaxprs.is_ref(v.aval) for v in (*jaxpr.constvars, *jaxpr.invars)):
            return interpreter.run(jaxprs.without_refs(jaxpr), args)
        constants = [Stacked(meshes.constant_without_mesh(c)) for c in jaxpr.consts]
        values, jaxpr = [*constants, *args], jaxprs.with_constants_first(jaxpr)
        refs = []
        for i, aval in enumerate(jaxpr.in_avals):
            if jaxprs.is_ref(aval):
                refs.append((values[i].array, aval))
                values[i] = unfolded(values[i].array[...], aval)
        results = interpreter.run(jaxprs.discharged(jaxpr), values)
        count = len(jaxpr.out_avals)
        for (ref, aval), last in zip(refs, results[count:], strict=True):
            ref[...] = folded(last, aval)
        return results[:count]


def folded(value: Stacked, aval: Aval) -> jax.Array:
    """Returns the sum of a value's parts, and of its copies the first."""
    with meshes.no_mesh():
        return blocks.summed(value, blocks.unreduced_axes(aval)).first()


def unfolded(array: jax.Array, aval: Aval) -> Stacked:
    """Returns a value that folds to `array`. Of its parts, the first has it all."""
    with meshes.no_mesh():
        return blocks.as_parts(Stacked(array), blocks.unreduced_axes(aval))
