// The few CANN functions that the runner needs, found at run time so that it builds without CANN.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace mc2 {

// HcclRootInfo: what a group's first rank tells the others.
struct RootInfo {
    char internal[4108];
};

struct MissingSymbol : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class Cann {
public:
    // Loads the libraries, and takes the device for the rest of the process's life.
    explicit Cann(int32_t device);

    // Throws MissingSymbol.
    void* address(const std::string& name) const;

    // The arguments' types are the function's, so callers pass exactly those of CANN's headers.
    template <typename Result, typename... Arguments>
    Result call(const std::string& name, Arguments... arguments) const {
        return reinterpret_cast<Result (*)(Arguments...)>(address(name))(arguments...);
    }

    // Calls a function that returns a status, and throws CANN's message unless that is 0.
    template <typename... Arguments>
    void check(const std::string& name, Arguments... arguments) const {
        if (const int32_t status = call<int32_t>(name, arguments...)) fail(name, status);
    }

    void* allocate(size_t bytes) const;
    void* upload(const std::vector<uint8_t>& content) const;
    std::vector<uint8_t> download(const void* memory, size_t bytes) const;
    // Returns the communicator's name.
    std::string join(const RootInfo& root, size_t size, size_t position);
    void close();

    void* stream = nullptr;

private:
    [[noreturn]] void fail(const std::string& name, int32_t status) const;

    int32_t device_;
    std::vector<void*> libraries_, communicators_;
};

}  // namespace mc2
