"""Runs a script under fakes, or an absl suite that does not import faketools."""

import argparse
import os
import runpy
import sys

from faketools._replace_chex import replace_chex
from faketools._runners.run_wide_fakes import (
    FLAGGED_FAKES,
    OPTIONS,
    REPLACE_CHEX_HELP,
    RunFakes,
    dashed,
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m faketools",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGUMENTS]",
        description="Runs an unedited Python script under faketools' fakes.",
        allow_abbrev=False,
    )
    for name, option in OPTIONS.items():
        if option.metavar:
            parser.add_argument(dashed(name), metavar=option.metavar, help=option.help)
        else:
            parser.add_argument(dashed(name), action="store_true", help=option.help)
    parser.add_argument(
        "--slices", type=int, metavar="N", help="The slices of the pod or the mesh."
    )
    parser.add_argument(
        "--read-as",
        type=float,
        metavar="NUMBER",
        help="What the script gets when it reads a value on the pod, as for a log.",
    )
    parser.add_argument("--replace-chex", action="store_true", help=REPLACE_CHEX_HELP)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _fakes_of(given: argparse.Namespace) -> RunFakes:
    if given.read_as is not None and not given.fake_pod:
        raise ValueError("--read-as needs --fake-pod.")
    if given.slices is not None and not (given.fake_pod or given.fake_mesh):
        raise ValueError("--slices needs --fake-pod or --fake-mesh.")
    slices = {} if given.slices is None else {"slices": given.slices}
    fakes = RunFakes(
        {"fake_mesh": slices, "fake_pod": {**slices, "read_as": given.read_as}}
    )
    fakes.choose(
        {
            name: option.read(dashed(name), value) if option.metavar else value
            for name, option in OPTIONS.items()
            if (value := getattr(given, name)) is not None
        }
    )
    return fakes


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    command = given.command[1:] if given.command[:1] == ["--"] else given.command
    if not command:
        parser.error("SCRIPT is missing.")
    if not os.path.isfile(command[0]):
        parser.error(f"SCRIPT must be the path of a Python file, got {command[0]!r}.")
    try:
        fakes = _fakes_of(given)
    except ValueError as error:
        parser.error(str(error))
    if fakes.header() and FLAGGED_FAKES.header():
        parser.error("Give the fakes as options before SCRIPT or as flags, not both.")
    if given.replace_chex:
        replace_chex()
    sys.argv[:] = command
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    if fakes.header():
        print(fakes.header(), file=sys.stderr)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
        if waiting := fakes.waiting():
            sys.exit(
                f"faketools: nothing ran under {' and '.join(waiting)}, since "
                f"{command[0]} did not import JAX. Fakes do not reach other processes."
            )
    finally:
        fakes.stop()
        if report := fakes.report():
            print(report)


if __name__ == "__main__":
    main()
