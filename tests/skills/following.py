"""Follow a skill as an agent would: its ```sh blocks, in order, in a shell."""

import os
import re
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

from tests.support import ROOT

SKILLS = ROOT / "skills"


def text(skill):
    return (SKILLS / skill / "SKILL.md").read_text()


def blocks(skill):
    return [textwrap.dedent(body) for _, body in re.findall(r"^( *)```sh\n(.*?)^\1```$", text(skill), re.S | re.M)]


def last_command(skill):
    return blocks(skill)[-1].replace("\\\n", "").splitlines()[-1]


def free_port():
    """One below those that the system hands out, so that no other test is given it before the job listens."""
    for port in range(10_000 + os.getpid() % 5000, 16_000):
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is free")


def shell(script, folder, **variables):
    """Returns the exit status, and stdout and stderr."""
    path = os.pathsep.join([str(Path(__file__).parent / "slurm"), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "HF_HOME": str(folder / "hub"), "OMP_NUM_THREADS": "1"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-euc", script], cwd=folder, env=env, start_new_session=True, **pipes) as process:
        try:
            out, errors = process.communicate(timeout=1200)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, out, errors
