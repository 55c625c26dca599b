"""The fakes that a command line turns on for a whole run, under any runner.

A row of `FAKES` gives a fake its pytest marker, option and ini setting, its absl flag,
and its option of `python -m faketools`. The runners know no fake by name.
"""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import faketools
from faketools._runners.after_jax_import import after_jax_import
from faketools._util.arguments import MAX_DEVICES, MAX_MESH_DEVICES, checked_count
from faketools._util.lifecycle import Fake

Value = int | float | str
_METAVARS = {int: "N", float: "NUMBER", str: "NAME"}


class Option(NamedTuple):
    """A fake, or a keyword argument of some fakes, on a command line.

    Attributes:
        text: What it does.
        types: What its value is read as, by preference. Without any, it is a switch.
        max_count: The limit of a value that is an integer.
        keywords: The entries of `KEYWORDS` that the fake takes.
        provides_devices: Whether it decides what `jax.devices()` is, as only one can.
        yields_to: A fake that does all that this one does, and so takes its place.
        has_report: Whether `python -m faketools` prints, last, what its start gave.
    """

    text: str
    types: tuple[type[Value], ...] = ()
    max_count: int = 0
    keywords: tuple[str, ...] = ()
    provides_devices: bool = False
    yields_to: str = ""
    has_report: bool = False

    @property
    def metavar(self) -> str:
        return "|".join(_METAVARS[kind] for kind in self.types)

    @property
    def help(self) -> str:
        also = ", ".join(self.keywords)
        return f"For the whole run, {self.text}." + (also and f" It takes {also}.")

    @property
    def argparse_settings(self) -> dict[str, Any]:
        """The keywords for `add_argument`, and for pytest's `addoption`."""
        kind = {"metavar": self.metavar} if self.types else {"action": "store_true"}
        return {**kind, "help": self.help}

    def read(self, source: str, given: object) -> Value:
        """Returns the argument. `source` is how the user spelt the option."""
        for kind in self.types:
            try:
                value = kind(str(given))
            except ValueError:
                continue
            if value == "":  # As from a shell variable that is not set.
                raise ValueError(f"{source}: {self.metavar} is empty.")
            if kind is int:
                return checked_count(source, "N", value, self.max_count)
            return value
        wanted = "an integer" if int in self.types else "a number"
        raise ValueError(f"{source}: {self.metavar} must be {wanted}, got {given!r}.")


# In the order in which they start.
FAKES = {
    "fake_devices": Option(
        "give JAX this many CPU devices", (int,), MAX_DEVICES, provides_devices=True
    ),
    "fake_mesh": Option(
        "give JAX this many stand-in devices, or those of a pod such as v5p-256, and "
        "compute on one CPU",
        (int, str),
        MAX_MESH_DEVICES,
        keywords=("slices",),
        provides_devices=True,
    ),
    "fake_pod": Option(
        "compile for this pod, such as v5e-256, and run nothing",
        (str,),
        keywords=("slices", "read_as", "compiler"),
        provides_devices=True,
        has_report=True,
    ),
    "fake_precision": Option("round products as a 'tpu' or a 'gpu' does", (str,)),
    "fake_jit": Option("run jitted functions as plain Python"),
    "lockstep": Option(
        "run each replica of pmap and shard_map with its own concrete values"
    ),
    "fake_pmap": Option(
        "run pmap on one device, for any number of replicas", yields_to="lockstep"
    ),
}
KEYWORDS = {
    "slices": Option(
        "give the mesh or the pod this many slices", (int,), MAX_MESH_DEVICES
    ),
    "read_as": Option("read each value without data on the pod as this", (float,)),
    "compiler": Option("compile for the pod with this compiler, such as cpu", (str,)),
}
OPTIONS = FAKES | KEYWORDS
DEVICE_FAKES = [name for name, option in FAKES.items() if option.provides_devices]
REPLACE_CHEX_HELP = "Make `import chex` give faketools, in the whole process."

# No test is to blame for these, even if it has changed a flag and so restarted one.
OF_A_WHOLE_RUN = weakref.WeakSet[Fake[object]]()

Choice = Mapping[str, Value | None]
"""The value of each option, by name. None, or a false switch, leaves it out."""


def dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def fake_named(name: str) -> Callable[..., Fake[object]]:
    maker: Callable[..., Fake[object]] = getattr(faketools, name)
    return maker


def keywords_taken(choice: Choice) -> set[str]:
    return {each for name in FAKES if choice.get(name) for each in FAKES[name].keywords}


def check_keywords(choice: Choice, spelt: Callable[[str], str] = dashed) -> None:
    """Refuses a keyword that none of the chosen fakes would get."""
    for keyword in KEYWORDS:
        if choice.get(keyword) is not None and keyword not in keywords_taken(choice):
            takers = [spelt(name) for name in FAKES if keyword in FAKES[name].keywords]
            raise ValueError(f"{spelt(keyword)} needs {' or '.join(takers[::-1])}.")


class _Call(NamedTuple):
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    def make(self) -> Fake[object]:
        return fake_named(self.name)(*self.args, **self.kwargs)

    def __str__(self) -> str:
        shown = [*map(repr, self.args), *(f"{k}={v!r}" for k, v in self.kwargs.items())]
        return f"{self.name}({', '.join(shown)})" if shown else self.name


def _calls(choice: Choice) -> dict[str, _Call]:
    """Returns the call that makes each fake to start."""
    calls = {
        name: _Call(
            name,
            (choice[name],) if option.types else (),
            {k: choice[k] for k in option.keywords if choice.get(k) is not None},
        )
        for name, option in FAKES.items()
        if choice.get(name) and not choice.get(option.yields_to)
    }
    if len(rivals := [name for name in DEVICE_FAKES if name in calls]) > 1:
        raise ValueError(
            f"{' and '.join(rivals)} each provide JAX's devices. Choose one of them."
        )
    return calls


class RunFakes:
    """Starts the chosen fakes at once if JAX is loaded, and otherwise when it is."""

    def __init__(self, on_failure: Callable[[str], object] = sys.exit) -> None:
        """`on_failure` is told if a fake cannot start when JAX is imported.

        The error alone could be caught by a `try` around that import, and the run
        would go on.
        """
        self.choice: Choice = {}
        self.reports: list[object] = []
        self._on_failure = on_failure
        self._calls: dict[str, _Call] = {}
        self._started: dict[str, Fake[object]] = {}
        self._hook = after_jax_import(self._start_on_import)

    def choose(self, choice: Choice) -> bool:
        """Changes which fakes run, and says whether that made a difference."""
        calls, before = _calls(choice), self._calls
        if "jax" in sys.modules:  # Wrong arguments raise before anything has changed.
            for call in calls.values():
                call.make()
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
        for name, call in self._calls.items():
            if name not in self._started:
                fake = call.make()
                OF_A_WHOLE_RUN.add(fake)
                value = fake.start()
                self._started[name] = fake
                if FAKES[name].has_report:
                    self.reports.append(value)

    def _start_on_import(self) -> None:
        try:
            self.start_now()
        except Exception as error:
            self._on_failure(f"faketools: {type(error).__name__}: {error}")
            raise

    def waiting(self) -> list[str]:
        """Returns the names of the chosen fakes that have not started."""
        return [name for name in self._calls if name not in self._started]

    def stop(self) -> None:
        self.choose({})

    def is_on(self, name: str) -> bool:
        return name in self._calls

    def header(self) -> str:
        """Returns the line that says what is active, or "" if nothing is."""
        shown = ", ".join(map(str, self._calls.values()))
        return shown and f"faketools: {shown}"


FLAGGED_FAKES = RunFakes()
"""Those that absl's flags ask for."""
