"""Faster CPU code for the stock layers of `silentread.Decoder`.

The formulas are the same, and without dropout so are the numbers, to rounding. Dropout draws other
masks than torch's, so a fit with these layers differs from one without as two seeds do.

`attach` gives the blocks, the pooling and the transformer layers a new `forward`. It runs only
while the layers are exactly the stock ones and have no hook. Otherwise the model's own code runs,
so an edit to the model always takes effect.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn import (
    ELU,
    AdaptiveAvgPool1d,
    BatchNorm1d,
    Conv1d,
    Dropout,
    MultiheadAttention,
    TransformerEncoderLayer,
)

PIECE = 2**16  # elements for each thread
STRIP = 128  # queries that attend together


def attach(model: nn.Module) -> None:
    torch.backends.nnpack.set_flags(False)  # without oneDNN torch would take it, and it is slower
    for module in model.modules():
        if type(module).forward is nn.Sequential.forward:
            module.forward = partial(block_forward, module)  # type: ignore[method-assign]
        elif type(module) is AdaptiveAvgPool1d:
            module.forward = partial(pool_forward, module)  # type: ignore[method-assign]
        elif type(module) is TransformerEncoderLayer:
            module.forward = partial(layer_forward, module)  # type: ignore[method-assign]


def is_stock(layer: Any, kind: type) -> bool:
    """Whether `layer` is a `kind` with nothing added, so that nobody misses a call to it."""
    hooked = (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )
    return type(layer) is kind and not hooked and "forward" not in vars(layer)


# Dropout from 16 random bits an element


def keep_mask(shape: Sequence[int], p: float) -> Tensor:
    """0 with probability p, else 1. It follows torch's seed."""
    count = math.prod(shape)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    draws = generator.random_raw(count // 4 + 1).view(np.uint16)[:count]
    keep = draws >= round(p * 2**16)
    return torch.from_numpy(keep.view(np.uint8)).view(*shape)


def dropout(x: Tensor, p: float) -> Tensor:
    return x * keep_mask(x.shape, p).to(x.dtype) / (1 - p) if p else x


# The convolutional block


def elu_(x: Tensor, gain: float = 1, keep: Tensor | None = None) -> Tensor:
    """gain × ELU(x) × keep, in place on contiguous tensors.

    torch's expm1 is slow. max(x, 2^(min(x, 0) / ln 2) − 1) takes less time, in float32 or wider,
    on pieces that stay in the processor's cache.
    """
    size = PIECE * torch.get_num_threads()
    zero = torch.zeros(())
    for start in range(0, x.numel(), size):
        piece = x.view(-1)[start : start + size]
        y = piece.float() if x.dtype == torch.bfloat16 else piece
        negative = y.clamp(max=0).mul_(1 / math.log(2)).exp2_().sub_(1)
        torch.maximum(y, negative, out=y)
        if keep is not None:
            kept = negative.copy_(keep.view(-1)[start : start + size])
            torch.addcmul(zero, y, kept, value=gain, out=y)
        piece.copy_(y)
    return x


def rows_of(x: Tensor) -> Tensor:
    """(N, C, 1, T) with its channels last, as it lies in memory: (N, T, C)."""
    return x.squeeze(2).mT


class NormEluDropout(torch.autograd.Function):
    """BatchNorm, ELU and dropout in training. It works in place, and keeps two tensors and a mask.

    x is (N, C, 1, T), without the convolution's bias. BatchNorm takes any bias away again, so it
    only moves the running mean, and its gradient is zero.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, conv_bias: Tensor, weight: Tensor, bias: Tensor, norm: Any, p: float
    ) -> Tensor:
        rows = rows_of(x)
        count = rows.shape[0] * rows.shape[1]
        mean = rows.sum(1).to(weight.dtype).sum(0) / count
        mean_row = mean.to(x.dtype).repeat(rows.shape[1], 1)  # a few channels broadcast slowly
        variance = (rows - mean_row).square_().sum(1).to(weight.dtype).sum(0) / count
        norm.running_mean.lerp_(mean + conv_bias, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
        norm.num_batches_tracked += 1

        keep = keep_mask(rows.shape, p)
        ctx.eps = norm.eps
        ctx.gain = 1 / (1 - p)
        y = F.batch_norm(x, mean, variance, weight, bias, eps=norm.eps)
        y = y.contiguous(memory_format=torch.channels_last)
        elu_(rows_of(y), ctx.gain, keep)
        ctx.save_for_backward(x, y, keep, weight, mean, (variance + norm.eps).rsqrt())
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, y, keep, weight, mean, inverse_sd = ctx.saved_tensors
        grad = keep.to(grad.dtype).unsqueeze(1).permute(0, 3, 1, 2).mul_(grad)
        torch.ops.aten.elu_backward(grad, 1, ctx.gain, 1, True, y, grad_input=grad)
        x_grad, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_sd, True, ctx.eps, [True] * 3
        )
        return x_grad, torch.zeros_like(weight), weight_grad, bias_grad, None, None


def is_stock_block(block: Any) -> bool:
    stock = Conv1d, BatchNorm1d, ELU, Dropout
    if len(block) != len(stock) or not all(map(is_stock, block, stock, strict=True)):
        return False
    conv, norm, elu, drop = block
    plain_padding = conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
    plain_conv = plain_padding and conv.bias is not None
    plain_norm = norm.affine and norm.track_running_stats and norm.momentum is not None
    one_mode = norm.training == drop.training
    return plain_conv and plain_norm and one_mode and elu.alpha == 1 and drop.p < 1


def block_forward(block: Any, x: Tensor) -> Tensor:
    """(N, C, T) in and out. The convolution runs as a 2-D one, which can keep its channels last."""
    if not x.is_cpu or x.ndim != 3 or not is_stock_block(block):
        return nn.Sequential.forward(block, x)
    conv, norm, _, drop = block
    x = x.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    x = F.conv2d(
        x,
        conv.weight.unsqueeze(2),
        None if norm.training else conv.bias,
        stride=(1, *conv.stride),
        padding=(0, *conv.padding),
        dilation=(1, *conv.dilation),
        groups=conv.groups,
    ).contiguous(memory_format=torch.channels_last)
    if norm.training:
        with torch.autocast("cpu", enabled=False):
            x = NormEluDropout.apply(x, conv.bias, norm.weight, norm.bias, norm, drop.p)
    else:
        statistics = norm.running_mean, norm.running_var
        x = F.batch_norm(x, *statistics, norm.weight, norm.bias, eps=norm.eps)
        x = x.contiguous(memory_format=torch.channels_last)
        if x.requires_grad:
            return F.elu(x).squeeze(2)
        elu_(rows_of(x))
    return x.squeeze(2)


def pool_forward(pool: Any, x: Tensor) -> Tensor:
    """(N, C, T) to (N, C, bins) as a matrix product, whose gradient keeps its channels last."""
    if not x.is_cpu or x.ndim != 3:
        return AdaptiveAvgPool1d.forward(pool, x)
    share = AdaptiveAvgPool1d.forward(pool, torch.eye(x.shape[2], dtype=x.dtype))  # (T, bins)
    return (share.T.expand(len(x), -1, -1) @ x.mT).mT


# The transformer layer


def causal_attention_with_dropout(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """torch has no fused CPU kernel for this. Each strip of queries at least skips its future."""
    length, head_size = q.shape[2:]
    q = q * head_size**-0.5
    strips = []
    for start in range(0, length, STRIP):
        end = min(start + STRIP, length)
        future = q.new_full((end - start, end), -math.inf).triu(start + 1)
        weights = (q[:, :, start:end] @ k[:, :, :end].mT + future).softmax(-1)
        strips.append(dropout(weights, p) @ v[:, :, :end])
    return torch.cat(strips, dim=2)


def is_stock_layer(layer: Any) -> bool:
    attention = layer.self_attn
    dropouts = layer.dropout, layer.dropout1, layer.dropout2
    if not is_stock(attention, MultiheadAttention):
        return False
    plain_dropouts = all(is_stock(drop, Dropout) and drop.p < 1 for drop in dropouts)
    plain_attention = attention.bias_k is None and not attention.add_zero_attn
    return layer.norm_first and attention.batch_first and plain_attention and plain_dropouts


def layer_forward(
    layer: Any,
    src: Tensor,
    src_mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """The pre-norm `TransformerEncoderLayer`, on (B, L, D)."""
    usual_call = src.is_cpu and src.ndim == 3 and src_key_padding_mask is None
    if not usual_call or src_mask is None or src_mask.ndim != 2 or not is_stock_layer(layer):
        return TransformerEncoderLayer.forward(
            layer, src, src_mask, src_key_padding_mask, is_causal
        )

    def drop(module: Dropout, x: Tensor) -> Tensor:
        return dropout(x, module.p if module.training else 0)

    attention = layer.self_attn
    p = attention.dropout if attention.training else 0
    qkv = F.linear(layer.norm1(src), attention.in_proj_weight, attention.in_proj_bias)
    q, k, v = qkv.unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    if is_causal and p:
        mixed = causal_attention_with_dropout(q, k, v, p)  # (B, heads, L, D / heads)
    elif is_causal:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:  # True forbids in the layer's mask, and allows in this function's
        allowed = ~src_mask if src_mask.dtype == torch.bool else src_mask
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, p)
    x = src + drop(layer.dropout1, attention.out_proj(mixed.transpose(1, 2).flatten(2)))
    hidden = drop(layer.dropout, layer.activation(layer.linear1(layer.norm2(x))))
    return x + drop(layer.dropout2, layer.linear2(hidden))
