import fcntl
import os

from pserver_proto.wire.shared_memory import create_shared_memory, find_shared_memory


def test_shared_memory_works_in_a_python_built_without_memfd_names(monkeypatch):
    for module in (os, fcntl):
        for name in [name for name in vars(module) if "SEAL" in name or name.startswith(("memfd", "MFD_"))]:
            monkeypatch.delattr(module, name)
    shared, offer = create_shared_memory()
    find_shared_memory(offer).requests[0] = 7
    os.close(offer.descriptor)
    assert shared.requests[0] == 7
