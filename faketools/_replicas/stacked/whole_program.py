"""Runs a program that was written for a mesh on one device.

JAX has already traced and transformed the program, so its types, errors and gradients
are JAX's own. Here its shardings are dropped, and each `shard_map` is cut into blocks.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh

from faketools._jax import jaxprs, meshes
from faketools._jax.names import private
from faketools._jax.types import Aval, Equation, Jaxpr
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked import blocks, control_flow
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.messages import Messages
from faketools._replicas.stacked.sums import Products
from faketools._replicas.stacked.values import Axis, Stacked, axes_of

_NO_MAP = Grid(AbstractMesh((), ()))


@dataclasses.dataclass(eq=False)
class Drift:
    """What a program does with the copies of a value, which may have drifted apart.

    The engine computes with each copy in full. That is what real devices do only as
    long as the partitioner does not share that work out among them.
    """

    # Whether copies went into an operation that could be shared out.
    is_computed_with: bool = False
    # Whether copies from one mesh went into a `shard_map` over another.
    is_lost: bool = False
    # The values in which copies first appear, each with the axes of its copies.
    sources: list[tuple[Stacked, list[Axis]]] = dataclasses.field(default_factory=list)
    # A value from any other trace, as of a loop's body, cannot be kept.
    trace: object = dataclasses.field(default_factory=lambda: private.trace_ctx.trace)


@dataclasses.dataclass(frozen=True)
class _Watching(Interpreter):
    drift: Drift = dataclasses.field(default_factory=Drift)

    def _apply(
        self, equation: Equation, args: list[Stacked], products: Products
    ) -> list[Stacked]:
        name, drift = equation.primitive.name, self.drift
        results = super()._apply(equation, args, products)
        copies = {a for _, axes in self._copies(args, equation.invars) for a in axes}
        if name == "shard_map":
            mesh = equation.params["mesh"]
            drift.is_lost |= not copies <= set(axes_of(mesh, mesh.axis_names))
        elif name not in control_flow.RULES:
            if copies and any(value.shape for value in (*args, *results)):
                drift.is_computed_with = True
            return results
        return self._noted(equation, results)

    def _call(
        self,
        equation: Equation,
        args: list[Stacked],
        messages: Messages,
        products: Products,
    ) -> list[Stacked]:
        results = super()._call(equation, args, messages, products)
        return self._noted(equation, results)  # It may have had a trace of its own.

    def _noted(self, equation: Equation, results: list[Stacked]) -> list[Stacked]:
        if private.trace_ctx.trace is self.drift.trace:
            self.drift.sources += self._copies(results, equation.outvars)
        return results

    def _copies(
        self, values: Sequence[Stacked], atoms: Sequence[jaxprs.Atom]
    ) -> list[tuple[Stacked, list[Axis]]]:
        return [
            (value, axes)
            for value, atom in zip(values, atoms, strict=True)
            if value.axes and (axes := blocks.copy_axes(value, atom.aval, self.axes))
        ]


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Stacked], platform: str, drift: Drift | None = None
) -> list[Stacked]:
    """Applies a closed jaxpr to whole arrays, whose types name no mesh.

    Call it while tracing. An argument or result has axes only where devices hold
    different things for the same elements: parts of an unreduced value, or copies
    that may differ. References, as arguments or constants, are updated in place.
    What becomes of such copies is noted in `drift`.
    """
    with jax.disable_jit(False), jax.debug_key_reuse(False), meshes.no_mesh():
        interpreter = _Watching(_NO_MAP, platform, drift=drift or Drift())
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
