"""`--part`: Shardline against itself, with drafts, on a second start and in long contexts."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from pathlib import Path

from benchmarks import texts
from benchmarks.commands import BenchmarkError, progress
from benchmarks.models import RANDOM_FORMATS, REAL_MODELS, Format, Model
from benchmarks.parts import drafts, long_context, start
from benchmarks.parts.subject import Subject
from benchmarks.results import Results

_CONTEXT_TOKENS = 6000
# It is scored four times, once in float32.
_SCORED_TOKENS = 2048
_CACHE_DTYPES = ("int8", "int4")


class Part(StrEnum):
    DRAFTS = "drafts"
    START = "start"
    RESUME = "resume"
    KV_SPEED = "kv-speed"
    KV_KL = "kv-kl"


@dataclass(frozen=True)
class Options:
    rounds: Mapping[str, int]
    context: int | None
    text: Path | None


def plan_parts(
    models: Collection[Model], formats: Collection[Format]
) -> list[tuple[Model, Format]]:
    if set(models) - set(REAL_MODELS) or set(formats) & set(RANDOM_FORMATS):
        raise BenchmarkError(f"--part needs trained weights; select {' or '.join(REAL_MODELS)}")
    return list(dict.fromkeys(product(models or [Model.LARGE], formats or [Format.EXL2])))


def measure_parts(
    results: Results, model: Model, format_: Format, parts: Collection[Part], options: Options
) -> None:
    subject = Subject(model, format_, results.threads)

    def rounds(part: Part, usual: int = 3) -> int:
        return options.rounds.get(part, usual) if part in parts else 0

    if Part.DRAFTS in parts:
        progress.print(f"Timing {model}-{format_} with a draft model")
        results.contrasts += drafts.measure(subject, rounds(Part.DRAFTS))
    if Part.START in parts:
        progress.print(f"Timing the starts of {model}-{format_}")
        results.contrasts += start.measure(subject, rounds(Part.START))
    if Part.RESUME in parts or Part.KV_SPEED in parts:
        length = options.context or _CONTEXT_TOKENS
        progress.print(f"Timing {model}-{format_} after a prompt of {length} tokens")
        prompt = texts.token_ids(None, length)[:length]
        results.contrasts += long_context.measure(
            subject, prompt, rounds(Part.RESUME), _CACHE_DTYPES, rounds(Part.KV_SPEED, 5)
        )
    if Part.KV_KL in parts:
        from benchmarks import accuracy  # needs torch

        length = options.context or _SCORED_TOKENS
        ids = texts.token_ids(options.text, length)[:length]
        usual, caches = accuracy.cache_divergences(
            model, format_, ids, _CACHE_DTYPES, subject.threads
        )
        results.kl_divergences.append(usual)
        results.cache_divergences += caches
