"""Says which other projects' readers take a checkpoint, and which flags would suit the rest.

The rules describe the releases named here. `make check-readers` compares them with those releases'
own loaders, on a tiny model of each family.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from text_generation_server.checkpoint.formats.schemes import ALL_INPUTS, Scheme
from text_generation_server.layers import Attention, Rope
from text_generation_server.models import FAMILIES
from text_generation_server.quantize.formats import exllamav2_layout
from text_generation_server.quantize.formats.single_width import default_group_size
from text_generation_server.quantize.legacy_config import full_attention_period
from text_generation_server.quantize.options import FormatName, Options
from text_generation_server.quantize.source import SourceModel

_EXL2, _GPTQ, _AWQ = FormatName.EXL2, FormatName.GPTQ, FormatName.AWQ
_COMPRESSED = FormatName.COMPRESSED_TENSORS

_MOES = (
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "gpt_oss", "lfm2_moe", "mixtral"),
    *("qwen3_5_moe_text", "qwen3_moe", "qwen3_next", "gemma4_moe"),
)
TRIED_FAMILIES = (
    *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gpt2", "gpt_neox", "lfm2", "llama"),
    *("ministral", "ministral3", "mistral", "phi3", "qwen2", "qwen3", "qwen3_5_text", "smollm3"),
    *_MOES,
)

_MARLIN_GROUP_SIZES = (ALL_INPUTS, 32, 64, 128)
_EXLLAMAV2_SLIDING_THETA = 10_000


class Written(NamedTuple):
    source: SourceModel
    options: Options
    scheme: Scheme | None
    """None for a format that mixes widths."""

    @property
    def family(self) -> str:
        """The `model_type`, except that Gemma 4 with experts counts as a family of its own."""
        model_type = self.source.config.model_type
        return "gemma4_moe" if model_type == "gemma4_text" and self.source.routers else model_type


class Outcome(IntEnum):
    """From the best to the worst."""

    TAKES = 0
    DIFFERS = 1
    """It loads the checkpoint, but does not compute quite what the original model does."""
    UNTRIED = 2
    REFUSES = 3
    """It raises an error, or loads the checkpoint and computes nonsense."""


class Finding(NamedTuple):
    outcome: Outcome
    reason: str = ""
    flags: str | None = None
    """The flags that would remove the reason, if any would."""


@dataclass(frozen=True)
class Reader:
    name: str
    version: str
    formats: tuple[FormatName, ...]
    """The first that suits a family is the one to recommend."""
    failures: Mapping[str, tuple[FormatName, ...]]
    """For each family, those of `formats` in which the reader does not load it correctly."""
    check_settings: Callable[[Written], Iterator[Finding]]

    def judge(self, written: Written) -> Finding:
        """Joins the findings that have the worst outcome."""
        findings = list(self._findings(written))
        outcome = max((each.outcome for each in findings), default=Outcome.TAKES)
        worst = [each for each in findings if each.outcome == outcome]
        flags = [each.flags for each in worst]
        remedy = " ".join(dict.fromkeys(filter(None, flags))) if worst and all(flags) else None
        return Finding(outcome, ", and ".join(each.reason for each in worst), remedy)

    def _findings(self, written: Written) -> Iterator[Finding]:
        family, format_name = written.family, written.options.format
        suitable = [each for each in self.formats if each not in self.failures.get(family, ())]
        if not suitable:
            yield Finding(Outcome.REFUSES, "it loads this family in none of our formats")
        elif format_name not in suitable:
            known = format_name in self.formats
            lack = "does not load this family from" if known else "has no layers for"
            flags = f"--format {suitable[0]}" + " --sym" * (suitable[0] is _GPTQ)
            yield Finding(Outcome.REFUSES, f"it {lack} {format_name}", flags)
        else:
            yield from self.check_settings(written)
            if family not in TRIED_FAMILIES:
                yield Finding(Outcome.UNTRIED, "it has not been tried with this family")


def report(written: Written) -> list[str]:
    """A line for each reader."""
    lines = ["Shardline takes this checkpoint"]
    for reader in READERS:
        outcome, reason, flags = reader.judge(written)
        verdict = {
            Outcome.TAKES: "takes it",
            Outcome.DIFFERS: f"takes it, but {reason}",
            Outcome.UNTRIED: f"may take it: {reason}",
            Outcome.REFUSES: f"does not take it: {reason}",
        }[outcome]
        remedy = f"; use {flags}" if flags else ""
        lines.append(f"{reader.name} {reader.version} {verdict}{remedy}")
    return lines


def _vllm(written: Written) -> Iterator[Finding]:
    """These are its rules on NVIDIA GPUs."""
    scheme, options = written.scheme, written.options
    assert scheme is not None
    size = scheme.grouping.size
    if options.format is not _GPTQ:
        if size not in _MARLIN_GROUP_SIZES:
            yield _group_size(written, Outcome.UNTRIED, f"its Marlin kernels lack groups of {size}")
        if scheme.bits == 8 and not scheme.is_symmetric:
            yield Finding(Outcome.UNTRIED, "its Marlin kernels lack 8-bit zero points", "--sym")
        return
    if scheme.bits not in (4, 8):
        yield Finding(Outcome.REFUSES, "it needs 4 or 8 bits", "--bits 4")
    if not scheme.is_symmetric:
        yield Finding(Outcome.REFUSES, "it needs symmetric GPTQ", "--sym")
    if scheme.needs_g_idx and size != ALL_INPUTS:
        flag = "--static-groups" if options.calibration else "--no-act-order"
        yield Finding(Outcome.REFUSES, "it needs each group's inputs to be adjacent", flag)
    if size not in _MARLIN_GROUP_SIZES:
        yield _group_size(written, Outcome.REFUSES, f"it lacks groups of {size}")
    elif any(each.in_features % size for each in written.source.projections):
        yield _group_size(written, Outcome.REFUSES, "it needs whole groups")


def _transformers(written: Written) -> Iterator[Finding]:
    """It runs GPTQ and AWQ with GPTQModel's layers, and compressed-tensors with that package."""
    assert written.scheme is not None
    sizes = {_GPTQ: (*_MARLIN_GROUP_SIZES, 256, 512, 1024), _AWQ: _MARLIN_GROUP_SIZES}
    size = written.scheme.grouping.size
    if size not in sizes.get(written.options.format, (size,)):
        yield _group_size(written, Outcome.REFUSES, f"it lacks groups of {size}")


def _gptqmodel(written: Written) -> Iterator[Finding]:
    assert written.scheme is not None
    if written.options.format is _GPTQ and not written.scheme.is_symmetric:
        yield Finding(Outcome.REFUSES, "it takes asymmetric GPTQ only from itself", "--sym")
    yield from _transformers(written)


def _exllamav2(written: Written) -> Iterator[Finding]:
    if scheme := written.scheme:
        if scheme.bits != 4:
            yield Finding(Outcome.REFUSES, "it needs GPTQ to have 4 bits", "--bits 4")
        # It infers the size from the number of groups.
        if (size := scheme.grouping.size) != ALL_INPUTS and size.bit_count() != 1:
            yield _group_size(written, Outcome.REFUSES, f"it lacks groups of {size}")
    yield from _exllamav2_attention(written)


def _exllamav2_attention(written: Written) -> Iterator[Finding]:
    """It has sliding windows only for Gemma 2 and 3, and only in a regular pattern."""
    family, decoder = written.family, written.source.decoder
    sliding = [layer for layer in decoder.walk(Attention) if layer.spec.window]
    window = min((layer.spec.window or 0 for layer in sliding), default=decoder.max_positions)
    period = full_attention_period(decoder)
    if family == "gemma3_text":
        thetas = {layer.rope.theta for layer in sliding if layer.rope}
        if period in (None, 1) or thetas != {_EXLLAMAV2_SLIDING_THETA}:
            yield Finding(Outcome.REFUSES, "it cannot follow this config's sliding layers")
    elif family == "gemma2":
        if period != 2:
            yield Finding(Outcome.DIFFERS, "it gives a sliding window to every other layer")
    elif window < decoder.max_positions:
        yield Finding(Outcome.DIFFERS, f"it ignores the sliding window of {window} tokens")
    rope = decoder.positions
    if isinstance(rope, Rope) and rope.rope_type not in ("default", "linear", "llama3"):
        yield Finding(Outcome.DIFFERS, f"it does not follow transformers in {rope.rope_type} RoPE")


def _group_size(written: Written, outcome: Outcome, reason: str) -> Finding:
    return Finding(outcome, reason, f"--group-size {default_group_size(written.source)}")


READERS = (
    Reader(
        "vLLM",
        "0.36.0",
        (_COMPRESSED, _GPTQ, _AWQ),
        {"gemma4_moe": (_GPTQ,), "gpt_neox": (_AWQ,), "gpt_oss": (_COMPRESSED, _GPTQ, _AWQ)},
        _vllm,
    ),
    Reader(
        "transformers",
        "5.27.1",
        (_COMPRESSED, _GPTQ, _AWQ),
        {
            **dict.fromkeys(_MOES, (_GPTQ, _AWQ)),
            **dict.fromkeys(("gemma4_moe", "gpt2", "gpt_oss"), (_COMPRESSED, _GPTQ, _AWQ)),
        },
        _transformers,
    ),
    Reader(
        "GPTQModel",
        "7.7.0",
        (_GPTQ, _AWQ),
        {
            **dict.fromkeys(("deepseek_v3", "gemma4_text", "ministral"), (_AWQ,)),
            **dict.fromkeys(("gemma4_moe", "glm4_moe", "glm4_moe_lite", "gpt_oss"), (_GPTQ, _AWQ)),
            **dict.fromkeys(("gpt_neox", "lfm2_moe", "mixtral", "phi3"), (_GPTQ, _AWQ)),
            "qwen3_next": (_GPTQ, _AWQ),
        },
        _gptqmodel,
    ),
    Reader(
        "exllamav2",
        "0.3.2",
        (_EXL2, _GPTQ),
        {
            **dict.fromkeys({*FAMILIES, *_MOES} - exllamav2_layout.CLASSES.keys(), (_EXL2, _GPTQ)),
            **dict.fromkeys(("gemma3_text", "gpt2", "phi3"), (_GPTQ,)),
        },
        _exllamav2,
    ),
)
