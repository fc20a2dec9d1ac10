import contextlib
import os

import pytest

from pserver_kernels.devices import get_backend


@pytest.fixture
def backend():
    """The kernels of PSERVER_TEST_DEVICE. A device that is named but missing fails the tests."""
    backend = get_backend(os.environ.get("PSERVER_TEST_DEVICE", "cpu"))
    with contextlib.nullcontext() if backend.name == "cpu" else backend.device.current():
        yield backend
