// A matmul, plain or quantised, before or after an even all-to-all.
#include <algorithm>
#include <cmath>

#include "golden/case.h"

namespace mc2 {
namespace {

// Whether the rank has this scale, and it applies to the finished sums.
bool scales_sums(const Rank& rank, const std::string& name) {
    const TensorFile* scale = rank.find(name);
    return scale && scale->format->encoding != Encoding::exponent_only;
}

Matrix as_column(const Matrix& values) { return values.reshaped(values.values.size(), 1); }

// left @ x2, with the rank's bias and x2_scale. `row_scales` may be empty.
Matrix finished(const Matrix& left, const Matrix& row_scales, const Rank& rank) {
    Matrix result = matmul(left, rank.dequantized("x2"));
    const bool bias_is_scaled = rank.tensor("x2").format->encoding != Encoding::integer;
    if (rank.find("bias") && bias_is_scaled) add(result, rank.values("bias"));
    if (row_scales.rows) multiply(result, row_scales);
    if (scales_sums(rank, "x2_scale")) multiply(result, rank.values("x2_scale"));
    if (rank.find("bias") && !bias_is_scaled) add(result, rank.values("bias"));
    return result;
}

// Replaces each row by its codes, and returns the scales.
Matrix quantise_rows(Matrix& rows, const Format& format) {
    Matrix scales(rows.rows, 1);
    for (size_t i = 0; i < rows.rows; ++i) {
        double peak = 0;
        for (size_t j = 0; j < rows.columns; ++j) peak = std::max(peak, std::abs(rows(i, j)));
        scales(i, 0) = peak / format.largest();
        if (peak == 0) continue;
        for (size_t j = 0; j < rows.columns; ++j) rows(i, j) = format.round(rows(i, j) / scales(i, 0));
    }
    return scales;
}

}  // namespace

void matmul_all_to_all(const Ranks& ranks) {
    std::vector<Matrix> received(ranks.size());
    for (const Rank& source : ranks) {
        const Matrix scales =
            scales_sums(source, "x1_scale") ? as_column(source.values("x1_scale")) : Matrix();
        const Matrix sent = finished(source.dequantized("x1"), scales, source);
        for (size_t r = 0; r < ranks.size(); ++r) received[r].append_rows(sent.column_block(r, ranks.size()));
    }
    for (size_t r = 0; r < ranks.size(); ++r) ranks[r].put("output", received[r]);
}

void all_to_all_matmul(const Ranks& ranks) {
    std::vector<Matrix> codes(ranks.size()), values(ranks.size());
    for (const Rank& source : ranks) {
        const Matrix sent = source.codes("x1"), meant = source.dequantized("x1");
        for (size_t r = 0; r < ranks.size(); ++r) {
            codes[r].append_columns(sent.row_block(r, ranks.size()));
            values[r].append_columns(meant.row_block(r, ranks.size()));
        }
    }
    for (size_t r = 0; r < ranks.size(); ++r) {
        const Rank& rank = ranks[r];
        Matrix scales;
        if (rank.options.has("codes")) {
            if (rank.find("x1_scale")) multiply(values[r], rank.values("x1_scale"));
            const Format& format = format_named(rank.options.text("codes"));
            scales = quantise_rows(values[r], format);
        } else if (scales_sums(rank, "x1_scale")) {
            scales = as_column(rank.values("x1_scale")).row_block(r, ranks.size());
        }
        rank.put("output", finished(values[r], scales, rank));
        rank.put_codes("all_to_all_out", codes[r]);
    }
}

}  // namespace mc2
