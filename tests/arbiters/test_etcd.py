"""What only etcd has: several endpoints, and clients' certificates."""

import pytest
import trustme

from pserver.shard.arbiters import ArbiterError, open_arbiter
from tests.support import free_address

from .services import Etcd, issue


def test_etcdctl_sees_the_key_and_its_changes_are_seen(etcd, name):
    key = f"/pserver/é/{name}"
    arbiter = open_arbiter(etcd.url(key))
    assert arbiter.swap(arbiter.read()[0], "é")
    assert etcd.etcdctl("get", key, "--print-value-only") == "é\n"
    version, _ = arbiter.read()
    etcd.etcdctl("del", key)
    assert not arbiter.swap(version, "b")
    assert arbiter.read()[1] == ""


def test_a_dead_endpoint_is_passed_over(etcd, name):
    url = f"etcd://{free_address()},{etcd.address}/{name}"
    version, _ = open_arbiter(url).read()
    assert open_arbiter(url).swap(version, "a")


def test_a_read_passes_a_frozen_endpoint_but_a_swap_is_not_sent_twice(etcd, name):
    with Etcd() as other:
        url = f"etcd://{other.address},{etcd.address}/{name}"
        reader, writer = open_arbiter(url), open_arbiter(url)
        with other.frozen():
            version, _ = reader.read()
            with pytest.raises(ArbiterError, match="did not answer"):
                writer.swap(version, "a")
            assert reader.read() == (version, "")
            assert writer.swap(version, "b")


def test_a_client_needs_a_certificate_of_the_right_authority(secure_etcd, name, open_with, tmp_path):
    for certificate, key in [("", ""), issue(trustme.CA(), tmp_path, "stranger")]:
        variables = secure_etcd.environment | {"ETCDCTL_CERT": certificate, "ETCDCTL_KEY": key}
        with pytest.raises(ArbiterError, match="ETCDCTL_CERT"):
            open_with(secure_etcd.url(name), variables).read()


def test_a_missing_file_is_named(secure_etcd, name, open_with, tmp_path):
    arbiter = open_with(secure_etcd.url(name), {"ETCDCTL_CACERT": str(tmp_path / "missing")})
    with pytest.raises(ArbiterError, match=r"cannot load ETCDCTL_CACERT=.*missing"):
        arbiter.read()


def test_plain_text_to_a_secure_port_suggests_tls(secure_etcd, name):
    with pytest.raises(ArbiterError, match="use etcds://"):
        open_arbiter(f"etcd://{secure_etcd.address}/{name}").read()
