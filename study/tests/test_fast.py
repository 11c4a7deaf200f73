"""The fast CPU layers against the stock ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import silentread
from silentread import Config, Decoder
from study.decoders import fast
from test_silentread import TINY, planted


def stock_and_fast(config):
    torch.manual_seed(0)
    stock = Decoder(config, 12)
    for p in stock.parameters():
        p.data += 0.1 * torch.randn_like(p)
    quicker = Decoder(config, 12)
    quicker.load_state_dict(stock.state_dict())
    fast.attach(quicker)
    return stock, quicker


def batch(config):
    runs = planted(1, 150, excluded=lambda r: np.arange(150) % 7 == 0) + planted(1, 40)
    x = torch.cat([silentread.windows(run, config) for run in runs])
    return x, silentread.included_trials(runs)


@pytest.mark.parametrize("training", [True, False])
def test_the_fast_layers_equal_the_stock_ones_in_outputs_gradients_and_statistics(training):
    """In float64, with a dropout so small that it drops nothing but every fast piece runs."""
    config = replace(TINY, transformer=True, dropout=1e-15, transformer_dropout=1e-15)
    x, included = batch(config)
    weights = torch.randn(len(x), config.dim, dtype=torch.float64)
    found = []
    for model in stock_and_fast(config):
        model.double().train(training)
        sequence = model.mask_token.repeat(*included.shape, 1)
        sequence[included] = model.encoder(x.double())
        future = nn.Transformer.generate_square_subsequent_mask(150, dtype=torch.float64)
        for layer in model.layers:
            sequence = layer(sequence, src_mask=future, is_causal=True)
        (sequence[included] * weights).sum().backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        found.append([sequence, *gradients, *model.buffers()])
    torch.testing.assert_close(*found, atol=1e-9, rtol=1e-9)


def test_the_fast_layers_give_the_stock_probes():
    config = replace(TINY, transformer=True)
    runs = planted(2, excluded=lambda r: np.arange(60) % 9 == r)
    stock, quicker = (silentread.Evaluation(m, runs, config) for m in stock_and_fast(config))
    torch.testing.assert_close(quicker.pred, stock.pred)
    torch.testing.assert_close(quicker.leave_one_out(), stock.leave_one_out())


def test_the_fast_layers_stay_close_to_float32_in_bfloat16():
    config = replace(TINY, transformer=True, dropout=0, transformer_dropout=0)
    stock, quicker = stock_and_fast(config)
    exact = silentread.batch_loss(
        stock, silentread.cut_batch(planted(2), config), config, torch.float32
    )
    rounded = silentread.batch_loss(
        quicker, silentread.cut_batch(planted(2), config), config, torch.bfloat16
    )
    rounded.backward()
    assert rounded.item() == pytest.approx(exact.item(), rel=2**-7)


def test_the_papers_model_takes_the_fast_code_everywhere():
    model = Decoder(Config(transformer=True))
    assert all(map(fast.is_stock_block, [*model.encoder.global_path, *model.encoder.local_path]))
    assert all(map(fast.is_stock_layer, model.layers))


class Squared(nn.ELU):
    def forward(self, x):
        return super().forward(x) ** 2


EDITS = {
    "activation": lambda m: m.encoder.local_path[1].__setitem__(2, nn.ReLU()),
    "subclass": lambda m: m.encoder.local_path[1].__setitem__(2, Squared()),
    "alpha": lambda m: setattr(m.encoder.global_path[0][2], "alpha", 3.0),
    "added layer": lambda m: m.encoder.global_path[2].append(nn.Tanh()),
    "padding": lambda m: setattr(m.encoder.global_path[0][0], "padding_mode", "reflect"),
    "frozen norm": lambda m: m.encoder.global_path[0][1].eval(),
    "hook": lambda m: m.encoder.local_path[0][2].register_forward_hook(lambda _, x, y: -y),
    "post-norm": lambda m: setattr(m.layers[0], "norm_first", False),
    "feed-forward activation": lambda m: setattr(m.layers[0], "activation", torch.tanh),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_takes_effect_with_the_fast_layers_as_without(name):
    config = replace(TINY, transformer=True, dropout=0, transformer_dropout=0)
    stock, quicker = stock_and_fast(config)

    def loss(model):
        return silentread.batch_loss(
            model, silentread.cut_batch(planted(2), config), config, torch.float32
        ).item()

    before = loss(quicker)
    assert before == pytest.approx(loss(stock), abs=1e-5)
    EDITS[name](stock)
    EDITS[name](quicker)
    assert loss(quicker) != pytest.approx(before, abs=1e-4)
    assert loss(quicker) == pytest.approx(loss(stock), abs=1e-5)


def test_fast_dropout_has_the_right_rate_scale_and_gradient():
    torch.manual_seed(0)
    block = silentread.Block(3, 8, 5, 1, 0.2)
    x = torch.randn(500, 3, 100, requires_grad=True)
    y = fast.block_forward(block, x)
    assert (y == 0).float().mean() == pytest.approx(0.2, abs=0.003)
    assert not torch.equal(y, fast.block_forward(block, x))
    expected = F.elu(block[1](block[0](x))) * (y != 0) / 0.8
    torch.testing.assert_close(y, expected)
    weights = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, weights)[0] for out in (y, expected)))


def test_attention_dropout_has_the_right_rate_and_never_sees_the_future():
    torch.manual_seed(0)
    q, v = torch.zeros(4, 8, 200, 200), torch.eye(200).expand(4, 8, -1, -1)
    attention = fast.causal_attention_with_dropout(q, q, v, 0.4) * torch.arange(1, 201)[:, None]
    past = attention[..., torch.ones(200, 200).tril().bool()]
    assert not attention.triu(1).any()
    assert past.max() == pytest.approx(1 / 0.6)
    assert (past == 0).float().mean() == pytest.approx(0.4, abs=0.003)
