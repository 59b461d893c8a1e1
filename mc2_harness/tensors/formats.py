"""The number formats of the MC2 operators, under the names that workbooks give them."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mc2_harness.cases.values import dtype as dtype_name
from mc2_harness.tensors import codecs

MX_BLOCK = 32


@dataclass(frozen=True)
class Format:
    """One number format, as values on the host and as the bytes that a kernel receives."""

    name: str
    bits: int
    host: torch.dtype = field(repr=False)
    """Holds every value exactly."""
    stored: torch.dtype = field(repr=False)
    """What a kernel receives."""
    code: int | None = field(repr=False)
    """torch_npu's dtype code, where the stored dtype does not name the format."""
    mantissa_bits: int = field(repr=False)
    """Explicit fraction bits: 0 for integers, and the most that any value has for the tapered hif8."""
    largest: float = field(repr=False)
    smallest: float = field(repr=False)
    """The least positive value."""
    _codec: codecs.Codec = field(repr=False, compare=False)

    @property
    def is_float(self) -> bool:
        return self.host.is_floating_point

    @property
    def unit_roundoff(self) -> float:
        return 2.0 ** -(self.mantissa_bits + 1) if self.is_float else 0.0

    def round(self, values: Tensor) -> Tensor:
        """The values that this format can hold, in the host dtype. May return `values` itself.

        Floats go through fp32 to the nearest value, ties to even (in hif8, by its definition, away from
        zero). Those of 8 bits or fewer saturate, but keep NaN and infinity if they have them. Integers
        truncate toward zero and saturate. The two scale formats, e8m0 and the packed one, truncate.
        """
        return self._codec.round(values)

    def encode(self, values: Tensor) -> Tensor:
        """Host values as stored. 4-bit formats pack pairs along the last axis, padded with a zero."""
        return self._codec.encode(values)

    def decode(self, stored: Tensor) -> Tensor:
        """The host values of a stored tensor. The last axis of a 4-bit format doubles."""
        return self._codec.decode(stored)


def _wide_float(name: str, dtype: torch.dtype) -> Format:
    info = torch.finfo(dtype)
    mantissa_bits = -int(math.log2(info.eps))
    smallest = info.tiny * info.eps
    return Format(
        name, info.bits, dtype, dtype, None, mantissa_bits, info.max, smallest, codecs.Native(dtype)
    )


def _integer(name: str, dtype: torch.dtype) -> Format:
    info = torch.iinfo(dtype)
    return Format(name, info.bits, dtype, dtype, None, 0, info.max, 1, codecs.Native(dtype))


def _small_float(
    name: str, library_name: str, code: int | None, mantissa_bits: int, largest: float, smallest: float
) -> Format:
    bits = 4 if name.startswith("fp4") else 8
    stored = getattr(torch, library_name) if code is None else torch.uint8
    lowest = -largest if mantissa_bits else smallest  # e8m0 has neither a sign nor a zero
    codec = codecs.SmallFloat(library_name, bits, stored, lowest, largest)
    return Format(name, bits, torch.bfloat16, stored, code, mantissa_bits, largest, smallest, codec)


FP16 = _wide_float("fp16", torch.float16)
BF16 = _wide_float("bf16", torch.bfloat16)
FP32 = _wide_float("fp32", torch.float32)
INT4 = Format("int4", 4, torch.int8, torch.int8, 285, 0, 7, 1, codecs.Int4())
INT8 = _integer("int8", torch.int8)
INT32 = _integer("int32", torch.int32)
INT64 = _integer("int64", torch.int64)
E4M3 = _small_float("fp8_e4m3fn", "float8_e4m3fn", None, 3, 448.0, 2.0**-9)
E5M2 = _small_float("fp8_e5m2", "float8_e5m2", None, 2, 57344.0, 2.0**-16)
E8M0 = _small_float("fp8_e8m0", "float8_e8m0", 293, 0, 2.0**127, 2.0**-127)
HIF8 = _small_float("hif8", "hifloat8", 290, 3, 32768.0, 2.0**-22)
E2M1 = _small_float("fp4_e2m1", "float4_e2m1", 296, 1, 6.0, 0.5)
E1M2 = _small_float("fp4_e1m2", "float4_e1m2", 297, 2, 1.75, 0.25)
PACKED_SCALE = Format(
    "uint64", 64, torch.float32, torch.int64, None, 10, 2.0**128 - 2.0**117, 2.0**-136, codecs.PackedScale()
)

FORMATS = {
    fmt.name: fmt
    for fmt in (FP16, BF16, FP32, INT4, INT8, INT32, INT64, E4M3, E5M2, E8M0, HIF8, E2M1, E1M2, PACKED_SCALE)
}

Dtype = str | torch.dtype | Format

# A torch dtype reaches an `int` argument as its ScalarType number. torch_npu's own codes are ACL's plus 256.
_BY_CODE = {
    1: INT8,
    3: INT32,
    4: INT64,
    5: FP16,
    6: FP32,
    15: BF16,
    23: E5M2,
    24: E4M3,
    256: FP32,
    257: FP16,
    258: INT8,
    259: INT32,
    265: INT64,
    283: BF16,
    291: E5M2,
    292: E4M3,
    **{fmt.code: fmt for fmt in FORMATS.values() if fmt.code is not None},
}
_BY_DTYPE = {fmt.stored: fmt for fmt in (FP16, BF16, FP32, INT8, INT32, INT64, E4M3, E5M2)}


def as_format(dtype: Dtype) -> Format:
    """Takes every spelling that a workbook may use. Raises ValueError for another."""
    return dtype if isinstance(dtype, Format) else FORMATS[dtype_name(str(dtype))]


def format_named_by(dtype: torch.dtype | int) -> Format:
    """The format of a torch dtype or of a dtype code. Raises ValueError if there is none."""
    found = _BY_CODE.get(dtype) if isinstance(dtype, int) else _BY_DTYPE.get(dtype)
    if found is None:
        raise ValueError(f"dtype {dtype} names no number format of the MC2 operators")
    return found


def mx_scales(values: Tensor, element: Format) -> Tensor:
    """The e8m0 scale of each 32 values along the last axis, as host values of shape [..., 2 * ceil(K / 64)].

    A scale brings its block's largest magnitude into the top binade of the `element` format.
    """
    padded = values.float().abs()
    if missing := -values.shape[-1] % (2 * MX_BLOCK):
        padded = torch.nn.functional.pad(padded, (0, missing))
    blocks = padded.unflatten(-1, (padded.shape[-1] // MX_BLOCK, MX_BLOCK))
    # amax is ten times slower unless its result lies in memory as its operand does.
    is_transposed = padded.ndim > 1 and padded.stride(-1) != 1
    peaks = blocks.movedim(-3, -1).amax(-2).mT if is_transposed else blocks.amax(-1)
    # fp32 and e8m0 have the same exponent bias, and a NaN's sign bit may survive amax.
    exponents = (peaks.view(torch.int32) >> 23 & 0xFF) - math.floor(math.log2(element.largest))
    return E8M0.decode(exponents.clamp(0, 254).to(torch.uint8))
