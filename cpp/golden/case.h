// A saved case as the families see it: every rank's tensors, as matrices in their logical shapes.
#pragma once

#include "common/manifest.h"
#include "golden/matrix.h"

namespace mc2 {

// Each element's bits as a number. Copied outputs are moved in this form, so that even a NaN keeps its bits.
Matrix read_codes(const TensorFile& tensor);
Matrix decoded(Matrix codes, const Format& format);
Matrix read_values(const TensorFile& tensor);
void write_codes(const TensorFile& tensor, const Matrix& codes);
void write_values(const TensorFile& tensor, const Matrix& values);

struct Rank : Manifest {
    explicit Rank(const Manifest& manifest) : Manifest(manifest), options(line("golden")) {}

    Matrix values(const std::string& name) const { return read_values(tensor(name)); }
    Matrix codes(const std::string& name) const { return read_codes(tensor(name)); }
    // (operand + offset) * scale, with those of its offsets and scales that apply element by element.
    Matrix dequantized(const std::string& operand) const;

    // These write only the outputs that the case asks for.
    void put(const std::string& name, const Matrix& values) const;
    void put_codes(const std::string& name, const Matrix& codes) const;

    Line options;
};

using Ranks = std::vector<Rank>;

// The families. Each writes the outputs of every rank.
void all_reduce(const Ranks& ranks);
void all_reduce_add_rms_norm(const Ranks& ranks);
void reduce_scatter(const Ranks& ranks);
void all_gather_matmul(const Ranks& ranks);
void matmul_all_to_all(const Ranks& ranks);
void all_to_all_matmul(const Ranks& ranks);
void grouped_matmul_all_reduce(const Ranks& ranks);
void all_to_all_v_grouped_matmul(const Ranks& ranks);
void grouped_matmul_all_to_all_v(const Ranks& ranks);
void all_to_all_all_gather_batch_matmul(const Ranks& ranks);
void batch_matmul_reduce_scatter_all_to_all(const Ranks& ranks);
void engram_fetch(const Ranks& ranks);
void engram_fetch_grad(const Ranks& ranks);

// Runs the family that the manifests name.
void compute(const Folders& folders);

}  // namespace mc2
