// The number formats of the MC2 operators, under the names that workbooks give them.
#pragma once

#include <cstdint>
#include <string>

namespace mc2 {

enum class Encoding { integer, ieee, no_infinity, finite_only, hifloat8, exponent_only, packed_scale };

struct Format {
    const char* name;
    int bits;
    int acl_dtype;
    Encoding encoding;
    int mantissa_bits = 0;
    int exponent_bias = 0;

    double decode(uint64_t code) const;
    // The nearest value, ties to even. Floats of 16 bits or more overflow to infinity; all else saturates.
    double round(double value) const;
    // The code of the nearest value, for the formats that results have: integers, fp16, bf16 and fp32.
    uint64_t encode(double value) const;
    double largest() const;
};

const Format& format_named(const std::string& name);

}  // namespace mc2
