"""Helpers that tests of several packages share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = Path(os.environ.get("MOESCOPE_SHARED", ROOT.parent / "shared"))


def absent(reason):
    """Skip for want of an outside program or data. CI provides them all, so there it is a failure."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(*names):
    """The path of the first of these programs that is installed."""
    for name in names:
        if path := shutil.which(name):
            return path
    return absent(f"{' or '.join(names)} is not on PATH")


def moescope(*args, status=0, timeout=600, **options):
    """Run the command line as a user would, and check its exit status."""
    command = [sys.executable, "-m", "moescope.cli", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def ask(*args):
    """The JSON answer to a question: {"rows": [...], "notes": [...]}."""
    return json.loads(moescope(*args, "--format", "json").stdout)
