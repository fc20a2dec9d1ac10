"""A row store on a GPU: host arrays go through a pipeline to the kernels of `Rows`."""

from collections.abc import Sequence

import numpy as np

from ..arrays import Array, HostArray, Indices, as_real
from ..backend import Contribution, Staged
from ..rules import Coefficients, RowFormat
from . import flat
from .device import PACK_BYTES, Device
from .pipeline import Pipeline, StagingStream
from .rows import Plane, Rows, Terms, tagged_address

_INDEX_BYTES = 8
_SEED_BYTES = 4


class CudaStore:
    """A `RowStore` on a GPU.

    Staging has a pipeline of its own, so a gradient can cross the bus during a pull or an update.
    """

    def __init__(
        self, device: Device, pipeline: Pipeline, staging: Pipeline, form: RowFormat, capacity: int | None
    ) -> None:
        self._device = device
        self._pipeline = pipeline
        self._staging = staging
        self._format = form
        # A gathered row is widened, so it may be larger than a stored one.
        pipeline.prepare(max(form.row_bytes, form.width * form.dtype.itemsize) + 2 * _INDEX_BYTES)
        staging.prepare(PACK_BYTES)
        device.use()
        self._rows = Rows(device, form, capacity)

    @property
    def capacity(self) -> int:
        return self._rows.capacity

    def release(self) -> None:
        """The rows take no host memory."""

    def reserve(self, capacity: int) -> None:
        self._device.use()
        self._rows.reserve(capacity)

    def initialize(self, slots: Indices, ids: Indices) -> None:
        def queue(staging: StagingStream, piece: slice) -> None:
            self._rows.initialize(staging.send(slots[piece]), staging.send(ids[piece]))

        self._pipeline.run(len(slots), 2 * _INDEX_BYTES, queue)

    def gather(self, slots: Indices, ids: Indices, out: HostArray) -> None:
        def queue(staging: StagingStream, piece: slice) -> None:
            chosen, rows = staging.send(slots[piece]), staging.blank(out[piece])
            self._rows.gather(chosen, rows)
            if slots[piece].min() < 0:
                self._rows.draw_unseen(chosen, staging.send(ids[piece]), rows)
            staging.receive(rows, out[piece])

        self._pipeline.run(len(slots), 2 * _INDEX_BYTES + out[:1].nbytes, queue)

    def read(self, slots: Indices, values: HostArray | None, state: HostArray | None) -> None:
        if values is not None:
            self._read(self._rows.values, slots, _as_the_kernels_take(values))
        if state is not None:
            self._read(self._rows.state, slots, state)

    def _read(self, plane: Plane, slots: Indices, out: HostArray) -> None:
        def queue(staging: StagingStream, piece: slice) -> None:
            rows = staging.blank(out[piece])
            plane.read(staging.send(slots[piece]), rows)
            staging.receive(rows, out[piece])

        if out.size:
            self._pipeline.run(len(slots), _INDEX_BYTES + out[0].nbytes, queue)

    def write(self, slots: Indices, values: HostArray, state: HostArray | None = None) -> None:
        self._write(self._rows.values, slots, _as_the_kernels_take(values))
        if state is not None:
            self._write(self._rows.state, slots, state)

    def _write(self, plane: Plane, slots: Indices, rows: HostArray) -> None:
        def queue(staging: StagingStream, piece: slice) -> None:
            plane.write(staging.send(slots[piece]), staging.send(rows[piece]))

        if rows.size:
            self._pipeline.run(len(slots), _INDEX_BYTES + rows[0].nbytes, queue)

    def stage(self, gradient: HostArray) -> Staged:
        source = as_real(gradient).reshape(-1)
        self._device.use()
        target = self._device.empty(source.shape, source.dtype, "a gradient")
        self._device.wait()
        if not source.size:
            return Staged(target, 0.0)
        pack = PACK_BYTES // source.itemsize
        found: list[HostArray] = []

        def queue(staging: StagingStream, packs: slice) -> None:
            piece = slice(packs.start * pack, packs.stop * pack)
            found.append(flat.empty_bins(source.dtype))
            bins = staging.send(found[-1])
            flat.raise_bins(self._device, staging.send(source[piece], target[piece]), bins)
            staging.receive(bins, found[-1])

        self._staging.run(-(-source.size // pack), PACK_BYTES, queue)
        bins = np.concatenate(found)
        peak = flat.largest(bins)
        if gradient.dtype.kind == "c" and np.isfinite(peak):
            peak = flat.largest(bins[:, 0])
        return Staged(target.view(gradient.dtype).reshape(gradient.shape), peak)

    def update(
        self,
        slots: Indices,
        contributions: Sequence[Contribution],
        coefficients: Coefficients,
        seeds: HostArray | None = None,
    ) -> None:
        def update(staging: StagingStream, piece: slice, chosen: Array, terms: Terms) -> None:
            self._rows.update(
                chosen, terms, coefficients, None if seeds is None else staging.send(seeds[piece])
            )

        if len(contributions) == 1 and contributions[0].positions is None:

            def queue(staging: StagingStream, piece: slice) -> None:
                chosen = staging.send(slots[piece])
                terms = Terms.one_row_per_slot(contributions[0].gradient.values[piece], chosen)
                update(staging, piece, chosen, terms)

        else:
            bounds, addresses = _list_terms(len(slots), contributions, self._format.width)

            def queue(staging: StagingStream, piece: slice) -> None:
                ends = bounds[piece.start : piece.stop + 1]
                terms = Terms(
                    0, staging.send(ends - ends[0]), staging.send(addresses[ends[0] : ends[-1] + 1])
                )
                update(staging, piece, staging.send(slots[piece]), terms)

        self._pipeline.run(len(slots), (2 + len(contributions)) * _INDEX_BYTES + _SEED_BYTES, queue)


def _as_the_kernels_take(stored: HostArray) -> HostArray:
    return stored.view(np.uint16) if stored.itemsize == 2 else stored


def _list_terms(count: int, contributions: Sequence[Contribution], width: int) -> tuple[Indices, Indices]:
    """Group the addresses of all gradient rows by slot, in the order of `contributions`. See `Terms`.

    There is one spare address at the end, so that a piece can always send one more than it needs, never none.
    """
    places = [slice(None) if positions is None else positions for _, positions in contributions]
    bounds = np.zeros(count + 1, np.int64)
    for positions in places:
        bounds[1:][positions] += 1
    np.cumsum(bounds, out=bounds)
    addresses, following = np.zeros(bounds[-1] + 1, np.int64), bounds[:-1].copy()
    for (gradient, _), positions in zip(contributions, places, strict=True):
        targets = following[positions]
        offsets = np.arange(len(targets)) * (width * gradient.values.itemsize)
        addresses[targets] = offsets + tagged_address(gradient.values)
        following[positions] = targets + 1
    return bounds, addresses
