"""What every arbiter promises, on the real services."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import trustme

from pserver.shard.arbiters import ArbiterError
from tests.support import free_address


@pytest.fixture(params=["etcd", "secure_etcd", "api_server"])
def case(request, name, open_with):
    service = request.getfixturevalue(request.param)
    if request.param == "api_server":
        url, variables = f"kubernetes:{name}", request.getfixturevalue("creator")
    else:
        url, variables = service.url(name), service.environment
    return SimpleNamespace(
        service=service, variables=variables, open=lambda **more: open_with(url, variables | more)
    )


def store(arbiter, text):
    assert arbiter.swap(arbiter.read()[0], text) is True
    return arbiter.read()


def test_only_the_first_swap_finds_it_absent(case):
    first, second = case.open(), case.open()
    absent, text = first.read()
    assert text == "" and second.read() == (absent, "")
    assert first.swap(absent, "a") is True
    assert second.swap(absent, "b") is False
    assert second.read()[1] == "a"


def test_a_stale_version_changes_nothing_though_its_text_is_back(case):
    arbiter = case.open()
    stale, _ = store(arbiter, "a")
    store(arbiter, "b")
    present = store(arbiter, "a")
    assert arbiter.swap(stale, "c") is False
    assert arbiter.read() == present


@pytest.mark.parametrize("text", ["same", ""])
def test_identical_text_gets_a_new_version(case, text):
    arbiter = case.open()
    assert len({arbiter.read()[0], *(store(arbiter, text)[0] for _ in range(4))}) == 5


def test_text_comes_back_as_it_was(case):
    text = ' {"é": "日本語 🙂"}\n\\ \x00 <&> \u2028 '
    assert store(case.open(), text)[1] == text


def test_exactly_one_of_many_threads_wins(case):
    arbiters, barrier = [case.open() for _ in range(4)] * 3, threading.Barrier(12)

    def race(index, version):
        barrier.wait()
        return arbiters[index].swap(version, str(index))

    with ThreadPoolExecutor(12) as pool:
        for _ in range(5):
            won = list(pool.map(race, range(12), [arbiters[0].read()[0]] * 12))
            assert won.count(True) == 1
            assert arbiters[0].read()[1] == str(won.index(True))


def test_a_dead_service_is_an_error_and_keeps_its_text(case):
    arbiter = case.open()
    before = store(arbiter, "a")
    case.service.stop()
    try:
        for call in (arbiter.read, lambda: arbiter.swap(before[0], "b")):
            with pytest.raises(ArbiterError, match=f"{arbiter.name}.*{case.service.address}.*refused.*check"):
                call()
    finally:
        case.service.start()
    assert arbiter.read() == before


def test_a_frozen_service_is_an_error(case):
    arbiter = case.open()
    version, _ = store(arbiter, "a")
    with case.service.frozen(), ThreadPoolExecutor(2) as pool:
        for call in [pool.submit(arbiter.read), pool.submit(arbiter.swap, version, "b")]:
            with pytest.raises(ArbiterError, match="did not answer in 2 s"):
                call.result()
    assert arbiter.read()[1] in ("a", "b")


@pytest.mark.parametrize("case", ["secure_etcd", "api_server"], indirect=True)
def test_a_server_of_another_authority_is_refused(case, tmp_path):
    if account := case.variables.get("PSERVER_SERVICE_ACCOUNT_DIR"):
        shutil.copytree(account, tmp_path, dirs_exist_ok=True)
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.crt")
    arbiter = case.open(ETCDCTL_CACERT=str(tmp_path / "ca.crt"), PSERVER_SERVICE_ACCOUNT_DIR=str(tmp_path))
    with pytest.raises(ArbiterError, match="CERTIFICATE_VERIFY_FAILED"):
        arbiter.read()


def test_proxy_variables_are_ignored(case, monkeypatch):
    for variable in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(variable, f"http://{free_address()}")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    assert store(case.open(), "a")[1] == "a"


def test_the_service_stays_on_loopback(case):
    assert case.service.hosts() == {"127.0.0.1"}
