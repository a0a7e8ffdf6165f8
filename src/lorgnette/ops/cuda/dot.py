"""The matrix product that the Triton kernels share."""

import triton
import triton.language as tl

# With TRITON_INTERPRET=1, Triton runs kernels on the CPU in its interpreter.
INTERPRETED = bool(triton.knobs.runtime.interpret)
# The interpreter would multiply the bits of a bfloat16 as an integer.
_WIDEN_OPERANDS = tl.constexpr(INTERPRETED)


@triton.jit
def dot(a, b, acc):
    """Returns `acc + a @ b` in float32."""
    if _WIDEN_OPERANDS:
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    # By default Triton would round float32 operands to TF32, which has 10 bits of mantissa.
    return tl.dot(a, b, acc, input_precision="ieee")
