"""Decodes the steps of `trellis_stack.py` in registers, and multiplies a block by a few tokens.

Every tensor of weights is [128 threads, ...], and keeps a thread's data in that thread, so that its
joins, permutations and reshapes cost nothing. `WORDS` is the length of a run: twice the bits.
"""

# ruff: noqa: N803, N806 (Triton writes compile-time values in capitals.)

import triton
import triton.language as tl

from text_generation_server.backends.cuda.gemm import trellis_stack
from text_generation_server.backends.cuda.gemm.decode_jit import INTERPRETED
from text_generation_server.backends.cuda.gemm.tile_jit import load_own_inputs, tensor_core_step
from text_generation_server.weights import hadamard, trellis_codes

BLOCK = tl.constexpr(hadamard.HADAMARD_SIZE)
THREADS = tl.constexpr(trellis_stack.THREADS)
WARPS = tl.constexpr(trellis_stack.THREADS // 32)

_MUL1, _MCG, _3INST = (
    tl.constexpr(trellis_codes.MULTIPLIERS[name]) for name in ("mul1", "mcg", "3inst")
)
_3INST_INCREMENT = tl.constexpr(trellis_codes.INCREMENTS["3inst"])
_HALVES_MASK = tl.constexpr(trellis_codes.HALVES_MASK)
_HALVES_FLIPS = tl.constexpr(trellis_codes.HALVES_FLIPS)
_BYTES_STEP = tl.constexpr(trellis_codes.BYTES_STEP)
# This goes with 1024 more than the sum of the bytes. Both constants are then exact in float16.
_BYTES_OFFSET = tl.constexpr(trellis_codes.BYTES_OFFSET - 1024 * trellis_codes.BYTES_STEP)


@triton.jit
def multiply_block(
    inputs,
    is_token,
    words,
    start,
    stop,
    WORDS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """float32 [tokens, BLOCK]: the sum over steps `start` to `stop` of the block at `words`.

    `inputs` points to each token's row of the operand, or to any row if it is only padding. As in
    `tile_jit.py`, a float16 operand takes the tensor cores, and a float32 one multiply-adds.
    """
    TOKENS: tl.constexpr = inputs.shape[0]
    ON_TENSOR_CORES: tl.constexpr = inputs.dtype.element_ty.is_fp16()
    if ON_TENSOR_CORES:
        total = tl.zeros((WARPS, 32, TOKENS), tl.float32)
    else:
        total = tl.zeros((TOKENS, THREADS, 4), tl.float32)
    for step in tl.range(start, stop, num_stages=STAGES):
        values = decode_step(words + step * (WORDS * 2 * THREADS), WORDS, CODEBOOK)
        if ON_TENSOR_CORES:
            total = tensor_core_step(total, values, inputs + step * BLOCK, is_token)
        else:
            block = load_own_inputs(inputs + step * BLOCK).reshape(TOKENS, THREADS, 1, 32)
            total += tl.sum(values.to(tl.float32)[None] * block, axis=3)
    if ON_TENSOR_CORES:
        by_thread = total.reshape(WARPS, 4, 8, TOKENS).permute(3, 0, 2, 1)
    else:
        by_thread = tl.sum(total.reshape(TOKENS, 32, 4, 4), axis=2)
    # Run r of a tile has its columns 2r and 2r + 1, and the two that lie 8 further on.
    return by_thread.reshape(TOKENS, 8, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(TOKENS, BLOCK)


@triton.jit
def decode_step(words, WORDS: tl.constexpr, CODEBOOK: tl.constexpr):
    """float16 [THREADS, 4 columns, 32 rows]: exactly the codebook's values."""
    states = _states(words, WORDS)
    if CODEBOOK == "mul1":
        values = _sum_of_bytes(states * _MUL1)
    elif CODEBOOK == "mcg":
        values = _sum_of_halves(states * _MCG)
    else:
        values = _sum_of_halves(states * _3INST + _3INST_INCREMENT)
    # The axes are the thread, the tile, and the bits p5 to p0 of a position in the run.
    return values.permute(0, 5, 2, 1, 6, 3, 4, 7).reshape(THREADS, 4, 32)


@triton.jit
def _states(words, WORDS: tl.constexpr):
    """uint32 [THREADS, 2 tiles, 2, 2, 2, 2, 2, 2]: the states of each run's 64 positions."""
    thread, tile = tl.arange(0, THREADS)[:, None], tl.arange(0, 2)[None, :]
    # The first states begin in the last word of the run before, and a tile's runs form a ring.
    before = thread // 16 * 16 + (thread + 12) % 16
    ring = (tl.load(words + ((WORDS - 1) * THREADS + before) * 2 + tile).to(tl.uint32),)
    own = words + thread * 2 + tile
    for i in tl.static_range(WORDS):
        ring = ring + (tl.load(own + i * 2 * THREADS).to(tl.uint32),)  # noqa: RUF005

    states = ()
    for p in tl.static_range(64):
        states = states + (_bits_before(ring, 32 + (p + 1) * WORDS // 2),)  # noqa: RUF005
    for level in tl.static_range(6):
        joined = ()
        for i in tl.static_range(32 >> level):
            joined = joined + (tl.join(states[i], states[i + (32 >> level)]),)  # noqa: RUF005
        states = joined
    return states[0] & 0xFFFF


@triton.jit
def _bits_before(ring, END: tl.constexpr):
    """A word whose low 16 bits are those before bit `END`, counting from the first's highest."""
    WORD: tl.constexpr = (END - 1) // 32
    SHIFT: tl.constexpr = 32 * (WORD + 1) - END
    bits = ring[WORD] >> SHIFT
    if SHIFT > 16:
        bits |= ring[WORD - 1] << (32 - SHIFT)
    return bits


@triton.jit
def _sum_of_bytes(hashes):
    # As float16, 0x6400 + n is 1024 + n.
    if INTERPRETED:
        total = (hashes & 255) + (hashes >> 8 & 255) + (hashes >> 16 & 255) + (hashes >> 24)
        total += 0x6400
    else:
        total = tl.inline_asm_elementwise(
            "dp4a.u32.u32 $0, $1, 0x01010101, 0x6400;", "=r,r", [hashes], tl.int32, True, 1
        )
    return tl.fma(
        _as_float16(total),
        tl.full(total.shape, _BYTES_STEP, tl.float16),
        tl.full(total.shape, _BYTES_OFFSET, tl.float16),
    )


@triton.jit
def _sum_of_halves(hashes):
    if INTERPRETED:
        pairs = hashes & _HALVES_MASK ^ _HALVES_FLIPS
        low, high = _as_float16(pairs), _as_float16(pairs >> 16)
    else:  # The same in one instruction, which the assembler does not find with two constants.
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 pair; lop3.b32 pair, $2, $3, $4, 0x6A; mov.b32 {$0, $1}, pair; }",
            "=h,=h,r,r,r",
            [hashes, tl.full((), _HALVES_MASK, tl.uint32), tl.full((), _HALVES_FLIPS, tl.uint32)],
            (tl.float16, tl.float16),
            True,
            1,
        )
    return low + high


@triton.jit
def _as_float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
