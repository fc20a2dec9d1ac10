import os

import pytest

from pserver_kernels.backend import get_backend


@pytest.fixture
def backend():
    """The kernels of PSERVER_TEST_DEVICE. A device that is named but missing fails the tests."""
    return get_backend(os.environ.get("PSERVER_TEST_DEVICE", "cpu"))
