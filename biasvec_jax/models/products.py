"""Matrix products at a chosen precision. Their results are always float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from biasvec_jax.settings.choices import Precision

Factors = tuple[jax.Array, jax.Array]


def einsum(formula: str, left: jax.Array, right: jax.Array, precision: Precision) -> jax.Array:
    """Computes `jnp.einsum` of two arrays. Each index letter must appear in at least two of the formula's three terms.

    Sums are always accumulated in float32. `precision` decides how the operands are rounded:

    - `float32` does not round them on any device, and leaves a GPU's tensor cores idle.
    - `bfloat16x3` adds up three bfloat16 products, which keeps about 15 mantissa bits of each operand.
    - `tensorfloat32` lets a GPU round them to 10 mantissa bits. On a CPU it is the same as `float32`.
    - `bfloat16` rounds them to 7 mantissa bits.
    """
    if precision in ("bfloat16", "bfloat16x3"):
        return _einsum_in_bfloat16(formula, precision, left, right)
    return jnp.einsum(formula, left, right, precision="highest" if precision == "float32" else precision)


# Without a custom VJP, JAX would multiply a float32 cotangent by a bfloat16 operand, which runs at float32 speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _einsum_in_bfloat16(formula: str, precision: Precision, left: jax.Array, right: jax.Array) -> jax.Array:
    return _forward(formula, precision, left, right)[0]


def _forward(formula: str, precision: Precision, left: jax.Array, right: jax.Array) -> tuple[jax.Array, Factors]:
    if precision == "bfloat16":
        factors = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
        on_cpu, elsewhere = functools.partial(_multiply_on_cpu, formula), functools.partial(_multiply, formula)
    else:
        factors, on_cpu = (left, right), functools.partial(_three_products, formula)
        elsewhere = functools.partial(jnp.einsum, formula, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3)
    return jax.lax.platform_dependent(*factors, cpu=on_cpu, default=elsewhere), factors


def _backward(formula: str, precision: Precision, factors: Factors, cotangent: jax.Array) -> Factors:
    left, right, result = formula.replace("->", ",").split(",")
    return (
        _einsum_in_bfloat16(f"{result},{right}->{left}", precision, cotangent, factors[1]),
        _einsum_in_bfloat16(f"{left},{result}->{right}", precision, factors[0], cotangent),
    )


_einsum_in_bfloat16.defvjp(_forward, _backward)


def _multiply(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # A float32 result is also what makes XLA use a CPU's bfloat16 instructions.
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)


def _multiply_on_cpu(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Rearranges a product to suit XLA's bfloat16 CPU kernel.

    That kernel takes only 2-D operands, and only contracts the last axis of the left operand.
    """
    if left.ndim > 2:  # Only attention has such operands, and its products are small.
        return _multiply(formula, left.astype(jnp.float32), right.astype(jnp.float32))

    left_letters, right_letters, result = formula.replace("->", ",").split(",")
    if result[0] not in left_letters:
        return _multiply_on_cpu(f"{right_letters},{left_letters}->{result}", right, left)
    if left_letters[0] != result[0]:  # A weight's gradient. Without the constraint, XLA would undo the transpose.
        left, left_letters = with_layout_constraint(left.T, Layout(major_to_minor=(0, 1))), left_letters[::-1]
    return _multiply(f"{left_letters},{right_letters}->{result}", left, right)


def _three_products(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """Emulates a GPU's `bfloat16x3`: each operand is split into a high and a low part, and low × low is omitted.

    Both parts are bfloat16. The high part is truncated, as XLA does for cuBLAS. Triton's kernels round it instead, so
    their error is slightly smaller.
    """

    def split(x: jax.Array) -> Factors:
        high = (x.view(jnp.uint32) & np.uint32(0xFFFF0000)).view(jnp.float32)
        return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)

    (left_high, left_low), (right_high, right_low) = split(left), split(right)
    multiply = functools.partial(_multiply_on_cpu, formula)
    return multiply(left_low, right_high) + multiply(left_high, right_low) + multiply(left_high, right_high)
