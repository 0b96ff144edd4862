"""The GGUF header parser, against the `gguf` package's reader and against damaged files."""

import struct
from pathlib import Path

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_files import floats, gguf_path, read_gguf, write_gguf
from text_generation_server.checkpoint.gguf import types
from text_generation_server.checkpoint.gguf.header import DamagedError, parse, read_header
from text_generation_server.utils.errors import UserError

UINT32, STRING, ARRAY = 4, 8, 9
F32, Q4_0 = 0, 2


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, kind, value):
    return text(name) + struct.pack("<I", kind) + value


def tensor(name=b"a", shape=(8,), kind=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file_of(keys=(), tensors=(), data=256, version=b"\3\0\0\0", counts=None):
    counts = counts or (len(tensors), len(keys))
    header = b"GGUF" + version + struct.pack("<QQ", *counts) + b"".join([*keys, *tensors])
    return header + bytes(-len(header) % 32 + data)


def parsed(data):
    def read(start, stop):
        assert 0 <= start < stop <= len(data), "it asked for bytes that the file lacks"
        return data[start:stop]

    return parse(read, len(data), Path("model.gguf"))


def alignment(value):
    return key(b"general.alignment", UINT32, struct.pack("<I", value))


def test_the_types_are_those_of_the_gguf_package():
    for number, kind in types.SUPPORTED.items():
        theirs = gguf.GGMLQuantizationType(number)
        assert kind == (theirs.name, *gguf.GGML_QUANT_SIZES[theirs])
    for theirs in set(gguf.GGMLQuantizationType) - set(types.SUPPORTED):
        assert types.unsupported_name(theirs.value) == theirs.name


@pytest.mark.parametrize("name", ["mixtral", "gpt2"])
def test_a_header_is_read_as_the_gguf_package_reads_it(name):
    header, path = read_header(gguf_path(name)), gguf_path(name)
    metadata = read_gguf(path)[0]
    assert header.metadata.keys() == metadata.keys()
    for name, value in header.metadata.items():
        ours = list(value) if isinstance(metadata[name], list) else value
        assert ours == (pytest.approx(metadata[name]) if type(value) is float else metadata[name])
    assert [
        (t.name, t.type.name, t.shape, t.offset, t.nbytes) for t in header.tensors.values()
    ] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in gguf.GGUFReader(path).tensors
    ]


def test_a_long_header_takes_few_reads_and_may_set_its_alignment(tmp_path):
    tokens = [f"token {index} é" for index in range(150_000)]
    metadata = {"tokens": tokens, "general.alignment": 4096, "epsilon": 1e-5}
    data = write_gguf(tmp_path / "a.gguf", metadata, {"a": floats(7)}).read_bytes()
    reads = []
    header = parse(lambda *part: reads.append(part) or data[slice(*part)], len(data), tmp_path)
    assert len(reads) == 3
    assert list(header.metadata["tokens"]) == tokens
    assert header.metadata["epsilon"] == 1e-5
    assert struct.unpack_from("<f", data, header.tensors["a"].offset) == (7,)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "ends within its header"),
        (b"GGML" + bytes(40), "does not start as a GGUF file"),
        (file_of(counts=(2**40, 0)), "claims 1099511627776 tensors"),
        (file_of(counts=(0, 2**63)), "claims .* keys"),
        (file_of([struct.pack("<Q", 2**62)]), "bytes for a string"),
        (file_of([key(b"\xff", UINT32, bytes(4))]), "not UTF-8"),
        (file_of([key(b"k", UINT32, bytes(4))] * 2), "the key 'k' twice"),
        (file_of([key(b"k", 13, b"")]), "value of type 13"),
        (file_of([key(b"k", ARRAY, struct.pack("<IQ", ARRAY, 1))]), "value of type 9"),
        (file_of([key(b"k", ARRAY, struct.pack("<IQ", UINT32, 2**62))]), "items for 'k'"),
        (file_of([key(b"k", ARRAY, struct.pack("<IQ", STRING, 2**26))]), "ends within"),
        (file_of([key(b"k", ARRAY, struct.pack("<IQQ", STRING, 2, 2**64 - 1))]), "ends within"),
        (file_of([alignment(0)]), "power of two"),
        (file_of([alignment(48)]), "power of two"),
        (file_of([], [tensor(shape=())]), "0 dimensions"),
        (file_of([], [tensor(shape=(1,) * 5)]), "5 dimensions"),
        (file_of([], [tensor(shape=(8, 0))]), r"shape \[0, 8\]"),
        (file_of([], [tensor(shape=(33, 1), kind=Q4_0)]), "which Q4_0 cannot have"),
        (file_of([], [tensor(shape=(2**62, 4))]), "but a ends at"),  # Its size wraps in 64 bits.
        (file_of([], [tensor()], data=31), "but a ends at"),
        (file_of([], [tensor(offset=4)]), "multiple of 32"),
        (file_of([], [tensor(), tensor(offset=32)]), "the tensor a twice"),
        (file_of([], [tensor(shape=(9,)), tensor(b"b", offset=32)]), "b overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(data, problem):
    with pytest.raises(DamagedError, match=problem):
        parsed(data)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (file_of(version=b"\0\0\0\3"), "big-endian"),
        (file_of(version=b"\1\0\0\0"), "version 1"),
        (file_of(version=b"\4\0\0\0"), "version 4"),
        (file_of([], [tensor(kind=42)]), "Tensor a in model.gguf has the type Q2_0"),
        (file_of([], [tensor(kind=137)]), "the type number 137"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named(data, problem):
    with pytest.raises(UserError, match=problem):
        parsed(data)


SOUND = file_of(
    [
        alignment(32),
        key(b"name", STRING, text(b"tiny")),
        key(b"tokens", ARRAY, struct.pack("<IQ", STRING, 2) + text(b"a") + text(b"bc")),
        key(b"types", ARRAY, struct.pack("<IQII", UINT32, 2, 1, 3)),
    ],
    [tensor(), tensor(b"b", (32, 2), Q4_0, 32), tensor(b"c", (2, 2, 2), offset=96)],
    data=128,
)
NUMBERS = st.sampled_from([0, 1, 8, 9, 32, 2**31, 2**63, 2**64 - 1]).map(struct.Struct("<Q").pack)
EDITS = st.tuples(st.integers(0, len(SOUND) - 128), st.binary(max_size=3) | NUMBERS, st.booleans())


@settings(max_examples=1500, deadline=None, derandomize=True, database=None)
@given(st.lists(EDITS, min_size=1, max_size=3), st.none() | st.integers(0, len(SOUND)))
def test_any_edit_gives_a_clear_error_or_tensors_within_the_file(edits, length):
    data = bytearray(SOUND)
    for start, new, is_inserted in edits:
        data[start : start if is_inserted else start + len(new)] = new
    data = bytes(data[:length])
    try:
        header = parsed(data)
        for value in header.metadata.values():
            assert isinstance(value, int | float | str) or len(list(value)) == len(value)
    except (DamagedError, UserError):
        return
    end = 0
    for info in header.tensors.values():
        assert end <= info.offset < info.offset + info.nbytes <= len(data)
        end = info.offset + info.nbytes
