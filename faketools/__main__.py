"""`python -m faketools`: `python`, with fakes on from JAX's import to the very end."""

import argparse
import atexit
import logging
import os
import sys

from faketools._replace_chex import replace_chex
from faketools._runners import main_module
from faketools._runners.run_wide_fakes import (
    FLAGGED_FAKES,
    OPTIONS,
    REPLACE_CHEX_HELP,
    RunFakes,
    check_keywords,
    dashed,
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m faketools",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENTS]",
        description="Runs an unedited Python program under faketools' fakes.",
        epilog="Python's own options, such as -u, go before `-m faketools`.",
        allow_abbrev=False,
    )
    for name, option in OPTIONS.items():
        parser.add_argument(dashed(name), **option.argparse_settings)
    parser.add_argument("--replace-chex", action="store_true", help=REPLACE_CHEX_HELP)
    return parser


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Returns our options, and the rest, which argparse would not leave as it is."""
    with_value = {dashed(name) for name, option in OPTIONS.items() if option.types}
    end = 0
    while end < len(arguments) and arguments[end].startswith(("--", "-h")):
        if arguments[end] == "--":
            return arguments[:end], arguments[end + 1 :]
        end += 2 if arguments[end] in with_value else 1
    return arguments[:end], arguments[end:]


class _Run:
    """Ends the fakes after the program's threads and its `atexit` functions."""

    def __init__(self, fakes: RunFakes, program: main_module.Program) -> None:
        self._fakes, self._program = fakes, program
        self._pid, self._has_succeeded = os.getpid(), False

    def start(self) -> None:
        atexit.register(self._end)  # The first to be registered is the last to run.
        try:
            self._program.run()
        except SystemExit as ending:
            self._has_succeeded = ending.code in (None, 0)
            raise
        self._has_succeeded = True

    def _end(self) -> None:
        if os.getpid() != self._pid:  # The program has forked, and this is the copy.
            return
        waiting = self._fakes.waiting()
        self._fakes.stop()
        for report in self._fakes.reports:
            print(report)
        if waiting and self._has_succeeded:
            print(
                f"faketools: nothing ran under {' and '.join(waiting)}, since "
                f"{self._program.name} did not import JAX. Fakes do not reach other "
                "processes.",
                file=sys.stderr,
            )
            # By now there is no other way to change the exit status.
            logging.shutdown()
            try:
                sys.stdout.flush()
            finally:
                os._exit(1)


def main() -> None:
    parser = _parser()
    options, command = _split(sys.argv[1:])
    given = parser.parse_args(options)
    fakes = RunFakes()
    try:
        program = main_module.Program(command)
        choice = {
            name: option.read(dashed(name), value) if option.types else value
            for name, option in OPTIONS.items()
            if (value := getattr(given, name)) is not None
        }
        check_keywords(choice)
        fakes.choose(choice)
    except ValueError as error:
        parser.error(str(error))
    if fakes.header() and FLAGGED_FAKES.header():
        parser.error("Give the fakes as options before SCRIPT or as flags, not both.")
    if given.replace_chex:
        replace_chex()
    if fakes.header():
        print(fakes.header(), file=sys.stderr)
    # Or pytest, as the program, warns that its plugin was imported before its hooks.
    package = sys.modules["faketools"]
    package.__doc__ = f"{package.__doc__}\nPYTEST_DONT_REWRITE"
    _Run(FLAGGED_FAKES if FLAGGED_FAKES.header() else fakes, program).start()


if __name__ == "__main__":
    main()
