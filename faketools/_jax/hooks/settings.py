"""Holds one of JAX's options for a fake, whatever the program under test sets."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from faketools._jax.config import global_setting
from faketools._jax.hooks.patch import Amended, changed, wrapped
from faketools._jax.names import Names, private


@contextlib.contextmanager
def updates_ignored(option: str, value: object) -> Iterator[None]:
    """Sets an option against `jax.config.update`. A `with` block still overrides it."""

    def update(
        original: Callable[..., None], config: object, name: str, val: object
    ) -> None:
        if name != option:
            original(config, name, val)

    with global_setting(option, value), wrapped(Names.config_update, update):
        yield


class _Pinned:
    """An option that can be set as usual, though JAX reads one value from it."""

    def __init__(self, real: Callable[[object], object], value: object) -> None:
        self._real, self.value = real, value

    def __call__(self, value: object) -> object:
        return self._real(value)

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)


@contextlib.contextmanager
def pinned(option: str, value: object) -> Iterator[None]:
    """Makes JAX's Python code see `value`. The program reads back what it has set."""
    name = option.removeprefix("jax_")
    with (
        global_setting(option, value),
        changed(Names.config.member(name), lambda real: _Pinned(real, value)),
    ):
        yield


@contextlib.contextmanager
def no_tracing_off_the_fast_path() -> Iterator[None]:
    """Under `jax.no_tracing`, jit takes any call off its fast path for a new trace.

    This hides the option from all but the module that tests it again as it traces.
    """
    with (
        changed(Names.no_tracing, lambda real: _Pinned(real, False)),
        changed(
            Names.tracers_settings,
            lambda module: Amended(module, no_tracing=jax.no_tracing),
        ),
    ):
        yield


# JAX refuses a change to these once it has devices.
_START_UP_OPTIONS = (
    "jax_num_cpu_devices",
    "jax_cpu_get_local_topology_timeout_minutes",
    "jax_cpu_get_global_topology_timeout_minutes",
)


@contextlib.contextmanager
def start_up_options_accepted() -> Iterator[None]:
    """Lets a program ask for CPU devices, though a fake has provided its own already.

    The program reads back what it has set, until the fake ends.
    """
    options = {name: private.config_states[name] for name in _START_UP_OPTIONS}
    before = {option: option.get_global() for option in options.values()}

    def update(
        original: Callable[..., None], config: object, name: str, val: object
    ) -> None:
        if name in options and isinstance(val, int):
            options[name].set_global(val)
        else:
            original(config, name, val)

    try:
        with wrapped(Names.config_update, update):
            yield
    finally:
        for option, value in before.items():
            option.set_global(value)
