"""A real etcd and a real Kubernetes API server, on loopback. `make test-arbiters` installs their programs."""

import contextlib
import http.client
import json
import os
import signal
import ssl
import subprocess
import tempfile
from pathlib import Path

import psutil
import trustme

from tests.support import free_address, wait_until

TOOLS = Path(os.environ.get("ARBITER_TOOLS") or Path(__file__).parents[2] / ".venv-arbiters")


def tool(name):
    path = TOOLS / "bin" / name
    assert path.exists(), f"{path} is missing; run `make test-arbiters`, or name its prefix in ARBITER_TOOLS"
    return str(path)


def issue(authority, folder, name, **subject):
    """Writes NAME.crt and NAME.key, for a server on loopback or a client, and gives their paths."""
    issued = authority.issue_cert("127.0.0.1", **subject)
    issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
    issued.private_key_pem.write_to_path(folder / f"{name}.key")
    return str(folder / f"{name}.crt"), str(folder / f"{name}.key")


class Service:
    """A server's process, with a temporary folder and an authority of its own. It runs inside a `with` block."""

    ready_path = None

    def __init__(self):
        self._temporary = tempfile.TemporaryDirectory(prefix="pserver-arbiter-")
        self.folder = Path(self._temporary.name)
        self.address = free_address()
        self.authority = trustme.CA()
        self.ca = str(self.folder / "ca.crt")
        self.authority.cert_pem.write_to_path(self.ca)
        self.server_files = issue(self.authority, self.folder, "server")
        # Kubernetes takes a certificate's organization as the user's group.
        self.client_files = issue(
            self.authority, self.folder, "client", common_name="admin", organization_name="system:masters"
        )
        self.tls = True
        self.command = []
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop()
        self._temporary.cleanup()

    def start(self):
        """Starts it, on the same address and data as before, and waits until it serves."""
        with open(self.folder / "log", "ab") as log:
            # An empty environment, so that no proxy or ETCD_* variable sends it elsewhere.
            self.process = subprocess.Popen(self.command, env={}, stdout=log, stderr=log)
        wait_until(self._is_ready, 120)

    def stop(self):
        """Kills it, and keeps its data."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def freeze(self):
        """Stops its threads. The kernel still accepts connections and requests for it."""
        self.process.send_signal(signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        wait_until(lambda: all("T (stopped)" in (each / "status").read_text() for each in threads.iterdir()))

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    def hosts(self):
        """The hosts at both ends of all its sockets."""
        sockets = psutil.Process(self.process.pid).net_connections()
        return {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-4000:]
        if self.tls:
            context = ssl.create_default_context(cafile=self.ca)
            context.load_cert_chain(*self.client_files)
            connection = http.client.HTTPSConnection(self.address, timeout=5, context=context)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=5)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("GET", self.ready_path)
            return connection.getresponse().status == 200
        return False


class Etcd(Service):
    """An etcd of one member. With `tls`, it also demands a client's certificate, which `environment` names."""

    ready_path = "/health"

    def __init__(self, tls=False):
        super().__init__()
        self.tls = tls
        self.endpoint = f"{'https' if tls else 'http'}://{self.address}"
        peer = f"http://{free_address()}"
        self.command = [
            tool("etcd"),
            f"--data-dir={self.folder / 'data'}",
            f"--listen-client-urls={self.endpoint}",
            f"--advertise-client-urls={self.endpoint}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            # A member elects itself only after this timeout, at every start.
            "--heartbeat-interval=20",
            "--election-timeout=200",
        ]
        self.environment = {}
        if tls:
            self.command += [
                f"--cert-file={self.server_files[0]}",
                f"--key-file={self.server_files[1]}",
                f"--trusted-ca-file={self.ca}",
                "--client-cert-auth",
            ]
            certificate, key = self.client_files
            self.environment = {"ETCDCTL_CACERT": self.ca, "ETCDCTL_CERT": certificate, "ETCDCTL_KEY": key}

    def url(self, key):
        return f"{'etcds' if self.tls else 'etcd'}://{self.address}/{key}"

    def etcdctl(self, *arguments):
        return _run([tool("etcdctl"), f"--endpoints={self.endpoint}", *arguments], self.environment)


class ApiServer(Service):
    """A kube-apiserver with RBAC, over a running `Etcd()`. It has no kubelet and no controllers, so no pod runs."""

    ready_path = "/readyz"

    def __init__(self, etcd):
        super().__init__()
        self.etcd = etcd
        self.host, self.port = self.address.split(":")
        _, signing_key = issue(self.authority, self.folder, "accounts")
        self.command = [
            tool("kube-apiserver"),
            f"--etcd-servers={etcd.endpoint}",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            # The reconciler refuses to publish an address on loopback.
            "--endpoint-reconciler-type=none",
            # Services get their addresses from this range for documentation. Nothing connects to them.
            "--service-cluster-ip-range=192.0.2.0/24",
            f"--tls-cert-file={self.server_files[0]}",
            f"--tls-private-key-file={self.server_files[1]}",
            f"--client-ca-file={self.ca}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer=https://{self.address}",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
        ]

    def kubectl(self, *arguments, input=None):
        """Runs kubectl as the administrator, and gives its output. A failure raises RuntimeError."""
        certificate, key = self.client_files
        command = [
            tool("kubectl"),
            f"--server=https://{self.address}",
            f"--certificate-authority={self.ca}",
            f"--client-certificate={certificate}",
            f"--client-key={key}",
        ]
        return _run([*command, *arguments], {"HOME": str(self.folder)}, input)

    def apply(self, manifests, namespace="default"):
        """Applies YAML, or a list of objects, with strict validation. Warnings fail too. Gives the names applied."""
        if not isinstance(manifests, str):
            manifests = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        flags = ["--validate=strict", "--warnings-as-errors", "--output=name", "--filename=-"]
        return self.kubectl("apply", f"--namespace={namespace}", *flags, input=manifests).split()

    def get(self, kind, name, namespace="default"):
        return json.loads(self.kubectl("get", kind, name, f"--namespace={namespace}", "--output=json"))

    def new_namespace(self):
        name = f"test-{os.urandom(4).hex()}"
        self.kubectl("create", "namespace", name)
        return name

    def environment(self, account, namespace="default"):
        """The variables of a pod that runs as this existing service account, with a new token in a new folder."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        (folder / "token").write_text(self.kubectl("create", "token", account, f"--namespace={namespace}"))
        (folder / "namespace").write_text(namespace)
        self.authority.cert_pem.write_to_path(folder / "ca.crt")
        return {
            "KUBERNETES_SERVICE_HOST": self.host,
            "KUBERNETES_SERVICE_PORT": self.port,
            "PSERVER_SERVICE_ACCOUNT_DIR": str(folder),
        }

    def account(self, name, verbs, leases=(), namespace="default"):
        """Makes a service account with these verbs on these Leases, or on all, and gives its `environment`."""
        group = "rbac.authorization.k8s.io"
        rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": list(verbs)}
        named = {"apiVersion": f"{group}/v1", "metadata": {"name": name}}
        objects = [
            named | {"apiVersion": "v1", "kind": "ServiceAccount"},
            named | {"kind": "Role", "rules": [rule | {"resourceNames": list(leases)}]},
            named
            | {
                "kind": "RoleBinding",
                "roleRef": {"apiGroup": group, "kind": "Role", "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
            },
        ]
        self.apply(objects, namespace)
        wait_until(lambda: self.allows(name, verbs[0], leases[0] if leases else "any", namespace))
        return self.environment(name, namespace)

    @contextlib.contextmanager
    def scheduler(self):
        """Runs a kube-scheduler, which gives pods a node. It listens on no port."""
        certificate, key = self.client_files
        server = {"server": f"https://{self.address}", "certificate-authority": self.ca}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"client-certificate": certificate, "client-key": key}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(config))
        flags = [f"--kubeconfig={self.folder / 'kubeconfig'}", "--secure-port=0", "--leader-elect=false"]
        with subprocess.Popen([tool("kube-scheduler"), *flags], env={}) as process:
            try:
                yield
            finally:
                process.kill()

    def allows(self, account, verb, lease, namespace="default"):
        """Whether RBAC allows this yet. It learns of a new binding a moment after that is stored."""
        user = f"system:serviceaccount:{namespace}:{account}"
        try:
            self.kubectl("auth", "can-i", verb, f"leases/{lease}", f"--as={user}", f"--namespace={namespace}")
        except RuntimeError:
            return False
        return True


def kustomize(folder):
    return _run([tool("kustomize"), "build", str(folder)], {})


def _run(command, environment, input=None):
    done = subprocess.run(
        command, env=environment, input=input, capture_output=True, encoding="utf-8", timeout=60
    )
    if done.returncode:
        raise RuntimeError(f"{Path(command[0]).name} failed: {done.stderr}")
    return done.stdout
