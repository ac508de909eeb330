"""A linear layer's matrix product, by the faster of the two libraries that torch has for it on a CPU.

torch multiplies float32 with MKL, which on an AMD processor can run at half the speed of oneDNN. oneDNN also adds the
bias and applies the ReLU in the same pass, but a call to it costs some 25 µs, so it takes only the large products.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

LARGE = 1_000_000  # multiplications


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if x.shape[0] * weight.numel() >= LARGE and x.is_cpu and (fused := onednn()):
        return fused(x, weight, bias, "relu" if relu else "none", [], "")
    product = torch.nn.functional.linear(x, weight, bias)
    return product.relu_() if relu else product


@cache
def onednn() -> Callable[..., Tensor] | None:
    """The operator that `torch.compile` emits. It is not public, so it is tried before it is trusted."""
    if not (torch.backends.mkldnn.enabled and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return None
    x, weight, bias = torch.arange(-3.0, 3).view(2, 3), torch.arange(12.0).view(4, 3), torch.ones(4)
    try:
        operator = torch.ops.mkldnn._linear_pointwise.default
        agrees = torch.equal(operator(x, weight, bias, "relu", [], ""), (x @ weight.T + bias).relu())
        agrees &= torch.equal(operator(x, weight[:3].T, None, "none", [], ""), x @ weight[:3])
    except (AttributeError, RuntimeError):
        return None
    return operator if agrees else None
