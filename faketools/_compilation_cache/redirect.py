"""Points JAX's persistent compilation cache elsewhere, and watches it."""

import contextlib
from collections.abc import Callable, Iterator

from faketools._jax.hooks.patch import patched, wrapped
from faketools._jax.hooks.settings import pinned
from faketools._jax.names import Names

_CACHE_EVERYTHING = {
    "jax_enable_compilation_cache": True,
    "jax_persistent_cache_min_compile_time_secs": 0.0,
    "jax_persistent_cache_min_entry_size_bytes": -1,
    "jax_compilation_cache_max_size": -1,
    "jax_compilation_cache_check_contents": False,
    "jax_compilation_cache_expect_pgle": False,
}


@contextlib.contextmanager
def cache_redirected(
    folder: str, share_across_devices: bool, on_lookup: Callable[[str, bool], None]
) -> Iterator[None]:
    """Caches all in `folder`. `on_lookup` gets a program's name and if it was there."""

    def read(
        real_read: Callable[..., tuple[object, object]],
        name: str,
        *args: object,
        **kwargs: object,
    ) -> object:
        # JAX's event for a miss would leave out the programs that it cannot store.
        executable, seconds = real_read(name, *args, **kwargs)
        on_lookup(name, executable is not None)
        return executable, seconds

    def hash_options(
        real_hash: Callable[..., object],
        hasher: object,
        options: object,
        strip_device_assignment: bool,
    ) -> object:
        del strip_device_assignment  # True on GPU; the fake is the same everywhere.
        return real_hash(hasher, options, share_across_devices)

    settings = {**_CACHE_EVERYTHING, "jax_compilation_cache_dir": folder}
    with contextlib.ExitStack() as stack:
        # The cache in use, and what JAX remembers of it, as before any compilation.
        stack.enter_context(patched(Names.persistent_cache, None))
        stack.enter_context(patched(Names.persistent_cache_opened, False))
        stack.enter_context(patched(Names.persistent_cache_checked, False))
        if Names.persistent_cache_used.exists:
            stack.enter_context(patched(Names.persistent_cache_used, False))
        for name, value in settings.items():
            stack.enter_context(pinned(name, value))
        stack.enter_context(wrapped(Names.cache_read, read))
        stack.enter_context(wrapped(Names.hash_compile_options, hash_options))
        yield
