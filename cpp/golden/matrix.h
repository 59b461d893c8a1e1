// Row-major matrices of doubles. A tensor is a matrix whose rows are all its axes but the last.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace mc2 {

struct Matrix {
    size_t rows = 0, columns = 0;
    std::vector<double> values;

    Matrix() = default;
    Matrix(size_t row_count, size_t column_count)
        : rows(row_count), columns(column_count), values(rows * columns) {}

    double& operator()(size_t row, size_t column) { return values[row * columns + column]; }
    double operator()(size_t row, size_t column) const { return values[row * columns + column]; }

    Matrix reshaped(size_t row_count, size_t column_count) const;
    Matrix transposed() const;
    Matrix row_range(size_t first, size_t count) const;
    // Block `index` of `count` equal ones.
    Matrix row_block(size_t index, size_t count) const;
    Matrix column_block(size_t index, size_t count) const;
    void append_rows(const Matrix& below);
    void append_columns(const Matrix& right);
};

// The rows and columns that share one element of a smaller matrix.
struct Tile {
    size_t rows = 1, columns = 1;
};

// These change `target`. An axis of `other` has one element for each tile, or a single one for all of them.
void add(Matrix& target, const Matrix& other, Tile tile = {});
void multiply(Matrix& target, const Matrix& other, Tile tile = {});

Matrix matmul(const Matrix& left, const Matrix& right);

// Shares 0..count out among the cores, as ranges of at least `grain`. `work` must not throw.
void in_parallel(size_t count, size_t grain, const std::function<void(size_t first, size_t end)>& work);

}  // namespace mc2
