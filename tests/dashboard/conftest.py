import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from benchmarks.browser import CHROMIUM, LAPTOP, chromium, dashboard, drawn
from benchmarks.simulator.jobs import Fault, Job
from benchmarks.simulator.run_folder import write_run
from benchmarks.simulator.timeline import Playback
from moescope.instrumentation import schema
from tests.dashboard.gestures import watched_page
from tests.dashboard.inputs import WIDE_SLOW_RANK, add_readings, marked_up_trace, operator_trace, rl_run
from tests.support import ROOT, program

expect.set_options(timeout=60_000)

# The server stops short of any connection or look-up that would leave this machine, and writes down that it tried.
WATCHED = """
import sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        place = arguments[1] if event in ("socket.connect", "socket.sendto") else arguments
        if place[0] not in ("127.0.0.1", "localhost", "::1"):
            print(event, place, file=open({log!r}, "a"), flush=True)
            raise OSError("not in a test")
sys.addaudithook(watch)
from moescope.cli.main import main
main()
"""


@pytest.fixture(scope="session")
def outbound(tmp_path_factory):
    return tmp_path_factory.mktemp("server") / "outbound.log"


@pytest.fixture(scope="session")
def address(roots, outbound):
    with dashboard(*roots, python=("-c", WATCHED.format(log=str(outbound)))) as address:
        yield address
    assert not outbound.exists(), outbound.read_text()


@pytest.fixture(scope="session")
def browser():
    with chromium(program(*CHROMIUM)) as browser:
        yield browser


@pytest.fixture(scope="session")
def tab(browser, address):
    page, faults = watched_page(browser.new_context(viewport=LAPTOP), address)
    page.goto(address)
    drawn(page)
    return page, faults


@pytest.fixture
def page(tab):
    page, faults = tab
    faults.clear()
    yield page
    assert faults == []
    assert page.locator(".stException").all_inner_texts() == []


SETTINGS = (
    "parallel.ep=2 model.num_layers=2 train.seq_len=32 train.global_batch=16 train.micro_batch=4 record.routing_every=1"
)


@pytest.fixture(scope="session")
def sources(tmp_path_factory, shared):
    """Ours: a run whose loader stalls, its copy, a shorter, a killed, a wide and an RL run, and two traces.

    Only `run` holds times from this machine. Its stall is always found, but a busy machine may add other findings and
    rank them higher, so no test may count on the order of its findings, stages or operators.
    """
    folder = tmp_path_factory.mktemp("dashboard") / "work"
    job = ["profile", "tiny-qwen3", "--with=torch", "--step=9", f"--out={folder / 'run'}"]
    job += [f"--set={setting}" for setting in SETTINGS.split()]
    planted = [sys.executable, "-m", "benchmarks.faults", "stalled_loader", "500", "--", *job]
    done = subprocess.run(planted, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shutil.copytree(folder / "run", folder / "twin")
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", folder / "short")
    killed = shutil.copytree(ROOT / "tests/fixtures/format-1/run", folder / "killed")
    schema.write_run(killed, schema.read_run(killed) | {"status": "running", "last_step": None})
    for path in [killed, *killed.rglob("*")]:
        os.utime(path, (1e9, 1e9))
    slow = Fault("slow_rank", 2, (WIDE_SLOW_RANK,))
    write_run(Playback(Job(0, 2, 8, 4, 12, (1, 1), 16, faults=(slow,))), folder / "wide")
    add_readings(folder / "wide")
    return {
        "work/rl": rl_run(folder / "rl"),
        "uneven_sequences": shared / "jobs/uneven_sequences",
        "work/wide": folder / "wide",
        "heavy_last_stage": shared / "jobs/heavy_last_stage",
        "host_frozen": shared / "hangs/host_frozen",
        "work/run": folder / "run",
        "work/short": folder / "short",
        "work/twin": folder / "twin",
        "work/marked.json": marked_up_trace(folder / "marked.json"),
        "work/operators.json": operator_trace(folder / "operators.json"),
        "h800_deepseek_dualpipe.json.gz": shared / "traces/kineto/h800_deepseek_dualpipe.json.gz",
        "h100_before.sqlite": shared / "traces/nsight/h100_before.sqlite",
        "h100_after.sqlite": shared / "traces/nsight/h100_after.sqlite",
        "law.parquet": shared / "routing/deepseek_v2_lite/law.parquet",
    }


@pytest.fixture(scope="session")
def roots(sources):
    return [sources["work/run"].parent, *(path for name, path in sources.items() if "/" not in name)]
