"""A model that says what a test tells it to, behind the real router.

    with ScriptedModel(TEMPLATE, special=["<|end|>"]) as model:
        model.say("Hello.<|end|>")
        model.client.reply("/v1/chat/completions", body)

The model is a gRPC shard in this process. It obeys grammar masks, but never departs from its
script: the request fails if a mask allows no token that continues the script, or if the router
asks for a token after the script's end. `ROUTER_BIN` names another router than the installed one.
"""

import json
import os
import random
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from harness import Server, program
from text_generation_server.pb import shard_pb2 as pb
from text_generation_server.pb import shard_pb2_grpc

BOS, EOS = "<s>", "</s>"
BLOCK_SIZE = 16

# Real vocabularies have tokens that end one marker and begin whatever follows it.
LONG_TOKENS = [
    *[">\n", ">\n\n", "><", "></", ">{", '>{"', ">[", "\n<", "\n</", "\n\n", ".<", ".\n", " <"],
    *['"}', '"}}', "}}", "}\n", "}<", "}]", '{"', '[{"', '": "', '": ', '", "', '">', "]\n", "')"],
    *["name", "tool", "_call", "think", "function", "parameter", "argument", " the"],
]


class Vocabulary:
    """A byte-level BPE tokenizer, in which token `b` below 256 is the byte `b`."""

    def __init__(self, special, added):
        printable = [byte for byte in range(33, 256) if byte not in (*range(127, 161), 173)]
        others = [byte for byte in range(256) if byte not in printable]
        letters = {byte: chr(byte) for byte in printable}
        letters |= {byte: chr(256 + rank) for rank, byte in enumerate(others)}

        def spell(token):
            return "".join(letters[byte] for byte in token)

        # Merges build each long token from its prefixes, so those are tokens too.
        merged = {text[:end].encode() for text in LONG_TOKENS for end in range(2, len(text) + 1)}
        merged = sorted(merged, key=lambda token: (len(token), token))
        self.tokens = [bytes([byte]) for byte in range(256)] + merged
        self._text_ids = {token: index for index, token in enumerate(self.tokens)}
        self._longest = len(merged[-1])

        vocab = {spell(token): index for token, index in self._text_ids.items()}
        merges = [(spell(token[:-1]), spell(token[-1:])) for token in merged]
        self.tokenizer = Tokenizer(models.BPE(vocab, merges))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
            add_prefix_space=False, use_regex=False
        )
        self.tokenizer.decoder = decoders.ByteLevel()

        markers = list(dict.fromkeys([*special, *added]))
        self.tokenizer.add_tokens(
            [AddedToken(text, special=text in special, normalized=False) for text in markers]
        )
        self.marker_ids = {text: self.tokenizer.token_to_id(text) for text in markers}
        self.tokens += [text.encode() for text in markers]
        longest_first = sorted(markers, key=len, reverse=True)
        self._marker = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def decode(self, ids):
        return b"".join(self.tokens[index] for index in ids).decode(errors="replace")

    def split(self, script):
        """Returns a script as runs of bytes and, between them, the ids of added tokens."""
        parts = [script] if isinstance(script, str) else script
        pieces = [piece for part in parts for piece in self._marker.split(part) if piece]
        return [self.marker_ids.get(piece, piece.encode()) for piece in pieces]

    def beginnings(self, piece):
        """The tokens with which a piece from `split` can begin, the longest first."""
        if isinstance(piece, int):
            return [piece]
        prefixes = (piece[:end] for end in range(min(len(piece), self._longest), 0, -1))
        return [self._text_ids[prefix] for prefix in prefixes if prefix in self._text_ids]


class OffScriptError(Exception):
    """The router wants a token that the script does not have."""


class Speech:
    """One request's way through its script."""

    def __init__(self, vocabulary, script, if_forced, seed):
        self.said = []
        self._vocabulary = vocabulary
        self._rest = vocabulary.split(script)
        self._if_forced = if_forced
        self._random = None if seed is None else random.Random(seed)

    def next_token(self, mask):
        def allowed(ids):
            return [index for index in ids if mask is None or mask[index // 8] >> index % 8 & 1]

        tokens = self._vocabulary.tokens
        if not self._rest:
            raise OffScriptError(f"the router did not stop after {self._tail()!r}")
        piece = self._rest[0]
        if choices := allowed(self._vocabulary.beginnings(piece)):
            token = self._random.choice(choices) if self._random else choices[0]
            left = b"" if isinstance(piece, int) else piece[len(tokens[token]) :]
            self._rest[:1] = [left] if left else []
        elif self._if_forced is not None:
            token = max(allowed(range(len(tokens))), key=lambda index: len(tokens[index]))
            self._rest = self._vocabulary.split(self._if_forced)
        else:
            wanted = (tokens[piece] if isinstance(piece, int) else piece).decode(errors="replace")
            raise OffScriptError(f"the grammar forbids {wanted[:40]!r} after {self._tail()!r}")
        self.said.append(token)
        return token

    def _tail(self):
        return self._vocabulary.decode(self.said)[-60:]


class Shard(shard_pb2_grpc.ShardServicer):
    """`admit` turns an admission into a `Speech`. The cache is too large for any preemption."""

    def __init__(self, info, admit):
        self._info = info
        self._admit = admit

    def Info(self, request, context):  # noqa: N802
        return self._info

    def Warmup(self, request, context):  # noqa: N802
        return pb.WarmupResponse(num_blocks=-(-request.max_cache_tokens // BLOCK_SIZE))

    def Health(self, request, context):  # noqa: N802
        return pb.HealthResponse()

    def Step(self, inputs, context):  # noqa: N802
        slots = {}
        for message in inputs:
            step = message.step
            masks = next(inputs).masks if step.awaits_masks else pb.Masks()
            allowed = dict(zip(masks.slots, masks.allowed, strict=True))
            response = pb.StepResponse()
            for admission in step.admissions:
                try:
                    slots[admission.slot] = (len(admission.token_ids), self._admit(admission))
                except Exception as error:  # a fault of the whole step would hang the test
                    slots.pop(admission.slot, None)
                    response.failures.add(slot=admission.slot, message=f"no script: {error!r}")
            for slot, start, length in zip(step.slots, step.starts, step.lengths, strict=True):
                if slot not in slots or slot in masks.late_slots:
                    continue
                prompt_length, speech = slots[slot]
                if start + length < prompt_length + len(speech.said):
                    continue
                try:
                    response.token_ids.append(speech.next_token(allowed.get(slot)))
                except OffScriptError as error:
                    response.failures.add(slot=slot, message=str(error))
                else:
                    response.slots.append(slot)
                    response.logprobs.append(0)
            yield response


class ScriptedModel:
    """The router with `flags`, on a free loopback port. Leaving the `with` block ends it.

    `template` is a chat template's source, or several by name. `special` and `added` are the
    tokenizer's added tokens, special and not; `BOS` and `EOS` are always special. `prepared`
    replaces fields of the prepared tokenizer, which `router/src/text/prepared.rs` lists.
    """

    def __init__(self, template, *flags, special=(), added=(), context=65536, **prepared):
        self.vocabulary = Vocabulary([BOS, EOS, *special], added)
        self.say(EOS)
        prepared = {
            "tokenizer": json.loads(self.vocabulary.tokenizer.to_str()),
            "special_tokens": {"bos_token": BOS, "eos_token": EOS},
            "split_special_tokens": False,
            "chat_templates": {"default": template} if isinstance(template, str) else template,
            "chat_template_origin": "template_files",
            "eos_token_ids": [],
            **prepared,
        }
        with ExitStack() as stack:
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (directory / "prepared.json").write_text(json.dumps(prepared))
            info = pb.InfoResponse(
                tokenizer_path=str(directory / "prepared.json"),
                device_type="cpu",
                vocab_size=len(self.vocabulary.tokens),
                max_position_embeddings=context,
                block_size=BLOCK_SIZE,
                preferred_step_tokens=context,
                max_steps_in_flight=1,
            )
            shard = grpc.server(ThreadPoolExecutor(4))
            shard_pb2_grpc.add_ShardServicer_to_server(Shard(info, self._admit), shard)
            shard.add_insecure_port(f"unix:{directory}/shard-0")
            shard.start()
            stack.callback(lambda: shard.stop(None).wait())

            command = [os.environ.get("ROUTER_BIN") or program("text-generation-router")]
            command += ["--model-id", "scripted", "--hostname", "127.0.0.1", "--port", 0]
            command += ["--master-shard-uds-path", directory / "shard-0", *flags]
            self.router = stack.enter_context(Server(command))
            self.client = self.router.client()
            self._stack = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def say(self, script, *, if_forced=None, seed=None):
        """Sets the answer to every request from here on, and forgets the earlier requests.

        `script` is a text, or a function from the prompt to one, and includes the token that ends
        it. An added token in it is said as that token. In a list of texts no token spans two, so
        `["<to", "ol>"]` spells `<tool>` out.

        The model takes the longest token that it may, or with a `seed` a random one. With
        `if_forced` it gives in to a mask: it takes the longest tokens that the mask allows until
        it may say that script instead.
        """
        self.prompts = []
        self.admissions = []
        self._script, self._if_forced, self._seed = script, if_forced, seed

    def _admit(self, admission):
        prompt = self.vocabulary.decode(admission.token_ids)
        self.prompts.append(prompt)
        self.admissions.append(admission)
        script = self._script(prompt) if callable(self._script) else self._script
        return Speech(self.vocabulary, script, self._if_forced, self._seed)
