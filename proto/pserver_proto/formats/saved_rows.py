"""What is done to one of a checkpoint's row files, by a client or by a shard that reads and writes its own."""

from pserver_kernels.arrays import HostArray, check_range
from pserver_kernels.errors import BadValue

from .. import shard_pb2 as pb
from ..tables.spec import TableSpec
from ..tables.stored_values import largest_stored, to_stored
from ..wire.payload import IDS, Records
from .row_files import check_contents, check_records


def flaw_in(spec: TableSpec, records: Records) -> str:
    """Names a number that a load would refuse, if there is one. Such rows are saved all the same."""
    try:
        check_contents(spec, records)
    except ValueError as error:
        return str(error)
    return ""


def check_as_listed(spec: TableSpec, steps: int, listed: pb.ListedFile, records: Records) -> None:
    """Refuse a file that is not what the manifest says, or does not suit the table as it was saved."""
    if not listed.removed:
        check_records(spec, records)
    elif {name: (array.ndim, array.dtype) for name, array in records.items()} != {"ids": (1, IDS)}:
        raise BadValue("a file of removed ids must hold `ids` alone")
    if len(records["ids"]) != listed.rows:
        raise BadValue(f"it has {len(records['ids'])} rows, expected {listed.rows}")
    if not listed.removed and ("counts" in records) != (listed.content == pb.Scan.WAITING):
        raise BadValue("it is in the wrong one of the lists of rows and of waiting ids")
    if spec.height is not None:
        check_range(records["ids"], spec.height)
    if "touched" in records:
        check_range(records["touched"], steps + 1, "touched")


def check_loadable(spec: TableSpec, records: Records, optimizer_state: bool, allow_non_finite: bool) -> None:
    """Refuse numbers that training could not go on from, among those that the load takes."""
    wanted = records if optimizer_state else without_state(records)
    try:
        check_contents(spec, wanted, finite=not allow_non_finite)
    except ValueError as error:
        if "counts" in records:
            raise
        raise BadValue(f"{error}; allow_non_finite=True (--allow-non-finite) loads it anyway") from None


def check_convertible(saved: TableSpec, target: TableSpec, records: Records) -> None:
    """Refuse saved values that are too large for the storage of the table that is to take them."""
    if largest_stored(target) < largest_stored(saved):
        in_storage_of(target, records)


def in_storage_of(spec: TableSpec, records: Records) -> Records:
    """The records, with each value as the nearest that this table stores."""
    if "values" not in records:
        return records
    return records | {"values": to_stored(spec, records["ids"], records["values"])}


def only(chosen: HostArray | None, records: Records) -> Records:
    """The rows that a mask or a list of places chooses. None chooses all."""
    return records if chosen is None else {name: array[chosen] for name, array in records.items()}


def without_state(records: Records) -> Records:
    """What a load takes with `optimizer_state=False`."""
    return {name: array for name, array in records.items() if name not in ("state", "touched")}


def adapted(records: Records, target: TableSpec, optimizer_state: bool) -> Records:
    """Ages go only to a table with expiry. One that gets none counts them from the load."""
    kept = records if optimizer_state else without_state(records)
    return {name: array for name, array in kept.items() if name != "touched" or target.expire_after}
