"""The MNIST network: a standard small CNN, reordered for speed without changing its function.

The reference architecture has two blocks of 3×3 convolution, ReLU and 2×2 max-pooling, then channel
dropout, a dense layer of 128 units with ReLU and dropout, and 10 outputs. Here, activations are
channels-last, and pooling precedes the ReLU, with which it commutes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PIXEL_MEAN = 0.1307
PIXEL_STD = 0.3081


class Net(nn.Module):
    """Maps (n, 28, 28) uint8 images to fp32 logits. Weights stay in fp32; all but the last layer compute in `dtype`.

    The state dict is the reference architecture's, once `fc1.weight` is flattened to (128, 3136).
    """

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.dtype = dtype
        self.conv1 = nn.Conv2d(1, 32, 3, padding=1)
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        # A dense layer, stored as a 7×7 kernel so that its memory layout matches its channels-last input.
        self.fc1 = nn.Conv2d(64, 128, 7)
        self.fc2 = nn.Linear(128, 10)
        for layer in (self.conv1, self.conv2, self.fc1):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, dropout: float = 0.0) -> Tensor:
        x = ((images / 255 - PIXEL_MEAN) / PIXEL_STD).to(self.dtype).unsqueeze(3).permute(0, 3, 1, 2)
        x = _apply_max_pool(F.conv2d(x, *self._cast_parameters(self.conv1), padding=1)).relu()
        x = _apply_max_pool(F.conv2d(x, *self._cast_parameters(self.conv2), padding=1)).relu()
        weight, bias = self._cast_parameters(self.fc1)
        x = F.linear(_flatten_channels_last(F.dropout2d(x, dropout)), _flatten_channels_last(weight), bias)
        return F.linear(F.dropout(x.float().relu(), dropout), self.fc2.weight, self.fc2.bias)

    def _cast_parameters(self, layer: nn.Conv2d) -> tuple[Tensor, Tensor]:
        assert layer.bias is not None
        return layer.weight.to(self.dtype), layer.bias.to(self.dtype)


def _flatten_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1)


def _apply_max_pool(x: Tensor) -> Tensor:
    pooled: Tensor = F.max_pool2d(x, 2) if x.is_cuda else _MaxPool.apply(x)
    return pooled


class _MaxPool(torch.autograd.Function):
    """2×2 max-pooling as two elementwise maxima, of rows and then of columns. On a tie one input gets the gradient.

    It is faster than torch's CPU kernel, which writes an int64 index for each output, even in
    evaluation, and scatters gradients one by one.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        top, bottom = x.permute(0, 2, 3, 1).view(batch_size, height // 2, 2, width // 2, 2, channels).unbind(2)
        row_maxima = torch.maximum(top, bottom)
        left, right = row_maxima.unbind(3)
        pooled = torch.maximum(left, right)
        if ctx.needs_input_grad[0]:
            # Floating-point masks, which the backward pass can multiply by without converting them.
            top_is_max = torch.ge(top, bottom, out=torch.empty_like(row_maxima))
            left_is_max = torch.ge(left, right, out=torch.empty_like(pooled))
            ctx.save_for_backward(top_is_max, left_is_max)
        return pooled.permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        top_is_max, left_is_max = ctx.saved_tensors
        grad = grad.permute(0, 2, 3, 1)
        batch_size, height, width, channels = grad.shape
        input_grad = grad.new_empty(batch_size, height, 2, width, 2, channels)
        # Route the gradient by column into the bottom rows, then move the top rows' part out of them.
        top, bottom = input_grad.unbind(2)
        left, right = bottom.unbind(3)
        torch.mul(grad, left_is_max, out=left)
        torch.sub(grad, left, out=right)
        torch.mul(bottom, top_is_max, out=top)
        bottom.sub_(top)
        return input_grad.view(batch_size, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
