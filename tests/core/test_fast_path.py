"""Each faster way of computing, against the plain one."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pfm_core.models import kernels
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.head import Head
from pfm_core.models.norm import RMSNorm
from pfm_core.models.settings import Shape
from pfm_core.objectives.prediction import Prediction
from pfm_core.shards.packing import Reading, pack
from pfm_core.training.acceleration import use_fp8


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.fixture
def model(tokenizer):
    torch.manual_seed(0)
    architecture = Shape(layers=2, width=64, heads=4, kv_heads=2, context=608).architecture("1m", 400)
    model = Blueprint.new(architecture, tokenizer, 0).build()
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def loss_and_gradient(model):
    generator = torch.Generator().manual_seed(1)
    documents = [torch.randint(400, (length,), generator=generator).tolist() for length in (609, 300, 2, 280, 77)]
    model.zero_grad()
    loss = Prediction.forward(SimpleNamespace(model=model), pack([Reading(ids[:-1], ids[1:]) for ids in documents]))
    loss["cross_entropy"].backward()
    return loss["cross_entropy"].item(), torch.cat([each.grad.flatten().float() for each in model.parameters()])


def assert_near(found, expected, tolerance):
    assert found[0] == pytest.approx(expected[0], rel=tolerance / 10)
    assert (found[1] - expected[1]).norm() < tolerance * expected[1].norm()


@pytest.mark.parametrize("rows", [0, 1, 2000])
@pytest.mark.parametrize("bias", [False, True])
def test_the_loss_equals_cross_entropy_and_never_holds_all_the_logits(rows, bias):
    torch.manual_seed(0)
    head, states, targets = (
        Head(16, 8192, bias),
        torch.randn(rows, 16, requires_grad=True),
        torch.randint(8192, (rows,)),
    )
    expected = F.cross_entropy(head(states), targets, reduction="sum")
    with Largest() as largest:
        loss = head(states, targets)
        gradients = torch.autograd.grad(0.3 * loss, (states, *head.parameters()))
    assert largest.elements <= 512 * 8192
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(0.3 * expected, (states, *head.parameters())))


def test_attention_in_blocks_of_queries_equals_attention_at_once(model, monkeypatch):
    in_blocks = loss_and_gradient(model)
    monkeypatch.setattr(kernels, "_CPU_QUERIES", 10_000)
    assert_near(in_blocks, loss_and_gradient(model), 1e-5)


def test_bf16_attention_follows_fp32(model):
    expected = loss_and_gradient(model)
    assert_near(loss_and_gradient(model.bfloat16()), expected, 0.03)


@pytest.mark.parametrize("reach", [{}, {"window": 9}, {"causal": False}, {"causal": False, "window": 9}])
def test_varlen_attention_is_given_each_document_alone(model, monkeypatch, reach):
    """The kernel needs a GPU, so here its documented behaviour stands in for it."""

    def within(length, back, ahead):
        distance = torch.arange(length)[:, None] - torch.arange(length)
        return ((distance <= back) | (back < 0)) & ((-distance <= ahead) | (ahead < 0))

    def each_alone(query, key, value, bounds, key_bounds, longest, longest_key, *, window_size):
        assert (bounds.dtype, bounds[-1]) == (torch.int32, len(query))
        assert bounds.diff().max() <= longest
        spans = itertools.starmap(slice, itertools.pairwise(bounds.tolist()))
        by_head = ([each[span].transpose(0, 1) for each in (query, key, value)] for span in spans)
        mixed = (F.scaled_dot_product_attention(*each, within(each[0].shape[1], *window_size)) for each in by_head)
        return torch.cat([each.transpose(0, 1) for each in mixed])

    model.architecture = replace(model.architecture, **reach)
    expected = loss_and_gradient(model)
    monkeypatch.setattr(kernels.Varlen, "suits", lambda x, head_width: True)
    monkeypatch.setattr(kernels.varlen, "varlen_attn", each_alone)
    assert_near(loss_and_gradient(model), expected, 1e-5)


def test_torch_accepts_our_call_of_varlen_attention():
    with torch._subclasses.FakeTensorMode():
        query, key = (torch.empty(2, 32, heads, 16, dtype=torch.bfloat16, requires_grad=True) for heads in (4, 2))
        mixed = kernels.Varlen(*torch.empty(2, 5, dtype=torch.int32), None, 32, (-1, 0))(query, key, key)
        mixed.sum().backward()
    assert (mixed.shape, key.grad.shape) == (query.shape, key.shape)


def test_emulated_fp8_follows_fp32_and_keeps_the_parameters(model):
    expected, parameters = loss_and_gradient(model), dict(model.named_parameters())
    use_fp8(model, emulate=True)
    assert all(each is parameters[name] for name, each in model.named_parameters())
    found = loss_and_gradient(model)
    assert found[0] != expected[0]
    assert_near(found, expected, 0.2)


def test_a_new_model_starts_as_the_identity_with_a_padded_vocabulary(tokenizer):
    model = Blueprint.new(Shape(layers=2, width=32).architecture("1m", tokenizer.vocab_size), tokenizer, 0).build()
    ids = torch.arange(20)[None]
    assert torch.equal(model.states(ids, ids), model.norm(model.embedding(ids)))
    assert (tokenizer.vocab_size, model.head.out_features) == (400, 448)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_our_rms_norm_equals_that_of_torch(dtype, tolerance):
    torch.manual_seed(0)
    x, slope = torch.randn(2, 3, 50, 4, 24) + 1
    x[0, 0] = 0
    ours, theirs = RMSNorm(24, 1e-3, dtype=dtype), torch.nn.RMSNorm(24, 1e-3)
    ours.weight.data.copy_(torch.nn.init.normal_(theirs.weight))

    def outputs(norm, x):
        y = norm(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, norm.weight), slope.to(y.dtype))

    for found, expected in zip(outputs(ours, x.to(dtype)), outputs(theirs, x), strict=True):
        assert (found - expected).norm() < tolerance * expected.norm()
