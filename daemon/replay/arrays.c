#include "daemon/replay/arrays.h"

#include <stdlib.h>

#include "shm/host.h"

tensord_status array_resize(void *array, int64_t count, size_t size) {
    void *resized = reallocarray(*(void **)array, (size_t)count + 1, size ? size : 1);
    if (!resized) return FAIL_NOMEM();
    *(void **)array = resized;
    return TENSORD_OK;
}

void array_occupy(void *array, int64_t first, int64_t count, size_t size) {
    host_prefer_huge_pages(array, count * (int64_t)size);
    host_make_resident((char *)array + first * (int64_t)size, (count - first) * (int64_t)size);
}

tensord_status array_grow(void *array, int64_t before, int64_t count, size_t size) {
    TRY(array_resize(array, count, size));
    array_occupy(*(void **)array, before, count, size);
    return TENSORD_OK;
}
