"""Command-line flags for absl suites. The prefix keeps them apart from chex's.

absl parses flags after the suite's imports. So the flags that turn on a fake are
also read from `sys.argv` here, when faketools is first imported.
"""

import atexit
import sys
from typing import Any

from absl import flags

from faketools._runners import run_wide_fakes
from faketools._util.arguments import MAX_DEVICES, N_CPU_DEVICES_FLAG

_PREFIX = "faketools_"

flags.DEFINE_integer(
    N_CPU_DEVICES_FLAG,
    1,
    "How many CPU devices `set_n_cpu_devices()` gives JAX when called with no count.",
)

_fakes = run_wide_fakes.RunFakes(run_wide_fakes.Choice())


def _choose(choice: run_wide_fakes.Choice) -> None:
    global _fakes
    if choice != _fakes.choice:
        _fakes.stop()
        _fakes = run_wide_fakes.RunFakes(choice)
        if choice.calls():
            atexit.register(_fakes.stop)  # While the interpreter is still whole.
            print(choice.header(), file=sys.stderr)


def _on_parse(name: str, value: Any) -> None:
    _choose(_fakes.choice._replace(**{name.removeprefix(_PREFIX): value}))
    # The tests come next, and a fake that started in one would seem to be its leak.
    _fakes.start_now()


def _define(flag_values: flags.FlagValues, *, acting: bool) -> None:
    class Acting(flags.Flag[Any]):
        def parse(self, argument: Any) -> None:
            super().parse(argument)
            if acting:
                _on_parse(self.name, self.value)

    for name, text in run_wide_fakes.HELP.items():
        is_boolean = name != "fake_devices"
        flag = Acting(
            flags.BooleanParser()
            if is_boolean
            else flags.IntegerParser(1, MAX_DEVICES),
            flags.ArgumentSerializer(),
            _PREFIX + name,
            False if is_boolean else None,
            f"For the whole run, {text}.",
            boolean=is_boolean,
        )
        flags.DEFINE_flag(flag, flag_values, module_name=__name__)


def _read_command_line() -> None:
    arguments = getattr(sys, "argv", [])
    if not any(_PREFIX in each or "-flagfile" in each for each in arguments[1:]):
        return
    early = flags.FlagValues()
    _define(early, acting=False)
    try:
        early(arguments, known_only=True)
    except flags.Error:
        return  # absl reports it, with the usage, when the program parses its flags.
    values: Any = {name: early[_PREFIX + name].value for name in run_wide_fakes.HELP}
    _choose(run_wide_fakes.Choice(**values))


_define(flags.FLAGS, acting=True)
_read_command_line()
