"""Chooses the interpreter for each kernel."""

import contextlib
import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, cast

import jax
from jax import lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from faketools._hardware import gpu_libraries
from faketools._hardware.description import Hardware
from faketools._jax import meshes
from faketools._jax.extend import core, source_info_util
from faketools._jax.hooks.lowering import Rules
from faketools._jax.names import private
from faketools._jax.types import Equation, LoweringRuleContext
from faketools._mesh.kernels import cudnn, plain, simulated
from faketools._mesh.kernels.kernel import PRIMITIVES, Kernel
from faketools._replicas.core.grid import Grid
from faketools._replicas.stacked.rewrites import REWRITES

# A kernel for a simulator, with its place in a map. See `simulated.lower`.
_in_a_map_p = core.Primitive("simulated_kernel")
_in_a_map_p.multiple_results = True
_in_a_map_p.def_abstract_eval(lambda *_, results, **__: results)


def _placeholder(context: LoweringRuleContext, *operands: object, **_: object) -> Any:
    """lockstep and fake_pmap stack replicas before the accelerator's lowering, too."""
    to_type = functools.partial(private.aval_to_ir_type, context.module_context)
    types = [to_type(aval) for aval in context.avals_out]
    name = _in_a_map_p.name
    return private.custom_call(name, result_types=types, operands=operands).results


mlir.register_lowering(_in_a_map_p, _placeholder)


def lowering_rules(platform: str) -> Rules:
    """Returns the CPU's rules for the kernels of `platform`."""
    rules: Rules = ((_in_a_map_p, _lower_in_a_map),)
    if "jax.experimental.pallas" in sys.modules:  # It is slow to import.
        lower = functools.partial(_lower, platform)
        rules += (private.pallas_call_p, lower), (private.mpmd_map_p, lower)
    if platform == "cuda":
        rules += tuple((p, mlir.lower_fun(f)) for p, f in cudnn.functions().items())
    return rules


@contextlib.contextmanager
def running_on(hardware: Hardware) -> Iterator[None]:
    """Sets up what the kernels of `hardware` need besides `lowering_rules`."""
    with contextlib.ExitStack() as stack:
        if hardware.chip.platform != "cpu":
            rewrite = functools.partial(_for_a_map, hardware.lowering_platform)
            stack.enter_context(REWRITES.on(rewrite))
        if hardware.chip.platform == "gpu":
            stack.enter_context(gpu_libraries.as_if_installed())
            stack.enter_context(cudnn.compiled_when_eager())
            stack.enter_context(REWRITES.on(_without_cudnn))
        yield


@contextlib.contextmanager
def _saying_why_not(kernel: Kernel) -> Iterator[None]:
    try:
        if kernel.uses("prng_random_bits"):  # The simulator would give zeros.
            raise NotImplementedError("only a TPU knows the bits of its own generator")
        yield
    except Exception as error:
        raise NotImplementedError(
            f"fake_mesh cannot run {kernel}, though JAX accepts it: "
            f"{str(error) or repr(error)}. Test its values on the accelerator. "
            "fake_pod and assert_lowers_for check it without running it."
        ) from error


def _lower(
    platform: str, context: LoweringRuleContext, *operands: object, **params: Any
) -> object:
    if params["interpret"]:  # The accelerator would interpret it too.
        rule = private.lowering_rules[context.primitive].rule
        return rule(context, *operands, **params)
    kernel = Kernel.of(params, context.avals_in)
    with _saying_why_not(kernel):
        if kernel.talks and kernel.devices > 1:
            raise NotImplementedError(
                "it copies to devices that are not running with it"
            )
        if _needs_simulator(kernel, platform):
            return simulated.lower(
                kernel, Grid(AbstractMesh((), ())), (), context, *operands
            )
        return plain.lower(kernel, platform, context, *operands)


def _needs_simulator(kernel: Kernel, platform: str) -> bool:
    if kernel.params["mesh"] is not None:
        return True
    if kernel.uses("semaphore_read") and not kernel.talks:  # The simulator lacks it.
        return False
    return platform == "tpu" and (
        kernel.synchronises
        or kernel.writes_prefetched_scalars  # The plain one drops those after a step.
        or bool(kernel.asked_axes)
    )


def _lower_in_a_map(
    context: LoweringRuleContext,
    *operands: object,
    kernel: Kernel,
    grid: Grid,
    together: Sequence[Hashable],
    results: object,
) -> object:
    with _saying_why_not(kernel):
        return simulated.lower(kernel, grid, together, context, *operands)


def _for_a_map(platform: str, equation: Equation) -> Equation:
    """Restates a simulated kernel in terms of collectives, which can be folded."""
    if equation.primitive.name not in PRIMITIVES:
        return equation
    kernel = Kernel.of(equation.params, [atom.aval for atom in equation.invars])
    with equation.ctx.manager:
        grid = Grid(jax.sharding.get_abstract_mesh())
    together = tuple(a for a in grid.sizes if kernel.talks or a in kernel.asked_axes)
    others = tuple(a for a in grid.sizes if a not in together)
    is_simulated = not kernel.interpret and _needs_simulator(kernel, platform)
    if not (together or (others and is_simulated)):
        # JAX hides a kernel's effects, but each device must print for itself.
        prints = [
            e for e in kernel.body.effects if isinstance(e, jax.debug.DebugEffect)
        ]
        return cast(Equation, equation.replace(effects={*equation.effects, *prints}))
    rows = (grid.size_along(together),) if together else ()
    own = (meshes.of_array(v.aval) for v in equation.outvars)
    avals = tuple(jax.core.ShapedArray((*rows, *a.shape), a.dtype) for a in own)

    def call(*args: jax.Array) -> list[jax.Array]:
        # Devices that diverge here are reported at this line.
        source = (kernel.first_contact or equation).source_info
        with source_info_util.user_context(source.traceback):
            results: list[jax.Array] = _in_a_map_p.bind(
                lax.axis_index(others) if others else 0,
                *(lax.all_gather(x, together) if together else x for x in args),
                kernel=kernel,
                grid=grid,
                together=together,
                results=avals,
            )
        if not together:
            return results
        row = lax.axis_index(together)
        return [lax.dynamic_index_in_dim(x, row, keepdims=False) for x in results]

    with grid.inside():
        return _as_a_call(equation, call)


def _without_cudnn(equation: Equation) -> Equation:
    """Stacking would use JAX's rule for vmap, which takes only some operands."""
    if not (function := cudnn.functions().get(equation.primitive)):
        return equation
    with meshes.no_mesh():
        return _as_a_call(equation, functools.partial(function, **equation.params))


def _as_a_call(equation: Equation, function: cudnn.Function) -> Equation:
    arrays = [meshes.of_array(atom.aval) for atom in equation.invars]
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays]
    (call,) = jax.make_jaxpr(jax.jit(function))(*shapes).eqns
    return cast(
        Equation, equation.replace(primitive=call.primitive, params=call.params)
    )
