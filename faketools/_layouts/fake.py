"""`fake_layouts`: code that names an accelerator's layouts runs on a CPU."""

import contextlib
from collections.abc import Iterator

from faketools._jax.cache_scopes import Scope
from faketools._jax.hooks.tiles import tiles_as_labels
from faketools._layouts.placement import auto_reversed, layouts_without_jit
from faketools._util.lifecycle import Fake, PlainFake, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch

LAYOUTS_WITHOUT_JIT: SharedPatch[None] = SharedPatch(lambda _: layouts_without_jit())
_AUTO_REVERSED: SharedPatch[None] = SharedPatch(lambda _: auto_reversed())
_COMPILED_UNDER_THE_FAKE = Scope()


@pickled_as_its_call
def fake_layouts() -> PlainFake:
    """Lets an accelerator's layout code run on a CPU, and its mistakes show.

    Tiled layouts are accepted for any shape. Arrays and executables report their
    tiles, and JAX checks them, but memory is not tiled. `Layout.AUTO` resolves to the
    reverse of the default order, so code that skips the move to
    `compiled.input_formats` fails here as it can on an accelerator.

    It reaches functions that were jitted before it was entered, and other threads.

    Returns:
        A `Fake`: a context manager and decorator, with `start()` and `stop()`.

    Example:
        >>> from jax.experimental.layout import Format, Layout
        >>> x = jnp.ones((3, 5))
        >>> tiled = Format(Layout((0, 1), tiling=((8, 128),)), x.sharding)
        >>> with faketools.fake_layouts():
        ...     jax.device_put(x, tiled).format.layout.tiling
        ((8, 128),)
    """
    return Fake("fake_layouts()", _activate)


@contextlib.contextmanager
def _activate() -> Iterator[None]:
    with (
        tiles_as_labels(),
        _AUTO_REVERSED.on(None),
        LAYOUTS_WITHOUT_JIT.on(None),
        _COMPILED_UNDER_THE_FAKE.opened(),
    ):
        yield
