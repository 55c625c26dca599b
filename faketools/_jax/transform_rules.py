"""Tells JAX's transformations how to see inside a primitive that holds a jaxpr.

Most tables of rules are private, and their signatures differ between versions.
"""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import jax
from jax.experimental import checkify
from jax.interpreters import partial_eval

from faketools._jax import jaxprs
from faketools._jax.extend import core
from faketools._jax.jaxprs import Flags
from faketools._jax.names import private
from faketools._jax.types import Equation, Jaxpr, Primitive

Arrays = Sequence[jax.Array]


def def_key_reuse_rule(primitive: Primitive, inner: Callable[..., Jaxpr]) -> None:
    """Tells `jax.debug_key_reuse` that a primitive uses keys as `inner(**params)`."""
    checker = private.key_reuse
    checker.key_reuse_signatures[primitive] = checker.DynamicKeyReuseSignature(
        lambda equation: checker.jaxpr_type_signature(inner(**equation.params).jaxpr)
    )


def def_checkify_rule(
    primitive: Primitive, rule: Callable[..., tuple[Arrays, jax.tree_util.PyTreeDef]]
) -> None:
    """Registers `rule(add_checks, error_leaves, *args, **params)` with checkify.

    It returns the flat results and their tree, where `add_checks(jaxpr)` gives the
    jaxpr that takes and returns the error's leaves first, and that tree.
    """

    def checked(*args: object, **params: object) -> object:
        # Some versions pass a context before the error.
        at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
        context, (error, enabled, *operands) = args[:at], args[at:]
        leaves, tree = jax.tree.flatten(error)

        def add_checks(jaxpr: Jaxpr) -> tuple[Jaxpr, jax.tree_util.PyTreeDef]:
            avals = [*map(jax.typeof, leaves), *jaxpr.in_avals]
            convert = private.jaxpr_to_checkify_jaxpr
            result, out_tree, _ = convert(*context, jaxpr, enabled, tree, *avals)
            return result, out_tree

        results, out_tree = rule(add_checks, leaves, *operands, **params)
        return jax.tree.unflatten(out_tree, results)

    private.checkify_rules[primitive] = checked


class Halves(NamedTuple):
    """A jaxpr that was split in two. Residuals go from the first to the second."""

    # Returns the early outputs, then the residuals.
    early: Jaxpr
    # Takes the residuals, then the late inputs.
    late: Jaxpr
    # Which outputs `late` has.
    late_outputs: list[bool]


def def_linearize_rule(
    primitive: Primitive,
    rule: Callable[..., tuple[Arrays, Flags, Arrays, Callable[..., Sequence[object]]]],
) -> None:
    """Registers `rule(linearize, has_tangent, *primals, **params)` for reverse mode.

    `linearize(jaxpr)` gives its `Halves`. The rule returns the results, which of them
    have a tangent, the residuals, and `(residuals, tangents) -> tangents`.
    """
    ad = private.ad
    # Newer versions have a second kind of residual, which is passed last.
    structured = "structured_residuals" in inspect.get_annotations(ad.LinearizeTrace)

    def linearized(
        is_vjp: bool, has_tangent: Flags, *primals: jax.Array, **params: object
    ) -> tuple[object, ...]:
        def linearize(jaxpr: Jaxpr) -> Halves:
            forward, _, gets_tangent, residuals, linear = ad.linearize_jaxpr(
                jaxpr, has_tangent, allow_fwds=False, is_vjp=is_vjp
            )
            tangents = range(len(residuals), len(residuals) + sum(has_tangent))
            first = [i not in tangents for i in range(len(linear.in_avals))]
            move = private.move_binders_to_front
            return Halves(forward, move(linear, first), list(gets_tangent))

        *known, push = rule(linearize, has_tangent, *primals, **params)
        if structured:
            return *known, None, lambda saved, _, *tangents: push(saved, tangents)
        return *known, lambda saved, *tangents: push(saved, tangents)

    private.primitive_linearizations[primitive] = linearized


def _rebuilt(
    equation: Equation,
    inputs: Iterable[jaxprs.Atom],
    outputs: Iterable[core.Var],
    params: Mapping[str, object],
) -> Equation:
    invars = list(inputs)
    _, effects = equation.primitive.abstract_eval(*(v.aval for v in invars), **params)
    rebuilt: Equation = equation.replace(
        invars=invars, outvars=list(outputs), params=dict(params), effects=effects
    )
    return rebuilt


def def_dce_rule(
    primitive: Primitive, rule: Callable[..., tuple[list[bool], Mapping[str, object]]]
) -> None:
    """Registers `rule(used_outputs, **params)` for dropping dead code.

    It returns which inputs are used, and the parameters for those alone.
    """

    def pruned(used: Flags, *args: Equation) -> tuple[list[bool], Equation | None]:
        equation = args[-1]  # Some versions first say which references are live.
        if not any(used) and not private.has_effects(equation):
            return [False] * len(equation.invars), None
        needed, params = rule(used, **equation.params)
        inputs = compress(equation.invars, needed)
        outputs = compress(equation.outvars, used)
        return needed, _rebuilt(equation, inputs, outputs, params)

    partial_eval.dce_rules[primitive] = pruned  # type: ignore[assignment]


def def_checkpoint_rule(
    primitive: Primitive,
    rule: Callable[..., tuple[Mapping[str, object], Mapping[str, object]]],
) -> None:
    """Registers `rule(split, known_inputs, **params)` for a checkpoint's policy.

    `split(jaxpr)` gives its `Halves`, and which outputs the early half has. The rule
    returns the parameters for each half. The late half takes all the inputs.
    """
    split_by_policy = private.partial_eval.partial_eval_jaxpr_custom

    def split_equation(
        policy: object, unknown_in: Flags, late_in: Flags, equation: Equation
    ) -> tuple[object, ...]:
        known_in, outputs = [not each for each in unknown_in], list[Flags]()

        def split(jaxpr: Jaxpr) -> tuple[Halves, Flags]:
            early, late, unknown, has_late, _ = split_by_policy(
                jaxpr.jaxpr, unknown_in, True, False, False, policy
            )
            outputs[:] = [not each for each in unknown], has_late
            halves = Halves(jaxprs.closed(early), jaxprs.closed(late), has_late)
            return halves, outputs[0]

        early, late = rule(split, known_in, **equation.params)
        known_out, late_out = outputs
        early_inputs = list(compress(equation.invars, known_in))
        avals, _ = primitive.abstract_eval(*(v.aval for v in early_inputs), **early)
        residuals = [core.Var(aval) for aval in avals[sum(known_out) :]]
        early_outputs = [*compress(equation.outvars, known_out), *residuals]
        late_inputs = [*residuals, *equation.invars]
        # Inputs that the backward pass has no other way to get are saved too.
        saved = [
            v
            for v, has in zip(equation.invars, late_in, strict=True)
            if isinstance(v, core.Var) and not has
        ]
        return (
            _rebuilt(equation, early_inputs, early_outputs, early),
            _rebuilt(equation, late_inputs, compress(equation.outvars, late_out), late),
            [not each for each in known_out],
            late_out,
            saved + residuals,
        )

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = split_equation  # type: ignore[assignment]


def def_remat_rule(
    primitive: Primitive,
    rule: Callable[..., tuple[Arrays, Arrays, Callable[..., Arrays]]],
) -> None:
    """Registers `rule(split, *args, **params)` for a policy under `jax_remat3`.

    `split(jaxpr)` gives its `Halves`. The rule returns the results, the residuals,
    and `(residuals, args) -> results`. A JAX whose shard_map lacks this gets no rule.
    """
    remat = private.remat

    def saved(trace: object, *args: jax.Array, **params: object) -> tuple[object, ...]:
        def split(jaxpr: Jaxpr) -> Halves:
            options = operator.attrgetter("policy", "custom_vjp_rules")(trace)
            early, late, _ = remat.remat_jaxpr(jaxpr, *options, allow_fwds=False)
            return Halves(early, late, [True] * len(late.out_avals))

        results, residuals, again = rule(split, *args, **params)
        return results, residuals, lambda saved, *args: again(saved, args)

    if "process_shard_map" in vars(remat.RematTrace):
        remat.rules[primitive] = saved
