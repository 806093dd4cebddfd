"""A square root in Triton, whose write no dispatch mode sees."""

import torch
import triton
import triton.language as tl


@triton.jit
def root_kernel(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.sqrt(tl.load(source + offsets, mask=offsets < count)), mask=offsets < count)


class TritonRoot(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        result = torch.empty_like(values)
        root_kernel[(1,)](values.contiguous(), result, values.numel(), BLOCK=64)
        return result
