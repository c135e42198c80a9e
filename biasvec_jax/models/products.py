"""Matrix products at a chosen precision. Their inputs and results are always float32."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from biasvec_jax.settings import Precision


def einsum(formula: str, left: jax.Array, right: jax.Array, precision: Precision) -> jax.Array:
    """`jnp.einsum` of two arrays, in which each letter stands in two or three of the three terms.

    `float32` is exact on every device. `tensorfloat32` lets a GPU round the factors to 10 bits, and is `float32` on a
    CPU. `bfloat16` rounds them to 7 bits. Sums are float32 throughout.
    """
    if precision == "bfloat16":
        return _bfloat16_einsum(formula, left, right)
    return jnp.einsum(formula, left, right, precision="highest" if precision == "float32" else precision)


# Left to itself, JAX would multiply a float32 cotangent with a bfloat16 factor, at float32's speed.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _bfloat16_einsum(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    return _forward(formula, left, right)[0]


def _forward(formula: str, left: jax.Array, right: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    factors = left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)
    on_cpu = functools.partial(_multiply_on_cpu, formula)
    return jax.lax.platform_dependent(*factors, cpu=on_cpu, default=functools.partial(_multiply, formula)), factors


def _multiply(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # A float32 result is also what makes XLA use a CPU's bfloat16 instructions.
    return jnp.einsum(formula, left, right, preferred_element_type=jnp.float32)


def _multiply_on_cpu(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    """XLA's bfloat16 kernel for CPUs takes only matrices, and only sums along the rows of the left one."""
    if left.ndim > 2:  # These are attention's, and small.
        return _multiply(formula, left.astype(jnp.float32), right.astype(jnp.float32))

    left_letters, right_letters, result = formula.replace("->", ",").split(",")
    if result[0] not in left_letters:
        return _multiply_on_cpu(f"{right_letters},{left_letters}->{result}", right, left)
    if left_letters[0] != result[0]:  # A weight's gradient. Without the constraint, XLA would undo the transpose.
        left, left_letters = with_layout_constraint(left.T, Layout(major_to_minor=(0, 1))), left_letters[::-1]
    return _multiply(f"{left_letters},{right_letters}->{result}", left, right)


def _backward(formula: str, factors: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, right, result = formula.replace("->", ",").split(",")
    return (
        _bfloat16_einsum(f"{result},{right}->{left}", cotangent, factors[1]),
        _bfloat16_einsum(f"{left},{result}->{right}", factors[0], cotangent),
    )


_bfloat16_einsum.defvjp(_forward, _backward)
