from moescope.planning.mesh import Mesh


def test_ep_counts_fastest_and_pp_slowest():
    assert Mesh(pp=2, dp=3, cp=2, ep=4).position(24 + 2 * 8 + 0 * 4 + 3) == (1, 2, 0, 3)
