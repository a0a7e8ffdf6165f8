"""What the kernels share."""

import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)  # by TRITON_INTERPRET=1, on the CPU
_WIDENED = tl.constexpr(INTERPRETED)


@triton.jit
def dot(a, b, total):
    """`total + a @ b` in float32. Unless asked, Triton would round float32 operands to 10 bits."""
    if _WIDENED:  # the interpreter multiplies bfloat16's bits as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
