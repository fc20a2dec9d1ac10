"""CUDA kernels, launched through CuPy. Importing this package does not load CuPy; `open_device` does."""

import importlib

from ..backend import Backend
from ..errors import DeviceError, one_line
from .sources import CACHE_REMEDY

_OLDEST_CUPY = (14, 1)
"""As in pyproject.toml. The `argsort` of earlier versions gives a wrong order when the GPU is nearly full."""


def open_device(number: int) -> Backend:
    """The kernels of GPU `number`, or a DeviceError. Nothing falls back to the CPU."""
    subject = f"device cuda:{number}"
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        found = "is not installed" if error.name == "cupy" else f"does not load ({one_line(error)})"
        raise DeviceError(
            f"{subject} needs CuPy, which {found}; run pip install cupy-cuda12x or cupy-cuda13x, "
            "whichever CUDA version nvidia-smi shows, or use the device 'cpu'"
        ) from error
    except OSError as error:
        raise DeviceError(f"{subject}: CuPy does not load ({one_line(error)}); {CACHE_REMEDY}") from error
    if tuple(map(int, cupy.__version__.split(".")[:2])) < _OLDEST_CUPY:
        raise DeviceError(
            f"{subject} needs CuPy {'.'.join(map(str, _OLDEST_CUPY))} or later, but {cupy.__version__} is "
            "installed; run pip install --upgrade cupy-cuda12x or cupy-cuda13x"
        )
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"{subject}: CUDA finds no usable GPU ({one_line(error)}); check that nvidia-smi shows one, "
            "with a driver as new as CuPy's CUDA, and that CUDA_VISIBLE_DEVICES or the container does not "
            "hide it, or use the device 'cpu'"
        ) from error
    if number >= count:
        names = ", ".join(f"cuda:{k}" for k in range(count)) or "none"
        raise DeviceError(
            f"{subject} does not exist: this process sees {names}; "
            "choose one of those, or check CUDA_VISIBLE_DEVICES"
        )
    from .backend import CudaBackend

    return CudaBackend(number)
