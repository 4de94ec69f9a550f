#include "client/c/blocks.h"

#include <search.h>
#include <sys/mman.h>

#include "client/c/local.h"
#include "client/c/reaper.h"
#include "client/c/shelf.h"
#include "shm/host.h"

// Blocks that are held never overlap, so one that overlaps another is the same.
static int by_range(const void *a, const void *b) {
    const struct storage *first = a;
    const struct storage *second = b;
    if ((uintptr_t)first->data + (uintptr_t)first->size <= (uintptr_t)second->data) return -1;
    return (uintptr_t)second->data + (uintptr_t)second->size <= (uintptr_t)first->data;
}

void block_forget(struct held_block *block) {
    struct mapping *mapping = block->mapping;
    if (mapping->device) mapping->idle_since = host_now();
    if (!--mapping->users) mappings_trim(block->store);
    free(block);
}

void block_release(struct held_block *block) {
    hold_release_locked(block->store, block->hold_id, block->epoch);
    block_forget(block);
}

static void block_destroy(struct storage *storage) {
    struct held_block *block = (struct held_block *)storage;
    tensord_store *store = block->store;
    pthread_mutex_lock(&store->lock);
    struct held_block **listed = tfind(block, &store->blocks, by_range);
    if (listed && *listed == block) tdelete(block, &store->blocks, by_range);
    if ((storage->device || block->pinned_by) && gpu_is_usable()) {
        reaper_add(store, block);
        reaper_unlock(store);
        return;
    }
    if (!shelf_put(block)) block_release(block);
    pthread_mutex_unlock(&store->lock);
    store_unuse(store);
}

tensord_store *block_holder(struct storage *storage) {
    return storage && storage->destroy == block_destroy ? ((struct held_block *)storage)->store
                                                        : NULL;
}

struct held_block *block_in(const tensord_store *store, struct storage *storage) {
    return store && block_holder(storage) == store ? (struct held_block *)storage : NULL;
}

// Fails for a block whose last reference has gone, and that waits for the lock to unlist itself.
static bool try_ref(struct storage *storage) {
    int refs = storage->refs;
    while (refs && !atomic_compare_exchange_weak(&storage->refs, &refs, refs + 1)) {}
    return refs;
}

static tensord_status adopt(struct call *call, struct grant *grant) {
    tensord_store *store = call->store;
    struct mapping *mapping = NULL;
    TRY(mapping_for(store, grant, &mapping));
    if (grant->offset < 0 || grant->offset % LEAF_ALIGNMENT || grant->size <= 0 ||
        grant->size > mapping->size - grant->offset)
        return FAIL(TENSORD_E_PROTOCOL, "a block does not lie, aligned, in its segment");
    struct held_block *block = malloc(sizeof *block);
    if (!block) return FAIL_NOMEM();
    // Only these make blocks. Any other that they grant is held here already, or is never shown.
    bool is_new = call->op == OP_DERIVE || call->op == OP_RESERVE || call->op == OP_SAMPLE ||
                  call->op == OP_ROWS;
    *block = (struct held_block){
        {1, mapping->base + grant->offset, grant->size, block_destroy, mapping->device},
        store,
        mapping,
        grant->id,
        call->epoch,
        !is_new,
        mapping->device && (call->op == OP_SAMPLE || call->op == OP_ROWS || call->op == OP_CELLS),
        .board_word = board_word_of(grant->segment, grant->offset)};
    struct held_block **listed = tsearch(block, &store->blocks, by_range);
    if (!listed || (*listed != block && try_ref(&(*listed)->storage))) {
        free(block);
        if (!listed) return FAIL_NOMEM();
    } else {
        *listed = block;
        grant->taken = true;
        mapping->users++;
        store_use(store);
    }
    grant->block = &(*listed)->storage;
    return TENSORD_OK;
}

tensord_status blocks_adopt(struct call *call) {
    if (!call->grant_count) return TENSORD_OK;
    tensord_status status = TENSORD_OK;
    pthread_mutex_lock(&call->store->lock);
    for (size_t at = 0; at < call->grant_count && !status; at++)
        if (call->grants[at].segment && !call->grants[at].block)
            status = adopt(call, &call->grants[at]);
    if (status) mappings_trim(call->store);
    pthread_mutex_unlock(&call->store->lock);
    return status;
}

static struct storage *reuse(tensord_store *store, int64_t size) {
    struct held_block *block = shelf_take(store, size);
    if (!block) return NULL;
    if (!tsearch(block, &store->blocks, by_range)) {
        block_release(block);
        return NULL;
    }
    block->storage.refs = 1;
    block->was_named = false;
    store_use(store);
    return &block->storage;
}

int blocks_reuse(tensord_store *store, int count, const int64_t *sizes, struct storage **blocks) {
    int lacking = 0;
    pthread_mutex_lock(&store->lock);
    bool may_reuse = store->shelved.count && store_seems_served(store);
    for (int at = 0; at < count; at++)
        lacking += !(blocks[at] = may_reuse ? reuse(store, sizes[at]) : NULL);
    for (int at = 0; at < count && lacking && store->shelved.count; at++)
        if (!blocks[at]) shelf_release_near(store, sizes[at]);
    pthread_mutex_unlock(&store->lock);
    return lacking;
}

struct storage *block_at(tensord_store *store, const char *start, int64_t length) {
    pthread_mutex_lock(&store->lock);
    struct storage **listed =
        tfind(&(struct storage){.data = (char *)start, .size = length}, &store->blocks, by_range);
    struct storage *block = listed ? *listed : NULL;
    if (block &&
        (start < block->data || length > block->data + block->size - start || !try_ref(block)))
        block = NULL;
    pthread_mutex_unlock(&store->lock);
    return block;
}

struct pinned {
    tensord_store *store;
    struct writer *writer; // NULL while they are only counted
    size_t count;
};

static tensord_status note_pinned(struct node *leaf, void *context) {
    struct pinned *pinned = context;
    const struct held_block *block = block_in(pinned->store, leaf->storage);
    if (!block || !block->pinned_by) return TENSORD_OK;
    pinned->count++;
    if (pinned->writer) write_uint(pinned->writer, block->hold_id);
    return TENSORD_OK;
}

size_t blocks_count_pinned(tensord_store *store, struct node *tree) {
    struct pinned pinned = {store};
    tree_visit(tree, note_pinned, &pinned);
    return pinned.count;
}

void blocks_write_pinned(struct call *call, struct node *tree) {
    write_list(&call->writer, blocks_count_pinned(call->store, tree));
    tree_visit(tree, note_pinned, &(struct pinned){call->store, &call->writer});
}

static tensord_status publish_leaf(struct node *leaf, void *store) {
    struct held_block *block = block_in(store, leaf->storage);
    if (block) block->is_published = true;
    return TENSORD_OK;
}

// The program may have written to the leaves on any of its streams.
tensord_status blocks_publish(tensord_store *store, struct node *tree) {
    tree_visit(tree, publish_leaf, store);
    if (!on_gpu(tree)) return TENSORD_OK;
    void *paused = runtime_pause();
    tensord_status status = gpu_finish();
    runtime_resume(paused);
    return status == TENSORD_E_CONFLICT ? TENSORD_E_DEVICE : status;
}

struct privacy {
    tensord_store *store;
    bool is_private;
};

static tensord_status check_private(struct node *leaf, void *context) {
    struct privacy *privacy = context;
    const struct held_block *block = block_in(privacy->store, leaf->storage);
    if (block && (block->is_published || block->epoch != privacy->store->epoch))
        privacy->is_private = false;
    return TENSORD_OK;
}

bool blocks_are_private(tensord_store *store, struct node *tree) {
    struct privacy privacy = {store, true};
    tree_visit(tree, check_private, &privacy);
    return privacy.is_private;
}

// Never shared between arrays: a page that has been written no longer follows the store.
struct isolated {
    struct storage storage;
    struct storage *block;
};

static void isolated_destroy(struct storage *storage) {
    munmap(storage->data, (size_t)storage->size);
    storage_unref(((struct isolated *)storage)->block);
    free(storage);
}

// CUDA has no copy-on-write.
static tensord_status isolate_by_copy(tensord_store *store, tensord_array *array) {
    AUTO_PLAN struct plan plan = local_plan(store);
    AUTO_NODE struct node *copy = NULL;
    TRY(plan_clone(array->owner, &plan, &copy));
    TRY(local_place(store, &plan, false));
    TRY(local_run(store, &plan, false));
    tensord_array_release(array);
    *array = array_of(node_take(&copy));
    return TENSORD_OK;
}

tensord_status tensord_array_isolate(tensord_array *array) {
    struct node *leaf = array->owner;
    if (!leaf || !leaf->storage || leaf->storage->destroy != block_destroy) return TENSORD_OK;
    struct held_block *block = (struct held_block *)leaf->storage;
    if (leaf->device) return isolate_by_copy(block->store, array);
    int fd = -1;
    TRY(mapping_fd(block->store, block->mapping, block->hold_id, &fd));
    AUTO_NODE struct node *moved = NULL;
    TRY(leaf_new(leaf->dtype, leaf->ndim, leaf->shape, leaf_strides(leaf), &moved));
    moved->flags = leaf->flags & ~(unsigned)TENSORD_READONLY;

    int64_t offset = leaf->data - block->mapping->base;
    int64_t lead = offset % host_page_size();
    int64_t size =
        lead + strides_span(leaf->ndim, leaf->shape, leaf_strides(leaf)) * dtype_size(leaf->dtype);
    struct isolated *isolated = malloc(sizeof *isolated);
    if (!isolated) return FAIL_NOMEM();
    char *base = mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd,
                      offset - lead);
    if (base == MAP_FAILED) {
        free(isolated);
        return FAIL_ERRNO(TENSORD_E_LIMIT,
                          "cannot map a read-only leaf privately (see vm.max_map_count)");
    }
    *isolated = (struct isolated){{0, base, size, isolated_destroy}, storage_ref(leaf->storage)};
    leaf_place(moved, &isolated->storage, base + lead);
    tensord_array_release(array);
    *array = array_of(node_take(&moved));
    return TENSORD_OK;
}
