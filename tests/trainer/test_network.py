"""The interface that gloo is given on each of two nodes, whose routes and interfaces are made up."""

import os

import pytest
import torch.distributed as dist

from moescope.planning.errors import InputError
from moescope.trainer import network

# As on Debian, the first node's own name resolves to a loopback address there.
NODES = [
    (
        {"node0": "127.0.0.1", "10.0.0.2": "10.0.0.1"},
        {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "ib0": ["10.0.0.1"]},
    ),
    ({"node0": "10.0.0.2"}, {"lo": ["127.0.0.1"], "eth1": ["fe80::1", "10.0.0.2"]}),
]


def choose(monkeypatch, store, rank, setting=""):
    routes, interfaces = NODES[rank]
    monkeypatch.setenv("MASTER_ADDR", "node0")
    monkeypatch.setenv(network.SETTING, setting)
    monkeypatch.setattr(network, "_address_towards", routes.__getitem__)
    monkeypatch.setattr(network, "_interfaces", lambda: interfaces)
    network.use_shared_network(store, rank, world_size=2)
    return os.environ[network.SETTING]


def test_each_node_gets_the_interface_that_leads_to_the_other(monkeypatch):
    store = dist.HashStore()
    assert [choose(monkeypatch, store, rank) for rank in (1, 0)] == ["eth1", "ib0"]
    assert choose(monkeypatch, store, 0, "docker0") == "docker0"


@pytest.mark.parametrize(("setting", "cause"), [("lo", "no other node can reach"), ("eth1,ib9", "no interface ib9")])
def test_a_setting_that_cannot_work_is_refused_with_the_one_that_would(monkeypatch, setting, cause):
    with pytest.raises(InputError, match=f"{cause}.*reached through eth1"):
        choose(monkeypatch, dist.HashStore(), 1, setting)
