import os

import pytest

from pserver_kernels.devices import get_backend
from pserver_kernels.errors import DeviceError


@pytest.fixture(scope="session")
def gpu():
    """The kernels of a real GPU or of the stand-in. Tests skip without one, unless it was named."""
    if "PSERVER_TEST_DEVICE" in os.environ:
        return get_backend(os.environ["PSERVER_TEST_DEVICE"])
    try:
        return get_backend("cuda")
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def current_device(gpu):
    with gpu.device.current():
        yield
