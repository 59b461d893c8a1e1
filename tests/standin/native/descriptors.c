/* aclnn's argument objects, as the plain records that standin_cann/memory.py reads. */
#include <stdlib.h>
#include <string.h>

#include "standin.h"

enum { MAX_DIMS = 8 };

typedef struct {
    int64_t dtype, format, offset, rank, storage_rank;
    void *data;
    int64_t shape[MAX_DIMS], strides[MAX_DIMS], storage_shape[MAX_DIMS];
} Tensor;

Tensor *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides, int64_t offset,
                        int format, const int64_t *storage_shape, uint64_t storage_rank, void *data) {
    if (rank > MAX_DIMS || storage_rank > MAX_DIMS) return NULL;
    Tensor *tensor = malloc(sizeof *tensor);
    *tensor = (Tensor){dtype, format, offset, rank, storage_rank, data};
    memcpy(tensor->shape, shape, rank * sizeof *shape);
    memcpy(tensor->strides, strides, rank * sizeof *strides);
    memcpy(tensor->storage_shape, storage_shape, storage_rank * sizeof *storage_shape);
    return tensor;
}

/* The older, compiled operators describe a contiguous tensor piece by piece, and its data apart. */
Tensor *aclCreateTensorDesc(int dtype, int rank, const int64_t *shape, int format) {
    int64_t strides[MAX_DIMS];
    for (int64_t axis = rank - 1, step = 1; axis >= 0; step *= shape[axis--]) strides[axis] = step;
    return aclCreateTensor(shape, rank, dtype, strides, 0, format, shape, rank, NULL);
}

int aclSetTensorShape(Tensor *tensor, int rank, const int64_t *shape) {
    tensor->storage_rank = rank;
    memcpy(tensor->storage_shape, shape, rank * sizeof *shape);
    return 0;
}

int aclSetTensorFormat(Tensor *tensor, int format) { tensor->format = format; return 0; }
int aclGetTensorDescType(const Tensor *tensor) { return tensor->dtype; }
int aclGetTensorDescFormat(const Tensor *tensor) { return tensor->format; }
size_t aclGetTensorDescNumDims(const Tensor *tensor) { return tensor->rank; }
int aclGetTensorDescDimV2(const Tensor *tensor, size_t axis, int64_t *size) { *size = tensor->shape[axis]; return 0; }
void *aclCreateDataBuffer(void *data) { return data; }
void aclDestroyTensorDesc(Tensor *tensor) { free(tensor); }

/* One leading word, then the items. */
static word *headed(word head, const void *items, size_t size) {
    word *record = malloc(sizeof head + size);
    record[0] = head;
    memcpy(record + 1, items, size);
    return record;
}

word *aclCreateScalar(const void *value, int dtype) { return headed(dtype, value, sizeof(word)); }
word *aclCreateIntArray(const int64_t *items, word count) { return headed(count, items, count * sizeof *items); }
word *aclCreateBoolArray(const char *items, word count) { return headed(count, items, count); }
word *aclCreateTensorList(Tensor *const *items, word count) { return headed(count, items, count * sizeof *items); }

int aclDestroyTensor(void *record) { free(record); return 0; }
int aclDestroyScalar(void *record) { free(record); return 0; }
int aclDestroyIntArray(void *record) { free(record); return 0; }
int aclDestroyBoolArray(void *record) { free(record); return 0; }

int aclDestroyTensorList(word *list) {
    for (word i = 1; list && i <= list[0]; i++) free((void *)list[i]);
    free(list);
    return 0;
}
