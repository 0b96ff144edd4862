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
from itertools import pairwise
from random import Random

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save

from checkpoint_files import fixture_path, pickled, read_json, read_tensors
from gguf_files import SPLIT, read_model, write_gguf
from passes import load
from steps import TIMEOUT, limits, step
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.checkpoint.gguf.types import BY_NAME
from text_generation_server.runner.cpu import CpuModelRunner
from text_generation_server.runner.slots import Slots
from text_generation_server.utils.errors import UserError

SEEDS = range(int(os.environ.get("CORRUPTION_SEEDS", "6")))
FIXTURES = ["gemma2-exl2", "qwen2-gptq", "gpt-neox-awq", "llama-w4a16", "qwen2-exl3", "qwen3-exl3"]
FIXTURES += ["qwen3-moe-fp8", "llama-mixed", "llama-nvfp4", "llama-nf4"]
GGUF_FIXTURES = [SPLIT, "qwen3-moe-nvfp4", "gemma3", "phi3"]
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
        extreme = torch.tensor(random.choice(extremes)).to(values.dtype)  # E4M3 has no infinity.
        flat[start : start + random.choice([1, 1, 5, len(flat)])] = extreme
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


def gguf_header_bytes(random, name, path):
    data = write_gguf(path, *read_model(name)).read_bytes()
    if random.random() < 0.1:
        path.write_bytes(data[: random.randrange(len(data))])
        return
    # The settings come first, then the vocabulary, and then the list of tensors.
    vocabulary, reader = data.index(b"tokenizer.ggml."), gguf.GGUFReader(path)
    edges = [0, vocabulary, reader.tensors[0].field.offset, int(reader.data_offset)]
    path.write_bytes(scribble(random, data, *random.choice(list(pairwise(edges)))))


def gguf_metadata(random, name, path):
    metadata, tensors = read_model(name)
    values = [value for value in ODD_VALUES if value not in ([], {}, "")] + ["x", [1, 2], ["a"]]
    write_gguf(path, metadata | {random.choice(sorted(metadata)): random.choice(values)}, tensors)


def gguf_tensor_values(random, name, path):
    metadata, tensors = read_model(name)
    data = tensors[any_name(random, tensors)][0].reshape(-1).view(np.uint8)
    data[:] = scribble(random, data, 0, len(data))
    if random.random() < 0.3:
        data[:] = bytearray(random.randbytes(len(data)))
    write_gguf(path, metadata, tensors)


def gguf_tensor_shapes(random, name, path):
    metadata, tensors = read_model(name)
    data, kind = tensors[key := any_name(random, tensors)]
    forms = [data[None], data.flatten(), np.concatenate([data] * 2), np.tile(data, 2)]
    other = tensors[any_name(random, tensors)]
    changed = random.choice([None, other, *((form, kind) for form in forms)])
    write_gguf(path, metadata, tensors | {key: changed})


def generate(model_id, dtype):
    model = load(model_id, create_backend(BackendOptions("cpu", dtype, threads=2)))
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
    outcome = checked_outcome(directory, random, f"{name} with seed {seed}", damage is not settings)
    shutil.rmtree(directory)
    return outcome


def gguf_outcome_of(name, damage, seed, path):
    random = Random(f"{name} {seed}")
    damage(random, name, path)
    return checked_outcome(path, random, f"{name} with seed {seed}", damage is not gguf_metadata)


def checked_outcome(path, random, case, must_name_file):
    # A hang in native code would never return to Python, so only this can end it.
    faulthandler.dump_traceback_later(TIMEOUT, exit=True, file=sys.__stderr__)
    try:
        return generate(path, random.choice(["float16", "float32"]))
    except UserError as error:
        is_placed = str(path) in str(error) or OVERFLOW in str(error)
        assert is_placed or not must_name_file, f"the error names no file: {case}"
        return "refused"
    except BaseException as error:  # A panic in Rust is no `Exception`.
        error.add_note(f"{case}, in {path}")
        raise
    finally:
        faulthandler.cancel_dump_traceback_later()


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


@pytest.mark.parametrize(
    "damage", [gguf_header_bytes, gguf_metadata, gguf_tensor_values, gguf_tensor_shapes]
)
def test_damage_to_a_gguf_file_ends_in_a_clear_error_or_a_generation(damage, tmp_path):
    path = tmp_path / "model.gguf"
    outcomes = Counter(
        gguf_outcome_of(name, damage, seed, path) for name in GGUF_FIXTURES for seed in SEEDS
    )
    assert outcomes["refused"], "the damage was never noticed"
    if damage in (gguf_tensor_values, gguf_metadata):
        assert outcomes["finished"], "no damage reached the kernels"


@pytest.mark.parametrize("type_name", [name for name, kind in BY_NAME.items() if not kind.is_dense])
def test_any_codes_in_a_gguf_block_are_safe_to_look_up(type_name, tmp_path):
    """The embedding table, which is the head too, is those blocks of noise that are not huge."""
    metadata, tensors = read_model(SPLIT)
    kind, random = gguf.GGMLQuantizationType[type_name], Random(type_name)
    shape = (len(tensors["token_embd.weight"][0]), BY_NAME[type_name].row_bytes(256))
    noise = np.frombuffer(bytearray(random.randbytes(math.prod(shape))), np.uint8)
    blocks = noise.reshape(-1, BY_NAME[type_name].block_bytes)
    if type_name == "NVFP4":
        blocks[:, :4] &= 0x7E  # A scale that is negative or NaN is refused.
    with np.errstate(all="ignore"):
        sound = blocks[np.abs(gguf.dequantize(blocks, kind)).max(axis=1) < 1e3]
    table = np.resize(sound, shape), kind
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors | {"token_embd.weight": table})
    assert [generate(path, dtype) for dtype in ("float16", "float32")] == ["finished"] * 2
