"""`assert_no_host_sync`: nothing in a block makes the host wait for a device."""

import collections
import contextlib
import os
from collections.abc import Iterator
from typing import Unpack

import jax

from faketools._asserts.common.assertion import (
    Failure,
    Misuse,
    Options,
    check_options,
    reports,
    show_options,
)
from faketools._asserts.compiled.block import Block
from faketools._asserts.compiled.syncs import watch
from faketools._jax.compiled.callbacks import host_callbacks
from faketools._programs import hlo
from faketools._programs.sources import own_line
from faketools._util.text import counted, table

_NAME = "assert_no_host_sync"
_WORDS = {
    "__array__": "conversion to NumPy",
    "__index__": "use as an index",
    "__reduce__": "pickling",
    "__dlpack__": "export by DLPack",
    "device_put": "device_put(), through the host,",
    "_item": "item()",
    **dict.fromkeys(("__str__", "__repr__", "__format__"), "printing"),
}


@show_options
@reports
def assert_no_host_sync(
    **options: Unpack[Options],
) -> contextlib.AbstractContextManager[None, None]:
    """Returns a context manager that fails if its block brings a value to the host.

    An accelerator is kept busy by a host that runs ahead of it. Each `float(x)`,
    `if x:`, `x.item()`, `np.asarray(x)`, `jax.device_get(x)` or `print(x)` stops that,
    and so does a host callback, such as `jax.debug.print`, or a `jax.device_put` that
    cuts an array anew on the host. All of these count, in any thread.
    `block_until_ready`, which waits on purpose, does not.

    Args:
        **options: The options of every assertion.

    Returns:
        The context manager. It refuses to decorate, and warns if it is never entered.

    Raises:
        AssertionError: At the end of the block, with the line of each read or callback.
        MisuseError: jit is off, so that JAX itself reads values.

    Example:
        >>> with faketools.assert_no_host_sync():
        ...     loss = float(jnp.ones(3).sum())
        Traceback (most recent call last):
        AssertionError: assert_no_host_sync: 1 read of a device value...
    """
    check_options(_NAME, options)
    return Block(_NAME, "", options, watch.watching, _check)


def _check(syncs: watch.Syncs) -> None:
    if jax.config.jax_disable_jit:
        raise Misuse(
            "jit is off, as under fake_jit, so what a jitted function would keep on "
            "the device cannot be told from a read. Check with jit on."
        )
    summary, rows, advice = [], [], []
    if syncs.reads:
        summary.append(f"{counted(len(syncs.reads), 'read')} of a device value")
        advice.append("Keep values on the device, and read them after the loop.")
    for read, count in collections.Counter(syncs.reads).items():
        how = _WORDS.get(read.method, f"{read.method.strip('_')}()")
        times = f", {count} times" if count > 1 else ""
        rows.append((os.path.basename(read.line), f"{how} of {read.array}{times}"))
    callbacks = dict.fromkeys(
        row for program in syncs.calls_back.items() for row in _callback_rows(*program)
    )
    callbacks |= dict.fromkeys(
        (os.path.basename(line), "host callback, outside jit")
        for line in syncs.eager_callbacks
    )
    if callbacks:
        summary.append(counted(len(callbacks), "host callback"))
        advice.append("Return the values from the jitted function instead.")
    if summary:
        rows += callbacks
        raise Failure(" and ".join(summary), *table(rows, len(rows)), *advice)


def _callback_rows(executable: object, called_at: str) -> Iterator[tuple[str, str]]:
    text = f"host callback, in the call at {os.path.basename(called_at)}"
    callbacks = enumerate(host_callbacks(executable))
    of_fakes = {f"index = {i} " for i, c in callbacks if watch.is_a_fakes_callback(c)}

    def calls_back(instruction: hlo.Instruction) -> bool:
        attributes = instruction.attributes
        if "callback" in attributes.get("custom_call_target", ""):
            which = attributes.get("backend_config", "")
            return not any(index in which for index in of_fakes)
        return attributes.get("is_host_transfer") == "true"

    sources: list[str | None] = []
    with contextlib.suppress(ValueError):  # The verdict does not depend on the lines.
        for module in hlo.parse(getattr(executable, "as_text")()):  # noqa: B009
            for computation in module.computations.values():
                found = filter(calls_back, computation.values())
                sources += (own_line(module.stack(each)) for each in found)
    for source in list(filter(None, sources)) or [called_at]:
        yield os.path.basename(source), text
