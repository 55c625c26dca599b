"""`fake_jit`: jitted functions run as plain Python."""

import contextlib
from collections.abc import Iterator

import jax

from faketools._errors import UnsupportedJaxError
from faketools._jax.hooks.settings import updates_ignored
from faketools._jit.control_flow import loop_types_kept
from faketools._jit.shardings import shardings_kept
from faketools._layouts.fake import LAYOUTS_WITHOUT_JIT
from faketools._util.arguments import check_booleans
from faketools._util.lifecycle import Fake, PlainFake, inert, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch

_JIT_OFF: SharedPatch[bool] = SharedPatch(
    lambda off: updates_ignored("jax_disable_jit", off)
)
_REPAIRS: list[SharedPatch[None]] = [
    LAYOUTS_WITHOUT_JIT,
    SharedPatch(lambda _: shardings_kept()),
    SharedPatch(lambda _: loop_types_kept()),
]


@pickled_as_its_call
def fake_jit(enable_patching: bool = True) -> PlainFake:
    """Runs jitted functions, `scan`, `cond` and `while_loop` as plain Python.

    It reaches functions that were jitted before it was entered, and other threads.

    Args:
        enable_patching: If false the fake does nothing; it never turns jit back on.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        TypeError: `enable_patching` is not a boolean.

    Example:
        >>> @jax.jit
        ... def halve(x):
        ...     print("x is", x)
        ...     return x / 2
        >>> with faketools.fake_jit():
        ...     y = halve(jnp.array(3.0))
        x is 3.0
    """
    check_booleans("fake_jit", enable_patching=enable_patching)
    return Fake("fake_jit()", jit_off) if enable_patching else inert("fake_jit(False)")


@contextlib.contextmanager
def jit_off() -> Iterator[None]:
    with _JIT_OFF.on(True), contextlib.ExitStack() as stack:
        for repair in _REPAIRS:
            # A JAX that has moved what this mends should not cost users the fake.
            with contextlib.suppress(UnsupportedJaxError):
                stack.enter_context(repair.on(None))
        if not jax.config.jax_disable_jit:  # Inside `jax.disable_jit(False)`.
            stack.enter_context(jax.disable_jit())
        yield
