"""`make check-deploy`: each deployment file, judged by the tool that reads it."""

import json
import re
import secrets
import shutil
import subprocess
import time

import pytest
import requests
import yaml

import deployment
from deployment import DEPLOY, MANIFESTS, ROOT
from harness import TIMEOUT, Launch, wait_until
from serving import MODEL, free_port, running, wait_until_healthy

COMPOSE = DEPLOY / "compose"


def run(*command):
    return subprocess.check_output(command, cwd=ROOT, text=True)


def test_actionlint_accepts_the_workflow():
    assert run("actionlint", *ROOT.glob(".github/workflows/*")) == ""


def test_shellcheck_accepts_the_scripts():
    scripts = [*ROOT.glob(".ci/*"), DEPLOY / "build-image", DEPLOY / "install-extras"]
    assert run("shellcheck", *scripts) == ""


@pytest.mark.skipif(not shutil.which("hadolint"), reason="needs hadolint on PATH")
def test_hadolint_accepts_the_dockerfile():
    assert run("hadolint", "Dockerfile") == ""


@pytest.mark.parametrize(("overlays", "target"), [([], "cpu"), (["compose.cuda.yaml"], "cuda")])
def test_compose_accepts_the_files_and_what_they_mount_exists(overlays, target):
    files = [f"--file={COMPOSE / name}" for name in ["compose.yaml", *overlays]]
    services = json.loads(run("docker-compose", *files, "config", "--format=json"))["services"]
    build = services["shardline"]["build"]
    assert (build["context"], build["target"]) == (str(ROOT), target)
    volumes = [volume for service in services.values() for volume in service["volumes"]]
    mounted = {volume["source"] for volume in volumes if volume["type"] == "bind"}
    assert mounted == {str(COMPOSE / "prometheus.yaml"), *map(str, COMPOSE.glob("grafana/*"))}


def test_prometheus_answers_every_query_from_a_real_server(tmp_path):
    (rule,) = yaml.safe_load((DEPLOY / "kubernetes/adapter-values.yaml").read_text())["rules"][
        "custom"
    ]
    fields = {"GroupBy": "pod", "LabelMatchers": 'pod="one"'}
    scaling = re.sub(r"<<\.(\w+)>>", lambda match: fields[match[1]], rule["metricsQuery"])
    unanswered = {*deployment.dashboard_queries("1m"), rule["seriesQuery"], scaling}

    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config.yaml", f"--web.listen-address={address}"]
    with Launch(MODEL) as launch:
        client = launch.client()
        config = yaml.safe_load((COMPOSE / "prometheus.yaml").read_text())
        labels = {"namespace": "default", "pod": "one"}
        target = {"targets": [client.url.removeprefix("http://")], "labels": labels}
        config["scrape_configs"][0]["static_configs"] = [target]
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

        def has_numbers(query):
            reply = requests.get(
                f"http://{address}/api/v1/query", {"query": query}, timeout=TIMEOUT
            )
            assert reply.ok, reply.text
            values = [series["value"][1] for series in reply.json()["data"]["result"]]
            return bool(values) and "NaN" not in values

        with running(["prometheus", *flags], cwd=tmp_path) as prometheus:
            wait_until_healthy(f"http://{address}", prometheus, "/-/ready")
            # A rate needs two scrapes with work between them.
            for _ in range(60):
                client.generate("Hello", max_new_tokens=4)
                if not (unanswered := {query for query in unanswered if not has_numbers(query)}):
                    break
                time.sleep(1)
    assert unanswered == set()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Commands a real API server on the loopback interface. It has no nodes, so no pod runs."""
    folder = tmp_path_factory.mktemp("cluster")
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token = free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = [
        *("etcd", f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        f"--listen-peer-urls={peers}",
    ]
    api_server = [
        *("kube-apiserver", f"--etcd-servers={store}", f"--secure-port={port}", "--cert-dir=."),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24"),
        *("--token-auth-file=tokens.csv", "--service-account-issuer=test"),
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    client = [
        *("kubectl", "--kubeconfig=/dev/null", f"--server=https://127.0.0.1:{port}"),
        *(f"--token={token}", "--certificate-authority=apiserver.crt", "--cache-dir=cache"),
    ]

    def kubectl(*arguments, text=None):
        return subprocess.run(
            [*client, *arguments], input=text, cwd=folder, capture_output=True, text=True
        )

    def is_ready():
        assert cluster.poll() is None, "kube-apiserver has ended"
        time.sleep(1)
        return kubectl("get", "namespace", "default").returncode == 0

    with running(etcd, cwd=folder), running(api_server, cwd=folder) as cluster:
        wait_until(is_ready)
        policy = "pod-security.kubernetes.io/warn=restricted"
        kubectl("label", "namespace", "default", policy).check_returncode()
        yield kubectl


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.name)
def test_kubernetes_accepts_the_manifest_under_the_restricted_policy(kubectl, manifest):
    def apply(text):
        flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors"]
        return kubectl("apply", *flags, "--filename=-", text=text)

    text = manifest.read_text()
    accepted = apply(text)
    assert accepted.returncode == 0, accepted.stderr
    assert accepted.stdout.count("created") == len(deployment.objects(manifest))
    # The server does look: for unknown fields, and for breaches of the policy.
    assert "unknown field" in apply(text.replace("livenessProbe", "livelinessProbe")).stderr
    assert "PodSecurity" in apply(text.replace("runAsUser: 1000", "runAsUser: 0")).stderr
