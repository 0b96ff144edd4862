"""Whatever the damage to a checkpoint, it ends in a clear error or in a finished generation.

The seeds are fixed. For a longer search, set CORRUPTION_SEEDS to the number for each case.
"""

import faulthandler
import json
import math
import os
import shutil
import sys
from collections import Counter
from random import Random

import pytest
import torch
from safetensors.torch import save

from checkpoint_files import fixture_path, pickled, read_json, read_tensors
from passes import load
from steps import TIMEOUT, limits, step
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.runner.cpu import CpuModelRunner
from text_generation_server.runner.slots import Slots
from text_generation_server.utils.errors import UserError

SEEDS = range(int(os.environ.get("CORRUPTION_SEEDS", "6")))
FIXTURES = ["gemma2-exl2", "qwen2-gptq", "gpt-neox-awq", "llama-w4a16"]
PROMPT, NEW_TOKENS = [5, 17, 200, 33, 9], 3
SAFE, PICKLED = "model.safetensors", "pytorch_model.bin"
OVERFLOW = "NaN or infinite logits"  # Finite weights that are too large show only there.
ODD_VALUES = [0, -1, 1, 3, 31, 33, 2**31, 2**63, 0.5, math.nan, math.inf, None, True, "", [], {}]
DTYPES = ["BOOL", "U8", "F8_E4M3", "I16", "U16", "F16", "BF16", "I32", "U32", "F32", "I64", "F64"]


def any_name(random, names):
    """Each kind of tensor is as likely as any other, however few there are of it."""
    kind = random.choice(sorted({name.rpartition(".")[2] for name in names}))
    return random.choice(sorted(name for name in names if name.endswith(kind)))


def scribble(random, data, start, stop):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 8])):
        data[random.randrange(start, stop)] = random.choice(
            [0, 255, *b"019", random.randrange(256)]
        )
    return data


def header_bytes(random, tensors, _):
    data = save(tensors)
    if random.random() < 0.1:
        return SAFE, data[: random.randrange(len(data))]
    return SAFE, scribble(random, data, 0, 8 + int.from_bytes(data[:8], "little"))


def header_fields(random, tensors, _):
    data = save(tensors)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    name, other = any_name(random, header), any_name(random, header)
    entry, shape = header[name], header[name]["shape"]
    changes = [
        {"dtype": random.choice(DTYPES)},
        {"shape": random.choice([shape[::-1], [math.prod(shape)], [*shape, 1]])},
        {random.choice(sorted(entry)): random.choice(ODD_VALUES)},
        {"data_offsets": [entry["data_offsets"][0], random.choice(ODD_VALUES)]},
    ]
    if random.random() < 0.3:
        header[name], header[other] = header[other], entry
    else:
        entry |= random.choice(changes)
    text = json.dumps(header).encode() + b" " * random.randrange(8)  # Which misaligns the data.
    return SAFE, len(text).to_bytes(8, "little") + text + data[end:]


def tensor_values(random, tensors, _):
    name = any_name(random, tensors)
    values = tensors[name].clone()
    info = (torch.finfo if values.is_floating_point() else torch.iinfo)(values.dtype)
    extremes = [0, 1, -1, 7, info.min, info.max]
    if values.is_floating_point():
        extremes += [math.nan, math.inf, info.tiny]
    flat, start = values.view(-1), random.randrange(values.numel())
    if random.random() < 0.3:
        noise = bytearray(random.randbytes(values.nbytes))
        flat.copy_(torch.frombuffer(noise, dtype=torch.uint8).view(values.dtype))
    else:
        flat[start : start + random.choice([1, 1, 5, len(flat)])] = random.choice(extremes)
    return SAFE, save(tensors | {name: values})


def tensor_shapes(random, tensors, _):
    name = any_name(random, tensors)
    tensor = torch.atleast_1d(tensors.pop(name))
    forms = [tensor[:0], tensor[1:], tensor[..., 1:], tensor.flatten()[0], torch.cat([tensor] * 2)]
    forms += [tensor.float(), tensor.long(), None]
    if (form := random.choice(forms)) is not None:
        tensors[name] = form.contiguous()
    return SAFE, save(tensors)


def pickle_bytes(random, tensors, _):
    data = pickled(tensors)
    # The pickle comes first in the archive, and the directory of entries last.
    regions = [(0, data.index(b"PK\x03\x04", 4)), (data.index(b"PK\x01\x02"), len(data))]
    return PICKLED, scribble(random, data, *random.choice(regions))


def settings(random, tensors, config):
    section = config
    while isinstance(section[key := random.choice(sorted(section))], dict) and section[key]:
        section = section[key]
    section[key] = random.choice(ODD_VALUES)
    return SAFE, save(tensors)


def generate(directory, dtype):
    model = load(directory, create_backend(BackendOptions("cpu", dtype, threads=2)))
    runner, slots = CpuModelRunner(model, limits(num_slots=1, max_cache_tokens=64)), Slots()
    requests = [
        step((0, 0, len(PROMPT)), admit=[{"slot": 0, "token_ids": PROMPT}], blocks={0: [0]})
    ]
    requests += [step((0, len(PROMPT) + done, 1)) for done in range(NEW_TOKENS - 1)]
    for request in requests:
        response = runner.step(slots, request)
        if response.failures:
            assert OVERFLOW in response.failures[0].message
            return "failed"
        assert 0 <= response.token_ids[0] < model.vocab_size
        assert -math.inf < response.logprobs[0] <= 0
    return "finished"


def outcome_of(name, damage, seed, directory):
    random, config = Random(f"{name} {seed}"), read_json(fixture_path(name) / "config.json")
    file, content = damage(random, read_tensors(fixture_path(name)), config)
    directory.mkdir()
    (directory / file).write_bytes(content)
    (directory / "config.json").write_text(json.dumps(config))
    # A hang in native code would never return to Python, so only this can end it.
    faulthandler.dump_traceback_later(TIMEOUT, exit=True, file=sys.__stderr__)
    try:
        outcome = generate(directory, random.choice(["float16", "float32"]))
    except UserError as error:
        is_placed = str(directory) in str(error) or OVERFLOW in str(error)
        assert is_placed or damage is settings, "the error names no file"
        outcome = "refused"
    except BaseException as error:  # A panic in Rust is no `Exception`.
        error.add_note(f"{name} with seed {seed}, in {directory}")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()
    shutil.rmtree(directory)
    return outcome


@pytest.mark.parametrize(
    "damage", [header_bytes, header_fields, tensor_values, tensor_shapes, pickle_bytes, settings]
)
def test_damage_ends_in_a_clear_error_or_a_generation(damage, tmp_path):
    outcomes = Counter(
        outcome_of(name, damage, seed, tmp_path / "model") for name in FIXTURES for seed in SEEDS
    )
    assert outcomes["refused"], "the damage was never noticed"
    if damage in (tensor_values, settings):
        assert outcomes["finished"], "no damage reached the kernels"
