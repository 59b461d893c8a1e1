#include "common/manifest.h"

#include <sys/stat.h>

#include <charconv>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace mc2 {
namespace {

constexpr char first_line[] = "mc2-manifest version=1";

Line parse_line(const std::string& text) {
    Line line;
    for (const std::string& word : split(text, ' ')) {
        const size_t equals = word.find('=');
        if (equals == std::string::npos) {
            line.kind = word;
        } else {
            line.fields[word.substr(0, equals)] = word.substr(equals + 1);
        }
    }
    return line;
}

TensorFile tensor_file(const Line& line, const std::string& folder) {
    const std::string& file = line.text("file");
    if (file.find('/') != std::string::npos) throw std::runtime_error(file + " is not a plain file name");
    TensorFile tensor{line.text("name"), folder + "/" + file, &format_named(line.text("format")),
                      line.sizes("shape"), line.has("swapped") ? line.sizes("swapped") : Sizes{}};
    for (size_t axis : tensor.swapped) {
        if (tensor.swapped.size() != 2 || axis >= tensor.shape.size()) {
            throw std::runtime_error("'swapped' does not name two axes of " + tensor.name);
        }
    }
    return tensor;
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
    std::vector<std::string> parts;
    for (size_t start = 0, end; start < text.size(); start = end + 1) {
        end = std::min(text.find(separator, start), text.size());
        parts.push_back(text.substr(start, end - start));
    }
    return parts;
}

size_t product(const Sizes& sizes) {
    size_t result = 1;
    for (size_t size : sizes) {
        if (__builtin_mul_overflow(result, size, &result) || result >> 48) {
            throw std::runtime_error("a shape has more than 2^48 elements");
        }
    }
    return result;
}

const std::string& Line::text(const std::string& key) const {
    if (!has(key)) throw std::runtime_error("the manifest's '" + kind + "' line has no '" + key + "'");
    return fields.at(key);
}

template <typename Number>
static Number parsed(const Line& line, const std::string& key) {
    std::istringstream stream(line.text(key));
    Number number{};
    if (!(stream >> number) || !stream.eof())
        throw std::runtime_error("the manifest's " + key + "=" + line.text(key) + " is not a number");
    return number;
}

Sizes Line::sizes(const std::string& key) const {
    Sizes result;
    for (const std::string& part : split(text(key), ',')) {
        const char* end = part.data() + part.size();
        const auto parsed = std::from_chars(part.data(), end, result.emplace_back());
        if (parsed.ec != std::errc{} || parsed.ptr != end) {
            throw std::runtime_error("the manifest's " + key + "=" + text(key) +
                                     " is not made of whole numbers");
        }
    }
    return result;
}

size_t Line::size(const std::string& key) const {
    const Sizes all = sizes(key);
    if (all.size() != 1) throw std::runtime_error("the manifest's '" + key + "' is not one number");
    return all[0];
}

int64_t Line::integer(const std::string& key) const { return parsed<int64_t>(*this, key); }

double Line::real(const std::string& key) const { return parsed<double>(*this, key); }

size_t TensorFile::rows() const { return shape.empty() ? 1 : product({shape.begin(), shape.end() - 1}); }

Bytes TensorFile::read() const {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    if (!file) throw std::runtime_error("cannot read " + path);
    const std::streamoff found = file.tellg();
    if (static_cast<size_t>(found) != bytes()) {
        throw std::runtime_error(path + " has " + std::to_string(found) + " bytes, not " +
                                 std::to_string(bytes()));
    }
    Bytes content(bytes());
    if (!file.seekg(0).read(reinterpret_cast<char*>(content.data()), found)) {
        throw std::runtime_error("cannot read " + path);
    }
    return content;
}

void TensorFile::write(const Bytes& content) const {
    // A folder that cannot be made shows as a file that cannot be written.
    for (size_t slash = path.find('/', 1); slash != std::string::npos; slash = path.find('/', slash + 1)) {
        mkdir(path.substr(0, slash).c_str(), 0777);
    }
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char*>(content.data()), static_cast<std::streamsize>(content.size()));
    file.close();
    if (!file) throw std::runtime_error("cannot write " + path);
}

Folders Folders::from_arguments(int count, char** arguments) {
    const std::vector<std::string> words(arguments, arguments + count);
    if (count == 3 && words[1] == "--bin_path") return {words[2], words[2] + "/output"};
    if (count == 5 && words[1] == "--bin_path" && words[3] == "--results") return {words[2], words[4]};
    throw std::runtime_error("usage: " + words.at(0) + " --bin_path CASE_FOLDER [--results FOLDER]");
}

Manifest::Manifest(const Folders& folders, size_t rank) {
    const std::string input_folder = folders.bin_path + "/input/" + std::to_string(rank);
    path_ = input_folder + "/manifest.txt";
    std::ifstream file(path_);
    std::string text;
    if (!std::getline(file, text)) throw std::runtime_error("cannot read " + path_);
    if (text != first_line) throw std::runtime_error(path_ + " does not begin with '" + first_line + "'");
    while (std::getline(file, text)) lines_.push_back(parse_line(text));
    if (lines_.empty() || lines_.back().kind != "end") throw std::runtime_error(path_ + " is cut short");
    for (const Line& input : lines("input")) inputs.push_back(tensor_file(input, input_folder));
    for (const Line& output : lines("output")) {
        outputs.push_back(tensor_file(output, folders.results + "/" + std::to_string(rank)));
    }
}

std::vector<Line> Manifest::lines(const std::string& kind) const {
    std::vector<Line> found;
    for (const Line& each : lines_) {
        if (each.kind == kind) found.push_back(each);
    }
    return found;
}

Line Manifest::line(const std::string& kind) const {
    const std::vector<Line> found = lines(kind);
    if (found.size() != 1) throw std::runtime_error(path_ + " needs one '" + kind + "' line");
    return found[0];
}

const TensorFile* Manifest::find(const std::string& name) const {
    for (const auto* tensors : {&inputs, &outputs}) {
        for (const TensorFile& each : *tensors) {
            if (each.name == name) return &each;
        }
    }
    return nullptr;
}

const TensorFile& Manifest::tensor(const std::string& name) const {
    if (const TensorFile* found = find(name)) return *found;
    throw std::runtime_error(path_ + " has no tensor " + name);
}

Sizes Manifest::group(const std::string& name) const {
    for (const Line& each : lines("group")) {
        if (each.text("name") == name || each.text("name") == "world") return each.sizes("ranks");
    }
    throw std::runtime_error(path_ + " has no group " + name);
}

std::vector<Manifest> read_manifests(const Folders& folders) {
    std::vector<Manifest> ranks{Manifest(folders, 0)};
    const Line first = ranks[0].line("case");
    while (ranks.size() < first.size("world_size")) {
        if (ranks.emplace_back(folders, ranks.size()).line("case").fields != first.fields) {
            throw std::runtime_error("the ranks in " + folders.bin_path + " were saved for different cases");
        }
    }
    return ranks;
}

}  // namespace mc2
