#include "runner/cann.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>

#include "common/manifest.h"

namespace mc2 {
namespace {

constexpr int malloc_huge_first = 0;
constexpr int host_to_device = 1, device_to_host = 2;
constexpr size_t communicator_name_bytes = 128;

// In torch_npu's order: a custom package's kernels win over the built-in ones.
std::vector<std::string> operator_libraries() {
    std::vector<std::string> names;
    const char* packages = std::getenv("ASCEND_CUSTOM_OPP_PATH");
    for (const std::string& package : split(packages ? packages : "", ':')) {
        names.push_back(package + "/op_api/lib/libcust_opapi.so");
    }
    names.insert(names.end(), {"libopapi_transformer.so", "libopapi.so"});
    return names;
}

}  // namespace

Cann::Cann(int32_t device) : device_(device) {
    for (const std::string& name : operator_libraries()) {
        if (void* library = dlopen(name.c_str(), RTLD_LAZY)) libraries_.push_back(library);
    }
    if (libraries_.empty()) throw std::runtime_error(dlerror() + std::string("; source CANN's set_env.sh"));
    for (const char* name : {"libascendcl.so", "libhccl.so"}) {
        libraries_.push_back(dlopen(name, RTLD_LAZY));
        if (!libraries_.back()) throw std::runtime_error(dlerror());
    }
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
