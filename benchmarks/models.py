"""The models, in each format, made on first use."""

from enum import StrEnum
from pathlib import Path

from benchmarks import peer
from benchmarks.cache import cached
from benchmarks.commands import program, run


class Model(StrEnum):
    SMALL = "135m"
    """SmolLM2-135M-Instruct, where the overheads of a step decide."""
    LARGE = "1.5b"
    """Qwen2-1.5B's shape, where memory bandwidth and the matrix kernels decide."""


class Format(StrEnum):
    EXL2 = "exl2-4.25"
    GPTQ = "gptq"
    AWQ = "awq"
    EXL2_NARROW = "exl2-3.0"
    EXL2_WIDE = "exl2-6.0"


FOUR_BIT_FORMATS = (Format.EXL2, Format.GPTQ, Format.AWQ)

_QUANTIZE_OPTIONS = {
    Format.EXL2: "--format exl2 --bits 4.25",
    Format.GPTQ: "--format gptq --bits 4 --act-order",
    Format.AWQ: "--format awq --bits 4",
    Format.EXL2_NARROW: "--format exl2 --bits 3.0",
    Format.EXL2_WIDE: "--format exl2 --bits 6.0",
}


def checkpoint(model: Model, format_: Format) -> Path:
    def quantize(output: Path) -> None:
        options = _QUANTIZE_OPTIONS[format_].split()
        server = program("text-generation-server")
        run(server, "quantize", dense_checkpoint(model), output, "--rtn", *options)

    return cached(f"models/{model}-{format_}", quantize)


def gguf(model: Model) -> Path:
    return cached(
        f"models/{model}-q4_0.gguf", lambda path: peer.write_q4_0(dense_checkpoint(model), path)
    )


def dense_checkpoint(model: Model) -> Path:
    def write(directory: Path) -> None:
        from benchmarks import dense  # slow to import, and seldom needed

        {Model.SMALL: dense.write_smollm2, Model.LARGE: dense.write_random_qwen2}[model](directory)

    return cached(f"models/{model}-dense", write)
