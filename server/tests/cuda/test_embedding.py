"""Quantized embedding tables, in each kernel that looks tokens up in them."""

import pytest
import torch

from cuda_steps import NoWaiting, logged
from cuda_steps import torch_elementwise as torch_elementwise
from moe_and_lora import batch_with
from packed_matrices import ALL_BLOCK_KINDS, block_matrix, random_matrix
from text_generation_server.backends import BackendOptions, create_backend
from text_generation_server.backends.cuda import kernel_set
from text_generation_server.backends.cuda.embedding.kernels import TorchEmbedding, TritonEmbedding
from text_generation_server.backends.cuda.gemm import layout, triton_kernel
from text_generation_server.backends.cuda.gemm.stack import stack
from text_generation_server.backends.cuda.staging import stage
from text_generation_server.backends.specs import LinearWeights
from unknown_encoding import NegatedWeight

pytestmark = pytest.mark.usefixtures("torch_elementwise")
both_kernels = pytest.mark.parametrize("kernel", ["triton", "torch"])
KINDS = ALL_BLOCK_KINDS if torch.cuda.is_available() else ["Q4_K", "Q6_K", "IQ4_XS", "Q8_0"]


def cuda(kernel=None):
    return create_backend(BackendOptions("cuda", "float32", threads=1, matrix_kernel=kernel))


def embed(backend, operation, token_ids):
    batch = batch_with([0], [len(token_ids)])._replace(token_ids=token_ids)
    staged = stage(batch, backend.block_size, backend.device)
    with NoWaiting():
        rows = operation(staged)
    return rows.cpu()


@pytest.mark.parametrize("kernel", [TritonEmbedding, TorchEmbedding], ids=lambda it: it.name)
@pytest.mark.parametrize("kind", KINDS)
def test_a_column_comes_back_as_it_was_stored(make_target, device, kernel, kind):
    table, weights = block_matrix(kind, 288, 140)
    ids = torch.tensor([139, 0, 70, 129], dtype=torch.int32)
    actual = kernel(make_target(torch.bfloat16)).bind(table)(ids.to(device)).cpu()
    # Triton holds a codebook as two float16 terms, which is not exact for these.
    share = 2**-21 if kind in ("NF4", "IQ1_S") else 0
    torch.testing.assert_close(actual, weights.T[ids], rtol=share, atol=0)


@both_kernels
def test_a_shard_scales_its_own_ids_and_gives_zeros_for_others(kernel):
    backend, (table, weights) = cuda(kernel), block_matrix("Q4_1", 64, 10)
    rows = embed(backend, backend.embedding(table, 3.0, first_id=20), [19, 20, 29, 30, 500])
    assert rows[1:3].equal(3 * weights.T[[0, 9]]) and not rows[[0, 3, 4]].any()


@both_kernels
def test_a_tied_head_shares_the_copy_on_the_device(monkeypatch, kernel):
    uploads, repack = [], layout._repack
    monkeypatch.setattr(layout, "_repack", lambda *it: uploads.append(repack(*it)) or uploads[-1])
    monkeypatch.setattr(triton_kernel, "DENSE_BYTES", 1 << 20)
    backend, (table, weights) = cuda(kernel), block_matrix("Q6_K", 64, 10)
    embedding, head = backend.embedding(table, 1.0), backend.linear(LinearWeights([table]))
    logits = head(embed(backend, embedding, [7]).to(backend.target.device))
    torch.testing.assert_close(logits.cpu(), weights.T[7:8] @ weights)
    [words] = uploads
    assert stack([table], [0], backend.target)[0].words.data_ptr() == words.data_ptr()


def test_a_permuted_table_of_several_widths_is_left_to_torch():
    backend, table = cuda(), random_matrix([(32, 6), (64, 3)], 9, scales=32, permuted=True)
    with logged() as lines:
        embedding = backend.embedding(table, 1.0)
    assert lines == [
        "Not using triton for the embedding table: it needs rows of one width, in order"
    ]
    assert embed(backend, embedding, [8, 2]).equal(table.dequantize().T[[8, 2]])


def test_the_self_check_replaces_a_kernel_that_reads_the_wrong_column(monkeypatch):
    class Faulty(TorchEmbedding):
        name = "faulty"

        def bind(self, table):
            look_up = super().bind(table)
            return lambda ids: look_up(ids ^ 1)

    monkeypatch.setattr(kernel_set, "EMBEDDING_KERNELS", (Faulty, TorchEmbedding))
    backend, (table, weights) = cuda(), block_matrix("Q8_0", 32, 4)
    with logged() as lines:
        embedding = backend.embedding(table, 1.0)
    assert "Not using faulty for the embedding table" in lines[0] and "disagrees" in lines[0]
    assert embed(backend, embedding, [2]).equal(weights.T[2:3])


def test_another_encoding_is_dequantized_with_a_warning():
    backend, table = cuda(), NegatedWeight(torch.randn(8, 5))
    with logged() as lines:
        embedding = backend.embedding(table, 1.0)
    assert lines == ["No cuda kernel looks up negated embeddings, so they are dequantized"]
    assert embed(backend, embedding, [4]).equal(-table.negated.T[4:])
