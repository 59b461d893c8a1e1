// Usage: mc2_tests EMPTY_FOLDER. The families are also checked against the Python goldens, by the aclnn
// scene.
#include <cmath>
#include <cstdio>
#include <stdexcept>

#include "golden/case.h"
#include "golden/low_bit_sums.h"

namespace {

using namespace mc2;
using Values = std::vector<double>;

int failures = 0;

void check(bool holds, const char* claim, int line) {
    if (!holds) std::fprintf(stderr, "line %d: %s\n", line, claim);
    failures += !holds;
}

bool refuses(const std::function<void()>& action, const std::string& reason) {
    try {
        action();
    } catch (const std::runtime_error& error) {
        return std::string(error.what()).find(reason) != std::string::npos;
    }
    return false;
}

#define CHECK(...) check((__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define CHECK_REFUSED(action, reason) CHECK(refuses([&] { action; }, reason))

Matrix matrix(size_t rows, const Values& values) {
    Matrix result(rows, values.size() / rows);
    result.values = values;
    return result;
}

void test_decoding() {
    const struct {
        const char* format;
        uint64_t code;
        double value;
    } known[] = {
        {"fp16", 0x7BFF, 65504},
        {"fp16", 1, 0x1p-24},
        {"bf16", 0xC040, -3},
        {"fp32", 0x3FC00000, 1.5},
        {"fp8_e4m3fn", 0x7E, 448},
        {"fp8_e5m2", 0x7B, 57344},
        {"fp8_e5m2", 0xFC, -HUGE_VAL},
        {"fp4_e2m1", 15, -6},
        {"fp4_e1m2", 7, 1.75},
        {"fp4_e1m2", 1, 0.25},
        {"fp8_e8m0", 0, 0x1p-127},
        {"hif8", 1, 0x1p-22},
        {"hif8", 0x09, 1.125},
        {"hif8", 0x98, -0.5},
        {"hif8", 0x2F, 15},
        {"hif8", 0x51, 0.078125},
        {"hif8", 0x6E, 32768},
        {"hif8", 0x7E, 0x1p-15},
        {"int4", 8, -8},
        {"int64", ~uint64_t{0}, -1},
        {"uint64", 0x40003FC01FFF, 1.5},
    };
    for (const auto& each : known)
        check(format_named(each.format).decode(each.code) == each.value, each.format, __LINE__);
    CHECK(std::isnan(format_named("fp8_e4m3fn").decode(0x7F)));
    CHECK(std::isnan(format_named("hif8").decode(0x80)));
    CHECK(std::isnan(format_named("fp8_e8m0").decode(0xFF)));
    CHECK_REFUSED(format_named("fp12"), "fp12");
}

void test_rounding() {
    const Format &fp16 = format_named("fp16"), &int8 = format_named("int8");
    for (const Format* format : {&fp16, &format_named("bf16")}) {
        size_t changed = 0;
        for (uint64_t code = 0; code < 1 << 16; ++code) {
            changed += !std::isnan(format->decode(code)) && format->encode(format->decode(code)) != code;
        }
        CHECK(changed == 0);
        CHECK(std::isnan(format->decode(format->encode(NAN))));
    }
    CHECK(fp16.round(2049) == 2048 && fp16.round(2051) == 2052 && fp16.round(0x1p-25) == 0);
    CHECK(fp16.round(65519) == 65504 && std::isinf(fp16.round(65520)));
    CHECK(format_named("fp8_e4m3fn").round(-1000) == -448);
    CHECK(int8.round(2.5) == 2 && int8.round(300) == 127 && int8.encode(-300) == 0x80);
}

void test_matrices() {
    Matrix a = matrix(2, {1, 2, 3, 4, 5, 6});
    CHECK(matmul(a, a.transposed()).values == Values{14, 32, 32, 77});
    CHECK(matmul(Matrix(1, 0), Matrix(0, 2)).values == Values{0, 0});
    CHECK(a.column_block(1, 3).values == Values{2, 5});
    CHECK_REFUSED(matmul(a, a), "cannot multiply 2x3 and 2x3");
    CHECK_REFUSED(a.row_block(0, 3), "does not divide");
    CHECK_REFUSED(a.row_range(1, 2), "lacks");
    CHECK_REFUSED(add(a, matrix(1, {1, 2})), "broadcast");
    multiply(a, matrix(1, {10, 100}), {2, 2});
    CHECK(a.values == Values{10, 20, 300, 40, 50, 600});
}

void test_a_product_that_spans_threads_and_panels() {
    Matrix left(19, 130), right(130, 300), expected(19, 300);
    for (size_t i = 0; i < left.values.size(); ++i) left.values[i] = static_cast<double>(i % 7);
    for (size_t i = 0; i < right.values.size(); ++i) right.values[i] = static_cast<double>(i % 11);
    for (size_t i = 0; i < expected.values.size(); ++i) {
        for (size_t k = 0; k < 130; ++k) expected.values[i] += left(i / 300, k) * right(k, i % 300);
    }
    CHECK(matmul(left, right).values == expected.values);
}

void test_low_bit_communication() {
    CHECK(through_int8(matrix(1, {5, 7, 1000}), matrix(1, {2, 2, 2})).values == Values{4, 8, 254});
    Matrix row(1, 130);
    row(0, 0) = 896;
    row(0, 1) = 35;  // 17.5 after scaling, where e4m3 has 16 and 18
    const Matrix sent = through_fp8(row, format_named("fp8_e4m3fn"));
    CHECK(sent(0, 0) == 896 && sent(0, 1) == 36 && sent(0, 129) == 0);
}

void test_files(const std::string& folder) {
    TensorFile file{"w", folder + "/deep/w.bin", &format_named("int4"), {2, 3}, {}};
    write_values(file, matrix(2, {1, -2, 3, -8, 7, 0}));
    CHECK(file.read() == Bytes{0xE1, 0x03, 0x78, 0x00});
    file.swapped = {0, 1};
    CHECK(read_values(file).values == Values{1, -8, -2, 7, 3, 0});
    file.shape = {3, 3};
    CHECK_REFUSED(file.read(), "has 4 bytes, not 6");
    CHECK_REFUSED(product({size_t{1} << 40, size_t{1} << 40}), "elements");
}

void test_bad_manifests(const std::string& folder) {
    const auto refused = [&](const std::string& text, const std::string& reason) {
        TensorFile{"", folder + "/input/0/manifest.txt", nullptr, {}, {}}.write({text.begin(), text.end()});
        return refuses([&] { compute({folder, folder}); }, reason);
    };
    const std::string start = "mc2-manifest version=1\ncase world_size=1\n";
    CHECK(refused("mc2-manifest version=2\nend\n", "does not begin with"));
    CHECK(refused(start, "cut short"));
    CHECK(refused(start + "end\n", "needs one 'golden' line"));
    CHECK(refused(start + "golden family=other\nend\n", "no golden for the family other"));
    CHECK(refused(start + "golden family=all_reduce\nend\n", "has no tensor"));
    CHECK(refused(start + "input name=x file=x.bin format=fp16 shape=-1\nend\n", "whole numbers"));
    CHECK(refused(start + "output name=y file=../y.bin format=fp16 shape=1\nend\n", "plain file name"));
    CHECK(refused(start + "input name=x file=x.bin format=fp16 shape=1 swapped=0,1\nend\n", "two axes"));
}

}  // namespace

int main(int count, char** arguments) {
    if (count != 2) return 2;
    test_decoding();
    test_rounding();
    test_matrices();
    test_a_product_that_spans_threads_and_panels();
    test_low_bit_communication();
    test_files(arguments[1]);
    test_bad_manifests(arguments[1]);
    return failures != 0;
}
