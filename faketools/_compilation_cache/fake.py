"""`fake_compilation_cache`: JAX's own persistent cache, in a folder of its own."""

import contextlib
import pathlib
import tempfile
from collections.abc import Iterator

from faketools._compilation_cache.redirect import cache_redirected
from faketools._jax.cache_scopes import Scope
from faketools._util.arguments import check_booleans
from faketools._util.lifecycle import Fake, pickled_as_its_call
from faketools._util.shared_patch import SharedPatch


class CompilationCache:
    """What `fake_compilation_cache` yields. Its counts can be read after the block.

    Example:
        >>> with faketools.fake_compilation_cache() as cache:
        ...     _ = jax.jit(jnp.negative)(1.0)
        >>> cache
        CompilationCache(hits=0, misses=1, missed=('jit_negative',))
    """

    __module__ = "faketools"

    def __init__(self, path: pathlib.Path, share_across_devices: bool) -> None:
        self._path = path
        self._share_across_devices = share_across_devices
        self._in_memory = Scope()
        self._loaded: list[str] = []
        self._compiled: list[str] = []

    @property
    def path(self) -> pathlib.Path:
        """The cache's folder, which is removed when the fake ends."""
        return self._path

    @property
    def hits(self) -> int:
        """How many programs were loaded from the cache."""
        return len(self._loaded)

    @property
    def misses(self) -> int:
        """How many programs were not in the cache, and so were compiled."""
        return len(self._compiled)

    @property
    def missed(self) -> tuple[str, ...]:
        """The name of each program that missed, such as `jit_step`, in order."""
        return tuple(self._compiled)

    def restart(self) -> None:
        """Imitates a new process: JAX forgets all but what is in the folder.

        Every jitted function is traced again and looked up in the cache. The counts
        carry on.
        """
        if self not in _CACHE.settings():
            raise RuntimeError(
                "restart() was called after its fake_compilation_cache had ended, "
                "and the cache is gone. Call it inside the `with` block."
            )
        self._in_memory.empty()

    def __repr__(self) -> str:
        return (
            f"CompilationCache(hits={self.hits}, misses={self.misses}, "
            f"missed={self.missed})"
        )

    def __getstate__(self) -> dict[str, object]:
        # Only a running cache needs its scope, whose class a pickle must not name.
        return {k: v for k, v in vars(self).items() if not isinstance(v, Scope)}

    def _record(self, name: str, found: bool) -> None:
        (self._loaded if found else self._compiled).append(name)


_CACHE: SharedPatch[CompilationCache] = SharedPatch(
    lambda cache: cache_redirected(
        str(cache.path), cache._share_across_devices, cache._record
    )
)


@pickled_as_its_call
def fake_compilation_cache(
    share_across_devices: bool = False,
) -> Fake[CompilationCache]:
    """Gives JAX an empty persistent compilation cache that stores every program.

    The block starts as a new process would, with nothing compiled. Afterwards the
    user's cache, settings and compiled functions are as they were. If the program
    sets a cache folder of its own in the block, that folder is left alone.

    Args:
        share_across_devices: Whether a program compiled for some devices is found
            for others, as it is on GPU.

    Returns:
        A fake whose `with` block gets the `CompilationCache`.

    Raises:
        TypeError: `share_across_devices` is not a boolean.

    Example:
        >>> step = jax.jit(lambda x: x + 1)
        >>> with faketools.fake_compilation_cache() as cache:
        ...     _ = step(1.0)
        ...     cache.restart()
        ...     _ = step(1.0)
        >>> cache.misses, cache.hits
        (1, 1)
    """
    check_booleans("fake_compilation_cache", share_across_devices=share_across_devices)

    @contextlib.contextmanager
    def activate() -> Iterator[CompilationCache]:
        with tempfile.TemporaryDirectory(prefix="faketools-cache-") as folder:
            cache = CompilationCache(pathlib.Path(folder), bool(share_across_devices))
            with _CACHE.on(cache), cache._in_memory.opened():
                yield cache

    return Fake("fake_compilation_cache()", activate)
