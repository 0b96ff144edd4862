"""Generates the messages and the servicer of `proto/shard.proto` whenever the package is built."""

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py

PACKAGE = "text_generation_server/pb"


class BuildWithProto(build_py):
    def run(self) -> None:
        # Mapping proto/ to the package's path makes the servicer import the messages from there.
        source = [f"--proto_path={PACKAGE}=proto", f"{PACKAGE}/shard.proto"]
        outputs = [f"--{kind}_out=server" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", *outputs, *source]) != 0:
            raise RuntimeError("protoc could not compile proto/shard.proto")
        super().run()


setup(
    cmdclass={"build_py": BuildWithProto},
    # One wheel serves every Python from 3.11 on.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
