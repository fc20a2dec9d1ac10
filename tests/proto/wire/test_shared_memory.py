import fcntl
import os
import sys

import pytest

from pserver_proto.wire.shared_memory import create_shared_memory, find_shared_memory


@pytest.mark.skipif(sys.platform != "linux", reason="the lane needs Linux")
def test_a_lane_works_in_a_python_built_without_memfd_names(monkeypatch):
    for module in (os, fcntl):
        for name in [name for name in vars(module) if "SEAL" in name or name.startswith(("memfd", "MFD_"))]:
            monkeypatch.delattr(module, name)
    lane, offer = create_shared_memory()
    find_shared_memory(offer).requests[0] = 7
    os.close(offer.descriptor)
    assert lane.requests[0] == 7
