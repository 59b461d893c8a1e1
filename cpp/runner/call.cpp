#include "runner/call.h"

#include <algorithm>
#include <array>
#include <set>
#include <tuple>

namespace mc2 {
namespace {

// On x86-64 and AArch64 Linux, a pointer, an integer and a bool each take one 8-byte slot, and a function
// ignores the slots after its last. A double has a register of its own, wherever it stands among them. So one
// signature serves every operator that takes at most one double.
using Slot = uint64_t;
using Slots = std::array<Slot, 32>;
using Dimensions = std::vector<int64_t>;

constexpr int format_nd = 2;
// NaN in every float format of an output, so that whatever the kernel leaves unwritten shows.
constexpr uint8_t poison = 0xFF;

Slot slot(const void* pointer) { return reinterpret_cast<Slot>(pointer); }

class Call {
public:
    Call(const Cann& cann, const Manifest& manifest, const std::map<std::string, std::string>& communicators)
        : cann_(cann),
          manifest_(manifest),
          communicators_(communicators),
          arguments_(manifest.lines("argument")) {
        for (const TensorFile& input : manifest.inputs) memory_[input.name] = cann.upload(input.read());
        for (const Line& output : manifest.lines("output")) {
            const std::string& name = output.text("name");
            const size_t bytes = manifest.tensor(name).bytes();
            if (!output.has("within")) {
                memory_[name] = cann.upload(Bytes(bytes, poison));
                continue;
            }
            const TensorFile& input = manifest.tensor(output.text("within"));
            if (input.bytes() != bytes) throw std::runtime_error(name + " does not fit into " + input.name);
            memory_[name] = memory_.at(input.name);
            overwritten_.insert(input.name);
        }
    }

    void launch() const {
        const std::string symbol = manifest_.line("call").text("symbol");
        Slots slots{};
        if (arguments_.size() + 2 > slots.size())
            throw std::runtime_error(symbol + " has too many arguments");
        size_t count = 0;
        double real = 0;
        for (const Line& argument : arguments_) {
            if (argument.text("type") == "double") {
                real = argument.real("value");
            } else {
                slots[count++] = slot_of(argument);
            }
        }
        uint64_t workspace_bytes = 0;
        void* executor = nullptr;
        slots[count++] = slot(&workspace_bytes);
        slots[count++] = slot(&executor);
        std::apply([&](auto... each) { cann_.check(symbol + "GetWorkspaceSize", each..., real); }, slots);
        void* workspace = workspace_bytes ? cann_.allocate(workspace_bytes) : nullptr;
        cann_.check(symbol, workspace, workspace_bytes, executor, cann_.stream);
        cann_.check("aclrtSynchronizeStream", cann_.stream);
    }

    void save() const {
        for (const TensorFile& input : manifest_.inputs) {
            if (!overwritten_.count(input.name) && download(input) != input.read())
                throw std::runtime_error("the kernel changed its input " + input.name);
        }
        for (const TensorFile& output : manifest_.outputs) output.write(download(output));
    }

private:
    Bytes download(const TensorFile& tensor) const {
        return cann_.download(memory_.at(tensor.name), tensor.bytes());
    }

    void* describe(const Format& format, const Sizes& shape, const Sizes& swapped, void* memory) const {
        Dimensions view(shape.begin(), shape.end()), strides(shape.size());
        int64_t elements = 1;
        for (size_t axis = view.size(); axis--;) {
            strides[axis] = elements;
            elements *= view[axis];
        }
        if (!swapped.empty()) {
            std::swap(view[swapped[0]], view[swapped[1]]);
            std::swap(strides[swapped[0]], strides[swapped[1]]);
        }
        // The storage is one flat axis, as torch_npu describes it.
        return created(cann_.call<void*>("aclCreateTensor", view.data(), uint64_t{view.size()},
                                         format.acl_dtype, strides.data(), int64_t{0}, format_nd, &elements,
                                         uint64_t{1}, memory));
    }

    void* describe(const std::string& name, bool as_view = true) const {
        const TensorFile& tensor = manifest_.tensor(name);
        if (tensor.format->bits == 4 && tensor.columns() % 2) {
            throw std::runtime_error(name + " has 4-bit rows of odd length, which strides cannot describe");
        }
        return describe(*tensor.format, tensor.shape, as_view ? tensor.swapped : Sizes{}, memory_.at(name));
    }

    // A copy of the view. The swapped axes are neighbours, so blocks of whole bytes change places.
    void* dense(const std::string& name) const {
        TensorFile tensor = manifest_.tensor(name);
        if (tensor.swapped.size() != 2 || tensor.format->bits % 8)
            throw std::runtime_error(name + " cannot be copied into its view");
        const size_t first = tensor.swapped[0];
        const size_t rows = tensor.shape.at(first), columns = tensor.shape.at(first + 1);
        const Bytes stored = tensor.read();
        Bytes copy(stored.size());
        size_t block = static_cast<size_t>(tensor.format->bits) / 8;
        for (size_t axis = first + 2; axis < tensor.shape.size(); ++axis) block *= tensor.shape[axis];
        for (size_t i = 0; i * block < stored.size(); ++i) {
            const size_t within = i % (rows * columns), moved = within % columns * rows + within / columns;
            std::copy_n(&stored[i * block], block, &copy[(i - within + moved) * block]);
        }
        std::swap(tensor.shape[first], tensor.shape[first + 1]);
        return describe(*tensor.format, tensor.shape, {}, cann_.upload(copy));
    }

    // "format,size,size,..."
    void* scratch(const std::string& description) const {
        const size_t comma = description.find(',');
        const Line sizes{"argument", {{"value", description.substr(comma + 1)}}};
        const TensorFile tensor{
            "", "", &format_named(description.substr(0, comma)), sizes.sizes("value"), {}};
        return describe(*tensor.format, tensor.shape, {}, cann_.allocate(tensor.bytes()));
    }

    static void* created(void* object) {
        if (!object) throw std::runtime_error("CANN could not describe an argument");
        return object;
    }

    Slot slot_of(const Line& argument) const {
        const std::string& type = argument.text("type");
        if (type == "null") return 0;
        const std::string& value = argument.text("value");
        if (type == "tensor" || type == "stored") return slot(describe(value, type == "tensor"));
        if (type == "dense") return slot(dense(value));
        if (type == "scratch") return slot(scratch(value));
        if (type == "integer") return static_cast<Slot>(argument.integer("value"));
        if (type == "text") return slot(value.c_str());
        if (type == "group" && communicators_.count(value)) return slot(communicators_.at(value).c_str());
        if (type == "integers") {
            const Sizes numbers = argument.sizes("value");
            const Dimensions array(numbers.begin(), numbers.end());
            return slot(
                created(cann_.call<void*>("aclCreateIntArray", array.data(), uint64_t{array.size()})));
        }
        if (type == "tensors") {
            std::vector<void*> list;
            for (const std::string& name : split(value, ',')) list.push_back(describe(name));
            return slot(
                created(cann_.call<void*>("aclCreateTensorList", list.data(), uint64_t{list.size()})));
        }
        throw std::runtime_error("the manifest has an unknown argument: " + type + " " + value);
    }

    const Cann& cann_;
    const Manifest& manifest_;
    const std::map<std::string, std::string>& communicators_;
    const std::vector<Line> arguments_;  // owns the strings that the call points at
    std::map<std::string, void*> memory_;
    std::set<std::string> overwritten_;
};

}  // namespace

void call_operator(const Cann& cann, const Manifest& manifest,
                   const std::map<std::string, std::string>& communicators) {
    const Call call(cann, manifest, communicators);
    call.launch();
    call.save();
}

}  // namespace mc2
