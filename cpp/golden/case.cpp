#include "golden/case.h"

#include <cstring>
#include <stdexcept>

namespace mc2 {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
              "elements are copied into the low bytes of an integer");

// Enough conversions to pay for starting a thread.
constexpr size_t thread_elements = size_t{1} << 15;

// An MX scale is stored with its blocks in pairs, on an axis of their own.
Sizes without_pairs(const TensorFile& tensor) {
    Sizes shape = tensor.shape;
    if (tensor.format->encoding == Encoding::exponent_only && shape.size() > 1) {
        shape[shape.size() - 2] *= shape.back();
        shape.pop_back();
    }
    return shape;
}

size_t batches_of(const Sizes& shape) {
    return shape.size() > 2 ? product({shape.begin(), shape.end() - 2}) : 1;
}

// The operand's batches each have their own scales, or share those of the first, or count as further rows.
void apply(void (*operation)(Matrix&, const Matrix&, Tile), Matrix& operand, const TensorFile& operand_file,
           const TensorFile& file, const Sizes& block) {
    if (block.size() != 2) throw std::runtime_error("the block of " + file.name + " needs two sizes");
    if (operand.values.empty()) return;
    const Matrix other = read_values(file);
    const Tile tile{block[0] ? block[0] : operand.rows, block[1] ? block[1] : operand.columns};
    const size_t own_batches = batches_of(without_pairs(file)), batches = batches_of(operand_file.shape);
    if (own_batches == 1 && other.rows * tile.rows >= operand.rows) return operation(operand, other, tile);
    Matrix result;
    for (size_t batch = 0; batch < batches; ++batch) {
        Matrix part = operand.row_block(batch, batches);
        operation(part, other.row_block(batch % own_batches, own_batches), tile);
        result.append_rows(part);
    }
    operand = result;
}

}  // namespace

Matrix read_codes(const TensorFile& tensor) {
    const Bytes content = tensor.read();
    const auto bits = static_cast<size_t>(tensor.format->bits);
    const size_t row_bytes = tensor.row_bytes();
    Matrix stored(tensor.rows(), tensor.columns());
    for (size_t i = 0; i < stored.rows; ++i) {
        for (size_t j = 0; j < stored.columns; ++j) {
            uint64_t code = 0;
            std::memcpy(&code, &content[i * row_bytes + j * bits / 8], (bits + 7) / 8);
            if (bits == 4) code = code >> (j % 2 * 4) & 15;
            // As a signed number, so that a double holds a negative int64 exactly.
            stored(i, j) = static_cast<double>(static_cast<int64_t>(code));
        }
    }
    const Sizes shape = without_pairs(tensor);
    if (shape != tensor.shape)
        stored = stored.reshaped(product({shape.begin(), shape.end() - 1}), shape.back());
    if (tensor.swapped.empty()) return stored;
    Matrix logical;
    const size_t batches = batches_of(shape);
    for (size_t batch = 0; batch < batches; ++batch)
        logical.append_rows(stored.row_block(batch, batches).transposed());
    return logical;
}

Matrix decoded(Matrix codes, const Format& format) {
    in_parallel(codes.values.size(), thread_elements, [&](size_t first, size_t end) {
        for (size_t i = first; i < end; ++i) {
            codes.values[i] = format.decode(static_cast<uint64_t>(static_cast<int64_t>(codes.values[i])));
        }
    });
    return codes;
}

Matrix read_values(const TensorFile& tensor) { return decoded(read_codes(tensor), *tensor.format); }

void write_codes(const TensorFile& tensor, const Matrix& codes) {
    const Matrix stored = codes.reshaped(tensor.rows(), tensor.columns());
    const auto bits = static_cast<size_t>(tensor.format->bits);
    const size_t row_bytes = tensor.row_bytes();
    Bytes content(tensor.bytes());
    for (size_t i = 0; i < stored.rows; ++i) {
        for (size_t j = 0; j < stored.columns; ++j) {
            auto code = static_cast<int64_t>(stored(i, j));
            uint8_t* place = &content[i * row_bytes + j * bits / 8];
            if (bits == 4) code = *place | code << (j % 2 * 4);
            std::memcpy(place, &code, (bits + 7) / 8);
        }
    }
    tensor.write(content);
}

void write_values(const TensorFile& tensor, const Matrix& values) {
    Matrix codes = values;
    for (double& each : codes.values)
        each = static_cast<double>(static_cast<int64_t>(tensor.format->encode(each)));
    write_codes(tensor, codes);
}

Matrix Rank::dequantized(const std::string& operand) const {
    Matrix result = values(operand);
    for (const std::string role : {"offset", "scale"}) {
        for (const Line& input : lines("input")) {
            if (!input.has("block") || input.text("applies_to") != operand || input.text("role") != role)
                continue;
            apply(role == "offset" ? add : multiply, result, tensor(operand), tensor(input.text("name")),
                  input.sizes("block"));
        }
    }
    return result;
}

void Rank::put(const std::string& name, const Matrix& result) const {
    if (const TensorFile* output = find(name)) write_values(*output, result);
}

void Rank::put_codes(const std::string& name, const Matrix& result) const {
    if (const TensorFile* output = find(name)) write_codes(*output, result);
}

void compute(const Folders& folders) {
    static const std::map<std::string, void (*)(const Ranks&)> families = {
        {"all_reduce", all_reduce},
        {"all_reduce_add_rms_norm", all_reduce_add_rms_norm},
        {"reduce_scatter", reduce_scatter},
        {"all_gather_matmul", all_gather_matmul},
        {"matmul_all_to_all", matmul_all_to_all},
        {"all_to_all_matmul", all_to_all_matmul},
        {"grouped_matmul_all_reduce", grouped_matmul_all_reduce},
        {"all_to_all_v_grouped_matmul", all_to_all_v_grouped_matmul},
        {"grouped_matmul_all_to_all_v", grouped_matmul_all_to_all_v},
        {"all_to_all_all_gather_batch_matmul", all_to_all_all_gather_batch_matmul},
        {"batch_matmul_reduce_scatter_all_to_all", batch_matmul_reduce_scatter_all_to_all},
        {"engram_fetch", engram_fetch},
        {"engram_fetch_grad", engram_fetch_grad},
    };
    const std::vector<Manifest> manifests = read_manifests(folders);
    const Ranks ranks(manifests.begin(), manifests.end());
    const std::string& family = ranks[0].options.text("family");
    if (!families.count(family)) throw std::runtime_error("there is no golden for the family " + family);
    families.at(family)(ranks);
}

}  // namespace mc2
