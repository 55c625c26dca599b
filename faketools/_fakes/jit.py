"""`fake_jit`: jitted functions run as plain Python."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from faketools._errors import UnsupportedJaxError
from faketools._fakes.layouts import LAYOUTS_WITHOUT_JIT
from faketools._fakes.lifecycle import Fake, inert
from faketools._jax.config import global_setting
from faketools._util.arguments import check_booleans
from faketools._util.shared_patch import SharedPatch

_JIT_OFF: SharedPatch[bool] = SharedPatch(
    lambda off: global_setting("jax_disable_jit", off)
)


def fake_jit(enable_patching: bool = True) -> Fake[Fake[Any]]:
    """Runs jitted functions, `scan`, `cond` and `while_loop` as plain Python.

    It reaches functions that were jitted before it was entered, and other threads.

    Args:
        enable_patching: If false the fake does nothing; it never turns jit back on.
    """
    check_booleans("fake_jit", enable_patching=enable_patching)
    return Fake("fake_jit()", jit_off) if enable_patching else inert("fake_jit(False)")


@contextlib.contextmanager
def jit_off() -> Iterator[None]:
    with _JIT_OFF.on(True), contextlib.ExitStack() as stack:
        # A JAX that has moved its layout code should not cost users `fake_jit`.
        with contextlib.suppress(UnsupportedJaxError):
            stack.enter_context(LAYOUTS_WITHOUT_JIT.on(None))
        if not jax.config.jax_disable_jit:  # Inside `jax.disable_jit(False)`.
            stack.enter_context(jax.disable_jit())
        yield
