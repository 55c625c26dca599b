"""The fakes that a command line turns on for a whole run, under pytest or absl."""

import contextlib
import sys
from typing import Any, NamedTuple

import faketools
from faketools._runners.after_jax_import import AfterJaxImport
from faketools._util.arguments import MAX_DEVICES, checked_count

HELP = {
    "fake_devices": "give JAX this many CPU devices",
    "fake_jit": "run jitted functions as plain Python",
    "fake_pmap": "run pmap on one device, for any number of replicas",
    "lockstep": "run each replica of pmap and shard_map with its own concrete values",
}


class Choice(NamedTuple):
    """Which fakes are asked for, in the order in which they start."""

    fake_devices: int | None = None
    fake_jit: bool = False
    fake_pmap: bool = False
    lockstep: bool = False

    def calls(self) -> dict[str, tuple[Any, ...]]:
        """Returns the name of each fake, with its arguments."""
        # lockstep does all that fake_pmap does, and only one of them can run pmap.
        choice = self._replace(fake_pmap=self.fake_pmap and not self.lockstep)
        return {
            name: () if value is True else (value,)
            for name, value in choice._asdict().items()
            if value
        }

    def header(self) -> str:
        shown = (f"{f}({args[0]})" if args else f for f, args in self.calls().items())
        return f"faketools: {', '.join(shown)}"


def fake_named(name: str) -> Any:
    return getattr(faketools, name)


def device_count(option: str, text: object) -> int:
    """Reads the value of `option`, or raises ValueError."""
    try:
        count = int(str(text))
    except ValueError:
        raise ValueError(f"{option}: N must be an integer, got {text!r}.") from None
    return checked_count(option, "N", count, MAX_DEVICES)


class RunFakes:
    """Starts the chosen fakes now if JAX is loaded, and otherwise when it is."""

    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._waiting = bool(choice.calls())
        self._hook = AfterJaxImport(self.start_now)
        self._started = contextlib.ExitStack()
        if "jax" in sys.modules:
            self.start_now()
        elif self._waiting:
            self._hook.install()

    def start_now(self) -> None:
        if self._waiting:
            self._waiting = False
            self._hook.remove()
            for name, args in self.choice.calls().items():
                self._started.enter_context(fake_named(name)(*args))

    def stop(self) -> None:
        self._waiting = False
        self._hook.remove()
        self._started.close()
