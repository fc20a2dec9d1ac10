"""Readers of views rest between pieces only while that helps a trainer and costs little memory."""

from types import SimpleNamespace

import pytest

from pserver.shard.net import pacing


@pytest.mark.parametrize(
    ("last_write", "crowded", "rests"), [(100.0, False, [0.02]), (99.0, False, []), (100.0, True, [])]
)
async def test_a_reader_rests_only_beside_writes_and_with_memory_to_spare(
    last_write, crowded, rests, monkeypatch
):
    clock, slept = [100.0], []

    async def sleep(seconds):
        slept.append(seconds)

    turns = pacing.Pacing(SimpleNamespace(are_crowded=crowded))
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=sleep))
    turns.last_write = last_write
    for _ in range(2):
        async with turns.turn():
            clock[0] += 0.004
    assert slept == pytest.approx(rests)
