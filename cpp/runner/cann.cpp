#include "runner/cann.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "common/manifest.h"

namespace mc2 {
namespace {

constexpr int malloc_huge_first = 0;
constexpr int host_to_device = 1, device_to_host = 2;
constexpr size_t communicator_name_bytes = 128;

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
}

// In torch_npu's order: those named in the environment, and then the installed ones.
std::vector<std::string> custom_packages() {
    std::vector<std::string> packages = split(variable("ASCEND_CUSTOM_OPP_PATH"), ':');
    const std::string vendors = variable("ASCEND_OPP_PATH") + "/vendors/", key = "load_priority=";
    std::ifstream config(vendors + "config.ini");
    for (std::string line; std::getline(config, line);) {
        if (line.rfind(key, 0) != 0) continue;
        for (const std::string& name : split(line.substr(key.size()), ',')) {
            packages.push_back(vendors + name);
        }
    }
    return packages;
}

}  // namespace

Cann::Cann(int32_t device) : device_(device) {
    const auto require = [this](const std::string& name) {
        libraries_.push_back(dlopen(name.c_str(), RTLD_LAZY));
        if (!libraries_.back()) throw std::runtime_error(dlerror());
    };
    // Passing over a broken package would test the built-in kernel in its place.
    for (const std::string& package : custom_packages()) {
        const std::string name = package + "/op_api/lib/libcust_opapi.so";
        if (std::filesystem::exists(name)) require(name);
    }
    for (const char* name : {"libopapi_transformer.so", "libopapi.so"}) {
        if (void* library = dlopen(name, RTLD_LAZY)) libraries_.push_back(library);
    }
    if (libraries_.empty()) throw std::runtime_error(dlerror() + std::string("; source CANN's set_env.sh"));
    require("libascendcl.so");
    require("libhccl.so");
    check("aclInit", static_cast<const char*>(nullptr));
    check("aclrtSetDevice", device_);
    check("aclrtCreateStream", &stream);
}

void* Cann::address(const std::string& name) const {
    for (void* library : libraries_) {
        if (void* found = dlsym(library, name.c_str())) return found;
    }
    throw MissingSymbol("this CANN has no " + name);
}

void Cann::fail(const std::string& name, int32_t status) const {
    const char* detail = call<const char*>("aclGetRecentErrMsg");
    throw std::runtime_error("call " + name + " failed, error code is " + std::to_string(status) + ". " +
                             (detail ? detail : ""));
}

void* Cann::allocate(size_t bytes) const {
    void* memory = nullptr;
    // CANN refuses to allocate nothing.
    check("aclrtMalloc", &memory, std::max<size_t>(bytes, 1), malloc_huge_first);
    return memory;
}

void* Cann::upload(const Bytes& content) const {
    void* memory = allocate(content.size());
    if (!content.empty())
        check("aclrtMemcpy", memory, content.size(), content.data(), content.size(), host_to_device);
    return memory;
}

Bytes Cann::download(const void* memory, size_t bytes) const {
    Bytes content(bytes);
    if (bytes) check("aclrtMemcpy", content.data(), bytes, memory, bytes, device_to_host);
    return content;
}

std::string Cann::join(const RootInfo& root, size_t size, size_t position) {
    void* communicator = nullptr;
    check("HcclCommInitRootInfo", static_cast<uint32_t>(size), &root, static_cast<uint32_t>(position),
          &communicator);
    communicators_.push_back(communicator);
    char name[communicator_name_bytes + 1] = {};
    check("HcclGetCommName", communicator, name);
    return name;
}

void Cann::close() {
    for (void* communicator : communicators_) check("HcclCommDestroy", communicator);
    check("aclrtDestroyStream", stream);
    check("aclrtResetDevice", device_);
    check("aclFinalize");
}

}  // namespace mc2
