"""The parts that shards take are exactly the whole, and each reads no more than its own."""

import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_files import write_checkpoint
from packed_matrices import fixture_cases, fixture_matrix
from text_generation_server.checkpoint import Checkpoint, Config
from text_generation_server.checkpoint.slicing import WeightSlice
from text_generation_server.checkpoint.tensors import TensorFiles
from text_generation_server.distributed.partition import (
    partition_features,
    partition_heads,
)
from text_generation_server.layers.shard_counts import ShardCounts
from text_generation_server.models import describe
from text_generation_server.utils.errors import UserError
from text_generation_server.weights.bits import pack, pack_columns

CASES = fixture_cases("exl2", "gptq", "awq")


def assert_reassembles(checkpoint, dense, count, columns):
    """Every shard's rows, and every shard's run of `columns`, against `dense` [inputs, outputs]."""
    order = checkpoint.input_order("layer", len(dense))
    order = torch.arange(len(dense)) if order is None else order

    def read(region):
        return checkpoint.matrix("layer", *dense.shape, region).dequantize()

    total = torch.zeros_like(dense)
    for rows in partition_features(len(order), min(count, len(order) // 32)):
        total.index_add_(0, order[rows.start : rows.stop], read(WeightSlice(rows)))
    assert torch.equal(total, dense)
    parts = [slice(part.start, part.stop) for part in partition_features(dense.shape[1], count)]
    assert torch.equal(torch.cat([read(WeightSlice(None, part)) for part in parts], dim=1), dense)
    for part in parts:
        assert torch.equal(read(WeightSlice(None, columns[part])), dense[:, columns[part]])


@pytest.mark.parametrize("name", CASES)
def test_the_slices_of_what_each_format_s_tools_wrote_reassemble(name, tmp_path):
    whole, _, _ = fixture_matrix(CASES[name], tmp_path)  # `test_formats` vouches for it.
    columns = torch.randperm(whole.out_features)
    assert_reassembles(Checkpoint.open(str(tmp_path)), whole.dequantize(), 3, columns)


def exl2_layer(draw, outputs):
    group = st.tuples(st.sampled_from([32, 64, 96, 128]), st.sampled_from([2, 3, 4, 5, 6, 8]))
    groups = draw(st.lists(group, min_size=1, max_size=5))
    padded = outputs + -outputs % 32
    values = [torch.randint(2**bits, (rows, padded)) for rows, bits in groups]
    words = [pack(part, bits) for part, (_, bits) in zip(values, groups, strict=True)]
    codes = torch.randint(16, (len(groups), padded))
    table, stored = [], []
    for index, (_, bits) in enumerate(groups):
        table += [bits, sum(map(len, words[:index]))]
        stored.append((values[index] - 2 ** (bits - 1)) * (codes[index] + 1) ** 2 * 2.0**-index)
    stored = torch.cat(stored)
    invperm = torch.randperm(len(stored)) if draw(st.booleans()) else torch.arange(len(stored))
    tensors = {
        "q_weight": torch.cat(words),
        "q_groups": torch.tensor(table).short(),
        "q_scale": pack_columns(codes, 4),
        "q_scale_max": (256 * 2.0 ** -torch.arange(len(groups))).half(),
        "q_invperm": invperm.int(),
    }
    return tensors, {"quant_method": "exl2"}, stored[invperm, :outputs]


def gptq_layer(draw, outputs):
    bits, size = draw(st.sampled_from([2, 3, 4, 8])), draw(st.sampled_from([16, 32, 48, 128]))
    inputs = draw(st.integers(4, 40)) * 8
    g_idx = torch.randperm(inputs) if draw(st.booleans()) else torch.arange(inputs)
    g_idx //= size
    values = torch.randint(2**bits, (inputs, outputs))
    zeros = torch.randint(2**bits, (int(g_idx.max()) + 1, outputs))
    scales = torch.rand(zeros.shape).half()
    tensors = {
        "qweight": pack(values, bits),
        "qzeros": pack_columns(zeros, bits),
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "format": "gptq_v2"}
    return tensors, config, (values - zeros[g_idx]) * scales[g_idx].float()


@settings(deadline=None, max_examples=60)
@given(st.sampled_from([exl2_layer, gptq_layer]), st.integers(8, 200), st.integers(1, 8), st.data())
def test_the_slices_of_any_packed_matrix_reassemble(layer, outputs, count, data):
    torch.manual_seed(data.draw(st.integers(0, 2**32)))
    tensors, config, dense = layer(data.draw, outputs)
    with tempfile.TemporaryDirectory() as directory:
        named = {f"layer.{part}": tensor for part, tensor in tensors.items()}
        path = write_checkpoint(Path(directory), named, quantization_config=config)
        assert_reassembles(Checkpoint.open(path), dense, count, torch.randperm(outputs))


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's I/O counters")
def test_a_part_of_a_tensor_is_not_read_by_reading_all_of_it(tmp_path):
    weight = torch.randn(1024, 1024)
    write_checkpoint(tmp_path, {"weight": weight})
    files = TensorFiles([tmp_path / "model.safetensors"])

    def bytes_read(part):
        before = int(Path("/proc/self/io").read_text().split()[1])
        assert torch.equal(files.read("weight", weight.shape, ["F32"], [part]), weight[part])
        return int(Path("/proc/self/io").read_text().split()[1]) - before

    assert bytes_read(slice(None)) >= weight.nbytes
    assert bytes_read(slice(256)) < weight.nbytes / 2


@given(st.integers(1, 12), st.integers(1, 9), st.data())
def test_each_query_head_goes_to_one_shard_with_its_kv_head(kv_heads, ratio, data):
    shares = partition_heads(
        kv_heads * ratio, kv_heads, data.draw(st.integers(1, kv_heads * ratio))
    )
    assert [head for share in shares for head in share.query] == list(range(kv_heads * ratio))
    for query, kv in shares:
        assert query
        local_ratio, remainder = divmod(len(query), len(kv))
        assert remainder == 0
        assert [kv[i // local_ratio] for i in range(len(query))] == [h // ratio for h in query]


def test_the_231_groups_of_qwen2_72b_stay_whole():
    assert [len(part) / 128 for part in partition_features(29_568, 2)] == [115, 116]
    assert {len(part) / 128 for part in partition_features(29_568, 8)} == {28, 29}


def test_stored_runs_stay_whole_while_each_shard_can_have_one():
    assert partition_features(320, 2, stored_unit=128) == [range(128), range(128, 320)]
    assert partition_features(320, 4, stored_unit=128) == partition_features(320, 4)


def test_a_count_that_cannot_work_is_refused_with_those_that_can():
    sizes = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 576}
    sizes |= {"model_type": "llama", "intermediate_size": 1536}
    counts = ShardCounts(describe(Config(sizes)), is_quantized=True)
    counts.require(9)
    with pytest.raises(UserError, match=r"10 shards .* 9 attention heads.* 1 to 9 .* 1, 3, 9\)"):
        counts.require(10)
    narrow = describe(Config(sizes | {"intermediate_size": 64}))
    with pytest.raises(UserError, match=r"3 shards .* 2 blocks.* 1 to 2 "):
        ShardCounts(narrow, is_quantized=True).require(3)
