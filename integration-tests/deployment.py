"""Reads the Dockerfile and the files under deploy/."""

import json
import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
MANIFESTS = [DEPLOY / "kubernetes" / name for name in ("replicas.yaml", "nodes.yaml")]


def objects(manifest):
    """The Kubernetes objects of a file."""
    return list(yaml.safe_load_all(manifest.read_text()))


def pod(manifest):
    """The template of the file's one workload."""
    (template,) = (it["spec"]["template"] for it in objects(manifest) if "template" in it["spec"])
    return template


def container(manifest):
    (only,) = pod(manifest)["spec"]["containers"]
    return only


def environment(manifest):
    """A variable that the cluster fills in is None."""
    return {entry["name"]: entry.get("value") for entry in container(manifest)["env"]}


def image_variables():
    instructions = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    return set(re.findall(r" (\w+)=", " ".join(re.findall(r"(?m)^ENV .*", instructions))))


def dashboard_queries(interval):
    panels = json.loads((DEPLOY / "compose/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$__rate_interval", interval) for query in queries]
