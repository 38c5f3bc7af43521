"""Ways to run a kernel so that autograd can go back through it, from the inputs that it really had."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Run = Callable[[Tensor], object]  # Has a kernel fill that tensor.
# From the output's gradient and the inputs, to the inputs' gradients. It is told which are wanted.
Backward = Callable[[Tensor, Sequence[Tensor], Sequence[bool]], Sequence[Tensor | None]]


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, run: Run, backward: Backward, *inputs: Tensor) -> Tensor:
        run(out)
        ctx.mark_dirty(out)
        ctx.backward_of = backward
        # A buffer may be filled a part at a time. No part is written twice, so its version need not be
        # checked.
        ctx.save_for_backward(*(each if each._base is None else each.data for each in inputs))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return (None, None, None, *ctx.backward_of(gradient, ctx.saved_tensors, ctx.needs_input_grad[3:]))


_apply: Callable[..., Tensor] = _Kernel.apply


def fill(out: Tensor, run: Run, backward: Backward, *inputs: Tensor) -> None:
    """`out` takes the kernel's result, and its place in the graph."""
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in inputs)) and not out.requires_grad:
        with torch.no_grad():
            run(out)
    elif out._base is None and not out.requires_grad:
        _apply(out, run, backward, *inputs)
    else:
        out.copy_(_apply(out.new_empty(out.shape), run, backward, *inputs))


def through(formula: Callable[..., Tensor]) -> Backward:
    """The gradients of a formula in torch, taken in float32 at the kernel's inputs."""

    def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        leaves = [
            each.detach().float().requires_grad_(needed) for each, needed in zip(inputs, wanted, strict=True)
        ]
        with torch.enable_grad():
            result = formula(*leaves).expand(gradient.shape)
        found = iter(
            torch.autograd.grad(
                result, [each for each in leaves if each.requires_grad], gradient.float(), allow_unused=True
            )
        )
        return [next(found) if needed else None for needed in wanted]

    return backward


def rounded(values: Tensor, stored: Callable[[Tensor], Tensor]) -> Tensor:
    """The values as they are stored, in float32. Gradients pass as if nothing were rounded."""
    out = values.new_empty(values.shape, dtype=torch.float32)
    fill(out, lambda target: target.copy_(stored(values)), lambda gradient, *_: [gradient], values)
    return out


def of_linear(num_weights: int) -> Backward:
    """For the inputs x, then the weight's parts by rows, and then any bias."""

    def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        x, *weights = inputs[: 1 + num_weights]
        gradient = gradient.to(x.dtype)
        parts = gradient.split([len(each) for each in weights], 1)
        of_x = None
        for part, weight in zip(parts, weights, strict=True) if wanted[0] else ():
            of_x = part @ weight.to(x.dtype) if of_x is None else of_x.addmm_(part, weight.to(x.dtype))
        of_weights = [part.T @ x if needed else None for part, needed in zip(parts, wanted[1:], strict=False)]
        of_bias = [gradient.float().sum(0) if needed else None for needed in wanted[1 + num_weights :]]
        return [of_x, *of_weights, *of_bias]

    return backward


def of_experts(starts: Sequence[int], pairs: Tensor, has_biases: bool) -> Backward:
    """For the inputs x, then each expert's weight, and then each one's bias."""

    def backward(gradient: Tensor, inputs: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
        x = inputs[0]
        count = len(starts) - 1
        reuse = len(gradient) // len(x)
        of_pairs = x.new_empty(len(gradient), x.shape[1])
        of_weights: list[Tensor | None] = []
        of_biases: list[Tensor | None] = []
        for expert, (start, end) in enumerate(pairwise(starts)):
            rows = pairs[start:end].long()
            own = gradient[rows].to(x.dtype)
            of_pairs[rows] = own @ inputs[1 + expert].to(x.dtype)
            of_weights.append(own.T @ x[rows // reuse] if wanted[1 + expert] else None)
            if has_biases:
                of_biases.append(own.float().sum(0) if wanted[1 + count + expert] else None)
        return [of_pairs.unflatten(0, (-1, reuse)).sum(1), *of_weights, *of_biases]

    return backward
