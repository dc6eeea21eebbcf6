import pytest
from hypothesis import HealthCheck, settings

from tests.support import SHARED, absent

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """Keep conversions out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("MOESCOPE_CACHE", str(folder))
        yield folder


@pytest.fixture(scope="session")
def shared():
    """The folder of public captures and routing, which lies beside the checkout."""
    if not (SHARED / "traces").is_dir():
        absent(f"the public captures are not at {SHARED}; set MOESCOPE_SHARED to where they are")
    return SHARED
