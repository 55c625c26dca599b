"""The fakes that a command line turns on for a whole run, under any runner."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import NamedTuple

import faketools
from faketools._runners.after_jax_import import AfterJaxImport
from faketools._util.arguments import MAX_DEVICES, MAX_MESH_DEVICES, checked_count
from faketools._util.lifecycle import Fake


class Option(NamedTuple):
    """A fake on a command line. It takes a count, a name, or no value."""

    text: str
    metavar: str = ""
    max_count: int = 0

    @property
    def help(self) -> str:
        return f"For the whole run, {self.text}."

    def read(self, source: str, given: object) -> int | str:
        """Returns the fake's argument. `source` is how the user spelt the option."""
        if not self.max_count:
            if given == "":  # As from a shell variable that is not set.
                raise ValueError(f"{source}: {self.metavar} is empty.")
            return str(given)
        try:
            count = int(str(given))
        except ValueError:
            raise ValueError(
                f"{source}: N must be an integer, got {given!r}."
            ) from None
        return checked_count(source, "N", count, self.max_count)


# In the order in which they start.
OPTIONS = {
    "fake_devices": Option("give JAX this many CPU devices", "N", MAX_DEVICES),
    "fake_mesh": Option(
        "give JAX this many stand-in devices, and compute on one", "N", MAX_MESH_DEVICES
    ),
    "fake_pod": Option(
        "compile for this pod, such as v5e-256, and run nothing", "NAME"
    ),
    "fake_precision": Option("round products as a 'tpu' or a 'gpu' does", "NAME"),
    "fake_jit": Option("run jitted functions as plain Python"),
    "fake_pmap": Option("run pmap on one device, for any number of replicas"),
    "lockstep": Option(
        "run each replica of pmap and shard_map with its own concrete values"
    ),
}
# Each of these decides what `jax.devices()` is, so a run can have only one.
DEVICE_FAKES = ("fake_devices", "fake_mesh", "fake_pod")
REPLACE_CHEX_HELP = "Make `import chex` give faketools, in the whole process."

# No test is to blame for these, even if it has changed a flag and so restarted one.
OF_A_WHOLE_RUN = weakref.WeakSet[Fake[object]]()

Choice = Mapping[str, int | str | None]
"""The value of each option, by the fake's name. A false value leaves the fake off."""


def dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def fake_named(name: str) -> Callable[..., Fake[object]]:
    maker: Callable[..., Fake[object]] = getattr(faketools, name)
    return maker


def _calls(choice: Choice) -> dict[str, tuple[object, ...]]:
    """Returns the name of each fake to start, with its arguments."""
    calls: dict[str, tuple[object, ...]] = {
        name: (choice[name],) if option.metavar else ()
        for name, option in OPTIONS.items()
        if choice.get(name)
    }
    if "lockstep" in calls:  # It does all that fake_pmap does.
        calls.pop("fake_pmap", None)
    if len(rivals := [name for name in DEVICE_FAKES if name in calls]) > 1:
        raise ValueError(
            f"{' and '.join(rivals)} each provide JAX's devices. Choose one of them."
        )
    return calls


class RunFakes:
    """Starts the chosen fakes at once if JAX is loaded, and otherwise when it is."""

    def __init__(
        self,
        keywords: Mapping[str, Mapping[str, object]] = {},
        on_failure: Callable[[str], object] = sys.exit,
    ) -> None:
        """`keywords` holds further arguments for some of the fakes.

        `on_failure` is told if a fake cannot start when JAX is imported. The error
        alone could be caught by a `try` around that import, and the run would go on.
        """
        self.choice: Choice = {}
        self._on_failure = on_failure
        self._keywords = keywords
        self._calls: dict[str, tuple[object, ...]] = {}
        self._started: dict[str, Fake[object]] = {}
        self._pod: object = None
        self._hook = AfterJaxImport(self._start_on_import)

    def choose(self, choice: Choice) -> bool:
        """Changes which fakes run, and says whether that made a difference."""
        calls, before = _calls(choice), self._calls
        if "jax" in sys.modules:  # Wrong arguments raise before anything has changed.
            for name, args in calls.items():
                self._make(name, args)
        self.choice, self._calls = choice, calls
        for name in reversed(list(self._started)):
            if calls.get(name) != before[name]:
                self._started.pop(name).stop()
        self._hook.remove()
        if "jax" in sys.modules:
            self.start_now()
        elif calls:
            self._hook.install()
        return calls != before

    def start_now(self) -> None:
        self._hook.remove()
        for name, args in self._calls.items():
            if name not in self._started:
                fake = self._make(name, args)
                OF_A_WHOLE_RUN.add(fake)
                value = fake.start()
                self._started[name] = fake
                if name == "fake_pod":
                    self._pod = value

    def _start_on_import(self) -> None:
        try:
            self.start_now()
        except Exception as error:
            self._on_failure(f"faketools: {type(error).__name__}: {error}")
            raise

    def waiting(self) -> list[str]:
        """Returns the names of the chosen fakes that have not started."""
        return [name for name in self._calls if name not in self._started]

    def _make(self, name: str, args: tuple[object, ...]) -> Fake[object]:
        return fake_named(name)(*args, **self._keywords.get(name, {}))

    def stop(self) -> None:
        self.choose({})

    def is_on(self, name: str) -> bool:
        return name in self._calls

    def header(self) -> str:
        """Returns the line that says what is active, or "" if nothing is."""
        shown = [f"{f}({args[0]!r})" if args else f for f, args in self._calls.items()]
        return f"faketools: {', '.join(shown)}" if shown else ""

    def report(self) -> str:
        """Returns the report of the run's pod, or "" if it had none."""
        return "" if self._pod is None else str(self._pod)


FLAGGED_FAKES = RunFakes()
"""Those that absl's flags ask for."""
