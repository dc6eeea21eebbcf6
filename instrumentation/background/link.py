"""Connections between the ranks' background threads: a tree with rank 0 at its root.

They use no process group, so a rank that takes another path blocks nobody. Only the addresses go through the job's
store. Messages are pickled, as torch.distributed's objects are, and a connection must prove a key from that store.
"""

import json
import math
import os
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from moescope.instrumentation import torch_private
from moescope.instrumentation.job import Job

MAX_WRITERS = 16  # Up to this many ranks, each writes its own parts. In a wider job, one writes for each group.
CLOCK_EVERY_S, CLOCK_TRIES = 60, 8
_ASK_TIME = "time"

_links_made = Counter[str]()  # By the run's name. A process may record one run after another in the same folder.


def parent_of(rank: int, size: int) -> int | None:
    """Groups of neighbours report to their first rank, and those ranks to rank 0."""
    group = _group_size(size)
    return None if rank == 0 else 0 if rank % group == 0 else rank - rank % group


def writes_parts(rank: int, size: int) -> bool:
    return rank % _group_size(size) == 0


def _group_size(size: int) -> int:
    return 1 if size <= MAX_WRITERS else math.isqrt(size - 1) + 1


class Link:
    """`deliver(rank, message)` is called on the link's threads, with None once that rank is gone."""

    def __init__(self, job: Job, run_name: str, deliver: Callable[[int, Any], None]) -> None:
        self.parent = parent_of(job.rank, job.size)
        self.children = [rank for rank in range(job.size) if parent_of(rank, job.size) == job.rank]
        self._job, self._deliver = job, deliver
        self._connections: dict[int, Connection] = {}
        self._servers: list[socket.socket] = []
        self._sending = threading.Lock()
        self._closing = threading.Event()
        self._announced: Any = None
        self._store_users: list[threading.Thread] = []
        if job.size > 1:
            _links_made[run_name] += 1
            self._store, self._prefix = torch_private.default_store(), f"moescope/{run_name}/{_links_made[run_name]}"

    def start(self) -> None:
        if self.children:
            self._store_users.append(_in_background(self._accept_children))
        if self.parent is not None:
            self._store_users.append(_in_background(self._find_parent, self.parent))

    def send_up(self, message: Any) -> bool:
        """Whether the parent is still there."""
        return self.parent is not None and self._send(self.parent, message)

    def announce(self, message: Any) -> None:
        """Tell the children. One that connects later is told the last message."""
        self._announced = message
        for child in self.children:
            self._send(child, message)

    def close(self) -> None:
        self._closing.set()
        for connection in list(self._connections.values()):
            # This wakes the thread that reads it, and reaches the peer even if a forked child holds the socket.
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        for thread in self._store_users:  # One that is inside PyTorch when Python exits would abort the process.
            thread.join(2)

    def close_in_forked_child(self) -> None:
        for connection in self._connections.values():
            connection.close()
        for server in self._servers:
            server.close()

    def _send(self, rank: int, message: Any) -> bool:
        try:
            with self._sending:
                self._connections[rank].send(message)
        except (KeyError, OSError):
            return False
        return True

    # Towards the children

    def _accept_children(self) -> None:
        """No other machine can connect, unless a child has said that it runs on one."""
        store, key, name = self._store.clone(), secrets.token_bytes(32), f"{self._prefix}/{self._job.rank}"
        self._listen(store, f"{name}/near", key, socket.create_server(("127.0.0.1", 0)))
        pause_s = 0.01
        while len(self._connections.keys() - {self.parent}) < len(self.children) and not self._closing.wait(pause_s):
            pause_s = min(1.2 * pause_s, 1)
            if len(self._servers) == 1 and store.check([f"{name}/wanted"]):
                both = socket.has_dualstack_ipv6()
                family = socket.AF_INET6 if both else socket.AF_INET
                server = socket.create_server(("", 0), family=family, dualstack_ipv6=both)
                self._listen(store, f"{name}/far", key, server)
            for server in self._servers:
                with suppress(BlockingIOError):
                    while True:
                        _in_background(self._serve_child, server.accept()[0], key)
        for server in self._servers:
            server.close()

    def _listen(self, store: Any, name: str, key: bytes, server: socket.socket) -> None:
        server.setblocking(False)
        self._servers.append(server)
        hosts = ["127.0.0.1"] if name.endswith("near") else [socket.gethostname(), *_address_towards_master()]
        address = {"machine": socket.gethostname(), "hosts": hosts, "port": server.getsockname()[1], "key": key.hex()}
        store.set(name, json.dumps(address))

    def _serve_child(self, accepted: socket.socket, key: bytes) -> None:
        connection = _as_connection(accepted)
        deliver_challenge(connection, key)
        answer_challenge(connection, key)
        child = connection.recv()
        with self._sending:
            self._connections[child] = connection
            if self._announced is not None:
                connection.send(self._announced)
        try:
            while True:
                if (message := connection.recv()) == _ASK_TIME:
                    self._send(child, (time.monotonic_ns(), self._job.clock_offset))
                else:
                    self._deliver(child, message)
        finally:
            self._deliver(child, None)

    # Towards the parent

    def _find_parent(self, parent: int) -> None:
        """An address may be that of a job which the launcher has restarted, so one that fails is looked up again."""
        store, name, pause_s = self._store.clone(), f"{self._prefix}/{parent}", 0.01
        while not self._closing.wait(pause_s):
            pause_s = min(1.2 * pause_s, 1)
            address = _look_up(store, f"{name}/near")
            is_near = address is not None and address["machine"] == socket.gethostname()
            if address and not is_near:
                store.set(f"{name}/wanted", "1")
                address = _look_up(store, f"{name}/far")
            if address and (connection := _connect(address)):
                connection.send(self._job.rank)
                self._connections[parent] = connection
                _in_background(self._hear_parent, parent, connection, is_near)
                return

    def _hear_parent(self, parent: int, connection: Connection, is_near: bool) -> None:
        try:
            while True:
                for message in self._align_clock(parent, connection, is_near):
                    self._deliver(parent, message)
                aligned = time.monotonic()
                while connection.poll(max(aligned + CLOCK_EVERY_S - time.monotonic(), 0)):
                    self._deliver(parent, connection.recv())
        finally:
            self._deliver(parent, None)

    def _align_clock(self, parent: int, connection: Connection, is_near: bool) -> list[Any]:
        """As NTP does, from the quickest of a few round trips. Returns the messages that came meanwhile."""
        messages, trips = [], []
        for _ in range(1 if is_near else CLOCK_TRIES):
            asked = time.monotonic_ns()
            self._send(parent, _ASK_TIME)
            while not isinstance(answer := connection.recv(), tuple):
                messages.append(answer)
            answered = time.monotonic_ns()
            theirs, offset = answer
            ahead = 0 if is_near else theirs - (asked + answered) // 2  # One machine has one monotonic clock.
            trips.append((answered - asked, offset + ahead))
        self._job.clock_offset = min(trips)[1]
        return messages


def _look_up(store: Any, name: str) -> dict[str, Any] | None:
    return json.loads(store.get(name)) if store.check([name]) else None


def _connect(address: dict[str, Any]) -> Connection | None:
    for host in address["hosts"]:
        with suppress(OSError, EOFError, AuthenticationError):
            connection = _as_connection(socket.create_connection((host, address["port"]), timeout=5))
            if connection.poll(30):
                answer_challenge(connection, bytes.fromhex(address["key"]))
                deliver_challenge(connection, bytes.fromhex(address["key"]))
                return connection
    return None


def _as_connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())


def _address_towards_master() -> list[str]:
    """Host names need not resolve, as between containers. Connecting a UDP socket only picks a route."""
    with suppress(KeyError, OSError):
        family, *_, target = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return [probe.getsockname()[0]]
    return []


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    def run() -> None:
        with suppress(Exception):  # A peer or the store is gone. The rows that this costs are noted where they lack.
            function(*arguments)

    thread = threading.Thread(target=run, name="moescope-link", daemon=True)
    thread.start()
    return thread
