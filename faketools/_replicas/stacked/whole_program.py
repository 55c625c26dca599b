"""Runs a program that was written for a mesh on one device.

JAX has already traced and transformed the program, so its types, errors and gradients
are JAX's own. Here its shardings are dropped, and each `shard_map` is cut into blocks.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh

from faketools._jax import jaxprs, meshes
from faketools._jax.names import private
from faketools._jax.types import Aval, Equation, Jaxpr
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked import blocks, control_flow
from faketools._replicas.stacked.interpreter import Interpreter
from faketools._replicas.stacked.messages import Messages
from faketools._replicas.stacked.sums import Products
from faketools._replicas.stacked.values import (
    Axis,
    Stacked,
    axes_of,
    in_order,
    whole_axes,
)
from faketools._util.prng_keys import is_key

_NO_MAP = Grid(AbstractMesh((), ()))
# An assertion looks at every device's copy. A callback is given the first device's.
_CHECKS = frozenset({"check", "faketools_check"})
HOST_CALLS = _CHECKS | {"debug_callback", "debug_print", "io_callback", "pure_callback"}

# A value, and the axes along which its copies may differ.
Copies = tuple[Stacked, Sequence[Axis]]


@dataclasses.dataclass(eq=False)
class Drift:
    """What a program does with the copies of a value, which may have drifted apart.

    The engine computes with each copy in full. That is what real devices do only as
    long as the partitioner does not share that work out among them.
    """

    # Asked when the program runs: whether a host call would see other values on real
    # devices, given whether the copies that it takes have been computed with.
    misleads: Callable[[bool], bool] = bool
    # The primitives that took copies, and whose work could be shared out.
    uses: set[str] = dataclasses.field(default_factory=set)
    # For each time that copies from one mesh went into a `shard_map` over another,
    # whether they differ in fact.
    lost: list[jax.Array | bool] = dataclasses.field(default_factory=list)
    # The values in which copies first appear, each with the axes of its copies.
    sources: list[Copies] = dataclasses.field(default_factory=list)
    # A value from any other trace, as of a loop's body, cannot be kept.
    trace: object = dataclasses.field(default_factory=lambda: private.trace_ctx.trace)


@dataclasses.dataclass(frozen=True)
class _Watching(Interpreter):
    drift: Drift = dataclasses.field(default_factory=Drift)

    def _apply(
        self, equation: Equation, args: list[Stacked], products: Products
    ) -> list[Stacked]:
        name, drift = equation.primitive.name, self.drift
        given = self._copies(args, equation.invars)
        copies = {axis for _, axes in given for axis in axes}
        if name == "shard_map":
            mesh = equation.params["mesh"]
            if not copies <= set(axes_of(mesh, mesh.axis_names)):
                drift.lost.append(not self._is_outermost or any_differ(given))
        if not self.grid.sizes and name not in control_flow.RULES:
            self._guard_host_call(equation, given)
        results = super()._apply(equation, args, products)
        if name == "shard_map" or name in control_flow.RULES:
            return self._noted(equation, results)
        computes = copies and (results or name not in HOST_CALLS)
        if computes and any(value.shape for value in (*args, *results)):
            drift.uses.add(name)
        return results

    def _local(self, equation: Equation, args: list[Stacked]) -> list[Stacked]:
        if equation.primitive.name not in _CHECKS:
            return super()._local(equation, args)
        return self._one_by_one(
            equation, args, in_order({*self.axes, *whole_axes(args)})
        )

    def _guard_host_call(self, equation: Equation, copies: list[Copies]) -> None:
        """Raises at run time, where real devices might show the host other values."""
        drift, inner = self.drift, jaxprs.inner_jaxprs(equation.params)
        branches = [] if self.active is None else [(self.active, self.active.axes)]
        if not (copies or drift.lost or any(axes for _, axes in branches)):
            return
        inside = (each for jaxpr in inner for each in jaxprs.equations(jaxpr))
        calls = (x for x in (equation, *inside) if x.primitive.name in HOST_CALLS)
        if (call := next(calls, None)) is None:
            return
        # A later operation counts only in a loop, whose next turn comes back here.
        uses = [*drift.uses] if self._is_outermost else drift.uses
        is_placed = call.params.get("sharding") is not None
        line, misleads = jaxprs.source_line(call.source_info), drift.misleads

        def refuse(is_sure: jax.Array) -> None:
            if is_sure or is_placed or misleads(bool(uses)):
                raise NotImplementedError(
                    f"fake_mesh does not know what the callback or assertion at {line} "
                    "would be given. Its values come from an array whose copies "
                    "differ between devices, as after check_vma=False. Find that array "
                    "with assert_replicas_equal, or use fake_devices."
                )

        is_sure = jnp.array([any_differ(branches), *drift.lost]).any()
        report = lambda: jax.debug.callback(refuse, is_sure)
        lax.cond(is_sure | any_differ(copies), report, lambda: None)

    @property
    def _is_outermost(self) -> bool:
        return private.trace_ctx.trace is self.drift.trace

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
        if self._is_outermost:
            self.drift.sources += self._copies(results, equation.outvars)
        return results

    def _copies(
        self, values: Sequence[Stacked], atoms: Sequence[jaxprs.Atom]
    ) -> list[Copies]:
        return [
            (value, axes)
            for value, atom in zip(values, atoms, strict=True)
            if value.axes and (axes := blocks.copy_axes(value, atom.aval, self.axes))
        ]


def any_differ(copies: Sequence[Copies]) -> jax.Array:
    """Whether any of the values differs in fact along its axes."""
    flags = (_differs(value, axes) for value, axes in copies if axes)
    return jnp.array([False, *flags]).any()


def _differs(value: Stacked, along: Sequence[Axis]) -> jax.Array:
    if value.array.dtype == jax.dtypes.float0:
        return jnp.array(False)
    if is_key(value.array):
        value = Stacked(jax.random.key_data(value.array), value.axes)
    axes = whole_axes([value])
    each, first = value.over(axes), value.without(along).over(axes)
    return ~(lax.eq(each, first) | (jnp.isnan(each) & jnp.isnan(first))).all()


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
