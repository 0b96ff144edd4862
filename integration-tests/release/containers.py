"""Starts an image with Docker if an engine answers, and otherwise with buildah."""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil

from harness import TIMEOUT
from namespaces import Machine
from serving import free_port, running, wait_until_healthy


def container_of(image, data, user):
    """A context manager for a container that runs as `user`, with `data` at /data."""
    has_engine = subprocess.run("docker info", shell=True, capture_output=True).returncode == 0
    return (Docker if has_engine else Buildah)(image, ["--volume", f"{data}:/data", "--user", user])


class Container:
    def __init__(self, image, options):
        self.image, self.options = image, options
        self.name = f"shardline-test-{uuid.uuid4().hex}"


class Docker(Container):
    def __enter__(self):
        inspect = ["docker", "image", "inspect", "--format", "{{json .Config}}", self.image]
        self.config = json.loads(subprocess.check_output(inspect))
        return self

    def __exit__(self, *_):
        subprocess.run(["docker", "rm", "--force", self.name], capture_output=True)

    def run(self, program, *arguments, variables):
        """Runs a program to its end, in place of the entry point."""
        options = [*self.options, *_env_flags(variables), "--entrypoint", program]
        subprocess.run(["docker", "run", "--rm", *options, self.image, *arguments], check=True)

    @contextmanager
    def serve(self, variables):
        port = free_port()
        options = [*self.options, *_env_flags(variables), "--publish", f"127.0.0.1:{port}:80"]
        with running(["docker", "run", "--name", self.name, *options, self.image]) as self._process:
            yield wait_until_healthy(f"http://127.0.0.1:{port}", self._process)

    def is_healthy(self):
        check = ["docker", "exec", self.name, *self.config["Healthcheck"]["Test"][1:]]
        return subprocess.run(check).returncode == 0

    def terminate(self):
        subprocess.run(["docker", "kill", "--signal", "TERM", self.name], check=True)
        return self._process.wait(TIMEOUT)


class Buildah(Container):
    """A chroot. The server gets a network namespace, where port 80 is free and private."""

    _COMMAND = ("env", f"STORAGE_DRIVER={os.environ.get('STORAGE_DRIVER', 'vfs')}", "buildah")

    def __enter__(self):
        inspect = [*self._COMMAND, "inspect", "--type", "image", self.image]
        self.config = json.loads(subprocess.check_output(inspect))["Docker"]["config"]
        create = [*self._COMMAND, "from", "--pull-never", "--name", self.name, self.image]
        subprocess.run(create, check=True)
        return self

    def __exit__(self, *_):
        subprocess.run([*self._COMMAND, "rm", self.name], check=True)

    def run(self, *command, variables):
        subprocess.run(self._inside(command, variables), check=True)

    @contextmanager
    def serve(self, variables):
        machine = Machine("127.0.0.1")
        machine.ip("link set lo up")
        with machine.entered():
            # As Docker does, so that any user may listen on port 80.
            Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")
            with running(self._inside(self.config["Entrypoint"], variables)) as self._process:
                yield wait_until_healthy("http://127.0.0.1:80", self._process)
        os.close(machine.descriptor)

    def is_healthy(self):
        check = self._inside(self.config["Healthcheck"]["Test"][1:], {})
        return subprocess.run(check).returncode == 0

    def terminate(self):
        descendants = psutil.Process(self._process.pid).children(recursive=True)
        (name,) = self.config["Entrypoint"]
        (launcher,) = (it for it in descendants if Path(it.exe()).name == name)
        launcher.terminate()
        return self._process.wait(TIMEOUT)

    def _inside(self, command, variables):
        options = ["--isolation", "chroot", *self.options, *_env_flags(variables)]
        return [*self._COMMAND, "run", *options, self.name, "--", *command]


def _env_flags(variables):
    return [f"--env={name}={value}" for name, value in variables.items()]
