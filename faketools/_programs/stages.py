"""Gets from what a user passes as a program to JAX's stage, and to its HLO."""

import copy
import inspect
from collections.abc import Mapping
from types import MemberDescriptorType

import jax
from jax.stages import Compiled, Lowered, Traced

from faketools._jax.compiled import executables, fake_programs
from faketools._jax.compiled.jit_arguments import is_jitted
from faketools._jax.hooks.tiles import shows_tiles_to_cpu
from faketools._jax.unknowns import Aspect, why_unknown
from faketools._programs import hlo, inner_call
from faketools._util.text import brief

Stage = Traced | Lowered | Compiled


def unwrapped(program: object, _depth: int = 3) -> Stage | None:
    """Returns the JAX stage that `program` is, or that it holds as its only one.

    Libraries that wrap jit return wrappers from `lower` and `compile` too.
    """
    if isinstance(program, Traced | Lowered | Compiled):
        return program
    if not _depth or not _acts_as_stage(program):
        return None
    held = (unwrapped(value, _depth - 1) for value in _fields(program).values())
    found = {id(stage): stage for stage in held if stage is not None}
    return found.popitem()[1] if len(found) == 1 else None


def _acts_as_stage(value: object) -> bool:
    """Tells a wrapper from an object, such as a trainer, that only owns a program."""
    has_method = any(hasattr(type(value), m) for m in ("lower", "compile", "as_text"))
    return has_method or (callable(value) and not inspect.isclass(value))


def _fields(value: object) -> dict[str, object]:
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, slot in vars(kind).items()
        if isinstance(slot, MemberDescriptorType)
    ]
    names = [*getattr(value, "__dict__", ()), *slots]
    return {name: getattr(value, name, None) for name in names}


def rewrapped(program: object, stage: Stage) -> object:
    """Returns a copy of a wrapper that holds `stage` in place of its own."""
    if isinstance(program, Traced | Lowered | Compiled):
        return stage
    twin = copy.copy(program)
    for name, value in _fields(program).items():
        if unwrapped(value) is not None:
            object.__setattr__(twin, name, rewrapped(value, stage))  # It may be frozen.
    return twin


def takes_arguments(function: object) -> bool:
    """Whether it is a jitted function or a wrapper of one, and no stage of it."""
    return is_jitted(function) or (
        inner_call.can_lower(function) and unwrapped(function) is None
    )


def stage_of(
    caller: str,
    program: object,
    args: tuple[object, ...] = (),
    kwargs: Mapping[str, object] | None = None,
) -> Stage:
    """Traces a jitted function on its arguments, or unwraps a stage.

    Raises:
        TypeError: `program` is neither, or is a stage and has arguments.
    """
    function, args, kwargs = inner_call.unbound(program, args, kwargs or {})
    if takes_arguments(function) and (
        call := inner_call.traced_by(function, args, kwargs)
    ):
        return call.stage
    if (stage := unwrapped(program)) is None:
        raise TypeError(
            f"{caller}: program must be a Lowered or a Compiled, or a function from "
            f"jax.jit with its arguments, got {brief(program)}."
        )
    if args or kwargs:
        raise TypeError(
            f"{caller}: a {type(stage).__name__} takes no arguments. Leave them out, "
            "or pass the jitted function itself."
        )
    return stage


def compiled_of(
    caller: str,
    program: object,
    args: tuple[object, ...] = (),
    kwargs: Mapping[str, object] | None = None,
) -> Compiled:
    """Compiles what `stage_of` finds, unless the result would mislead.

    Raises:
        TypeError: As `stage_of` does.
        ValueError: A fake has rewritten it, or it could abort the compiler.
    """
    stage = stage_of(caller, program, args, kwargs)
    if isinstance(stage, Traced):
        with jax.disable_jit(False):
            stage = stage.lower()
    if reason := why_unknown(stage, Aspect.COMPILED):
        raise ValueError(f"{caller}: this program cannot be checked: {reason}")
    if isinstance(stage, Lowered):
        if shows_tiles_to_cpu(stage):
            raise ValueError(
                f"{caller}: this program has tiled layouts, on which XLA's compiler "
                "for the CPU can abort the process. Lower it and call this under "
                "faketools.fake_layouts()."
            )
        text, compiled = stage.as_text(debug_info=True), stage.compile()
    else:
        text, compiled = stage.as_text() or "", stage
    if fake_programs.is_fake(text, executables.definition_of(compiled)):
        raise ValueError(
            f"{caller}: this program was lowered under fake_pmap or lockstep, which "
            "run all replicas on one device, without collectives. Lower it under "
            "faketools.fake_devices(n) instead."
        )
    return compiled


def modules_of(compiled: Compiled) -> list[hlo.Module]:
    """Reads an executable's HLO; raises `ValueError` unless all of it is understood."""
    modules = hlo.parse(compiled.as_text() or "")
    # XLA's own objects hide attributes, but they do say which instructions there are.
    for module, own in zip(modules, executables.instructions(compiled), strict=False):
        for name, computation in module.computations.items():
            if odd := own.get(name, set()).symmetric_difference(computation):
                raise ValueError(
                    f"its text and XLA disagree about the instruction {min(odd)!r}"
                )
    return modules
