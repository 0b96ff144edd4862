"""A small model with known answers, and a router's side of the steps that it runs."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
from safetensors.torch import load_file

from checkpoint_files import fixture_path
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.service.server import start_server
from text_generation_server.service.servicer import ShardServicer

# Its head has 512 rows, and its tokenizer 500 tokens.
DIRECTORY = fixture_path("qwen2-gptq")
EXPECTED = load_file(f"{DIRECTORY}.expected.safetensors")
PROMPT = EXPECTED["input_ids"].tolist()
GREEDY = EXPECTED["greedy_ids"].tolist()
BLOCKS_PER_SLOT = 4
TIMEOUT = 50  # Seconds. It only keeps a deadlock from hanging the run.

EVERY_PROCESSOR = pb.Sampling(
    logit_bias={PROMPT[3]: 4.0, PROMPT[22]: -3.0, 499: 2.5},
    watermark=pb.Watermark(gamma=0.5, delta=2.0),
    repetition_penalty=1.3,
    frequency_penalty=0.6,
    presence_penalty=-0.4,
    temperature=1.6,
    top_k=60,
    top_p=0.95,
    min_p=0.02,
    typical_p=0.9,
    seed=2**64 - 1,
)


def limits(**changes):
    sizes = {"max_step_tokens": 64, "num_slots": 4, "max_cache_tokens": 512, "num_token_ids": 500}
    return pb.WarmupRequest(**sizes | changes)


def step(*rows, admit=(), release=(), draft_tokens=None, blocks=None, awaits_masks=False):
    """Rows are (slot, start, length); `draft_tokens` and `blocks` are by slot.

    Unless `blocks` says otherwise, a slot gets all of its own at position 0.
    """
    request = pb.StepRequest(released_slots=release, awaits_masks=awaits_masks)
    for admission in admit:
        token_ids = admission.get("token_ids", PROMPT)
        defaults = {"token_ids": token_ids, "prompt_length": len(token_ids)}
        request.admissions.add(**defaults | admission)
    for slot, start, length in rows:
        own = range(slot * BLOCKS_PER_SLOT, (slot + 1) * BLOCKS_PER_SLOT)[::-1]
        new_blocks = (blocks or {}).get(slot, own if start == 0 else [])
        request.slots.append(slot)
        request.starts.append(start)
        request.lengths.append(length)
        request.new_block_counts.append(len(new_blocks))
        request.new_blocks.extend(new_blocks)
        if draft_tokens:
            request.draft_counts.append(len(draft_tokens.get(slot, [])))
            request.draft_tokens.extend(draft_tokens.get(slot, []))
    return request


def masks(allowed_by_slot):
    bits = (np.isin(np.arange(512), list(ids)) for ids in allowed_by_slot.values())
    allowed = [np.packbits(row, bitorder="little").tobytes() for row in bits]
    return pb.Masks(slots=allowed_by_slot, allowed=allowed)


class Client:
    def __init__(self, channel):
        self._channel, self._streams = channel, []

    def call(self, name, request):
        response = getattr(pb, f"{name}Response")
        return self._method("unary_unary", name, response)(request, timeout=TIMEOUT)

    def open(self):
        """A function that sends a step or its masks, and the responses."""
        self._streams.append(inputs := SimpleQueue())

        def send(message):
            kind = "masks" if isinstance(message, pb.Masks) else "step"
            inputs.put(pb.StepInput(**{kind: message}))

        call = self._method("stream_stream", "Step", pb.StepResponse)
        return send, call(iter(inputs.get, None), timeout=TIMEOUT)

    def close(self):
        for inputs in self._streams:
            inputs.put(None)

    def _method(self, kind, name, response):
        return getattr(self._channel, kind)(
            f"/shardline.v1.Shard/{name}", lambda m: m.SerializeToString(), response.FromString
        )


@contextmanager
def connected(path):
    with grpc.insecure_channel(f"unix:{path}") as channel:
        grpc.channel_ready_future(channel).result(TIMEOUT)
        client = Client(channel)
        try:
            yield client
        finally:
            client.close()


@contextmanager
def served(model, directory):
    """A client of `model` behind gRPC, warmed up."""
    server = start_server(ShardServicer(model, None, None), directory / "shard")
    try:
        with connected(directory / "shard") as client:
            client.call("Warmup", limits())
            yield client
    finally:
        server.stop(grace=None).wait()
