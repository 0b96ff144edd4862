//! The inner loop of prefill on AVX2: two vectors of unpacked weights times many tokens.
//!
//! It is written in assembly because it is software-pipelined, and needs every register.
//! LLVM spills and reorders the same loop in intrinsics, which is then about 5% slower.
//!
//! Each iteration takes four tokens through the eight steps of a block:
//!
//! - Products are added to their sums only after the next token's have been started.
//! - A token's dot products are scaled and accumulated only in the next iteration, when another
//!   token needs their registers.
//!
//! | Registers | Hold |
//! |---|---|
//! | `ymm0` to `ymm7` | Each token's two vectors of sums, first in 16 bits and then in 32 |
//! | `ymm8`, `ymm9` | The step's weights |
//! | `ymm10` to `ymm13` | The products of an even token, and of an odd one |
//! | `ymm14`, `ymm15` | The dot products that are being accumulated |

use std::arch::asm;
use std::mem::offset_of;

use super::sweep::{Operands, SWEEP_TOKENS};
use crate::matrix::Sums;
use crate::matrix::q8::Q8Block;
use crate::simd::avx2::Avx2;

/// Expands `$macro` for a token: its number, and the registers of its sums and of its products.
macro_rules! token {
    (0, $macro:ident $(, $rest:tt)?) => { $macro!(0, "ymm0", "ymm1", "ymm10", "ymm11" $(, $rest)?) };
    (1, $macro:ident $(, $rest:tt)?) => { $macro!(1, "ymm2", "ymm3", "ymm12", "ymm13" $(, $rest)?) };
    (2, $macro:ident $(, $rest:tt)?) => { $macro!(2, "ymm4", "ymm5", "ymm10", "ymm11" $(, $rest)?) };
    (3, $macro:ident $(, $rest:tt)?) => { $macro!(3, "ymm6", "ymm7", "ymm12", "ymm13" $(, $rest)?) };
}

/// Joins the pieces of each bracket into a line of assembly.
macro_rules! lines {
    ($([$($piece:expr),*])*) => { concat!($($($piece,)* "\n",)*) };
}

macro_rules! multiply {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt, $step:tt) => { lines!(
        ["vpbroadcastd ", $q, ", [{tokens} + {TOKEN} * ", $token, " + 4 * ", $step, "]"]
        ["vpmaddubsw ", $p, ", ymm8, ", $q]
        ["vpmaddubsw ", $q, ", ymm9, ", $q]
    ) };
}

macro_rules! add {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt) => { lines!(
        ["vpaddw ", $a, ", ", $p, ", ", $a]
        ["vpaddw ", $b, ", ", $q, ", ", $b]
    ) };
}

/// The first addition, which starts from the zero point's correction, if there is one.
macro_rules! start {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt) => { lines!(
        [".if {HAS_OFFSETS}"]
        ["vmovdqa ", $a, ", ", $p]
        ["vmovdqa ", $b, ", ", $q]
        [".else"]
        ["vpbroadcastd ", $b, ", [{tokens} + {TOKEN} * ", $token, " + {CORRECTION}]"]
        ["vpaddw ", $a, ", ", $p, ", ", $b]
        ["vpaddw ", $b, ", ", $q, ", ", $b]
        [".endif"]
    ) };
}

/// The last addition, after which the sums are widened to 32 bits.
macro_rules! add_and_widen {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt) => { lines!(
        [add!($token, $a, $b, $p, $q)]
        ["vpmaddwd ", $a, ", ", $a, ", [{operands} + {MULTIPLIERS}]"]
        ["vpmaddwd ", $b, ", ", $b, ", [{operands} + {MULTIPLIERS} + 32]"]
    ) };
}

/// Takes the previous iteration's dot products out of the token's registers, as floats.
macro_rules! convert {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt) => { lines!(
        ["vcvtdq2ps ymm14, ", $a]
        ["vcvtdq2ps ymm15, ", $b]
    ) };
}

/// Scales those floats and adds them to their token's sums, rounding as the other kernels do. The
/// token's products must have been added, since `$p` is overwritten.
macro_rules! accumulate {
    ($token:tt, $a:tt, $b:tt, $p:tt, $q:tt) => { lines!(
        [".if {HAS_OFFSETS}"]
        ["vmulps ymm14, ymm14, [{operands} + {SCALES}]"]
        ["vmulps ymm15, ymm15, [{operands} + {SCALES} + 32]"]
        ["vbroadcastss ", $p, ", [{tokens} + {TOKEN} * (", $token, " - 4) + {MINUS_SUM}]"]
        ["vfnmadd231ps ymm14, ", $p, ", [{operands} + {OFFSETS}]"]
        ["vfnmadd231ps ymm15, ", $p, ", [{operands} + {OFFSETS} + 32]"]
        [".endif"]
        ["vbroadcastss ", $p, ", [{tokens} + {TOKEN} * (", $token, " - 4) + {SCALE}]"]
        ["vfmadd213ps ymm14, ", $p, ", [{sums} + {SUMS} * (", $token, " - 4)]"]
        ["vfmadd213ps ymm15, ", $p, ", [{sums} + {SUMS} * (", $token, " - 4) + 32]"]
        ["vmovups [{sums} + {SUMS} * (", $token, " - 4)], ymm14"]
        ["vmovups [{sums} + {SUMS} * (", $token, " - 4) + 32], ymm15"]
    ) };
}

macro_rules! start_and_accumulate {
    ($($token:tt),*) => { concat!(start!($($token),*), accumulate!($($token),*)) };
}

macro_rules! nothing {
    ($($token:tt),*) => {
        ""
    };
}

/// One step. `$add` takes the products of the first three tokens. The last token's wait for the
/// next step, so `$add_earlier` takes those that it has from the step before. `$then` follows.
macro_rules! step {
    ($step:tt, $add_earlier:ident, $add:ident, $then:ident) => { lines!(
        ["vmovdqa ymm8, [{operands} + {WEIGHTS} + 32 * ", $step, "]"]
        ["vmovdqa ymm9, [{operands} + {WEIGHTS} + 32 * (8 + ", $step, ")]"]
        [token!(0, multiply, $step), token!(3, $add_earlier), token!(0, $then)]
        [token!(1, multiply, $step), token!(0, $add), token!(1, $then)]
        [token!(2, multiply, $step), token!(1, $add), token!(2, $then)]
        [token!(3, multiply, $step), token!(2, $add), token!(3, $then)]
    ) };
}

/// Adds the products with `tokens` to their `sums`, in the two vectors from `first` on.
#[inline(always)]
pub(super) fn sweep<const ZERO: i32, const HAS_OFFSETS: bool>(
    _: Avx2,
    operands: &Operands,
    first: usize,
    tokens: &[[Q8Block; SWEEP_TOKENS]],
    sums: &mut [[Sums; SWEEP_TOKENS]],
) {
    assert!(!tokens.is_empty() && sums.len() == tokens.len() && first <= 2);
    let tokens = tokens.as_ptr_range();
    // SAFETY: `Avx2` proves that the processor has these instructions. They read the aligned
    // `operands` and `tokens`, and update two of the four vectors in each of `sums`.
    unsafe {
        asm!(
            // The first iteration has nothing to accumulate.
            step!(0, nothing, start, nothing),
            step!(1, start, add, nothing),
            "jmp 3f",
            ".p2align 5",
            "2:",
            step!(0, nothing, start_and_accumulate, convert),
            step!(1, start_and_accumulate, add, nothing),
            "3:",
            step!(2, add, add, nothing),
            step!(3, add, add, nothing),
            step!(4, add, add, nothing),
            step!(5, add, add, nothing),
            step!(6, add, add, nothing),
            step!(7, add, add_and_widen, nothing),
            token!(3, add_and_widen),
            "add {tokens}, 4 * {TOKEN}",
            "add {sums}, 4 * {SUMS}",
            "cmp {tokens}, {end}",
            "jb 2b",
            token!(0, convert), token!(0, accumulate),
            token!(1, convert), token!(1, accumulate),
            token!(2, convert), token!(2, accumulate),
            token!(3, convert), token!(3, accumulate),
            operands = in(reg) operands,
            tokens = inout(reg) tokens.start => _,
            end = in(reg) tokens.end,
            sums = inout(reg) sums.as_mut_ptr().byte_add(32 * first) => _,
            HAS_OFFSETS = const HAS_OFFSETS as u8,
            WEIGHTS = const offset_of!(Operands, weights),
            MULTIPLIERS = const offset_of!(Operands, multipliers),
            SCALES = const offset_of!(Operands, scales),
            OFFSETS = const offset_of!(Operands, offsets),
            TOKEN = const size_of::<Q8Block>(),
            SCALE = const offset_of!(Q8Block, scale),
            MINUS_SUM = const offset_of!(Q8Block, minus_sum),
            CORRECTION = const Q8Block::short_correction_offset(ZERO),
            SUMS = const size_of::<Sums>(),
            out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _, out("ymm4") _,
            out("ymm5") _, out("ymm6") _, out("ymm7") _, out("ymm8") _, out("ymm9") _,
            out("ymm10") _, out("ymm11") _, out("ymm12") _, out("ymm13") _, out("ymm14") _,
            out("ymm15") _,
            options(nostack),
        );
    }
}
