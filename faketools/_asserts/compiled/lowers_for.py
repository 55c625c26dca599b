"""`assert_lowers_for`: JAX can express a function for an accelerator."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from typing import Unpack, cast

import jax
from jax.stages import Traced

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compiled.jitted_call import Call
from faketools._jax.compiled.operations import stack_of_failed_lowering
from faketools._jax.hooks.other_platforms import preparing_for
from faketools._programs.sources import own_frames, own_line
from faketools._util.text import brief, clip

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@assertion
def assert_lowers_for(
    fn: Callable[..., object],
    *args: object,
    platforms: str | Iterable[str] = ("tpu", "cuda"),
    **options: Unpack[Options],
) -> None:
    """Checks that JAX can lower a call for accelerators, with none at hand.

    It finds operations that a platform lacks, and Pallas kernels that JAX rejects for
    it. No accelerator's compiler runs, so what only that would refuse, such as a kernel
    that needs too much memory, passes; `fake_pod` finds those. Nothing is run. A
    kernel that asks which chip it is on is told a TPU v5p or an H100.

    Args:
        fn: A function, which is jitted if it is not yet. A wrapper such as `nnx.jit`
            will do. Give it keyword arguments through `functools.partial`.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        platforms: One or more of "tpu", "cuda", "rocm" and "cpu".
        **options: The options of every assertion.

    Raises:
        AssertionError: Lowering fails for a platform. An error in tracing, which is
            the same for all, is raised as it is.
        MisuseError: A platform is unknown, or `fn` is already compiled.

    Example:
        >>> x = jnp.eye(3)
        >>> faketools.assert_lowers_for(jnp.linalg.eigh, x)
        >>> faketools.assert_lowers_for(jax.scipy.linalg.schur, x, platforms="tpu")
        Traceback (most recent call last):
        AssertionError: assert_lowers_for: ... does not lower for tpu...
    """
    names = _names(platforms)
    call = Call.jitting(fn, args)
    call.check_inputs()
    if call.is_compiled:
        raise Misuse("an executable cannot be lowered again. Pass its function.")
    traced = _traced(call, names)
    errors = {}
    for name in names:
        try:
            with jax.disable_jit(False), preparing_for(name):
                each = traced[name]
                if isinstance(each, Exception):
                    raise each
                each.lower(lowering_platforms=(name,))
        except Warning:  # The caller has made it an error, but the function lowers.
            raise
        except Exception as error:
            errors[name] = error
    if errors:
        title = getattr(call.function, "__name__", "the function")
        raise Failure(
            f"{title} does not lower for {' or '.join(errors)}",
            *(f"  {name}  {_error_text(error)}" for name, error in errors.items()),
            "Use another operation there; jax.lax.platform_dependent can choose one.",
        )


def _traced(call: Call, platforms: list[str]) -> dict[str, Traced | Exception]:
    """Traces once, or else for each platform: a kernel may ask which chip it is on."""
    try:
        return dict.fromkeys(platforms, cast(Traced, call.stage))
    except Exception:
        traced: dict[str, Traced | Exception] = {}
        for name in platforms:
            try:
                with preparing_for(name):
                    traced[name] = cast(Traced, dataclasses.replace(call).stage)
            except Exception as error:
                traced[name] = error
        if not any(isinstance(each, Traced) for each in traced.values()):
            raise
        return traced


def _names(platforms: object) -> list[str]:
    several = isinstance(platforms, Iterable) and not isinstance(platforms, str)
    given = (
        list(platforms) if several and isinstance(platforms, Iterable) else [platforms]
    )
    if not given or not all(name in _PLATFORMS for name in given):
        raise Misuse(
            f"platforms must be one or more of {_PLATFORMS}, got {brief(platforms)}."
        )
    return list(dict.fromkeys(map(str, given)))


def _error_text(error: Exception) -> str:
    source = own_line(own_frames(stack_of_failed_lowering(error)))
    text = clip(re.sub(r"\s*\n\s*", " ", str(error)), 800)
    place = f"{os.path.basename(source)}  " if source else ""
    return f"{place}{type(error).__name__}: {text}"
