#include "golden/low_bit_sums.h"

#include <algorithm>
#include <cmath>

namespace mc2 {

Matrix through_int8(Matrix values, const Matrix& scales) {
    const Format &fp16 = format_named("fp16"), &int8 = format_named("int8");
    const Matrix steps = scales.reshaped(1, values.columns);
    for (size_t i = 0; i < values.rows; ++i) {
        for (size_t j = 0; j < values.columns; ++j) {
            values(i, j) = int8.round(fp16.round(values(i, j) / steps(0, j))) * steps(0, j);
        }
    }
    return values;
}

Matrix through_fp8(Matrix values, const Format& format) {
    constexpr size_t run = 128;
    for (size_t i = 0; i < values.rows; ++i) {
        for (size_t first = 0; first < values.columns; first += run) {
            const size_t end = std::min(first + run, values.columns);
            double peak = 0;
            for (size_t j = first; j < end; ++j) peak = std::max(peak, std::abs(values(i, j)));
            const double factor = peak == 0 ? 1 : format.largest() / peak;
            for (size_t j = first; j < end; ++j) values(i, j) = format.round(values(i, j) * factor) / factor;
        }
    }
    return values;
}

}  // namespace mc2
