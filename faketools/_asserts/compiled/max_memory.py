"""Holds a compiled program to a budget of device memory."""

from typing import Unpack

from faketools._asserts.common.assertion import (
    Failure,
    Forwarded,
    Misuse,
    Options,
    assertion,
)
from faketools._asserts.compiled.jitted_call import split_last
from faketools._errors import PodMemoryError
from faketools._jax.compiled.buffers import executable_of
from faketools._programs import memory
from faketools._programs.stages import compiled_of
from faketools._util.sizes import parse_size
from faketools._util.text import bytes_text


@assertion
def assert_max_memory(
    program: object,
    *args: object,
    limit: float | str | None = None,
    **options: Unpack[Options],
) -> None:
    """Checks that one call of a program needs at most `limit` bytes on each device.

    The need is the compiler's figure for the arguments, results and temporaries, and
    on a TPU the code. A result that overwrites a donated argument counts once. Other
    arrays that are alive do not count. Compilers differ, so lower the program under
    `fake_pod` for an accelerator's figure.

    Args:
        program: A jitted function, or anything else that `collectives_of` takes. It
            gets compiled but not run, and may be for any backend.
        *args: The arguments of a call. Give keywords through `functools.partial`.
        limit: A number of bytes, or text with a unit: `"16GiB"`, `"1.5 GB"`. It may
            also be given last, without its name.
        **options: The options that all assertions take.

    Raises:
        AssertionError: It needs more. The message says for what, and names cures.
        MisuseError: `limit` is not a size.
        PodMemoryError: It is within `limit`, but too large for the `fake_pod`.
        TypeError: `program` is none of those.
        ValueError: It was lowered under a fake that runs many devices' work on one.

    Example:
        >>> double = jax.jit(lambda x: 2 * x)
        >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
        >>> faketools.assert_max_memory(double, x, limit="8MiB")
        >>> faketools.assert_max_memory(double, x, limit="5MiB")
        Traceback (most recent call last):
        AssertionError: assert_max_memory: ... needs 8.0 MiB on each device, ...
    """
    size, args = split_last("limit", limit, args)
    try:
        allowed = parse_size(size)
    except ValueError as error:
        raise Misuse(f"limit: {error}") from None
    try:
        executable = executable_of(compiled_of("assert_max_memory", program, args))
    except PodMemoryError as error:
        if (error.needed_bytes or error.capacity_bytes + 1) <= allowed:
            raise
        raise Failure(f"the limit is {bytes_text(allowed)}, and {error}") from None
    except (TypeError, ValueError) as error:
        raise Forwarded(error) from None
    footprint = memory.footprint_of(executable)
    if footprint.total > allowed:
        need, most = memory.sizes_text(footprint.total, allowed)
        raise Failure(
            f"{executable.name} needs {need} on each device, and the limit is {most}",
            *memory.breakdown(footprint),
            *memory.cure_lines(memory.cures(footprint, footprint.total)),
        )
