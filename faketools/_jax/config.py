"""JAX's settings, each of which has a process-wide and a per-thread value."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol

import jax

from faketools._jax.names import private


class _Setting(Protocol):
    def get_local(self) -> object: ...

    def set_local(self, value: object, /) -> None: ...


@contextlib.contextmanager
def global_setting(name: str, value: object) -> Iterator[None]:
    """Sets an option for every thread that has not overridden it."""
    # `jax.config` would report this thread's override, not the value to restore.
    before = private.config_states[name].get_global()
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def upgrade_off(name: str) -> contextlib.AbstractContextManager[object]:
    """Turns a flag off in this thread, if this JAX has it."""
    flag = private.config_states.get(name)
    return contextlib.nullcontext() if flag is None else flag(False)


@functools.cache
def _unnamed_settings() -> list[_Setting]:
    """The per-thread settings that are not options, such as the mesh."""
    setting, option = private.config_ext.Config, private.Option
    found = [
        value
        for module in (private.config, private.mesh, private.layout)
        for value in vars(module).values()
        if isinstance(value, setting) and not isinstance(value, option)
    ]
    return [*found, private.axis_env_state]


def settings_of_this_thread() -> Callable[[], None]:
    """Returns a function that gives another thread the overrides that this one has."""
    unset = private.config_ext.unset
    settings = *private.config_states.values(), *_unnamed_settings()
    own = [(s, value) for s in settings if (value := s.get_local()) is not unset]

    def adopt() -> None:
        for setting, value in own:
            setting.set_local(value)
            if hook := getattr(setting, "_update_thread_local_hook", None):
                hook(value)

    return adopt
