"""What tests of several subjects share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run_python(*arguments, env=None, cwd=None, timeout=300, check=True, input=None):
    """Runs this interpreter; with `check`, a failure shows the child's output."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **(env or {})},
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def run_code(code, *arguments, **options):
    """Runs `code` in a fresh process, for tests of start-up and exit."""
    return run_python("-c", textwrap.dedent(code), *arguments, **options)
