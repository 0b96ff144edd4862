"""Each method alone, on matrices small enough for the textbook computation."""

from itertools import product
from types import SimpleNamespace

import pytest
import torch
from loguru import logger

from text_generation_server.checkpoint.formats.schemes import Grouping
from text_generation_server.layers import Mlp
from text_generation_server.quantize import awq, fisher, gemm, hessian, token_weights
from text_generation_server.quantize.backward import logit_gradients
from text_generation_server.quantize.chains import Role
from text_generation_server.quantize.fisher import ColumnFactor, Fisher
from text_generation_server.quantize.formats.exl2_measurement import allocate_measured, pooled
from text_generation_server.quantize.gptq import round_gptq
from text_generation_server.quantize.grid_types import Affine, Coded, Symmetric
from text_generation_server.quantize.hessian import Factor, Moments, held_out_costs
from text_generation_server.quantize.rounding import round_to_nearest
from text_generation_server.quantize.source import Projection
from text_generation_server.quantize.sublayers import FloatLinear, Sublayer
from text_generation_server.utils.errors import UserError
from text_generation_server.weights import WIDTHS, Group


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def no_shrinkage(monkeypatch):
    for module in (fisher, hessian):
        monkeypatch.setattr(module, "_SHRINKAGE", 0)
    monkeypatch.setattr(fisher, "_DAMPING", 0)


def gram(size, correlation=0.1):
    x = torch.randn(1000, size) @ (torch.eye(size) + correlation * torch.randn(size, size))
    return x.T @ x


def one_sided(weight, inputs, groups, grid_type):
    order = torch.arange(len(weight))
    factor, columns = Factor.of(inputs, order, 0.01, "m"), ColumnFactor.of(weight, None)
    return round_gptq(weight, factor, columns, order, groups, grid_type)


@pytest.mark.usefixtures("no_shrinkage")
@pytest.mark.parametrize("reorders", [True, False])
def test_gptq_rounds_each_row_from_its_least_squares_optimum(reorders):
    """The first group is longer than a batch. Where groups stay in place, it is rounded last."""
    weight, inputs = torch.randn(192, 8), gram(192)
    by_group = torch.cat([160 + torch.randperm(32), torch.randperm(160)])
    order = torch.randperm(192) if reorders else by_group
    stored, groups = order if reorders else torch.arange(192), [Group(160, 4), Group(32, 3)]
    factor, columns = Factor.of(inputs, order, 0.01, "m"), ColumnFactor.of(weight, None)
    rounded = round_gptq(weight, factor, columns, stored, groups, Affine())
    result = rounded.dequantize()[stored.argsort()]

    damped = (inputs + 0.01 * inputs.diag().mean() * torch.eye(192)).double()
    for turn, row in enumerate(order):
        done, free = order[:turn], order[turn:]
        pull = damped[free][:, done] @ (weight - result)[done].double()
        optimum = weight[row] + torch.linalg.solve(damped[free][:, free], pull)[0].float()
        grid = rounded.grids[int(stored.argsort()[row] >= 160)]
        torch.testing.assert_close(result[row], grid.steps(optimum) * grid.scale)


@pytest.mark.usefixtures("no_shrinkage")
def test_two_sided_rounding_is_gptq_on_the_kronecker_product():
    """In blocks this small, each chunk is one column. The two blocks do not interact."""
    weight, inputs, order = torch.randn(64, 8), gram(64), torch.arange(64)
    measured = Fisher.of(torch.stack([gram(4, 0.4), gram(4, 0.4)]))
    columns, groups = ColumnFactor.of(weight, measured), [Group(32, 4), Group(32, 3)]
    rounded = round_gptq(weight, Factor.of(inputs, order, 0, "m"), columns, order, groups, Coded())
    result, turns = rounded.dequantize(), columns.order.flatten()

    roots = measured.diagonal.sqrt()
    outputs = torch.block_diag(*measured.correlations.float()) * roots * roots[:, None]
    whole = torch.kron(inputs, outputs[turns][:, turns]).double()
    propagation = torch.linalg.cholesky(whole.inverse(), upper=True)
    pending = weight[:, turns].flatten().double()
    for index, (row, column) in enumerate(product(range(64), turns)):
        grid = rounded.grids[row // 32]
        assert result[row, column] == (grid.steps(pending[index].float()) * grid.scale)[column]
        error = (pending[index] - result[row, column]) / propagation[index, index]
        pending -= error * propagation[index]


def test_an_output_that_the_text_hardly_excites_is_not_sacrificed_to_the_others():
    weight, order, gradients = torch.randn(64, 8), torch.arange(64), torch.randn(1000, 8)
    gradients[:, 0] = 0.01 * gradients[:, 1]
    columns = ColumnFactor.of(weight, Fisher.of((gradients.T @ gradients)[None]))
    factor = Factor.of(torch.eye(64), order, 0, "m")
    rounded = round_gptq(weight, factor, columns, order, [Group(64, 4)], Affine())
    errors = (rounded.dequantize() - weight).norm(dim=0)
    assert errors[0] < 1.5 * errors[1:].mean()


def test_correlated_outputs_make_up_for_each_other():
    weight, inputs, outputs = torch.randn(64, 128), gram(64), gram(128, 0.3)
    order, groups = torch.arange(64), [Group(64, 4)]

    def loss(measured):
        factor, columns = Factor.of(inputs, order, 0.01, "m"), ColumnFactor.of(weight, measured)
        error = round_gptq(weight, factor, columns, order, groups, Affine()).dequantize() - weight
        return (error.T @ inputs @ error @ outputs).trace()

    assert loss(Fisher.of(outputs[None])) < 0.7 * loss(None)


@pytest.mark.parametrize("grid_type", [Affine(), Symmetric(), Coded()])
def test_each_column_takes_the_grid_that_loses_least_after_compensation(grid_type, no_shrinkage):
    weight, inputs, groups = torch.randn(32, 16), gram(32, 0.2), [Group(32, 4)]
    damped = inputs + 0.01 * inputs.diag().mean() * torch.eye(32)
    grids = grid_type.candidates(weight, 4, weight.abs().max())

    def losses(grid_type):
        error = one_sided(weight, inputs, groups, grid_type).dequantize() - weight
        return (error * (damped @ error)).sum(0)

    def only(index):
        grid = grids._replace(scale=grids.scale[[index]], zero=grids.zero[[index]], codes=None)
        return SimpleNamespace(candidates=lambda *_, **__: grid)

    each = torch.stack([losses(only(index)) for index in range(len(grids.scale))])
    torch.testing.assert_close(losses(grid_type), each.amin(0), rtol=1e-3, atol=0)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_a_large_gemm_its_gradient_and_its_sum_match_torchs(monkeypatch, has_avx512):
    monkeypatch.setattr(gemm, "_HAS_AVX512", has_avx512)
    x, weight = torch.randn(2, 128, 256, requires_grad=True), torch.randn(256, 512)[:, ::2]
    products = gemm.matmul(x, weight), x @ weight
    results = [(y, *torch.autograd.grad(y.sin().sum(), x)) for y in products]
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)

    total, rows = torch.ones(256, 300), x.detach().flatten(0, 1)
    gemm.add_product(total[:, :256], rows.T, weight)
    expected = torch.cat([1 + rows.T @ weight, torch.ones(256, 44)], dim=1)
    torch.testing.assert_close(total, expected, atol=2e-3, rtol=0)


@pytest.mark.usefixtures("no_shrinkage")
def test_a_failed_factorization_is_retried_with_more_damping():
    lines = []
    handler = logger.add(lambda message: lines.append(message.record["message"]))
    indefinite = torch.tensor([[1.0, 1.05], [1.05, 1.0]])
    upper = Factor.of(indefinite, torch.arange(2), 0.01, "m").upper
    logger.remove(handler)
    torch.testing.assert_close(upper.T @ upper, (indefinite + 0.1 * torch.eye(2)).inverse())
    assert lines == ["The Hessian of m did not factorize; damping it by 0.1"]
    with pytest.raises(UserError, match="inputs of m are not finite"):
        Factor.of(indefinite * torch.inf, torch.arange(2), 0.01, "m")


def sampled(size, tokens):
    """The covariance of inputs that share a few strong directions, and two samples' Hessians."""
    mixing = torch.cat([torch.eye(size), 2 * torch.randn(4, size)])
    x = torch.randn(2, tokens, len(mixing)) @ mixing
    return mixing.T @ mixing, x.mT @ x / tokens


def true_costs(factor, covariance):
    propagation = factor.upper / factor.upper.diagonal()[:, None]
    return (propagation @ covariance[factor.order][:, factor.order] @ propagation.T).diagonal()


def test_the_ridge_recovers_most_of_what_few_tokens_lose():
    (covariance, (sample, _)), order = sampled(128, 256), torch.randperm(128)
    plain = Factor.of(sample, order, 0, "m", torch.zeros(128))
    ridged = Factor.of(sample, order, 0, "m", plain.ridge(256))
    best = torch.linalg.cholesky(covariance[order.flip(0)][:, order.flip(0)]).diagonal() ** 2
    excess = [(true_costs(each, covariance) / best.flip(0)).mean() - 1 for each in (ridged, plain)]
    assert 0 < excess[0] < excess[1] / 3


@pytest.mark.parametrize("tokens", [64, 256, 4096])
def test_held_out_costs_are_not_flattered_by_few_tokens(tokens):
    """Without correlations nothing can be compensated, so each cost is the input's variance."""
    variances, order = torch.rand(128) + 0.5, torch.randperm(128)
    x = torch.randn(2, tokens, 128) * variances.sqrt()
    costs = held_out_costs(x.mT @ x / tokens, tokens, order, 0, "m")
    assert float((costs / variances[order]).mean()) == pytest.approx(1, abs=0.05)


def test_held_out_costs_credit_real_correlations():
    (covariance, halves), order = sampled(128, 4096), torch.randperm(128)
    wanted = true_costs(Factor.of(covariance, order, 0, "m"), covariance)
    costs = held_out_costs(halves, 4096, order, 0, "m")
    assert float((costs / wanted).mean()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("grid_type", [Affine(), Symmetric(), Coded()])
def test_an_outlier_is_clipped_only_if_its_input_matters_little(grid_type):
    rows = torch.randn(64, 32).index_fill(0, torch.tensor(0), 6)
    hessians = (torch.tensor([cost] + [1.0] * 63).diag() for cost in (1e-3, 1e3))
    cheap, dear = (one_sided(rows, each, [Group(64, 4)], grid_type).grids[0] for each in hessians)
    assert cheap.scale.mean() < 0.9 * dear.scale.mean()


def test_scaling_lowers_the_error_where_some_inputs_are_large():
    weight, energies = (
        torch.randn(128, 64),
        torch.ones(128).index_fill(0, torch.arange(0, 128, 16), 400),
    )
    linear = FloatLinear("m", weight, None)
    sublayer = Sublayer(Mlp((None, None), "relu", None), None, [linear, linear], None, linear)
    scaling, groups = awq.ScalingOptions(Grouping(64), False, False), [Group(64, 4)] * 2

    def loss(scales):
        rounded = round_to_nearest(weight * scales[:, None], groups, Affine()).dequantize()
        return energies @ (rounded / scales[:, None] - weight).square().sum(1)

    # The candidates of AWQ's own search.
    best = min(loss(energies ** (ratio / 40)) for ratio in range(20))
    found = loss(awq.search_output(sublayer, energies, 0.0, scaling).scales)
    assert found < 1.1 * best < 0.7 * loss(torch.ones(128))


@pytest.mark.usefixtures("no_shrinkage")
def test_the_correction_learns_a_real_drift_and_not_noise():
    x, weight, drift = torch.randn(8, 256, 32), torch.randn(32, 256), torch.randn(32, 256)

    def correction(targets):
        moments = Moments(zip(x, targets, strict=True))
        factor = Factor.of(moments.hessian, torch.randperm(32), 1e-4, "m")
        return moments.toward_outputs(weight, factor) - weight

    assert (correction(x @ (weight + drift)) - drift).norm() < 0.05 * drift.norm()
    noise = torch.randn(8, 256, 256)
    fitted = torch.linalg.lstsq(x.flatten(0, 1), noise.flatten(0, 1)).solution
    assert correction(x @ weight + noise).norm() < 0.15 * fitted.norm()


def test_the_logits_gradients_have_the_hessian_of_the_divergence_as_their_covariance():
    logits, signs = torch.randn(5), torch.tensor(list(product((-1.0, 1.0), repeat=5)))
    gradients = logit_gradients(logits.expand_as(signs), signs)
    expected = torch.autograd.functional.hessian(
        lambda moved: -(logits.softmax(0) * moved.log_softmax(0)).sum(), logits
    )
    torch.testing.assert_close(gradients.T @ gradients / len(signs), expected)


def test_tokens_weigh_by_their_gradients_and_a_huge_one_is_capped():
    x, energies = torch.ones(512, 64), torch.ones(512)
    x[0, 3], energies[1] = 30_000, 16
    traces = token_weights.from_gradients(x, energies) * x.square().sum(1)
    assert (traces[:3] / 64).tolist() == pytest.approx([1000, 4, 1])


def test_only_the_leading_positions_keep_weights_of_their_own():
    weights = torch.arange(10.0) + torch.tensor([[-1], [1]])
    assert token_weights.by_position(weights).tolist() == [*range(8), 8.5, 8.5]
    assert token_weights.by_position(weights[:, :2]).tolist() == [0, 1]


def test_bits_go_where_they_save_most():
    """Against water-filling: four times the loss is worth one more bit."""
    projections = [Projection(f"m{n}", Role.UP, n, 256, 1024, "") for n in range(3)]
    losses = {
        each.module: {
            size: [[size * 4.0 ** (each.layer - bits) for bits in WIDTHS]] * (256 // size)
            for size in (32, 64, 128)
        }
        for each in projections
    }
    groups, bits = allocate_measured(projections, losses, 4.063)
    assert bits == pytest.approx(4.063, abs=0.001)
    for each, index in product(projections, range(2)):
        assert groups[each][index] == Group(128, 3 + each.layer)


def test_a_layers_routed_experts_share_their_groups_and_pool_their_losses():
    """The first layer's experts lose 1 and 31, and so on average four times what the other's do."""
    factors = {(0, 0): 1, (0, 1): 31, (1, 0): 4, (1, 1): 4}
    experts = [
        Projection(str(key), Role.UP, key[0], 256, 1024, "", is_routed=True) for key in factors
    ]
    losses = {
        str(key): {
            size: [[size * factor * 4.0**-bits for bits in WIDTHS]] * (256 // size)
            for size in (32, 64, 128)
        }
        for key, factor in factors.items()
    }
    groups, _ = allocate_measured(experts, pooled(experts, losses), 4.563)
    assert [groups[each] for each in experts] == [(Group(128, bits),) * 2 for bits in (5, 5, 4, 4)]
