"""The element-wise, reducing and copying operators that a cascade uses."""

import math

import numpy as np

from standin_cann.aclnn import Arguments, define
from standin_cann.memory import widened


def arithmetic(names, signature, compute):
    """Like `define`, but computes narrow floats in float32 and rounds once."""

    def wide(a):
        return compute(Arguments({k: widened(v) if isinstance(v, np.ndarray) else v for k, v in a.items()}))

    define(names, signature, wide)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate):
    if approximate:
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2))) / 2


def index_add(a):
    np.add.at(a.x, (slice(None),) * (a.dim % a.x.ndim) + (a.index,), a.source * a.alpha)
    return a.x


def axes(a):
    return tuple(a.dims) if a.dims else None


UNARY = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Round": np.rint,
    "Floor": np.floor,
    "Exp": np.exp,
    "Exp2": np.exp2,
    "Log2": np.log2,
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "Tanh": np.tanh,
    "Reciprocal": np.reciprocal,
    "IsFinite": np.isfinite,
    "Sigmoid": sigmoid,
    "Relu": lambda x: np.maximum(x, 0),
    "Silu": lambda x: x * sigmoid(x),
    "FastGelu": lambda x: x * sigmoid(1.702 * x),
    "Gelu": lambda x: gelu(x, approximate=True),
}
for name, function in UNARY.items():
    arithmetic(name, "x y:out", lambda a, f=function: f(a.x))
    arithmetic(f"Inplace{name}", "x:out", lambda a, f=function: f(a.x))

BINARY = {
    "Add": ("alpha:scalar", lambda a: a.x + a.alpha * a.other),
    "Sub": ("alpha:scalar", lambda a: a.x - a.alpha * a.other),
    "Mul": ("", lambda a: a.x * a.other),
    "Div": ("", lambda a: a.x / a.other),
}
for name, (extra, function) in BINARY.items():
    for suffix, other in (("", "other"), ("s", "other:scalar")):
        arithmetic(name + suffix, f"x {other} {extra} y:out", function)
        arithmetic(f"Inplace{name}{suffix}", f"x:out {other} {extra}", function)

COMPARISONS = {"Eq": np.equal, "Ne": np.not_equal, "Gt": np.greater, "Lt": np.less}
for name, function in COMPARISONS.items():
    arithmetic(f"{name}Tensor", "x other y:out", lambda a, f=function: f(a.x, a.other))
    arithmetic(f"{name}Scalar", "x other:scalar y:out", lambda a, f=function: f(a.x, a.other))

arithmetic("GeluV2", "x approximate:int y:out", lambda a: gelu(a.x, a.approximate))
arithmetic("Clamp", "x low:scalar high:scalar y:out", lambda a: np.clip(a.x, a.low, a.high))
arithmetic("ClampMin", "x low:scalar y:out", lambda a: np.maximum(a.x, a.low))
arithmetic("Maximum", "x other y:out", lambda a: np.maximum(a.x, a.other))
arithmetic("SWhere", "condition x other y:out", lambda a: np.where(a.condition, a.x, a.other))
arithmetic("Max", "x y:out", lambda a: a.x.max())
arithmetic("Amax", "x dims:ints keep:bool y:out", lambda a: a.x.max(axes(a)))
arithmetic("ReduceSum", "x dims:ints keep:bool dtype:int32 y:out", lambda a: a.x.sum(axes(a)))
arithmetic("PowTensorScalar", "x exponent:scalar y:out", lambda a: a.x**a.exponent)
arithmetic("Rsubs", "x other:scalar alpha:scalar y:out", lambda a: a.other - a.alpha * a.x)
arithmetic("Mean", "x dims:ints keep:bool dtype:int32 y:out", lambda a: a.x.mean(axes(a)))
arithmetic("Cumsum", "x dim:int dtype:int32 y:out", lambda a: a.x.cumsum(a.dim))
arithmetic("IndexAdd", "x dim:int index source alpha:scalar y:out", index_add)
arithmetic("IndexAddV2", "x dim:int index source alpha:scalar mode:int y:out", index_add)

define("BitwiseAndScalar", "x other:scalar y:out", lambda a: a.x & a.other)
define("Cast", "x dtype:int32 y:out", lambda a: a.x)
define("InplaceCopy InplaceFillTensor", "y:out x", lambda a: np.broadcast_to(a.x, a.y.shape))
define("InplaceFillScalar", "y:out value:scalar", lambda a: np.full(a.y.shape, a.value))
define("InplaceZero", "y:out", lambda a: np.zeros(a.y.shape))
define("InplaceOne", "y:out", lambda a: np.ones(a.y.shape))
define("Equal", "x other y:out", lambda a: np.full(a.y.shape, np.array_equal(a.x, a.other)))
define("Arange", "start:scalar end:scalar step:scalar y:out", lambda a: np.arange(a.start, a.end, a.step))
define(
    "ConstantPadNd",
    "x pads:ints value:scalar y:out",
    lambda a: np.pad(
        a.x, np.reshape([*a.pads, *[0, 0] * a.x.ndim], (-1, 2))[: a.x.ndim][::-1], constant_values=a.value
    ),
)
define(
    "Cat", "xs:tensors dim:int y:out", lambda a: np.concatenate([x for x in a.xs if x.size] or [a.y], a.dim)
)
define("Stack", "xs:tensors dim:int y:out", lambda a: np.stack(a.xs, a.dim))
define("IndexSelect", "x dim:int index y:out", lambda a: a.x.take(a.index, a.dim))
define("Repeat", "x repeats:ints y:out", lambda a: np.tile(a.x, a.repeats))
for name, repeats in (("RepeatInterleave", "repeats"), ("RepeatInterleaveInt", "repeats:int")):
    for suffix, dim in (("", ""), ("WithDim", "dim:int")):
        define(name + suffix, f"x {repeats} {dim} size:int y:out", lambda a: a.x.repeat(a.repeats, a.dim))
