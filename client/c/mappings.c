#include "client/c/mappings.h"

#include <sys/mman.h>
#include <unistd.h>

#include "client/c/shelf.h"
#include "shm/memfd.h"

enum { IDLE_MAPPINGS = 8 };

static void unmap(const struct mapping *mapping) {
    if (mapping->device) gpu_unmap(mapping->device, mapping->base, mapping->size);
    else munmap(mapping->base, (size_t)mapping->size);
}

void mapping_free(struct mapping *mapping) {
    unmap(mapping);
    if (mapping->fd >= 0) close(mapping->fd);
    free(mapping);
}

static void keep_idle(tensord_store *store, int spare) {
    for (struct mapping **link = &store->mappings; *link;) {
        struct mapping *mapping = *link;
        if (mapping->users || mapping->device || spare-- > 0) {
            link = &mapping->next;
        } else {
            *link = mapping->next;
            mapping_free(mapping);
        }
    }
}

void mappings_trim(tensord_store *store) {
    keep_idle(store, store->closed || store->failure ? 0 : IDLE_MAPPINGS);
}

// Moves it to the front, so that the idle ones that go are those unused for longest.
static struct mapping *mapping_find(tensord_store *store, uint64_t segment) {
    struct mapping **link = &store->mappings;
    while (*link && (*link)->segment != segment) link = &(*link)->next;
    struct mapping *mapping = *link;
    if (mapping) {
        *link = mapping->next;
        mapping->next = store->mappings;
        store->mappings = mapping;
    }
    return mapping;
}

static tensord_status fetch_segment(tensord_store *store, uint64_t hold_id, int *fd) {
    AUTO_CALL struct call *call = NULL;
    TRY(call_new(store, OP_MAP, 1, &call));
    write_uint(&call->writer, hold_id);
    TRY(call_run(&call));
    *fd = call->fd;
    call->fd = -1;
    return TENSORD_OK;
}

// Under a limit on addresses, idle mappings make way.
static tensord_status map_host(tensord_store *store, int fd, struct mapping *mapping) {
    tensord_status status = memfd_map(fd, mapping->size, &mapping->base);
    if (status != TENSORD_E_FULL) return status;
    pthread_mutex_lock(&store->lock);
    shelf_clear(store);
    keep_idle(store, 0);
    pthread_mutex_unlock(&store->lock);
    return memfd_map(fd, mapping->size, &mapping->base);
}

static tensord_status mapping_new(tensord_store *store, const struct grant *grant,
                                  struct mapping **mapping) {
    struct mapping made = {.segment = grant->segment, .size = grant->segment_size, .fd = -1};
    int fd = -1;
    TRY(fetch_segment(store, grant->id, &fd));
    void *paused = grant->on_gpu ? runtime_pause() : NULL; // a first use of the driver takes long
    tensord_status status =
        grant->on_gpu ? gpu_find(&grant->gpu, &made.device) : map_host(store, fd, &made);
    if (!status && grant->on_gpu) status = gpu_map(made.device, fd, made.size, &made.base);
    if (grant->on_gpu) runtime_resume(paused);
    close(fd);
    TRY(status);
    *mapping = malloc(sizeof **mapping);
    if (*mapping) **mapping = made;
    else unmap(&made);
    return *mapping ? TENSORD_OK : FAIL_NOMEM();
}

tensord_status mapping_for(tensord_store *store, const struct grant *grant,
                           struct mapping **mapping) {
    *mapping = mapping_find(store, grant->segment);
    int device = 0; // a forked child inherits the record of a device mapping, but not the mapping
    if (*mapping)
        return grant->on_gpu && !gpu_is_usable() ? gpu_find(&grant->gpu, &device) : TENSORD_OK;
    struct mapping *made = NULL;
    pthread_mutex_unlock(&store->lock);
    tensord_status status = mapping_new(store, grant, &made);
    pthread_mutex_lock(&store->lock);
    TRY(status);
    *mapping = mapping_find(store, grant->segment);
    if (*mapping) { // another thread was quicker
        mapping_free(made);
        return TENSORD_OK;
    }
    made->next = store->mappings;
    *mapping = store->mappings = made;
    return TENSORD_OK;
}

tensord_status mapping_fd(tensord_store *store, struct mapping *mapping, uint64_t hold_id,
                          int *fd) {
    pthread_mutex_lock(&store->lock);
    *fd = mapping->fd;
    pthread_mutex_unlock(&store->lock);
    if (*fd >= 0) return TENSORD_OK;
    int fetched = -1;
    TRY(fetch_segment(store, hold_id, &fetched));
    pthread_mutex_lock(&store->lock);
    if (mapping->fd < 0) mapping->fd = fetched;
    else close(fetched);
    *fd = mapping->fd;
    pthread_mutex_unlock(&store->lock);
    return TENSORD_OK;
}
