/* An ACL runtime whose devices are host memory and whose streams finish their work at once. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "standin.h"

enum { CARDS = 16, INVALID_DEVICE = 107001, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001 };

static int current_device = -1;
static int64_t options[16];

const char *aclrtGetSocName(void) { return getenv("STANDIN_SOC"); }
int aclsysGetVersionStr(const char *package, char *version) { strcpy(version, getenv("STANDIN_CANN")); return 0; }
int aclsysGetCANNVersion(int package, char *version) { return aclsysGetVersionStr("", version); }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }

int aclrtGetDeviceCount(uint32_t *count) {
    const char *visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    *count = visible ? *visible != 0 : CARDS;
    for (; visible && *visible; visible++) *count += *visible == ',';
    return 0;
}

int aclrtSetDevice(int device) {
    uint32_t count;
    aclrtGetDeviceCount(&count);
    if (device < 0 || device >= (int)count) return INVALID_DEVICE;
    int status = standin_open_card(device);
    if (!status) current_device = device;
    return status;
}

int aclrtGetDevice(int *device) {
    if (current_device < 0) return NO_CONTEXT;
    *device = current_device;
    return 0;
}

int aclrtGetCurrentContext(void **context) { *context = &current_device; return 0; }
int aclrtSetSysParamOpt(int option, int64_t value) { options[option % 16] = value; return 0; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = options[option % 16]; return 0; }
int aclrtCtxSetSysParamOpt(int option, int64_t value) { return aclrtSetSysParamOpt(option, value); }
int aclrtCtxGetSysParamOpt(int option, int64_t *value) { return aclrtGetSysParamOpt(option, value); }

int aclrtMalloc(void **memory, size_t size) { return posix_memalign(memory, 512, size) ? OUT_OF_MEMORY : 0; }
int aclrtMallocAlign32(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtMallocHost(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtFree(void *memory) { free(memory); return 0; }
int aclrtFreeHost(void *memory) { return aclrtFree(memory); }
int aclrtGetMemInfo(int kind, size_t *unused, size_t *total) { *unused = *total = 64ull << 30; return 0; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size) { memmove(to, from, size); return 0; }
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) { return aclrtMemcpy(to, room, from, size); }
int aclrtMemset(void *to, size_t room, int value, size_t size) { memset(to, value, size); return 0; }
int aclrtMemsetAsync(void *to, size_t room, int value, size_t size) { return aclrtMemset(to, room, value, size); }

int aclrtCreateStream(void **stream) { *stream = malloc(1); return 0; }
int aclrtCreateStreamWithConfig(void **stream) { return aclrtCreateStream(stream); }
int aclrtDestroyStream(void *stream) { return aclrtFree(stream); }
int aclrtStreamQuery(void *stream, int *status) { *status = 0; return 0; }

/* An event is the time, in milliseconds, at which it was recorded. */
int aclrtCreateEventWithFlag(double **event) { *event = calloc(1, sizeof(double)); return 0; }
int aclrtCreateEventExWithFlag(double **event) { return aclrtCreateEventWithFlag(event); }
int aclrtQueryEventStatus(double *event, int *status) { *status = 1; return 0; }
int aclrtEventElapsedTime(float *elapsed, double *start, double *end) { *elapsed = *end - *start; return 0; }

int aclrtRecordEvent(double *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}

void *aclprofCreateConfig(void) { return malloc(1); }
int aclprofDestroyConfig(void *config) { free(config); return 0; }

uint32_t HcclGetCommConfigCapability(void) { return 12; }
int HcclGetCommAsyncError(void *comm, int *error) { *error = 0; return 0; }
