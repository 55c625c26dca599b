"""`assert_lowers_for`: JAX can express a function for an accelerator."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Unpack, cast

import jax
from jax.stages import Traced

from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compiled.jitted_call import Call
from faketools._errors import UnsupportedJaxError
from faketools._hardware import description, devices
from faketools._hardware.disguise import disguised_as
from faketools._jax.compiled.operations import (
    equations_being_lowered,
    stack_of_failed_lowering,
)
from faketools._jax.hooks.lowering import on_rule
from faketools._jax.hooks.patch import Wrapper
from faketools._jax.hooks.pmap import real_in_this_thread
from faketools._jax.names import private
from faketools._jax.types import LoweringRuleContext
from faketools._programs.sources import own_frames, own_line
from faketools._util.arguments import one_or_several
from faketools._util.text import brief, clip, one_line

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


@assertion
def assert_lowers_for(
    fn: Callable[..., object],
    *args: object,
    platforms: str | Iterable[str] = ("tpu", "cuda"),
    **options: Unpack[Options],
) -> None:
    """Checks that JAX can lower a call for accelerators, with none at hand.

    The function is traced while the devices say that they are a TPU v5p or an H100, so
    it takes the branches that it would take there. A faked pmap is lowered as a real
    one, and a kernel in interpret mode as a real kernel. Nothing is run or compiled:
    what only a compiler refuses, such as a kernel that needs too much memory, passes.

    Args:
        fn: A function, which is jitted if it is not yet. A wrapper such as `nnx.jit`
            will do. Give it keyword arguments through `functools.partial`.
        *args: The arguments of a call. `ShapeDtypeStruct`s can stand for arrays.
        platforms: One or more of "tpu", "cuda" (or "gpu"), "rocm" and "cpu".
        **options: The options of every assertion.

    Raises:
        AssertionError: Lowering fails for a platform. An error in tracing, which is
            the same for all, is raised as it is.
        MisuseError: A platform is unknown, `fn` is already compiled, or it has no
            result and no effect, so that nothing would be lowered.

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
    errors, programs = {}, []
    for name in names:
        try:
            with _as_on(name):
                traced = cast(Traced, dataclasses.replace(call).stage)
            programs.append(traced.jaxpr)
            # `_as_on` is entered again, since tracing may have imported Pallas.
            with _as_on(name), devices.never_to_run():
                traced.lower(lowering_platforms=(name,))
        except (Warning, UnsupportedJaxError):  # Neither is about the platform.
            raise
        except Exception as error:
            errors[name] = error
    if not programs:
        # If tracing fails on this machine's devices too, that error is raised as it is.
        _ = call.stage
    title = getattr(call.function, "__name__", "the function")
    if errors:
        raise Failure(
            f"{title} does not lower for {' or '.join(errors)}",
            *(f"  {name}  {_error_text(error)}" for name, error in errors.items()),
            *dict.fromkeys(map(_advice, errors.values())),
        )
    if not any(program.out_avals or program.effects for program in programs):
        raise Misuse(
            f"{title} returns no array, so JAX drops all its operations and nothing "
            "would be checked. Return its results."
        )


@contextlib.contextmanager
def _as_on(platform: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit(False))
        # Or JAX would drop the frames that say which operation has failed.
        stack.enter_context(private.traceback_filtering("off"))
        stack.enter_context(devices.posing())
        stack.enter_context(disguised_as(platform))
        stack.enter_context(real_in_this_thread(_enough_devices))
        if platform != "cpu" and "jax.experimental.pallas" in sys.modules:
            rule = functools.partial(_not_interpreted, threading.get_ident())
            stack.enter_context(on_rule(private.pallas_call_p, rule))
        yield


def _enough_devices(count: int) -> list[jax.Device]:
    if jax.device_count() >= count:
        return list(jax.devices())
    return list(devices.client_for(description.cpus(count, 1)).devices())


def _not_interpreted(
    thread: int,
    lower: Wrapper,
    context: LoweringRuleContext,
    *operands: object,
    **params: object,
) -> object:
    if threading.get_ident() != thread or not params["interpret"]:
        return lower(context, *operands, **params)
    results = lower(context, *operands, **{**params, "interpret": False})
    if context.tokens_in.effects() and context.tokens_out is None:
        context.set_tokens_out(context.tokens_in)  # For the interpreter's callbacks.
    return results


def _names(platforms: object) -> list[str]:
    given = one_or_several(platforms)
    names = [str(name).strip().lower().replace("gpu", "cuda") for name in given]
    if not names or not all(name in _PLATFORMS for name in names):
        raise Misuse(
            f"platforms must be one or more of {_PLATFORMS}, got {brief(platforms)}."
        )
    return list(dict.fromkeys(names))


def _error_text(error: Exception) -> str:
    source = own_line(own_frames(stack_of_failed_lowering(error)))
    text = clip(one_line(str(error)), 800)
    place = f"{os.path.basename(source)}  " if source else ""
    return f"{place}{type(error).__name__}: {text}"


def _advice(error: Exception) -> str:
    """Goes by the operations that JAX was lowering, from the outermost inwards."""
    failed = equations_being_lowered(error)
    names = [equation.primitive.name for equation in failed]
    if not failed:
        return "It fails while it is traced. See what it does on that platform alone."
    if "pallas_call" in names:
        # Mosaic has no type of error for this, and only the advice depends on it.
        if names[-1] == "pallas_call" and "partitioned" in str(error):
            return "Call the kernel inside a jax.shard_map over all of the mesh's axes."
        return "Change the kernel or its blocks, or call it only on its own platform."
    if failed[-1].params.get("axis_index_groups"):
        return "Give the groups equal sizes, or use a mesh axis for each group."
    return "Use another operation there; jax.lax.platform_dependent can choose one."
