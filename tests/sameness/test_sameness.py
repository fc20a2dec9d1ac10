"""Every configuration must give the model's results, bit for bit, and so the results of every other."""

import contextlib
import itertools

import numpy as np
import pytest

import pserver
from tests.reference import DTYPES, OPTIMIZERS
from tests.sameness.configurations import CONFIGURATIONS
from tests.sameness.model import Model
from tests.sameness.operations import (
    Assign,
    Create,
    Delete,
    Drop,
    Load,
    Operation,
    Prefetch,
    Pull,
    Push,
    Restart,
)
from tests.sameness.program import STORAGE_DTYPES, Program
from tests.sameness.runner import Runner, build

QUICK = [Program(0, "async", length=50, restarts=0), Program(1, "sync", length=50, restarts=1)]
SLOW = [Program(2, "async", length=60, restarts=1), Program(3, "sync", length=60, restarts=1)]
SOAK = [
    *(Program(seed, "async", length=400, restarts=2) for seed in range(100, 103)),
    *(Program(seed, "sync", length=400, restarts=2) for seed in range(200, 203)),
]
EVENTS = [
    "increment waited",
    "increment beside training",
    "removed",
    "removed_waiting",
    "removal followed",
    "rows kept by a follower",
    "expired cursor",
]


@pytest.fixture
def first_values(shared_cluster):
    """The model's source of first values, whose formula is not public: one pull of a fresh table.

    That table is on a shard of its own and has none of the spec that first values must not depend on, so the
    model expects the same of every configuration.
    """
    with pserver.connect(shared_cluster(1)) as client:

        def pull(spec):
            table = client.table(
                spec.table, height=None, dim=spec.dim, dtype=spec.dtype, init=build(spec.init)
            )
            rows = table.pull(spec.ids)
            client.drop_table(spec.table)
            return rows

        yield pull


def lines(label, value):
    """A result as text, with one line per row. Python prints different floats differently, even 0.0 and -0.0."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from lines(f"{label}[{key!r}]", item)
    elif isinstance(value, np.ndarray):
        yield f"{label} is {value.dtype} of shape {value.shape}"
        for index, row in enumerate(value.tolist()):
            yield f"{label}[{index}] = {row}"
    else:
        yield f"{label} = {value!r}"


def assert_same(found, expected):
    for label in expected._fields:
        found_lines = lines(label, getattr(found, label))
        expected_lines = lines(label, getattr(expected, label))
        for found_line, expected_line in itertools.zip_longest(found_lines, expected_lines):
            assert found_line == expected_line


def check_program(runner, program, first_values):
    model = Model(program, first_values)
    with runner.clients_for(program):
        for index, operation in enumerate(program.operations()):
            try:
                expected = model.run(operation)
                for found in runner.run(operation):
                    assert_same(found, expected)
            except Exception as error:
                error.add_note(
                    f"{program} under {runner.configuration.name!r}, operation {index}: {operation}"
                )
                raise


def cases():
    for configuration in CONFIGURATIONS:
        name = configuration.name
        if configuration.quick:
            yield pytest.param(configuration, QUICK, id=f"quick-{name}")
        yield pytest.param(configuration, SLOW, id=f"slow-{name}", marks=pytest.mark.slow)
        yield pytest.param(configuration, SOAK, id=f"soak-{name}", marks=pytest.mark.soak)


@pytest.mark.parametrize(("configuration", "programs"), list(cases()))
def test_a_configuration_gives_the_results_of_the_model(configuration, programs, first_values, tmp_path):
    with contextlib.closing(Runner(configuration, tmp_path)) as runner:
        for program in programs:
            check_program(runner, program, first_values)
        runner.wait_for_evidence()
        assert runner.restarts == sum(program.restarts for program in programs) > 0
        assert [event for event in EVENTS if not runner.seen[event]] == []


@pytest.mark.parametrize("programs", [QUICK, SLOW], ids=["quick", "slow"])
def test_the_programs_leave_nothing_out(programs):
    """If a change to `Author` makes this fail by chance, take other seeds or longer programs."""
    operations = [each for program in programs for each in program.operations()]
    assert {program.mode for program in programs} == {"async", "sync"}
    assert {type(operation) for operation in operations} == set(Operation.__subclasses__())

    tables = [operation for operation in operations if isinstance(operation, Create)]
    assert all(any(table.optimizer == optimizer for table in tables) for optimizer in OPTIMIZERS)
    assert {table.dtype for table in tables} == set(DTYPES)
    assert {table.storage_dtype for table in tables} == set(STORAGE_DTYPES)
    assert {"complex" in table.dtype for table in tables if table.storage_dtype} == {False, True}
    assert {table.reduce for table in tables} == {"mean", "sum"}
    assert {table.placement for table in tables if table.height} == {"range", "hash"}
    assert any(table.stores_every_row for table in tables)
    assert any(table.height is None for table in tables)
    assert len({(table.admit_after > 1, table.expire_after is None) for table in tables}) == 4

    pushes = [operation for operation in operations if isinstance(operation, Push)]
    gradients = [gradient for push in pushes for gradient in push.gradients]
    batches = [rows.ids for gradient in gradients for rows in gradient.values()]
    assert {type(push.lr) for push in pushes} == {type(None), float, dict}
    assert any(not push.is_finite for push in pushes)
    assert any(not gradient for gradient in gradients)
    assert any(len(ids) == 0 for ids in batches)
    assert any(len(set(ids)) < len(ids) for ids in batches)

    loads = [operation for operation in operations if isinstance(operation, Load)]
    assert len({(load.tables is None, load.optimizer_state) for load in loads}) == 4
    assert any(isinstance(load.tables, dict) for load in loads)

    between = list(between_prefetches_and_their_pulls(operations))
    assert {type(operation) for operation in between} >= {Push, Assign, Delete, Drop, Load, Restart}
    assert any(isinstance(operation, Push) and not operation.is_finite for operation in between)


def between_prefetches_and_their_pulls(operations):
    starts = {}
    for index, operation in enumerate(operations):
        for ids in operation.ids.values() if isinstance(operation, Prefetch | Pull) else ():
            yield from operations[starts.setdefault(id(ids), index) : index]
