"""Turns XLA's "involuntary full rematerialization" into a warning.

The partitioner gathers a whole array on every device when it knows no better way from
one sharding to another, and only logs that. The program shows an all-gather like any
other, and jaxlib has neither an option that makes it an error nor a sink for its log.
So this file, alone in faketools, reads what C++ writes to standard error.
"""

import contextlib
import math
import os
import re
import threading
import warnings
from collections.abc import Iterator

import jax

from faketools._hardware.partitioner import Partitioned
from faketools._jax.names import private
from faketools._programs import hlo
from faketools._programs.sources import own_line
from faketools._util.frames import user_location
from faketools._util.text import bytes_text

_STDERR, _END = 2, b"\0faketools\0\n"
_LOGGED = re.compile(
    r"Involuntary full rematerialization.* from sharding (?P<before>\{.*?\}) to "
    r"(?P<after>\{.*?\}) [a-z].* HLO operation:? \S+ = (?P<shape>\w+\[[\d,]*\])"
    r'(?:.*op_name="(?P<path>[^"]*)")?'
)
_ON_ONE_DEVICE = re.compile(r"\{(maximal|single)")
_lock = threading.RLock()


@contextlib.contextmanager
def logged() -> Iterator[list[re.Match[str]]]:
    """Collects those lines. All others pass on at once, as before XLA aborts."""
    found: list[re.Match[str]] = []
    with _lock, _warnings_logged():
        source, sink = os.pipe()
        real, ended = os.dup(_STDERR), threading.Event()
        threading.Thread(
            target=_sift, args=(source, os.dup(real), found, ended), daemon=True
        ).start()
        os.dup2(sink, _STDERR)
        try:
            yield found
        finally:
            os.dup2(real, _STDERR)
            # A process that was started meanwhile may keep the pipe open.
            os.write(sink, _END)
            os.close(sink)
            os.close(real)
            ended.wait()


def _sift(
    source: int, target: int, found: list[re.Match[str]], ended: threading.Event
) -> None:
    with open(source, "rb") as lines, open(target, "wb", buffering=0) as others:
        for line in lines:
            if match := _LOGGED.search(line.decode(errors="replace")):
                found.append(match)
                continue
            with contextlib.suppress(OSError):  # Nobody may be reading.
                others.write(line.removesuffix(_END))
            if line.endswith(_END):
                ended.set()


@contextlib.contextmanager
def _warnings_logged() -> Iterator[None]:
    """XLA's levels are 0 for information, 1 for warnings, 2 for errors and 3."""
    level = os.environ.get("TF_CPP_MIN_LOG_LEVEL")
    if (name := jax.config.jax_logging_level) not in (None, "NOTSET"):
        level = {"ERROR": "2", "CRITICAL": "3"}.get(name)
    if level not in ("2", "3"):
        yield
        return
    private.set_log_level(1)
    try:
        yield
    finally:
        private.set_log_level(int(level))


def warn(log: list[re.Match[str]], program: Partitioned) -> None:
    """Warns once of each array that is gathered."""
    # A host callback runs on one device, so there the user has asked for the whole.
    log = [x for x in log if not _ON_ONE_DEVICE.search(x["before"] + x["after"])]
    if not log:
        return
    [module] = hlo.parse(program.get_hlo_text())
    for message in dict.fromkeys(_message(each, module) for each in log):
        warnings.warn(message, stacklevel=1)


def _message(logged: re.Match[str], module: hlo.Module) -> str:
    [shard] = hlo.arrays(logged["shape"])
    counts = _shard_counts(logged["before"], len(shard.shape))
    whole = shard._replace(shape=tuple(map(int.__mul__, shard.shape, counts)))
    place = _line_of(logged["path"], module) or user_location(skip_libraries=True)
    return (
        f"{place}: involuntary full rematerialization. Every device gathers all "
        f"{bytes_text(whole.bytes)} of {logged['path'] or 'a value'} "
        f"({whole.dtype}{list(whole.shape)}), since XLA knows no better way from the "
        f"sharding {logged['before']} to {logged['after']}. Give both sides the same "
        "sharding, or move one mesh axis at a time with with_sharding_constraint."
    )


def _shard_counts(sharding: str, rank: int) -> list[int]:
    """Reads either of XLA's notations, by tiles or by the axes of a mesh."""
    if tiles := re.search(r"devices=\[([\d,]+)\]", sharding):
        return list(map(int, tiles[1].split(",")))[:rank]
    sizes = dict(re.findall(r"'([^']*)'=(\d+)", sharding))
    counts = [
        math.prod(
            int(part or sizes[axis])
            for axis, part in re.findall(r"'([^']*)'(?::\(\d+\)(\d+))?", dimension)
        )
        for dimension in re.findall(r"\{([^{}]*)\}", sharding[1:])
    ]
    return [*counts, *[1] * rank][:rank]


def _line_of(path: str | None, module: hlo.Module) -> str | None:
    """An argument has no line of its own, so it gets that of its first use."""
    for scope in module.computations.values():
        for each in scope.values():
            if path and each.metadata().get("op_name") == path:
                for candidate in (each, *scope.users[each.name]):
                    if line := own_line(module.stack(candidate)):
                        return line
    return None
