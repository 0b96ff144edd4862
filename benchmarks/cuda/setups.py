"""What is measured: a model's shape, and the loads that it is put under."""

from dataclasses import dataclass
from enum import StrEnum

from benchmarks.workloads import Capacity, Metric, Workload


class Load(StrEnum):
    ONE_STREAM = "one stream"
    STREAMS = "many streams"
    PREFILL = "prefill"


@dataclass(frozen=True)
class Shape:
    """A Qwen2 model's sizes, named as in its config.json."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


@dataclass(frozen=True)
class Setup:
    name: str
    shape: Shape
    capacity: Capacity
    streams: int
    input_tokens: int
    output_tokens: int
    prefill_tokens: int

    def workload(self, load: Load) -> Workload:
        clients, lengths, rates = {
            Load.ONE_STREAM: (1, self._chat_lengths, {Metric.DECODE: "decode"}),
            Load.STREAMS: (self.streams, self._chat_lengths, {Metric.CLIENTS: "output"}),
            Load.PREFILL: (1, (self.prefill_tokens, 1), {Metric.PREFILL: "prefill"}),
        }[load]
        # The last id ends a text, so no prompt has it.
        return Workload(clients, *lengths, rates, vocab_size=self.shape.vocab_size - 1)

    def label(self, load: Load) -> str:
        return f"{self.streams} streams" if load is Load.STREAMS else load

    @property
    def _chat_lengths(self) -> tuple[int, int]:
        return self.input_tokens, self.output_tokens


QWEN2_7B = Setup(
    "qwen2-7b",
    Shape(
        num_hidden_layers=28,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=152064,
    ),
    # Every stream fits at once, even in exllamav2's pages of 256 tokens.
    Capacity(sequences=32, tokens=32 * 512),
    streams=32,
    input_tokens=128,
    output_tokens=256,
    prefill_tokens=2048,
)

QWEN2_1_5B = Setup(
    "qwen2-1.5b",
    Shape(
        num_hidden_layers=28,
        hidden_size=1536,
        intermediate_size=8960,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=49152,
    ),
    Capacity(sequences=8, tokens=8 * 256),
    streams=8,
    input_tokens=4,
    output_tokens=1 + 16,
    prefill_tokens=64,
)
"""The model of `make bench`, under loads that are short even on one thread of a CPU."""

TINY = Setup(
    "qwen2-tiny",
    Shape(
        num_hidden_layers=1,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=2,
        num_key_value_heads=1,
        vocab_size=256,
    ),
    Capacity(sequences=4, tokens=4 * 256),
    streams=4,
    input_tokens=4,
    output_tokens=3,
    prefill_tokens=32,
)
"""Small enough for Triton's interpreter. It tests the harness, and says nothing of speed."""
