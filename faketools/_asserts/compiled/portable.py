"""`assert_executable_portable`: an executable gives the same on other devices."""

import threading
from collections.abc import Callable, Mapping
from typing import Unpack, cast

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from faketools._asserts.common import leaves
from faketools._asserts.common.assertion import Failure, Misuse, Options, assertion
from faketools._asserts.compare import device_copies, judge
from faketools._asserts.compare.rules import Close
from faketools._asserts.compiled.jitted_call import Call
from faketools._asserts.compiled.layouts import same_layout
from faketools._asserts.placement.sharding_text import (
    layout_text,
    place_text,
    same_place,
)
from faketools._errors import UnportableError
from faketools._jax.cache_scopes import Scope
from faketools._jax.compiled import executables
from faketools._jax.compiled.layouts import is_plain, laid_out, stored_layout
from faketools._jax.hooks.compiling import cache_bypassed
from faketools._jax.unknowns import Aspect
from faketools._programs.reload import checked_devices
from faketools._util.text import device_names


@assertion
def assert_executable_portable(
    fn: Callable[..., object],
    *args: object,
    devices: object = None,
    **options: Unpack[Options],
) -> None:
    """Checks that `fn`, compiled once, also runs when it is loaded on other devices.

    Both executables run, on copies of the arguments. Their results must be equal in
    every element, and each must be placed and laid out alike on its own devices.

    Args:
        fn: A function, which is jitted if it is not yet, or an executable.
        *args: Its arguments. Give keyword arguments through `functools.partial`.
        devices: Where to load it, as for `reload_executable`. By default, unused
            devices as far as there are any, and no device keeps its position.
        **options: The options of every assertion.

    Raises:
        AssertionError: It cannot be serialized, or fails or differs after the move.
        MisuseError: The devices do not fit, or nothing would be compared.

    Example:
        >>> with faketools.fake_devices(2):
        ...     faketools.assert_executable_portable(jnp.sin, np.ones(3))
    """
    call = Call.jitting(fn, args)
    call.check_inputs()
    for origin, leaf in call.given():
        if isinstance(leaf, jax.ShapeDtypeStruct | jax.Ref):
            raise Misuse(
                f"{origin.name} is a {type(leaf).__name__}, but the function "
                "is run on copies of its arguments. Pass an array."
            )
    leaves.refuse_unknown(args, Aspect.VALUES)
    if isinstance(call.stage, jax.stages.Compiled):
        _compare(call.stage, call, devices)
    else:
        with call.lowered() as lowered:
            _compare(_compiled_anew(lowered), call, devices)


def _compare(compiled: jax.stages.Compiled, call: Call, devices: object) -> None:
    leaves.refuse_unknown(compiled, Aspect.COMPILED, Aspect.VALUES)
    old = executables.assigned_devices(compiled)
    try:
        new = checked_devices(compiled, _others(old) if devices is None else devices)
        if new == old:
            raise Misuse(
                f"the executable is already on {device_names(old)}, so nothing would "
                "be checked. Give other devices, or another order; "
                "faketools.fake_devices(n) makes more."
            )
        reloaded = executables.reloaded(compiled, new)
    except UnportableError as error:
        raise Failure(str(error)) from None
    except (TypeError, ValueError) as error:
        raise Misuse(str(error)) from None

    move = f"from {device_names(old)} to {device_names(new)}"
    expected = _run(compiled, call)
    try:
        actual = _run(reloaded, call)
    except jax.errors.JaxRuntimeError as error:
        raise Failure(
            f"the executable fails after a move {move}:", str(error)
        ) from None
    pairs = list(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True))
    if not pairs:
        raise Misuse("the function returns no array, so nothing would be compared.")
    operands = {i: list(map(judge.Operand.of, pair)) for i, pair in enumerate(pairs)}
    unequal = judge.judge(Close(strict=True), operands)
    new_device = dict(zip(old, new, strict=True))
    problems = {}
    for i, pair in enumerate(pairs):
        differs = i in unequal and not _same_on_each_device(*pair, new_device)
        if problem := unequal[i][1] if differs else _misplaced(*pair, new_device):
            problems[i] = problem
    if problems:
        verdict = f"differ after a move {move} (reloaded vs original)"
        raise leaves.failure(expected, problems, verdict)


def _others(used: list[jax.Device]) -> list[jax.Device]:
    """Returns as many devices as `used`: unused if possible, and none in its place."""
    unused = [d for d in used[0].client.local_devices() if d not in used]
    if len(unused) >= len(used):
        return unused[: len(used)]
    shift = len(unused) or 1
    return [*used[shift:], *(unused or used[:1])]


def _run(compiled: jax.stages.Compiled, call: Call) -> object:
    with jax.disable_jit(False), jax.set_mesh(None):
        args, kwargs = jax.tree.map(_copy_to, call.inputs(), compiled.input_formats)
        return jax.block_until_ready(compiled(*args, **kwargs))


def _copy_to(leaf: object, wanted: Format) -> object:
    """Returns a copy that the executable accepts, and may delete."""
    if wanted.sharding is None:  # The executable does not use it.
        return leaf
    own = stored_layout(leaf)
    if own and not is_plain(own):  # Some JAX versions garble it between devices.
        leaf = np.asarray(leaf)
    copy = jax.device_put(leaf, wanted.sharding, may_alias=False)
    layout, target = stored_layout(copy), cast(Layout, wanted.layout)
    if layout is None or same_layout(layout, target):
        return copy
    return laid_out(copy, target)


def _same_on_each_device(
    actual: jax.Array, expected: jax.Array, new_device: Mapping[jax.Device, jax.Device]
) -> bool:
    """Copies that the function itself lets drift apart are no fault of the reload."""

    def held(array: jax.Array) -> dict[jax.Device, object]:
        return {
            device: (array.dtype, region, copy.value.tobytes())
            for region, versions in device_copies.read(array).items()
            for copy in versions
            for device in copy.devices
        }

    wanted = {new_device[device]: part for device, part in held(expected).items()}
    return bool(wanted) and held(actual) == wanted


def _misplaced(
    actual: jax.Array, expected: jax.Array, new_device: Mapping[jax.Device, jax.Device]
) -> str | None:
    if not isinstance(expected, jax.Array):  # A float0 result is on the host.
        return None
    place = executables.moved(expected.sharding, new_device)
    if not same_place(actual.sharding, place, actual.ndim):
        return f"{place_text(actual.sharding)}, expected {place_text(place)}"
    got, want = stored_layout(actual), stored_layout(expected)
    if got and want and not same_layout(got, want):
        return f"{layout_text(got)} vs {layout_text(want)}"
    return None


def _compiled_anew(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """What was loaded from a cache, or has run, may not serialize."""
    thread = threading.get_ident()
    with (
        cache_bypassed(lambda _: threading.get_ident() == thread),
        Scope().opened_in_this_thread(),
    ):
        # Without options, a lowering would return the executable that it remembers.
        return lowered.compile(compiler_options={})
