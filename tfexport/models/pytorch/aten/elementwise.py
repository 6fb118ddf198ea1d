"""Lowers the ops that work on each value alone, for tensors of any shape and for sizes."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfexport.models.pytorch.aten.registry import LOWERINGS, Call, as_dtype, lowers
from tfexport.models.tuned.layers import ACTIVATIONS

_UNARY: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "acos": tf.acos,
    "atan": tf.atan,
    "cos": tf.cos,
    "erf": tf.math.erf,
    "exp": tf.exp,
    "expm1": tf.math.expm1,
    "log": tf.math.log,
    "log1p": tf.math.log1p,
    "log2": lambda x: tf.math.log(x) / math.log(2),
    "log_sigmoid": tf.math.log_sigmoid,
    "logical_not": tf.logical_not,
    "neg": tf.negative,
    "operator.neg": tf.negative,
    "operator.sym_not": tf.logical_not,
    "reciprocal": tf.math.reciprocal,
    "relu": tf.nn.relu,
    "rsqrt": tf.math.rsqrt,
    "sigmoid": tf.sigmoid,
    "sign": tf.sign,
    "silu": ACTIVATIONS["silu"],
    "sin": tf.sin,
    "sqrt": tf.sqrt,
    "square": tf.square,
    "tan": tf.tan,
    "tanh": tf.tanh,
}
# The result of these has another type than their operand, or may have.
_UNARY_IN_OWN_TYPE: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "abs": tf.abs,
    "imag": tf.math.imag,
    "real": tf.math.real,
    "isinf": lambda x: tf.math.is_inf(tf.cast(x, tf.float32)),
    "isnan": lambda x: tf.math.is_nan(tf.cast(x, tf.float32)),
    "view_as_complex": lambda x: tf.complex(x[..., 0], x[..., 1]),
    "view_as_real": lambda x: tf.stack([tf.math.real(x), tf.math.imag(x)], -1),
    "bitwise_not": lambda x: ~x,
}
_ROUNDING = {"ceil": tf.math.ceil, "floor": tf.floor, "round": tf.round}
_COMPARISONS = {
    "eq": tf.equal,
    "ne": tf.not_equal,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
}


def _overloads(*names: str) -> list[str]:
    return [f"{name}.{kind}" for name in names for kind in ("Tensor", "Scalar")]


_BINARY: list[tuple[list[str], Callable[[tf.Tensor, tf.Tensor], tf.Tensor]]] = [
    ([*_overloads("div", "true_divide"), "operator.truediv"], tf.realdiv),
    (["floor_divide", "floor_divide.Scalar", "operator.floordiv"], tf.math.floordiv),
    ([*_overloads("remainder"), "operator.mod"], tf.math.floormod),
    (_overloads("fmod"), tf.truncatemod),
    (["maximum", "max.other", "operator.sym_max", "operator.max"], tf.maximum),
    (["minimum", "min.other", "operator.sym_min", "operator.min"], tf.minimum),
    ([*_overloads("__and__", "bitwise_and"), "logical_and", "operator.and_"], lambda a, b: a & b),
    ([*_overloads("__or__", "bitwise_or"), "logical_or", "operator.or_"], lambda a, b: a | b),
    ([*_overloads("__xor__", "bitwise_xor"), "logical_xor"], lambda a, b: a ^ b),
    (["atan2"], tf.atan2),
]


def _in_result_type(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """Returns a lowering that first converts the operands, as PyTorch's type promotion does."""
    return lambda call, *operands: function(*(as_dtype(x, call.dtype) for x in operands))


def _in_own_type(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda call, tensor: function(tensor)


def _rounding(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda call, tensor: function(tensor) if tensor.dtype.is_floating else tensor


def _comparing(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def compare(call: Call, *operands: Any) -> tf.Tensor:
        dtypes = [x.dtype for x in operands if tf.is_tensor(x)]
        if floats := [dtype for dtype in dtypes if dtype.is_floating]:
            dtype = floats[0]
        else:
            dtype = tf.float32 if any(isinstance(x, float) for x in operands) else tf.int64
        return function(*(as_dtype(x, dtype) for x in operands))

    return compare


def _register_tables() -> None:
    for name, unary in _UNARY.items():
        LOWERINGS[name] = _in_result_type(unary)
    for name, unary in _UNARY_IN_OWN_TYPE.items():
        LOWERINGS[name] = _in_own_type(unary)
    for name, unary in _ROUNDING.items():
        lowers(name, f"operator.{name}")(_rounding(unary))
    for name, comparison in _COMPARISONS.items():
        lowers(*_overloads(name), f"operator.{name}")(_comparing(comparison))
    for names, binary in _BINARY:
        lowers(*names)(_in_result_type(binary))


_register_tables()


def _times(value: Any, factor: float, dtype: tf.DType) -> tf.Tensor:
    value = as_dtype(value, dtype)
    return value if factor == 1 else value * as_dtype(factor, dtype)


@lowers(*_overloads("add"), "operator.add")
def add(call: Call, first: Any, second: Any, alpha: float = 1) -> tf.Tensor:
    if call.dtype == tf.bool:
        return as_dtype(first, tf.bool) | as_dtype(second, tf.bool)
    return as_dtype(first, call.dtype) + _times(second, alpha, call.dtype)


@lowers(*_overloads("sub"), "operator.sub")
def subtract(call: Call, first: Any, second: Any, alpha: float = 1) -> tf.Tensor:
    return as_dtype(first, call.dtype) - _times(second, alpha, call.dtype)


@lowers(*_overloads("rsub"))
def subtract_from(call: Call, first: Any, second: Any, alpha: float = 1) -> tf.Tensor:
    return subtract(call, second, first, alpha)


@lowers(*_overloads("mul"), "operator.mul")
def multiply(call: Call, first: Any, second: Any) -> tf.Tensor:
    if call.dtype == tf.bool:
        return as_dtype(first, tf.bool) & as_dtype(second, tf.bool)
    if tf.is_tensor(second):
        return as_dtype(first, call.dtype) * as_dtype(second, call.dtype)
    return _times(first, second, call.dtype)


@lowers("div.Tensor_mode", "div.Scalar_mode")
def divide(call: Call, first: Any, second: Any, rounding_mode: str | None) -> tf.Tensor:
    modes = {None: tf.realdiv, "floor": tf.math.floordiv, "trunc": tf.truncatediv}
    return modes[rounding_mode](as_dtype(first, call.dtype), as_dtype(second, call.dtype))


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "operator.pow")
def power(call: Call, base: Any, exponent: Any) -> tf.Tensor:
    base = as_dtype(base, call.dtype)
    # Norms and GELU use these two, and TensorFlow's general op is many times slower.
    if not tf.is_tensor(exponent) and exponent in (2, 3):
        return tf.square(base) if exponent == 2 else tf.square(base) * base
    return tf.pow(base, as_dtype(exponent, call.dtype))


@lowers("clamp", "clamp.Tensor", "clip", "hardtanh", "clamp_min")
def clamp(call: Call, tensor: tf.Tensor, lowest: Any, highest: Any = None) -> tf.Tensor:
    tensor = as_dtype(tensor, call.dtype)
    if lowest is not None:
        tensor = tf.maximum(tensor, as_dtype(lowest, call.dtype))
    return tensor if highest is None else tf.minimum(tensor, as_dtype(highest, call.dtype))


@lowers("clamp_max")
def clamp_max(call: Call, tensor: tf.Tensor, highest: Any) -> tf.Tensor:
    return clamp(call, tensor, None, highest)


@lowers("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar", "operator.sym_ite")
def where(call: Call, condition: tf.Tensor, if_true: Any, if_false: Any) -> tf.Tensor:
    branches = as_dtype(if_true, call.dtype), as_dtype(if_false, call.dtype)
    return tf.where(as_dtype(condition, tf.bool), *branches)


@lowers(*_overloads("masked_fill"))
def masked_fill(call: Call, tensor: tf.Tensor, mask: tf.Tensor, value: Any) -> tf.Tensor:
    return where(call, mask, value, tensor)


@lowers("gelu")
def gelu(call: Call, tensor: tf.Tensor, approximate: str) -> tf.Tensor:
    return ACTIVATIONS["gelu-tanh" if approximate == "tanh" else "gelu"](tensor)


@lowers("softplus")
def softplus(call: Call, tensor: tf.Tensor, beta: float, threshold: float) -> tf.Tensor:
    return tf.where(tensor * beta > threshold, tensor, tf.nn.softplus(tensor * beta) / beta)


@lowers("leaky_relu")
def leaky_relu(call: Call, tensor: tf.Tensor, slope: float) -> tf.Tensor:
    return tf.where(tensor > 0, tensor, tensor * slope)


@lowers("elu")
def elu(call: Call, tensor: tf.Tensor, alpha: float, scale: float, input_scale: float) -> tf.Tensor:
    return scale * tf.where(tensor > 0, tensor, alpha * tf.math.expm1(tensor * input_scale))


@lowers("polar")
def polar(call: Call, magnitude: tf.Tensor, angle: tf.Tensor) -> tf.Tensor:
    return tf.complex(magnitude * tf.cos(angle), magnitude * tf.sin(angle))


@lowers("dropout")
def dropout(call: Call, tensor: tf.Tensor, rate: float, is_training: bool) -> tf.Tensor:
    if is_training and rate:
        raise ValueError("it draws random numbers in inference")
    return tensor


@lowers(
    *("_to_copy", "to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as", "clone"),
    *("contiguous", "detach", "alias", "lift_fresh_copy", "_local_scalar_dense", "scalar_tensor"),
    *("operator.sym_float", "operator.sym_int", "operator.trunc"),
)
def convert(call: Call, value: Any, *_: Any, **__: Any) -> tf.Tensor:
    """Gives `value` the result's type. To copy it would change nothing."""
    tensor = as_dtype(value, call.dtype)
    return tensor if tensor.shape.rank == len(call.shape) else tf.reshape(tensor, [])


lowers("item")(convert)


@lowers("operator.sym_sum")
def sum_of_sizes(call: Call, *terms: Any) -> tf.Tensor:
    return tf.add_n([as_dtype(term, call.dtype) for term in tf.nest.flatten(terms)])
