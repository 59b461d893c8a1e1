// The families with one matmul, or none, and one collective over all the ranks.
#include <cmath>

#include "golden/case.h"
#include "golden/low_bit_sums.h"

namespace mc2 {
namespace {

// The scale that belongs to a whole row or column of the product, if the rank has one by any of these names.
const TensorFile* outer_scale(const Rank& rank, const std::string& name, const std::string& other_name) {
    for (const Line& input : rank.lines("input")) {
        const std::string& found = input.text("name");
        if ((found == name || found == other_name) && !input.has("block")) return &rank.tensor(found);
    }
    return nullptr;
}

const TensorFile* row_scale(const Rank& rank) { return outer_scale(rank, "x1scale", "pertoken_scale"); }

bool is_per_tensor(const Rank& rank) {
    const TensorFile* scale = rank.find("x1scale");
    return scale && scale->shape == Sizes{1};
}

// The cube unit takes the product of two per-tensor scales as one packed scale.
Matrix packed_product(const Rank& rank) {
    Matrix scale = rank.values("x1scale").reshaped(1, 1);
    multiply(scale, rank.values("x2scale"));
    scale(0, 0) = format_named("uint64").decode(format_named("fp32").encode(scale(0, 0)));
    return scale;
}

// left @ right, with the scale of each row, and with the rank's own bias, column scale and x3.
Matrix term(const Matrix& left, const TensorFile* rows, const Matrix& right, const Rank& rank) {
    Matrix result = matmul(left, right);
    const TensorFile* bias = rank.find("bias");
    const bool bias_is_scaled =
        bias && (!rank.find("x2scale") || is_per_tensor(rank) || bias->format->encoding == Encoding::integer);
    if (bias_is_scaled) add(result, read_values(*bias));
    if (is_per_tensor(rank)) {
        multiply(result, packed_product(rank));
    } else {
        if (rows) multiply(result, read_values(*rows).reshaped(product(rows->shape), 1));
        const TensorFile* columns = outer_scale(rank, "x2scale", "dequant_scale");
        if (columns) multiply(result, read_values(*columns).reshaped(1, product(columns->shape)));
    }
    if (bias && !bias_is_scaled) add(result, read_values(*bias));
    if (rank.find("x3")) add(result, rank.values("x3"));
    return result;
}

Matrix local_term(const Rank& rank) {
    if (rank.find("x")) return rank.dequantized("x");
    return term(rank.dequantized("x1"), row_scale(rank), rank.dequantized("x2"), rank);
}

Matrix as_received(Matrix values, const Rank& rank, const std::string& int8_scale) {
    if (rank.find(int8_scale)) return through_int8(std::move(values), rank.values(int8_scale));
    if (rank.options.has("communication")) {
        return through_fp8(std::move(values), format_named(rank.options.text("communication")));
    }
    return values;
}

Matrix sum_of_terms(const Ranks& ranks) {
    Matrix sum = as_received(local_term(ranks[0]), ranks[0], "commquant_scale1");
    for (size_t r = 1; r < ranks.size(); ++r)
        add(sum, as_received(local_term(ranks[r]), ranks[r], "commquant_scale1"));
    return as_received(std::move(sum), ranks[0], "commquant_scale2");
}

// Joins the ranks' parts within each of `batches` batches.
Matrix gathered(const std::vector<Matrix>& parts, size_t batches) {
    Matrix result(0, parts[0].columns);
    for (size_t batch = 0; batch < batches; ++batch) {
        for (const Matrix& part : parts) result.append_rows(part.row_block(batch, batches));
    }
    return result;
}

}  // namespace

void all_reduce(const Ranks& ranks) {
    const Matrix sum = sum_of_terms(ranks);
    for (const Rank& rank : ranks) rank.put("output", sum);
}

void all_reduce_add_rms_norm(const Ranks& ranks) {
    const Matrix sum = sum_of_terms(ranks);
    for (const Rank& rank : ranks) {
        Matrix y = sum;
        add(y, rank.values("residual"));
        rank.put("y", y);
        rank.put("new_residual", y);
        Matrix factors(y.rows, 1);
        for (size_t i = 0; i < y.rows; ++i) {
            double squares = 0;
            for (size_t j = 0; j < y.columns; ++j) squares += y(i, j) * y(i, j);
            const double mean = squares / static_cast<double>(y.columns);
            factors(i, 0) = 1 / std::sqrt(mean + rank.options.real("epsilon"));
        }
        multiply(y, factors);
        multiply(y, rank.values("gamma"));
        rank.put("norm", y);
    }
}

void reduce_scatter(const Ranks& ranks) {
    const Matrix sum = sum_of_terms(ranks);
    for (size_t r = 0; r < ranks.size(); ++r) ranks[r].put("output", sum.row_block(r, ranks.size()));
}

void all_gather_matmul(const Ranks& ranks) {
    const Line& options = ranks[0].options;
    const size_t batches =
        options.has("gather_axis") && options.size("gather_axis") ? ranks[0].tensor("x1").shape.at(0) : 1;
    std::vector<Matrix> lefts, codes, scale_codes;
    for (const Rank& source : ranks) {
        lefts.push_back(source.dequantized("x1"));
        codes.push_back(source.codes("x1"));
        if (const TensorFile* scale = row_scale(source)) {
            scale_codes.push_back(read_codes(*scale).reshaped(product(scale->shape), 1));
        }
    }
    for (const Rank& rank : ranks) {
        const Matrix right = rank.dequantized("x2");
        std::vector<Matrix> parts;
        for (size_t s = 0; s < ranks.size(); ++s)
            parts.push_back(term(lefts[s], row_scale(ranks[s]), right, rank));
        rank.put("output", gathered(parts, batches));
        rank.put_codes("gather_out", gathered(codes, batches));
        if (rank.find("gather_pertoken")) rank.put_codes("gather_pertoken", gathered(scale_codes, batches));
    }
}

}  // namespace mc2
