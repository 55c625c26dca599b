"""Loads JAX's plugins for accelerators on a machine that has none."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping

from faketools._jax.names import private

# Or JAX's CUDA plugin looks for a GPU, and logs a traceback if there is none.
_CUDA_SETTINGS = {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}

_lock = threading.RLock()


@contextlib.contextmanager
def loaded(environment: Mapping[str, str]) -> Iterator[None]:
    """Registers the plugins, and sets variables that they read while they start."""
    with _lock, _environment({**environment, **_CUDA_SETTINGS}):
        private.register_plugins()
        yield


@contextlib.contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Unlike `mock.patch.dict`, it never empties the environment for a moment."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    try:
        os.environ.update(settings)
        yield
    finally:
        os.environ.update(before)
        for name in settings.keys() - before.keys():
            del os.environ[name]


def missing(kind: str, requirement: str, platform: str) -> ImportError:
    return ImportError(
        f"fake_pod needs the {kind} compiler, which is not installed. It is in the "
        f"extra faketools[{kind.lower()}]; or run `pip install '{requirement}'`. It "
        f"exists only for {platform}. Without it, pass compiler='cpu' (in a command, "
        "--compiler=cpu), which needs only JAX and estimates the temporaries."
    )
