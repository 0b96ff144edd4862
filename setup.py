"""Generates the Python messages from `proto/shard.proto` whenever the package is built."""

from grpc_tools import protoc
from setuptools import setup
from setuptools.command.build_py import build_py

MESSAGES = "server/text_generation_server/pb"


class BuildWithMessages(build_py):
    def run(self) -> None:
        outputs = [f"--python_out={MESSAGES}", f"--pyi_out={MESSAGES}"]
        if protoc.main(["protoc", "--proto_path=proto", *outputs, "shard.proto"]) != 0:
            raise RuntimeError("protoc could not compile proto/shard.proto")
        super().run()


setup(
    cmdclass={"build_py": BuildWithMessages},
    # One wheel serves every Python from 3.11 on.
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
