import math

import en_dtypes
import numpy as np
import pytest
import torch

from mc2_harness.tensors.formats import E8M0, FORMATS, PACKED_SCALE, format_named_by, mx_scales

EN_DTYPES = {
    "hif8": en_dtypes.hifloat8,
    "fp8_e8m0": en_dtypes.float8_e8m0,
    "fp4_e2m1": en_dtypes.float4_e2m1,
    "fp4_e1m2": en_dtypes.float4_e1m2,
}
SIGNED = ["fp8_e4m3fn", "fp8_e5m2", "hif8", "fp4_e2m1", "fp4_e1m2"]
INF, NAN = math.inf, math.nan


def assert_same(actual, expected):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


def every_value(name):
    codes = np.arange(1 << FORMATS[name].bits, dtype=np.uint8)
    if name in EN_DTYPES:
        return torch.from_numpy(codes.view(EN_DTYPES[name]).astype(np.float32))
    return torch.from_numpy(codes).view(FORMATS[name].stored).float()


@pytest.mark.parametrize("name", [*SIGNED, "fp8_e8m0"])
def test_every_code_decodes_and_encodes(name):
    fmt, values = FORMATS[name], every_value(name)
    codes = torch.arange(len(values), dtype=torch.uint8)
    stored = (codes[0::2] + 16 * codes[1::2] if fmt.bits == 4 else codes).view(fmt.stored)
    assert fmt.decode(stored).dtype == fmt.host
    assert_same(fmt.decode(stored), values)
    assert_same(fmt.round(values), values)
    encoded = fmt.encode(values.to(fmt.host))
    assert encoded.dtype == fmt.stored
    number = slice(None) if fmt.bits == 4 else ~values.isnan()
    assert torch.equal(encoded.view(torch.uint8)[number], stored.view(torch.uint8)[number])
    positive = values[values.isfinite() & (values > 0)]
    assert (fmt.smallest, fmt.largest) == (positive.min().item(), positive.max().item())


@pytest.mark.parametrize("name", SIGNED)
def test_rounding_agrees_with_the_library_on_and_beside_every_tie(name):
    fmt, values = FORMATS[name], every_value(name)
    ladder = values[values.isfinite()].unique()
    ties = (ladder[1:] + ladder[:-1]) / 2
    probes = torch.cat([ties, ties.nextafter(ladder[1:]), ties.nextafter(ladder[:-1])])
    if name in EN_DTYPES:
        expected = probes.numpy().astype(EN_DTYPES[name]).astype(np.float32)
    else:
        expected = probes.to(fmt.stored).float()
    assert_same(fmt.round(probes), expected)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("fp8_e4m3fn", [1e9, -INF, NAN, 17, 19], [448, -448, NAN, 16, 20]),
        ("fp8_e5m2", [1e9, -INF, NAN], [57344, -INF, NAN]),
        ("hif8", [1e9, -INF, NAN, 1.0625], [32768, -INF, NAN, 1.125]),
        ("fp4_e2m1", [1e9, -INF, NAN, 2.5, 0.75], [6, -6, 0, 2, 1]),
        ("fp8_e8m0", [0, -1, INF, NAN, 1.9], [2.0**-127, 2.0**-127, 2.0**127, NAN, 1]),
        ("fp16", [1e9, 2049, 2051], [INF, 2048, 2052]),
        ("int4", [7.9, 100, -100, -1.9, NAN], [7, 7, -8, -1, 0]),
        ("int8", [127.9, INF, -1e9, -0.9], [127, 127, -128, 0]),
        ("int32", [1e20, -1e20, 5.5], [2**31 - 1, -(2**31), 5]),
        ("int64", [1e30, -1e30], [2**63 - 1, -(2**63)]),
        ("uint64", [1 + 2**-10 + 2**-11, -1 - 2**-11], [1 + 2**-10, -1]),
    ],
)
def test_rounding_at_the_edges(name, values, expected):
    rounded = FORMATS[name].round(torch.tensor(values, dtype=torch.float32))
    assert rounded.dtype == FORMATS[name].host
    assert_same(rounded, expected)


def test_int4_packs_the_earlier_value_low_and_pads_with_zero():
    int4 = FORMATS["int4"]
    stored = int4.encode(torch.tensor([[1, -2, -8], [7, 0, -1]], dtype=torch.int8))
    assert stored.view(torch.uint8).tolist() == [[0xE1, 0x08], [0x07, 0x0F]]
    assert int4.decode(stored).tolist() == [[1, -2, -8, 0], [7, 0, -1, 0]]


def test_a_packed_scale_holds_the_float_bits_and_bit_46():
    stored = PACKED_SCALE.encode(torch.tensor([1.0, -0.1]))
    assert stored.tolist() == [0x4000_3F80_0000, 0x4000_BDCC_C000]
    assert_same(PACKED_SCALE.decode(stored), [1.0, -0.0999755859375])


@pytest.mark.parametrize("name", FORMATS)
def test_empty_and_transposed_tensors_survive_a_round_trip(name):
    fmt = FORMATS[name]
    for values in (torch.empty(0, 4), torch.arange(24.0).view(4, 6).t()):
        assert_same(fmt.decode(fmt.encode(fmt.round(values))), fmt.round(values))


@pytest.mark.parametrize(
    ("name", "emax"), [("fp8_e4m3fn", 8), ("fp8_e5m2", 15), ("fp4_e2m1", 2), ("fp4_e1m2", 0)]
)
def test_mx_scales_follow_each_block_and_pad_to_an_even_count(name, emax):
    values = torch.zeros(1, 130)
    values[0, [31, 32, 96, 129]] = torch.tensor([-7.99, 8, 1e-45, 0.3])
    tiny = 2.0**-127
    expected = [2.0 ** (2 - emax), 2.0 ** (3 - emax), tiny, tiny, 2.0 ** (-2 - emax), tiny]
    assert_same(mx_scales(values, FORMATS[name]), [expected])


def test_a_code_names_the_format_that_the_dtype_does_not():
    raw = torch.zeros(2, dtype=torch.uint8)
    assert format_named_by(293) is E8M0
    assert format_named_by(raw.half().dtype).unit_roundoff == 2**-11
    assert format_named_by(raw.char().dtype).unit_roundoff == 0
    with pytest.raises(ValueError, match=r"torch\.uint8 names no number format"):
        format_named_by(raw.dtype)
