"""A pickle's stated sizes are checked before anything is allocated for them."""

import pickle
import struct
import tracemalloc
import zipfile

import pytest

from moescope.analysis.sources.readers.pickled import load_pickle, load_torch_archive
from moescope.planning.errors import InputError

HUGE = 1 << 25
CLAIMS = {
    "binary memo index": pickle.EMPTY_DICT + pickle.LONG_BINPUT + struct.pack("<I", HUGE),
    "text memo index": pickle.EMPTY_DICT + pickle.PUT + b"%d\n" % HUGE,
    "bytes": pickle.BINBYTES8 + struct.pack("<Q", HUGE),
    "bytearray": pickle.BYTEARRAY8 + struct.pack("<Q", HUGE),
    "frame": pickle.FRAME + struct.pack("<Q", HUGE) + pickle.NONE,
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_few_bytes_cannot_claim_much_memory(tmp_path, claim):
    data = pickle.dumps(["entries", 1.5, 70_000], protocol=2).removesuffix(pickle.STOP) + CLAIMS[claim] + pickle.STOP
    (tmp_path / "dump").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "dump.pt", "w") as archive:
        archive.writestr("dump/data.pkl", data)
    tracemalloc.start()
    try:
        for load, name in ((load_pickle, "dump"), (load_torch_archive, "dump.pt")):
            with pytest.raises(InputError, match=f"{name} cannot be read"):
                load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_sound_pickle_loads_whatever_its_strings_and_numbers_look_like(tmp_path, protocol):
    like_opcodes = [
        "r\x7f\x7f\x7f\x7f.",
        "é" * 300,
        struct.unpack(">d", b"r\x7f\x7f\x7f\x7f...")[0],
        0x7F7F7F72,
        1 << 70,
    ]
    value = {"entries": [[index] for index in range(70_000)], "others": like_opcodes}
    (tmp_path / "dump").write_bytes(pickle.dumps(value, protocol))
    assert load_pickle(tmp_path / "dump") == value
