"""Linear layers that use the fastest matrix multiplication kernel available on the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from voxrl.ops import kernels

_MIN_INT8_WEIGHT_COUNT = 100_000  # int8 is no faster for a layer with fewer weights.


class PackedLinear(nn.Linear):
    """An nn.Linear that uses its prepacked weight, if any, when the weight needs no gradient."""

    # These are class-level defaults because `prepack_linear_layers` converts existing layers
    # without calling `__init__`.
    packed_weight: Tensor | None = None
    packed_transpose: Tensor | None = None  # Created by the first backward pass.
    weight_scales: Tensor | None = None  # [outputs, 1], if `packed_weight` is int8
    gradient_dtype: torch.dtype | None = None  # by default, that of `packed_weight`

    def prepack(self, dtype: torch.dtype) -> None:
        """Convert the weight to `dtype` and to the kernel's memory layout.

        torch.int8 applies only to large layers on CPUs with int8 support. Other layers keep the
        dtype of their weight.
        """
        weight = self.weight.detach()
        self.packed_transpose = None
        if dtype != torch.int8:
            weight = weight.to(dtype)
        elif weight.is_cpu and kernels.HAS_INT8 and weight.numel() >= _MIN_INT8_WEIGHT_COUNT:
            self.packed_weight, self.weight_scales = _quantize_rows(weight)
            return
        if weight.is_cpu and kernels.HAS_ONEDNN:
            self.packed_weight = kernels.reorder_onednn_weight(weight)
        elif self.packed_weight is None:
            self.packed_weight = weight
        else:
            self.packed_weight.copy_(weight)  # In place, because CUDA graphs capture the address.

    def forward(self, x: Tensor) -> Tensor:
        """Map [..., inputs] to [..., outputs]."""
        if self.packed_weight is not None and not (torch.is_grad_enabled() and x.requires_grad):
            return self._apply_packed_weight(x, self.packed_weight)
        if (
            self.packed_weight is not None
            and self.packed_weight.is_mkldnn
            and not self.weight.requires_grad
        ):
            return _FrozenLinearFunction.apply(x, self)
        return compute_linear(x, self.weight, self.bias)

    def _apply_packed_weight(self, x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == torch.int8:
            assert self.weight_scales is not None
            # Each input row has a separate scale, so its output is independent of the batch.
            rows, row_scales = _quantize_rows(x.reshape(-1, x.shape[-1]))
            y = kernels.multiply_int8_matrices(rows, weight.T).float().mul_(row_scales)
            offset = y.new_zeros(()) if self.bias is None else self.bias
            return torch.addcmul(offset, y, self.weight_scales.T, out=y).view(*x.shape[:-1], -1)
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        linear_kernel = kernels.compute_onednn_linear if weight.is_mkldnn else functional.linear
        return linear_kernel(x.to(weight.dtype), weight, bias)


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, with oneDNN on AMD CPUs. Map [..., inputs] to [..., outputs]."""
    prefers_onednn = kernels.HAS_ONEDNN and kernels.IS_AMD_CPU
    if prefers_onednn and x.is_cpu and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinearFunction.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def prepack_linear_layers(model: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Prepack every nn.Linear of a frozen model. Call it again after the weights change."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            if not isinstance(layer, PackedLinear):
                layer.__class__ = PackedLinear
            PackedLinear.prepack(layer, dtype)  # type: ignore[arg-type]


def use_low_precision_gradients(model: nn.Module) -> None:
    """Make a prepacked model backpropagate in bf16 on a CPU that has it. Its outputs stay fp32."""
    for layer in model.modules():
        if isinstance(layer, PackedLinear) and kernels.HAS_BF16:
            layer.packed_transpose, layer.gradient_dtype = None, torch.bfloat16


def get_precision(model: nn.Module, low_precision: bool) -> str:
    """Return "bf16" or "fp32" for `model`, or for its low-precision copy if `low_precision`."""
    return "bf16" if low_precision and _is_bf16_faster(model) else "fp32"


def create_low_precision_copy[Model: nn.Module](model: Model) -> Model:
    """Return a copy of a prepacked model that shares its parameters and multiplies in bf16.

    On a device without bf16 instructions, return `model` itself.
    """
    if not _is_bf16_faster(model):
        return model
    # The memo makes deepcopy share the parameters and replace the packed weights with None.
    memo: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            memo[id(layer.packed_weight)] = memo[id(layer.packed_transpose)] = None
    model_copy = copy.deepcopy(model, memo)
    prepack_linear_layers(model_copy, torch.bfloat16)
    return model_copy


def create_autocast(model: nn.Module) -> torch.autocast:
    """Return an autocast context that is enabled if `model` is prepacked in bf16.

    It converts the matrix multiplications outside the linear layers to bf16 too.
    """
    device_type = next(model.parameters()).device.type
    return torch.autocast(device_type, torch.bfloat16, get_packed_dtype(model) == torch.bfloat16)


def get_packed_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the first prepacked weight of `model`, or float32 if it has none."""
    weights = (layer.packed_weight for layer in model.modules() if isinstance(layer, PackedLinear))
    return next((weight.dtype for weight in weights if weight is not None), torch.float32)


def _is_bf16_faster(model: nn.Module) -> bool:
    """Return whether the device of `model` has bf16 instructions."""
    if next(model.parameters()).is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return kernels.HAS_BF16


def _quantize_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize each row symmetrically. Return the int8 matrix and its [rows, 1] scales."""
    max_magnitudes = torch.maximum(matrix.amax(1, keepdim=True), -matrix.amin(1, keepdim=True))
    scales = max_magnitudes.clamp_(min=1e-12) / 127
    return (matrix / scales).round_().to(torch.int8), scales


class _OneDnnLinearFunction(torch.autograd.Function):
    """A linear function whose forward and backward passes both use oneDNN."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return kernels.compute_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_rows = grad_output.reshape(-1, len(weight))
        input_rows = x.reshape(-1, x.shape[-1])
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_input = kernels.compute_onednn_linear(grad_output, weight.T)
        if ctx.needs_input_grad[1]:
            grad_weight = kernels.compute_onednn_linear(grad_rows.T, input_rows.contiguous().T)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_rows.sum(0)
        return grad_input, grad_weight, grad_bias


class _FrozenLinearFunction(torch.autograd.Function):
    """A frozen layer prepacked for oneDNN, differentiable with respect to its input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        # The kernel returns a view, and autograd forbids in-place changes to such an output.
        return layer._apply_packed_weight(x, layer.packed_weight).detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        layer, dtype = ctx.layer, ctx.layer.gradient_dtype or ctx.layer.packed_weight.dtype
        if layer.packed_transpose is None:
            transpose = layer.weight.T.to(dtype).contiguous()
            layer.packed_transpose = kernels.reorder_onednn_weight(transpose)
        return kernels.compute_onednn_linear(grad_output.to(dtype), layer.packed_transpose), None
