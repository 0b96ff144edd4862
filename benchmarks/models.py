"""The models, in each format, made on first use."""

from collections.abc import Collection
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks import peer
from benchmarks.cache import cached
from benchmarks.commands import program, run
from benchmarks.cuda.setups import QWEN2_1_5B
from benchmarks.openvino import environment


class Model(StrEnum):
    LARGE = "1.7b"
    """SmolLM2-1.7B-Instruct, where memory bandwidth and the matrix kernels decide."""
    SMALL = "135m"
    """SmolLM2-135M-Instruct, where the overheads of a step decide."""
    RANDOM = "1.5b"
    """Qwen2-1.5B's shape with random weights, for a format that no CPU can quantize to."""
    QWEN3_5 = "qwen3.5-0.8b"
    """Qwen3.5-0.8B's shape: three gated delta nets to each attention layer."""
    QWEN3_5_MOE = "qwen3.5-moe"
    """Qwen3.5-35B-A3B's shape, with fewer layers and experts."""


REAL_MODELS = (Model.LARGE, Model.SMALL)
HYBRID_MODELS = (Model.QWEN3_5, Model.QWEN3_5_MOE)


class Format(StrEnum):
    EXL2 = "exl2-4.25"
    GPTQ = "gptq"
    AWQ = "awq"
    EXL2_NARROW = "exl2-3.0"
    EXL2_WIDE = "exl2-6.0"

    GENERIC = "gptq-generic"
    """The `gptq` checkpoint, served through transformers' modelling code."""

    Q4_0 = "q4_0"
    Q4_K_M = "q4_k_m"
    Q5_K_M = "q5_k_m"
    Q8_0 = "q8_0"
    IQ4_XS = "iq4_xs"
    IQ3_M = "iq3_m"

    EXL3 = "exl3-4.0"
    EXL3_MCG = "exl3-4.0-mcg"
    EXL2_RANDOM = "exl2-4.0"

    NF4 = "bitsandbytes-nf4"
    EETQ = "eetq"
    FP8 = "fp8"
    DENSE = "dense"


_QUANTIZE_OPTIONS = {
    Format.EXL2: "--format exl2 --bits 4.25",
    Format.GPTQ: "--format gptq --bits 4 --act-order",
    Format.AWQ: "--format awq --bits 4",
    Format.EXL2_NARROW: "--format exl2 --bits 3.0",
    Format.EXL2_WIDE: "--format exl2 --bits 6.0",
}
_EXL3_CODEBOOKS: dict[Format, Literal["mul1", "mcg"]] = {
    Format.EXL3: "mul1",
    Format.EXL3_MCG: "mcg",
}
_RANDOM_BITS = 4
# A group must divide the hidden size, which in the small model is 576.
_OPENVINO_GROUP_SIZES = {Model.LARGE: 128, Model.SMALL: 64}

CONVERTED_FORMATS = tuple(_QUANTIZE_OPTIONS)
"""What `text-generation-server quantize` writes."""
FOUR_BIT_FORMATS = (Format.EXL2, Format.GPTQ, Format.AWQ)
FOUR_BIT_GGUF_FORMATS = (Format.Q4_0, Format.Q4_K_M, Format.IQ4_XS)
GGUF_FORMATS = (*FOUR_BIT_GGUF_FORMATS, Format.Q5_K_M, Format.Q8_0, Format.IQ3_M)
RANDOM_FORMATS = (*_EXL3_CODEBOOKS, Format.EXL2_RANDOM)
"""These are written directly with random values, and only in the shape of `Model.RANDOM`."""
LOAD_TIME_FORMATS = (Format.NF4, Format.EETQ, Format.FP8)
"""Values of the launcher's `--quantize`, which it applies to the dense checkpoint."""


class Peer(StrEnum):
    LLAMA_CPP = "llama.cpp"
    OPENVINO = "openvino"


class Baseline(NamedTuple):
    """The server that a format's speed is divided by."""

    peer: Peer | None
    """None is Shardline itself."""
    format: Format | None
    """None is the peer's own format."""

    def __str__(self) -> str:
        return " ".join(filter(None, self))


LLAMA_CPP_Q4_0 = Baseline(Peer.LLAMA_CPP, Format.Q4_0)
OPENVINO = Baseline(Peer.OPENVINO, None)


def baselines_of(model: Model, format_: Format, peers: Collection[Peer]) -> tuple[Baseline, ...]:
    """With no peer named, llama.cpp runs every model, and OpenVINO the large one."""
    if format_ in _EXL3_CODEBOOKS:
        return (Baseline(None, Format.EXL2_RANDOM),)
    if format_ in LOAD_TIME_FORMATS:
        return (Baseline(None, Format.DENSE),)
    if format_ is Format.GENERIC:
        return (Baseline(None, Format.GPTQ),)
    if format_ in GGUF_FORMATS:
        possible = [Baseline(Peer.LLAMA_CPP, format_)]
    else:
        possible = [LLAMA_CPP_Q4_0, OPENVINO] if model in REAL_MODELS else [LLAMA_CPP_Q4_0]
    peers = peers or ([*Peer] if model is Model.LARGE else [Peer.LLAMA_CPP])
    return tuple(baseline for baseline in possible if baseline.peer in peers)


def checkpoint(model: Model, format_: Format) -> Path:
    """What to pass as `--model-id`: a directory, or a GGUF file."""
    if format_ is Format.GENERIC:
        return checkpoint(model, Format.GPTQ)
    if format_ in GGUF_FORMATS:
        return _gguf(model, format_)
    if format_ in RANDOM_FORMATS:
        return cached(f"models/{model}-{format_}", partial(_write_random, format_))
    if format_ not in CONVERTED_FORMATS:
        return dense_checkpoint(model)

    def quantize(output: Path) -> None:
        options = _QUANTIZE_OPTIONS[format_].split()
        server = program("text-generation-server")
        run(server, "quantize", dense_checkpoint(model), output, "--rtn", *options)

    return cached(f"models/{model}-{format_}", quantize)


def openvino_model(model: Model) -> Path:
    def export(output: Path) -> None:
        run(
            *(*environment.script("export.py"), "export", "openvino", output),
            *("--model", dense_checkpoint(model), "--task", "text-generation-with-past"),
            *("--weight-format", "int4", "--ratio", "1.0"),
            *("--group-size", _OPENVINO_GROUP_SIZES[model]),
        )

    return cached(f"models/{model}-openvino", export)


def untrained_draft() -> Path:
    """The small model with random weights: its drafts cost as much, and are all but never right."""

    def write(output: Path) -> None:
        from benchmarks import dense

        dense.write_untrained_smollm2(output)

    return cached(f"models/{Model.SMALL}-untrained", write)


def launcher_flags(format_: Format) -> list[str]:
    if format_ is Format.GENERIC:
        return ["--model-impl", "transformers"]
    return ["--quantize", format_] if format_ in LOAD_TIME_FORMATS else []


def dense_checkpoint(model: Model) -> Path:
    if model not in HYBRID_MODELS:
        return smollm2(model)
    return cached(f"models/{model}-dense", partial(_write_hybrid, model))


def smollm2(size: str) -> Path:
    """The dense SmolLM2-Instruct of a size such as `360m`."""

    def write(output: Path) -> None:
        from benchmarks import dense

        dense.write_smollm2(size.upper(), output)

    return cached(f"models/{size}-dense", write)


def f16_gguf(size: str) -> Path:
    return cached(f"models/{size}-f16.gguf", lambda output: peer.convert(smollm2(size), output))


def weightless_gguf() -> Path:
    """SmolLM2's tokenizer with 3 MB of weights, which shows what a server takes for the rest."""

    def write(output: Path) -> None:
        from benchmarks import dense

        source, unquantized = output.with_name("dense"), output.with_name("f16.gguf")
        dense.write_tiny_llama(source)
        peer.convert(source, unquantized)
        peer.quantize(unquantized, Format.Q8_0, output)

    return cached("models/weightless.gguf", write)


def _write_hybrid(model: Model, directory: Path) -> None:
    from benchmarks import qwen3_5  # slow to import, and seldom needed

    shape = qwen3_5.SMALLEST if model is Model.QWEN3_5 else qwen3_5.SMALL_MOE
    qwen3_5.write_random(shape, directory)


def _gguf(model: Model, format_: Format) -> Path:
    def quantize(output: Path) -> None:
        peer.quantize(f16_gguf(model), format_, output)

    def quantize_once(output: Path) -> None:
        """These models have one usual format, so their 16-bit files are not worth keeping."""
        source, unquantized = output.with_name("dense"), output.with_name("f16.gguf")
        _write_hybrid(model, source)
        peer.convert(source, unquantized, "--no-mtp")
        peer.quantize(unquantized, format_, output)

    make = quantize_once if model in HYBRID_MODELS else quantize
    return cached(f"models/{model}-{format_}.gguf", make)


def _write_random(format_: Format, directory: Path) -> None:
    from benchmarks.cuda import checkpoints  # needs torch

    if format_ in _EXL3_CODEBOOKS:
        checkpoints.write_exl3(QWEN2_1_5B.shape, directory, _RANDOM_BITS, _EXL3_CODEBOOKS[format_])
    else:
        checkpoints.write_exl2(QWEN2_1_5B.shape, directory, _RANDOM_BITS)
