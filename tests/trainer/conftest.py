import pytest
import torch


@pytest.fixture(autouse=True)
def seed():
    """A test's random inputs do not depend on which tests ran before it."""
    torch.manual_seed(0)
