"""The kernels under the real compiler, and the launch code against the real CuPy. Needs no GPU or driver."""

import functools
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import cupy
import pytest
from cupy.cuda import nvrtc

import pserver_kernels.cuda
from pserver_kernels.cuda.sources import KERNELS, OPTIONS, source_of

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")


@functools.cache
def compiled(source, names, *options):
    """The PTX, the machine code and each name's symbol."""
    program = nvrtc.createProgram(source, "kernels.cu", (), ())
    try:
        for name in names:
            nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, options)
        finally:
            assert not nvrtc.getProgramLog(program).strip("\0\n")
        symbols = {name: nvrtc.getLoweredName(program, name) for name in names}
        return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program), symbols
    finally:
        nvrtc.destroyProgram(program)


def as_shipped(file, arch="sm_90"):
    return compiled(source_of(file), tuple(KERNELS[file]), *OPTIONS, *ADDED_BY_CUPY, f"-arch={arch}")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", KERNELS)
def test_every_instantiation_compiles_without_a_warning(file, arch):
    _, machine_code, symbols = as_shipped(file, arch)
    assert machine_code.startswith(b"\x7fELF")
    assert len({symbol for symbol in symbols.values() if symbol.encode() in machine_code}) == len(
        KERNELS[file]
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", KERNELS)
@pytest.mark.parametrize(
    "pattern",
    [
        pytest.param(r"\S+\.ftz\S*", id="flushes subnormals"),
        pytest.param(r"\b(?:fma|mad)\S*\.f\d+", id="fuses a multiply with an add"),
        pytest.param(r"\b(?:add|sub|mul)\.f\d+", id="leaves the assembler free to fuse"),
        pytest.param(r"\S+\.(?:approx|full)\S*", id="approximates"),
        pytest.param(r"\b(?:atom|red)\S*\.f\d+", id="adds floats in arrival order"),
        pytest.param(r"\.local\b", id="needs memory for a stack"),
    ],
)
def test_no_instruction(file, arch, pattern):
    assert not set(re.findall(pattern, as_shipped(file, arch)[0]))


@pytest.mark.parametrize("file", KERNELS)
def test_packed_kernels_move_sixteen_bytes_at_a_time(file):
    ptx, _, symbols = as_shipped(file)
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
    for name, symbol in symbols.items():
        # The compiler leaves out the imaginary half of each complex128, so only stores are wide there.
        # A widened pack has 16 bytes only when it is stored.
        access = "st" if name.startswith(("real_part<double,2>", "gather_widened")) else "ld"
        wide = re.search(rf"\b{access}\S*\.(v4\.[fub]32|v2\.[fub]64)", bodies[symbol])
        assert bool(wide) == bool(re.search(r"<\w+,[248]", name)), name
        # The flat kernels have a tail of single elements, and a row has one mean square.
        if wide and file != "flat.cu" and "mean_squares" not in name:
            narrow = [store for store in re.findall(r"\bst\.\S*", bodies[symbol]) if ".v" not in store]
            # A place in a list, which an atomic addition gives out, takes one number.
            assert len(narrow) == len(re.findall(r"\batom\.\S*add", bodies[symbol])), name


@pytest.mark.parametrize(
    ("exact", "plain"),
    [
        ("(Real<float>{a} + Real<float>{b}).value", "a + b"),
        ("(Real<float>{a} - Real<float>{b}).value", "a - b"),
        ("(Real<float>{a} * Real<float>{b}).value", "a * b"),
        ("(Real<float>{a} / Real<float>{b}).value", "a / b"),
        ("Real<float>{a}.root().value", "sqrtf(a)"),
        ("Real<float>{a}.magnitude().value", "fabsf(a)"),
        ("__uint_as_float(Real<float>{a} <= Real<float>{b})", "__uint_as_float(a <= b)"),
        ("exact::rounded<float>(c)", "float(c)"),
        ("__int_as_float(__double2hiint(exact::extended<double>(a)))", "__int_as_float(__double2hiint(a))"),
    ],
)
def test_the_inline_ptx_is_what_the_host_runs_in_its_place(exact, plain):
    def machine_code(expression, flush):
        probe = (
            f'extern "C" __global__ void probe(float a, float b, double c, float* o) {{ *o = {expression}; }}'
        )
        return instructions(compiled(source_of("copies.cu") + probe, (), *OPTIONS, flush, "-arch=sm_90")[1])

    assert machine_code(exact, "-ftz=true") == machine_code(plain, "-ftz=false")
    assert machine_code(exact, "-ftz=true") != machine_code(plain, "-ftz=true")


def instructions(elf):
    """The contents of the executable sections."""

    def number(start, size):
        return int.from_bytes(elf[start : start + size], "little")

    headers = [number(0x28, 8) + k * number(0x3A, 2) for k in range(number(0x3C, 2))]
    return [elf[number(at + 24, 8) :][: number(at + 32, 8)] for at in headers if number(at + 8, 8) & 4]


def test_every_cupy_name_in_the_launch_code_exists():
    sources = "".join(path.read_text() for path in Path(pserver_kernels.cuda.__file__).parent.glob("*.py"))
    names = set(re.findall(r"\bcupy\.([\w.]+)", sources))
    assert "cuda.runtime.memcpyAsync" in names
    for name in names:
        assert operator.attrgetter(name)(cupy) is not None


def test_a_machine_without_a_driver_is_told_so():
    script = "from pserver_kernels.devices import get_backend; get_backend('cuda')"
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], env=hidden, capture_output=True, text=True)
    assert re.search(r"DeviceError: device cuda:0: CUDA finds no usable GPU .*nvidia-smi", result.stderr)
