"""Every metric, flag, variable and route that the deployment files name exists in the product."""

import re
import subprocess

import pytest
import yaml

import deployment
from deployment import DEPLOY, MANIFESTS, ROOT
from harness import FIXTURES, Launch, program

FILES = [path for path in DEPLOY.rglob("*") if path.suffix in (".yaml", ".json")]
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
# Read by the system, the build tools, NVIDIA's container runtime, or the manifest itself.
FOREIGN_VARIABLE = re.compile(
    r"HOME|PATH|LD_LIBRARY_PATH|VIRTUAL_ENV|(CARGO|UV|NVIDIA)_\w+|POD_NAMESPACE"
)

each_manifest = pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: path.name)


@pytest.fixture(scope="module")
def usage():
    return subprocess.check_output([program("text-generation-launcher"), "--help"], text=True)


@pytest.fixture(scope="module")
def replica():
    """A server with the variables of replicas.yaml, but for the model and the port."""
    given = {name: value for name, value in deployment.environment(MANIFESTS[0]).items() if value}
    with Launch(FIXTURES / "exl2/qwen2-exl2", env=given) as launch:
        yield launch.client()


def test_every_metric_exists(replica):
    named = set(re.findall(r"\b(?:tgi|shardline)_\w+", "".join(p.read_text() for p in FILES)))
    exported = set(re.findall(r"(?m)^\w+", replica.get("/metrics").text))
    assert {"tgi_queue_size", "shardline_kv_cache_blocks"} <= named
    assert named <= exported


def test_every_label_that_the_dashboard_groups_by_exists(replica):
    queries = " ".join(deployment.dashboard_queries("1m"))
    groupings = re.findall(r"by \((\w+)\) \((?:rate\()?(\w+)", queries)
    assert len(groupings) == queries.count(" by ")
    metrics = replica.get("/metrics").text
    for label, metric in groupings:
        assert re.search(rf"(?m)^{metric}{{.*\b{label}=", metrics), f"{metric} has no {label}"


def test_every_flag_exists(usage):
    flag = r"(?<![\w-])--[a-z][a-z-]+"
    text = re.sub(r"curl .*", "", "".join(path.read_text() for path in FILES))
    named = set(re.findall(flag, text))
    assert named <= set(re.findall(flag, usage))


def test_every_variable_exists(usage):
    compose = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())
    named = deployment.image_variables().union(
        compose["services"]["shardline"]["environment"], *map(deployment.environment, MANIFESTS)
    )
    manual = (ROOT / "docs/launcher.md").read_text().splitlines()
    rows = [row.split("|")[1] for row in manual if row.startswith("| `") and "No effect" not in row]
    known = {*re.findall(r"\[env: (\w+)", usage), *re.findall(r"`([A-Z_]+)`", "".join(rows))}
    assert {"HF_HOME", "REVISION", "NODE_RANK"} <= named
    assert {name for name in named if not FOREIGN_VARIABLE.fullmatch(name)} <= known


@each_manifest
def test_the_probes_ask_a_route_that_answers_on_the_port_that_is_served(manifest, replica):
    container = deployment.container(manifest)
    (port,) = container["ports"]
    assert str(port["containerPort"]) == deployment.environment(manifest)["PORT"]
    for probe in map(container.get, PROBES):
        if "httpGet" in probe:
            assert probe["httpGet"]["port"] == port["name"]
            assert replica.get(probe["httpGet"]["path"]).status_code == 200
        else:
            served = replica.url.rpartition(":")[2]
            for rank, asked, passes in (("0", served, True), ("0", "0", False), ("1", "0", True)):
                variables = {"NODE_RANK": rank, "PORT": asked}
                result = subprocess.run(probe["exec"]["command"], env=variables, check=False)
                assert (result.returncode == 0) == passes


@each_manifest
def test_a_pod_is_given_the_time_to_drain(manifest):
    _, pause = deployment.container(manifest)["lifecycle"]["preStop"]["exec"]["command"]
    drain = deployment.environment(manifest)["GRACEFUL_TERMINATION_TIMEOUT"]
    allowed = deployment.pod(manifest)["spec"]["terminationGracePeriodSeconds"]
    assert allowed > int(pause) + int(drain)


def test_there_is_a_pod_for_each_node():
    group, *_ = deployment.objects(MANIFESTS[1])
    variables = deployment.environment(MANIFESTS[1])
    assert int(variables["NNODES"]) == group["spec"]["replicas"]
    first = f"{group['metadata']['name']}-0.{group['spec']['serviceName']}."
    assert variables["MASTER_ADDR"].startswith(first)
