"""What only Kubernetes has: roles, tokens, namespaces, and a Lease that others may edit."""

import shutil
from pathlib import Path

import pytest

from pserver.shard.arbiters import ArbiterError, kubernetes


def lease(name):
    return {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "labels": {"app": "pserver"}, "annotations": {"owner": "ranking"}},
        "spec": {"holderIdentity": "someone"},
    }


def test_get_and_update_on_one_name_are_enough_and_other_fields_stay(api_server, name, open_with):
    api_server.apply([lease(name)])
    variables = api_server.account(name, ["get", "update"], [name])
    arbiter = open_with(f"kubernetes:{name}", variables)
    version, text = arbiter.read()
    assert text == "" and arbiter.swap(version, "a")
    present = arbiter.read()
    api_server.apply([lease(name)])
    assert arbiter.read() == present
    stored = api_server.get("lease", name)
    assert stored["spec"] == {"holderIdentity": "someone"}
    assert stored["metadata"]["labels"] == {"app": "pserver"}
    assert stored["metadata"]["annotations"].items() >= {"owner": "ranking", "pserver/arbiter": "a"}.items()
    with pytest.raises(ArbiterError, match=r"Lease 'another'.*403.*verbs get and update"):
        open_with("kubernetes:another", variables).read()


def test_a_refused_write_names_the_verbs(api_server, name, open_with):
    arbiter = open_with(f"kubernetes:{name}", api_server.account(name, ["get"], [name]))
    with pytest.raises(ArbiterError, match=r"403.*cannot create.*make the Lease beforehand"):
        arbiter.swap(arbiter.read()[0], "a")
    api_server.apply([lease(name)])
    with pytest.raises(ArbiterError, match=r"403.*cannot update.*verbs get and update"):
        arbiter.swap(arbiter.read()[0], "a")


def test_a_lease_deleted_in_the_middle_of_a_swap_stays_deleted(
    api_server, creator, name, open_with, monkeypatch
):
    api_server.apply([lease(name)])
    arbiter, exchange, deleted = open_with(f"kubernetes:{name}", creator), kubernetes.exchange, []

    def delete_first(endpoint, tls, method, *rest):
        if method == "PUT":
            deleted.append(api_server.kubectl("delete", "lease", name))
        return exchange(endpoint, tls, method, *rest)

    monkeypatch.setattr(kubernetes, "exchange", delete_first)
    monkeypatch.setattr(kubernetes, "SECONDS", 60)
    assert arbiter.swap(arbiter.read()[0], "a") is False
    assert deleted and arbiter.read() == (kubernetes.ABSENT, "")


def test_the_token_is_read_at_every_call(creator, name, open_with, tmp_path):
    account = Path(creator["PSERVER_SERVICE_ACCOUNT_DIR"])
    arbiter = open_with(f"kubernetes:{name}", creator | {"PSERVER_SERVICE_ACCOUNT_DIR": str(tmp_path)})
    with pytest.raises(ArbiterError, match="automountServiceAccountToken"):
        arbiter.read()
    shutil.copytree(account, tmp_path, dirs_exist_ok=True)
    assert arbiter.read()[1] == ""
    for token, cause in [("expired", r"401.*valid token"), ("secret\nlines", "malformed")]:
        (tmp_path / "token").write_text(token)
        with pytest.raises(ArbiterError, match=cause) as caught:
            arbiter.read()
        assert "secret" not in str(caught.value)
    shutil.copy(account / "token", tmp_path)
    assert arbiter.read()[1] == ""


def test_the_url_overrides_the_accounts_namespace(api_server, name, open_with):
    namespace = api_server.new_namespace()
    variables = api_server.account(name, ["get", "create"], namespace=namespace)
    arbiter = open_with(f"kubernetes:{name}", variables)
    assert arbiter.swap(arbiter.read()[0], "a")
    (Path(variables["PSERVER_SERVICE_ACCOUNT_DIR"]) / "namespace").unlink()
    assert open_with(f"kubernetes:{namespace}/{name}", variables).read()[1] == "a"


def test_an_api_server_cut_off_from_its_store_gives_no_cached_answer(api_server, creator, name, open_with):
    arbiter = open_with(f"kubernetes:{name}", creator)
    assert arbiter.swap(arbiter.read()[0], "a")
    with api_server.etcd.frozen(), pytest.raises(ArbiterError, match="did not answer"):
        arbiter.read()
    assert arbiter.read()[1] == "a"
