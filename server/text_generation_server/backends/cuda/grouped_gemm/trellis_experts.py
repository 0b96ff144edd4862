"""The grouped GEMM of trellis weights: the plain one's three launches, whatever the routing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from torch import Tensor

from text_generation_server.backends.cuda.gemm import trellis_kernel
from text_generation_server.backends.cuda.gemm.tiles import MAX_REGISTERS, tiling_for
from text_generation_server.backends.cuda.gemm.trellis_stack import (
    Member,
    TrellisStack,
    launch_key,
    stack_trellises,
)
from text_generation_server.backends.cuda.grouped_gemm import trellis_experts_jit
from text_generation_server.backends.cuda.grouped_gemm.base import ExpertMatrix, SortedPairs
from text_generation_server.backends.cuda.kernel import Target
from text_generation_server.weights import TrellisWeight


class TrellisExperts(NamedTuple):
    """It overwrites its columns of the output. Only adapters accumulate, and they are dense."""

    target: Target
    stack: TrellisStack

    @property
    def tiles(self) -> list[trellis_kernel.TokenTile]:
        """Each pair's row has an address of its own, which takes more registers."""
        plain = trellis_kernel.token_tiles(self.target)
        return [tile._replace(max_registers=MAX_REGISTERS) for tile in plain]

    def multiply(
        self,
        x: Tensor,
        pairs: SortedPairs,
        output: Tensor,
        tile: trellis_kernel.TokenTile,
        token_tiles: int,
    ) -> None:
        """`token_tiles` is the most that any routing needs."""
        (target, stack), expert_ids = self, pairs.expert_ids
        dtype = tiling_for(target).operand_dtype
        operand = trellis_kernel.transformed_inputs(stack, x, dtype, expert_ids)
        sums = trellis_kernel.empty_sums(target, stack, len(output), token_tiles)
        grid = (token_tiles, stack.widest_part, stack.parts * len(sums))
        trellis_experts_jit.grouped_gemm_trellis[grid](
            *trellis_kernel.product_arguments(stack, operand, sums),
            *(pairs.order, pairs.starts, pairs.num_experts),
            **stack.constants,
            **tile.launch_options(),
        )
        trellis_kernel.write_outputs(target, stack, sums, operand.scales, output, None, expert_ids)


def stack_trellis_experts(
    owned: Sequence[tuple[int, ExpertMatrix]], num_experts: int, target: Target
) -> list[TrellisExperts]:
    """One stack for each rate and codebook. A layer's experts usually have the same."""
    alike: defaultdict[Hashable, list[Member]] = defaultdict(list)
    for expert, matrix in owned:
        weight = cast(TrellisWeight, matrix.weight)
        alike[launch_key(weight)].append(Member(weight, matrix.first_column, expert))
    stacks = (stack_trellises(members, num_experts, target.device) for members in alike.values())
    return [TrellisExperts(target, stack) for stack in stacks]
