"""Command-line flags for absl suites. The prefix keeps them apart from chex's.

absl parses flags after the suite's imports. So the flags that turn something on are
also read from `sys.argv` here, when faketools is first imported.
"""

import atexit
import contextlib
import os
import pathlib
import sys
from collections.abc import Callable, Iterable, Iterator

from absl import flags

from faketools._replace_chex import chex_is_replaced, replace_chex
from faketools._runners.run_wide_fakes import (
    FLAGGED_FAKES,
    OPTIONS,
    REPLACE_CHEX_HELP,
    Option,
    Value,
    check_keywords,
)
from faketools._util.arguments import N_CPU_DEVICES_FLAG

_PREFIX = "faketools_"
_Value = Value | None

flags.DEFINE_integer(
    N_CPU_DEVICES_FLAG,
    1,
    "How many CPU devices `set_n_cpu_devices()` gives JAX when called with no count.",
)


def _act_on(values: dict[str, _Value]) -> None:
    if values.pop("replace_chex", False):
        replace_chex()
    if (
        FLAGGED_FAKES.choose({**FLAGGED_FAKES.choice, **values})
        and FLAGGED_FAKES.header()
    ):
        atexit.unregister(FLAGGED_FAKES.stop)
        atexit.register(FLAGGED_FAKES.stop)  # While the interpreter is still whole.
        print(FLAGGED_FAKES.header(), file=sys.stderr)


def _on_change(name: str, value: _Value) -> None:
    try:
        if value is not None and name in OPTIONS and OPTIONS[name].types:
            value = OPTIONS[name].read(name, value)
        _act_on({name: value})
        # The program's imports are over, so there is no more reason to wait for JAX.
        FLAGGED_FAKES.start_now()
    except ValueError as error:
        raise flags.IllegalFlagValueError(f"--{_PREFIX}{name}: {error}") from None


class _Flag(flags.Flag[_Value]):
    """Reports each new value, so that `flagsaver` can also undo what a parse did."""

    on_change: Callable[[str, _Value], None] | None = None

    @property
    def value(self) -> _Value:
        return self._value

    @value.setter
    def value(self, value: _Value) -> None:
        if self.on_change:
            self.on_change(self.name.removeprefix(_PREFIX), value)
        self._value = value


class _Parser(flags.ArgumentParser[Value]):
    def __init__(self, name: str, option: Option) -> None:
        self._name, self._option = name, option

    def parse(self, argument: str) -> Value:
        return self._option.read(self._name, argument)


class _OneWayParser(flags.BooleanParser):
    """What has imported faketools as chex keeps it, so there is no way back."""

    def parse(self, argument: str | int) -> bool:
        value = super().parse(argument)
        if isinstance(argument, str) and not value and chex_is_replaced():
            raise ValueError("chex has already been replaced, which cannot be undone.")
        return value


def _define(flag_values: flags.FlagValues) -> dict[str, _Flag]:
    kinds: dict[str, tuple[flags.ArgumentParser, str]] = {  # type: ignore[type-arg]
        "replace_chex": (_OneWayParser(), REPLACE_CHEX_HELP)
    }
    for name, option in OPTIONS.items():
        if option.types == (int,):
            kinds[name] = flags.IntegerParser(1, option.max_count), option.help
        elif option.types:
            kinds[name] = _Parser(name, option), option.help
        else:
            kinds[name] = flags.BooleanParser(), option.help
    defined = {}
    for name, (parser, text) in kinds.items():
        boolean = isinstance(parser, flags.BooleanParser)
        default = False if boolean else None
        defined[name] = _Flag(
            parser,
            flags.ArgumentSerializer(),
            _PREFIX + name,
            default,
            text,
            boolean=boolean,
        )
        flags.DEFINE_flag(defined[name], flag_values, module_name=__name__)
    return defined


def _with_flagfiles(
    given: Iterable[str], opened: tuple[str, ...] = ()
) -> Iterator[str]:
    """Expands `--flagfile` as absl will, but leaves a pipe unread for it."""
    arguments = iter(given)
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if name not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        path = os.path.expanduser(path if equals else next(arguments, "")).strip()
        if os.path.isfile(path) and not path.startswith("/dev/") and path not in opened:
            lines = pathlib.Path(path).read_text(errors="replace").splitlines()
            kept = (x.strip() for x in lines if not x.startswith(("#", "//")))
            yield from _with_flagfiles(filter(None, kept), (*opened, path))


def _read_command_line() -> None:
    # absl reports what is wrong, with the usage, when the program parses its flags.
    with contextlib.suppress(flags.Error, OSError, ValueError):
        arguments = list(_with_flagfiles(getattr(sys, "argv", [])))
        if any(_PREFIX in each for each in arguments[1:]):
            early = flags.FlagValues()
            defined = _define(early)
            early(arguments, known_only=True)
            _act_on({name: flag.value for name, flag in defined.items()})


def _keywords_are_taken(values: dict[str, _Value]) -> bool:
    """absl asks once it has all the flags, which may come in any order."""
    choice = {name.removeprefix(_PREFIX): value for name, value in values.items()}
    try:
        check_keywords(choice, lambda name: f"--{_PREFIX}{name}")
    except ValueError as error:
        raise flags.ValidationError(str(error)) from None
    return True


for _flag in _define(flags.FLAGS).values():
    _flag.on_change = _on_change
flags.register_multi_flags_validator(
    [_PREFIX + name for name in OPTIONS], _keywords_are_taken
)
_read_command_line()
