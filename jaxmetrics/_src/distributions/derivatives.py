"""Numbers that have no derivative worth the name, and say so in place of giving a wrong one."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jaxmetrics._src.core.programs import is_traced
from jaxmetrics._src.core.types import AnyArray, Tree


def held_constant(tree: Tree) -> Tree:
    return lax.stop_gradient(tree) if is_traced(tree) else tree


def without_derivative(result: Tree, of: AnyArray) -> Tree:
    """Arrays that depend on `of`, and are shaped like it. Their `grad` raises; their `jvp` is NaN.

    A rule that raised at once would also refuse the gradient of an estimate, since JAX carries
    tangents through all the results, whether or not they are used.
    """
    if not is_traced(of):
        return result
    return jax.tree.map(lambda x: _tied(lax.stop_gradient(x), jnp.asarray(of)), result)


@jax.custom_jvp
def _tied(x: Array, of: Array) -> Array:
    return x


@_tied.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return _tied(*primals), _refusal.bind(tangents[1])


def _nan_like(x: Array) -> Array:
    return x * jnp.nan


def _refuse(cotangent: Array | ad.Zero, operand: object) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None]
    raise ValueError(
        "A p-value, and the ends of an expanded or BCa interval, rest on counts of replicates, and "
        'so have no derivative. The estimate, std_error and the ends by method="percentile" have.'
    )


_refusal = Primitive("no_derivative")
_refusal.def_impl(_nan_like)
_refusal.def_abstract_eval(lambda x: x)
mlir.register_lowering(_refusal, mlir.lower_fun(_nan_like, multiple_results=False))
batching.defvectorized(_refusal)
ad.deflinear2(_refusal, _refuse)
