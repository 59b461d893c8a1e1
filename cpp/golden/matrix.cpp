#include "golden/matrix.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <thread>

namespace mc2 {
namespace {

// Enough multiplications to pay for starting a thread.
constexpr size_t thread_work = size_t{1} << 18;
// A panel of the right operand stays in the cache while every row of the left one passes over it.
constexpr size_t panel_depth = 64, panel_width = 256;

std::string shape_of(const Matrix& matrix) {
    return std::to_string(matrix.rows) + "x" + std::to_string(matrix.columns);
}

void require_fit(bool fits, const char* operation, const Matrix& a, const Matrix& b) {
    if (!fits)
        throw std::runtime_error("cannot " + (operation + (" " + shape_of(a))) + " and " + shape_of(b));
}

size_t block_size(size_t size, size_t count) {
    if (!count || size % count) {
        throw std::runtime_error(std::to_string(size) + " does not divide by " + std::to_string(count));
    }
    return size / count;
}

template <typename Operation>
void combine(Matrix& target, const Matrix& other, Tile tile, Operation operation) {
    const auto covers = [](size_t count, size_t each, size_t size) {
        return count == 1 || count * each >= size;
    };
    require_fit(tile.rows && tile.columns && covers(other.rows, tile.rows, target.rows) &&
                    covers(other.columns, tile.columns, target.columns),
                "broadcast", target, other);
    for (size_t i = 0; i < target.rows; ++i) {
        const size_t row = other.rows == 1 ? 0 : i / tile.rows;
        for (size_t j = 0; j < target.columns; ++j) {
            target(i, j) = operation(target(i, j), other(row, other.columns == 1 ? 0 : j / tile.columns));
        }
    }
}

void multiply_rows(const Matrix& left, const Matrix& right, Matrix& result, size_t first, size_t end) {
    for (size_t j0 = 0; j0 < right.columns; j0 += panel_width) {
        const size_t width = std::min(panel_width, right.columns - j0);
        for (size_t k0 = 0; k0 < right.rows; k0 += panel_depth) {
            for (size_t i = first; i < end; ++i) {
                double* sums = &result(i, j0);
                for (size_t k = k0; k < std::min(k0 + panel_depth, right.rows); ++k) {
                    const double factor = left(i, k);
                    const double* row = &right.values[k * right.columns + j0];
                    for (size_t j = 0; j < width; ++j) sums[j] += factor * row[j];
                }
            }
        }
    }
}

}  // namespace

Matrix Matrix::reshaped(size_t row_count, size_t column_count) const {
    Matrix result(row_count, column_count);
    require_fit(result.values.size() == values.size(), "match", *this, result);
    result.values = values;
    return result;
}

Matrix Matrix::transposed() const {
    Matrix result(columns, rows);
    for (size_t i = 0; i < rows; ++i) {
        for (size_t j = 0; j < columns; ++j) result(j, i) = (*this)(i, j);
    }
    return result;
}

Matrix Matrix::row_range(size_t first, size_t count) const {
    if (first > rows || count > rows - first) {
        throw std::runtime_error(shape_of(*this) + " lacks " + std::to_string(count) + " rows from " +
                                 std::to_string(first));
    }
    Matrix result(count, columns);
    std::copy_n(values.data() + first * columns, count * columns, result.values.data());
    return result;
}

Matrix Matrix::row_block(size_t index, size_t count) const {
    const size_t size = block_size(rows, count);
    return row_range(index * size, size);
}

Matrix Matrix::column_block(size_t index, size_t count) const {
    return transposed().row_block(index, count).transposed();
}

void Matrix::append_rows(const Matrix& below) {
    if (!rows) columns = below.columns;
    require_fit(columns == below.columns, "stack", *this, below);
    rows += below.rows;
    values.insert(values.end(), below.values.begin(), below.values.end());
}

void Matrix::append_columns(const Matrix& right) {
    Matrix joined = transposed();
    joined.append_rows(right.transposed());
    *this = joined.transposed();
}

void add(Matrix& target, const Matrix& other, Tile tile) { combine(target, other, tile, std::plus<>()); }

void multiply(Matrix& target, const Matrix& other, Tile tile) {
    combine(target, other, tile, std::multiplies<>());
}

Matrix matmul(const Matrix& left, const Matrix& right) {
    require_fit(left.columns == right.rows, "multiply", left, right);
    Matrix result(left.rows, right.columns);
    in_parallel(left.rows, thread_work / (right.values.size() + 1) + 1,
                [&](size_t first, size_t end) { multiply_rows(left, right, result, first, end); });
    return result;
}

void in_parallel(size_t count, size_t grain, const std::function<void(size_t, size_t)>& work) {
    const size_t parts =
        std::max<size_t>(1, std::min<size_t>(count / grain, std::thread::hardware_concurrency()));
    std::vector<std::thread> threads;
    for (size_t part = 1; part < parts; ++part) {
        threads.emplace_back(work, count * part / parts, count * (part + 1) / parts);
    }
    work(0, count / parts);
    for (std::thread& thread : threads) thread.join();
}

}  // namespace mc2
