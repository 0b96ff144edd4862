"""Native operations called directly, without the backend."""

import numpy as np
import pytest
import torch

from text_generation_server._kernels import Buffer, Engine, KvCache, Matrix, Op, Program

ENGINE = Engine("portable", 2)


def embedding_table(rows):
    return Matrix.dense(rows.view(np.uint8), "float32")


def test_learned_positions_are_looked_up_by_position_and_end_with_the_table():
    rows, output = np.arange(20, dtype=np.float32).reshape(5, 4), Buffer(3, 4, False)
    program = Program([Op.embed_positions(embedding_table(rows), output)])
    ENGINE.run(program, [90, 91, 92], [(3, 5, [0], 0), (0, 1, [1], 0)], [])
    assert output.array().tolist() == rows[[3, 4, 0]].tolist()
    with pytest.raises(ValueError, match="position is outside the table"):
        ENGINE.run(program, [0], [(5, 6, [0], 0)], [])


def test_attention_without_rope_is_plain_causal_attention():
    tokens, size = 37, 8
    rows = torch.randn(tokens, 3 * size, generator=torch.Generator().manual_seed(0))
    qkv, queries, output = (Buffer(tokens, width, False) for width in (3 * size, size, size))
    cache = KvCache((1, 1, size), "float32", 2)
    ops = [
        Op.embed(embedding_table(rows.numpy()), 1.0, qkv),
        Op.rotate_and_cache(cache, qkv, None, queries),
        Op.attend(cache, size**-0.5, None, None, queries, output),
    ]
    ENGINE.run(Program(ops), range(tokens), [(0, tokens, [1, 0], 0)], [])
    attention = torch.nn.functional.scaled_dot_product_attention
    expected = attention(*rows[None].split(size, dim=2), is_causal=True)[0]
    torch.testing.assert_close(torch.from_numpy(output.array()), expected)
