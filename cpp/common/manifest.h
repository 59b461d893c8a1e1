// One rank's manifest.txt, and the tensor files that it describes. docs/saved-files.md has the format.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/formats.h"

namespace mc2 {

using Bytes = std::vector<uint8_t>;
using Sizes = std::vector<size_t>;

std::vector<std::string> split(const std::string& text, char separator);
size_t product(const Sizes& sizes);

// "kind key=value key=value ..."
struct Line {
    std::string kind;
    std::map<std::string, std::string> fields;

    bool has(const std::string& key) const { return fields.count(key); }
    const std::string& text(const std::string& key) const;
    Sizes sizes(const std::string& key) const;
    size_t size(const std::string& key) const;
    int64_t integer(const std::string& key) const;
    double real(const std::string& key) const;
};

struct TensorFile {
    std::string name;
    std::string path;
    const Format* format;
    Sizes shape;    // as stored, in elements
    Sizes swapped;  // the two axes whose exchange gives the logical shape, or none

    size_t columns() const { return shape.empty() ? 1 : shape.back(); }
    size_t rows() const;
    // A row of 4-bit elements is padded to whole bytes.
    size_t row_bytes() const { return (columns() * static_cast<size_t>(format->bits) + 7) / 8; }
    size_t bytes() const { return rows() * row_bytes(); }
    Bytes read() const;
    void write(const Bytes& content) const;
};

// What both programs are told on the command line.
struct Folders {
    std::string bin_path;  // of one case
    std::string results;   // holds a folder for each rank

    static Folders from_arguments(int count, char** arguments);
};

class Manifest {
public:
    Manifest(const Folders& folders, size_t rank);

    std::vector<Line> lines(const std::string& kind) const;
    Line line(const std::string& kind) const;
    // Null if the case has no such tensor.
    const TensorFile* find(const std::string& name) const;
    const TensorFile& tensor(const std::string& name) const;
    // Where a case has no EP and TP groups, the world stands for both.
    Sizes group(const std::string& name) const;

    std::vector<TensorFile> inputs, outputs;

private:
    std::string path_;
    std::vector<Line> lines_;
};

// The manifest of every rank, in rank order.
std::vector<Manifest> read_manifests(const Folders& folders);

}  // namespace mc2
