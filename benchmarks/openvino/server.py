"""As much of `/v1/completions` as the benchmark's client uses, over OpenVINO GenAI's batching.

One thread takes turns between the sockets and the steps, so nothing competes with OpenVINO's own
threads. Tokens are sent as ids, which spares OpenVINO the detokenizing that the other servers do.
"""

import json
import select
import socket
from argparse import ArgumentParser
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from openvino_genai.py_openvino_genai import GenerationHandle

_BLOCK_TOKENS = 32
_STEP_TOKENS = 512


@dataclass
class _Reply:
    connection: socket.socket
    handle: GenerationHandle
    prompt_tokens: int
    completion_tokens: int = 0

    def send_new_tokens(self) -> bool:
        """Returns whether more will follow."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                for token in output.generated_ids:
                    self.completion_tokens += 1
                    self._send({"choices": [{"token_id": token}]})
        if self.handle.get_status() == genai.GenerationStatus.RUNNING:
            return True
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        self._send({"choices": [], "usage": usage})
        self.connection.close()
        return False

    def _send(self, event: dict[str, Any]) -> None:
        self.connection.sendall(f"data: {json.dumps(event)}\n\n".encode())


class _Server(HTTPServer):
    request_queue_size = 128

    def __init__(self, pipeline: genai.ContinuousBatchingPipeline) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._pipeline, self._ids = pipeline, count()
        self._replies: list[_Reply] = []

    def admit(self, body: dict[str, Any], connection: socket.socket) -> None:
        config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
        prompt = openvino.Tensor(np.array([body["prompt"]], dtype=np.int64))
        handle = self._pipeline.add_request(next(self._ids), prompt, config)
        self._replies.append(_Reply(connection, handle, len(body["prompt"])))

    def shutdown_request(self, request: Any) -> None:
        """Leaves the connection open, for its reply to close."""

    def run(self) -> None:
        while True:
            while not self._replies or select.select([self], [], [], 0)[0]:
                self.handle_request()
            self._pipeline.step()
            self._replies = [reply for reply in self._replies if reply.send_new_tokens()]


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.admit(body, self.connection)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--cache-tokens", type=int, required=True)
    parser.add_argument("--prefix-caching", action="store_true")
    arguments = parser.parse_args()

    scheduler = genai.SchedulerConfig()
    scheduler.num_kv_blocks = arguments.cache_tokens // _BLOCK_TOKENS
    scheduler.max_num_batched_tokens = _STEP_TOKENS
    scheduler.enable_prefix_caching = arguments.prefix_caching
    properties = {"INFERENCE_NUM_THREADS": arguments.threads}
    server = _Server(
        genai.ContinuousBatchingPipeline(arguments.model, scheduler, "CPU", properties)
    )
    print(f"Listening on http://127.0.0.1:{server.server_port}", flush=True)
    server.run()


if __name__ == "__main__":
    main()
