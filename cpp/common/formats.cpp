#include "common/formats.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace mc2 {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

constexpr Format formats[] = {
    {"fp16", 16, 1, Encoding::ieee, 10, 15},
    {"bf16", 16, 27, Encoding::ieee, 7, 127},
    {"fp32", 32, 0, Encoding::ieee, 23, 127},
    {"fp8_e5m2", 8, 35, Encoding::ieee, 2, 15},
    {"fp8_e4m3fn", 8, 36, Encoding::no_infinity, 3, 7},
    {"fp4_e2m1", 4, 40, Encoding::finite_only, 1, 1},
    {"fp4_e1m2", 4, 41, Encoding::finite_only, 2, 1},
    {"hif8", 8, 34, Encoding::hifloat8},
    {"fp8_e8m0", 8, 37, Encoding::exponent_only},
    // Described as int64, as torch_npu does: the kernels of 910B and 910C refuse uint64.
    {"uint64", 64, 9, Encoding::packed_scale},
    {"int4", 4, 29, Encoding::integer},
    {"int8", 8, 2, Encoding::integer},
    {"int32", 32, 3, Encoding::integer},
    {"int64", 64, 9, Encoding::integer},
};

uint64_t low_bits(int count) { return count == 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

uint64_t infinity_code(const Format& format) {
    return low_bits(format.bits - 1) & ~low_bits(format.mantissa_bits);
}

double float_magnitude(const Format& format, uint64_t code) {
    if (format.encoding == Encoding::ieee && code >= infinity_code(format)) {
        return code == infinity_code(format) ? infinity : not_a_number;
    }
    if (format.encoding == Encoding::no_infinity && code == low_bits(format.bits - 1)) return not_a_number;
    const int exponent = static_cast<int>(code >> format.mantissa_bits);
    const uint64_t leading_one = exponent ? uint64_t{1} << format.mantissa_bits : 0;
    return std::ldexp(static_cast<double>(leading_one | (code & low_bits(format.mantissa_bits))),
                      std::max(exponent, 1) - format.exponent_bias - format.mantissa_bits);
}

// A prefix says how wide the exponent is. The exponent is a sign and a magnitude with an implied leading one.
double hifloat8_magnitude(int code) {
    if (code == 0x6F) return infinity;
    if (code < 8) return code ? std::ldexp(1.0, code - 23) : 0.0;
    const int width = code >= 0x60 ? 4 : code >= 0x40 ? 3 : code >= 0x20 ? 2 : code >= 0x10 ? 1 : 0;
    const int mantissa_bits = std::min(3, 5 - width);
    int exponent = 0;
    if (width) {
        const int top = 1 << (width - 1), field = code >> mantissa_bits;
        exponent = (field & top ? -1 : 1) * (top | (field & (top - 1)));
    }
    const int leading_one = 1 << mantissa_bits;
    return std::ldexp(leading_one | (code & (leading_one - 1)), exponent - mantissa_bits);
}

// The exponent of the binade that holds `value`; subnormals share the lowest one.
int binade(const Format& format, double value) {
    return std::max(std::ilogb(value), 1 - format.exponent_bias);
}

}  // namespace

double Format::decode(uint64_t code) const {
    const bool negative = code >> (bits - 1);
    const uint64_t magnitude = code & low_bits(bits - 1);
    switch (encoding) {
        case Encoding::integer:
            return static_cast<double>(static_cast<int64_t>(negative ? code | ~low_bits(bits) : code));
        case Encoding::exponent_only:
            return code == 0xFF ? not_a_number : std::ldexp(1.0, static_cast<int>(code) - 127);
        case Encoding::packed_scale:
            return format_named("fp32").decode(code & 0xFFFFE000);
        case Encoding::hifloat8:
            if (code == 0x80) return not_a_number;
            return (negative ? -1 : 1) * hifloat8_magnitude(static_cast<int>(magnitude));
        default:
            return (negative ? -1 : 1) * float_magnitude(*this, magnitude);
    }
}

double Format::largest() const {
    if (encoding == Encoding::ieee) return decode(infinity_code(*this) - 1);
    return decode(low_bits(bits - 1) - (encoding == Encoding::no_infinity ? 1 : 0));
}

double Format::round(double value) const {
    if (encoding == Encoding::integer) {
        return std::isnan(value) ? 0 : std::clamp(std::nearbyint(value), -largest() - 1, largest());
    }
    if (!mantissa_bits) throw std::runtime_error(std::string("nothing is rounded to ") + name);
    if (std::isnan(value) || value == 0) return value;
    if (!std::isinf(value)) {
        const int last_place = binade(*this, value) - mantissa_bits;
        value = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
    }
    return std::abs(value) <= largest() ? value : std::copysign(bits >= 16 ? infinity : largest(), value);
}

uint64_t Format::encode(double value) const {
    value = round(value);
    if (encoding == Encoding::integer)
        return static_cast<uint64_t>(static_cast<int64_t>(value)) & low_bits(bits);
    if (encoding != Encoding::ieee) throw std::runtime_error(std::string("no result has the format ") + name);
    if (std::isnan(value)) return infinity_code(*this) | uint64_t{1} << (mantissa_bits - 1);
    const uint64_t sign = uint64_t{std::signbit(value)} << (bits - 1);
    if (std::isinf(value)) return sign | infinity_code(*this);
    const int exponent = binade(*this, value);
    // A normal value's leading one carries into the exponent field.
    const auto significand = static_cast<uint64_t>(std::ldexp(std::abs(value), mantissa_bits - exponent));
    return sign | ((static_cast<uint64_t>(exponent + exponent_bias - 1) << mantissa_bits) + significand);
}

const Format& format_named(const std::string& name) {
    for (const Format& format : formats) {
        if (name == format.name) return format;
    }
    throw std::runtime_error("unknown number format " + name);
}

}  // namespace mc2
