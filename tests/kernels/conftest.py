import pytest

from pserver_kernels.backend import get_backend


@pytest.fixture(params=["cpu"])
def backend(request):
    return get_backend(request.param)
