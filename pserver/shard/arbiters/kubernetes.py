"""A Kubernetes Lease as an arbiter, through the pod's service account."""

import os
import re
import time
from pathlib import Path
from typing import Any

from .exchange import SECONDS, Answer, Endpoint, Failed, exchange, tls_context
from .interface import ArbiterError

ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
API_VERSION = "coordination.k8s.io/v1"
TEXT = "pserver/arbiter"
# Kubernetes keeps the version when an update changes nothing, so every swap also writes a random value here.
NONCE = "pserver/arbiter-nonce"
ABSENT = "absent"
LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"


class LeaseArbiter:
    """The text is an annotation of the Lease, and the version is its `resourceVersion`."""

    def __init__(self, namespace: str | None, lease: str) -> None:
        self.name = f"Lease {lease!r}"
        self._namespace = namespace
        self._lease = lease
        self._host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
        self._port = os.environ.get("KUBERNETES_SERVICE_PORT", "")
        self._account = Path(os.environ.get("PSERVER_SERVICE_ACCOUNT_DIR") or ACCOUNT_DIR)

    def read(self) -> tuple[str, str]:
        version, lease = self._get(time.monotonic() + SECONDS)
        return version, lease["metadata"].get("annotations", {}).get(TEXT, "")

    def swap(self, version: str, text: str) -> bool:
        deadline = time.monotonic() + SECONDS
        # An update replaces the whole Lease, so it starts from the present one. The server compares the version again.
        present, lease = self._get(deadline)
        if present != version:
            return False
        lease["metadata"].setdefault("annotations", {}).update({TEXT: text, NONCE: os.urandom(16).hex()})
        answer = self._call("POST" if version == ABSENT else "PUT", lease, deadline)
        if answer.status == 409 and answer.body.get("reason") in ("AlreadyExists", "Conflict"):
            return False
        self._version_in(answer)
        return True

    def _get(self, deadline: float) -> tuple[str, dict[str, Any]]:
        """The version and the Lease, or one to create. A request that names no version is read linearizably."""
        answer = self._call("GET", None, deadline)
        match answer:
            case 404, {"reason": "NotFound", "details": {"name": self._lease}}:
                return ABSENT, {"apiVersion": API_VERSION, "kind": "Lease", "metadata": {"name": self._lease}}
        return self._version_in(answer), answer.body

    def _version_in(self, answer: Answer) -> str:
        """The version of the Lease in an answer. Any other answer is an error."""
        match answer:
            case 200 | 201, {"kind": "Lease", "metadata": {"resourceVersion": str(version)} as metadata}:
                annotations = metadata.get("annotations", {})
                if version and isinstance(annotations, dict) and isinstance(annotations.get(TEXT, ""), str):
                    return version
        advice = {
            401: f"check that {self._account / 'token'} is a valid token of this cluster",
            403: (
                "give the service account the verbs get and update on this Lease (API group coordination.k8s.io, "
                "resource leases), and either make the Lease beforehand or give the verb create on leases too"
            ),
            404: "check that the namespace exists",
        }.get(answer.status, "check the API server's health")
        raise self._error(f"the API server answered {answer}", advice)

    def _call(self, method: str, body: object, deadline: float) -> Answer:
        if not (self._host and self._port.isdecimal() and 0 < int(self._port) < 65536):
            raise self._error(
                f"KUBERNETES_SERVICE_HOST is {self._host!r} and KUBERNETES_SERVICE_PORT is {self._port!r}",
                "run the shard in a pod, or set them to the API server's host and port",
            )
        endpoint = Endpoint(self._host, int(self._port))
        try:
            # The kubelet replaces the token before it expires, so nothing of the account is kept between calls.
            token = self._word("token", r"[!-~]+")
            namespace = self._namespace or self._word("namespace", LABEL)
            tls = tls_context(str(self._account / "ca.crt"))
        except (OSError, ValueError) as error:
            raise self._error(
                f"cannot load token, namespace and ca.crt from {self._account}: {error}",
                "set automountServiceAccountToken: true, or name their folder in PSERVER_SERVICE_ACCOUNT_DIR",
            ) from error
        path = f"/apis/{API_VERSION}/namespaces/{namespace}/leases"
        if method != "POST":
            path += f"/{self._lease}"
        try:
            return exchange(endpoint, tls, method, path, body, deadline, token)
        except Failed as failure:
            raise self._error(
                f"the API server at {endpoint} {failure}",
                f"check that this pod may reach it, and that {self._account / 'ca.crt'} is its authority",
            ) from failure

    def _word(self, file: str, pattern: str) -> str:
        word = (self._account / file).read_text("ascii").strip()
        if not re.fullmatch(pattern, word):
            raise ValueError(f"the file {file!r} is empty or malformed")
        return word

    def _error(self, cause: str, advice: str) -> ArbiterError:
        return ArbiterError(f"arbiter {self.name}: {cause}; {advice}")
