"""Chooses and checks the network interface for gloo, which carries a job's bookkeeping even when NCCL does the rest.

Left alone, gloo listens on the address that the host's name resolves to. On many systems that is a loopback address,
and ranks on other nodes then fail to connect, with an error that names neither the cause nor the setting.
"""

import ipaddress
import os
import socket
import sys

import torch.distributed as dist

from moescope.planning.errors import InputError

SETTING = "GLOO_SOCKET_IFNAME"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def use_loopback() -> None:
    """For a job whose ranks are all on this machine, whose name may not even resolve."""
    os.environ.setdefault(SETTING, LOOPBACK)


def use_shared_network(store: dist.Store, rank: int, world_size: int) -> None:
    """Choose the interface through which this node reaches the others, or check the one that the user has set."""
    address = _address_towards(os.environ["MASTER_ADDR"])
    # The first node may know itself only by a loopback address, so it takes its route to the last node instead.
    if rank == world_size - 1:
        store.set("moescope/last_rank_address", address)
    if _is_loopback(address):
        address = _address_towards(store.get("moescope/last_rank_address").decode())
    interfaces = _interfaces()
    routed = next((name for name, addresses in interfaces.items() if address in addresses), None)
    if not (chosen := os.environ.get(SETTING)):
        if routed is not None:
            os.environ[SETTING] = routed
        return
    advice = f"The other nodes are reached through {routed or address}. Name that interface, or unset {SETTING}."
    for name in chosen.split(","):
        if name not in interfaces:
            raise InputError(f"{SETTING} = {chosen}, but {socket.gethostname()} has no interface {name}. {advice}")
        if name == LOOPBACK and not _is_loopback(address):
            raise InputError(f"{SETTING} = {chosen}, which no other node can reach. {advice}")


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, destination = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interfaces() -> dict[str, list[str]]:
    import psutil

    return {name: [entry.address for entry in entries] for name, entries in psutil.net_if_addrs().items()}
