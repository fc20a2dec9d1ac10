"""The CUDA sources, and every instantiation of their kernels that the launch code may ask for."""

from importlib import resources

from ..rules import Rule

OPTIONS = ("--std=c++17", "--fmad=false")
CACHE_REMEDY = "CuPy must be able to write its cache of kernels, so point CUPY_CACHE_DIR at a writable folder"
ROWS_AT_ONCE = 4
"""The rows that a thread of `take`, `gather` or `sum_short_runs` moves, as in common.cuh."""

_REALS = ("float", "double")
_PACKS = ("float,4", "float,1", "double,2", "double,1")
_COPIES = (*_PACKS, "u16,8", "u16,1")
_STORED = ("float,float", "float,u16", "double,double", "double,u16")
_UPDATES = tuple(
    f"{pack},{int(rule)},{stored}"
    for pack in _PACKS
    for rule in Rule
    for stored in (pack.split(",")[0], "u16")
)


def _instances(name: str, arguments: tuple[str, ...]) -> list[str]:
    return [f"{name}<{argument}>" for argument in arguments]


KERNELS = {
    "copies.cu": [
        *_instances("take", ("u32,4", "u32,1", "char,1")),
        *_instances("gather", _COPIES),
        *_instances("gather_widened", _PACKS),
        *_instances("scatter", _COPIES),
    ],
    "flat.cu": [
        *_instances("add", _PACKS),
        *_instances("real_part", _PACKS),
        *_instances("peak", ("u32,4", "u32,1", "u64,2", "u64,1")),
    ],
    "groups.cu": [
        "find_sections",
        "end_sections",
        "mark_runs",
        "list_runs",
        *_instances("sum_short_runs", _PACKS),
        *_instances("sum_hot_runs", _REALS),
    ],
    "first_values.cu": [*_instances("draw_unseen", _STORED), *_instances("initialize", _STORED)],
    "optimizers.cu": [
        *_instances("update", _UPDATES),
        *_instances("add_mean_squares", _PACKS),
        *_instances("average_mean_squares", _PACKS),
    ],
}


def source_of(file: str) -> str:
    """One whole translation unit. CuPy's cache would not notice a change in an included file."""
    folder = resources.files(__package__)
    return "".join(
        f'#line 1 "{name}"\n{(folder / name).read_text("utf-8")}'
        for name in ("common.cuh", "halves.cuh", file)
    )
