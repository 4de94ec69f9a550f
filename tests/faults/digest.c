#include "tests/faults/digest.h"

#include <dirent.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "client/c/value.h"
#include "tests/faults/run.h"
#include "tests/faults/world.h"

#define DIGEST(digest, ...)                                                                        \
    digest_bytes(digest, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

void digest_bytes(uint64_t *digest, const void *bytes, size_t length) {
    if (length) *digest = XXH3_64bits_withSeed(bytes, length, *digest);
}

static void digest_elements(uint64_t *digest, const struct node *leaf, int dim, const char *start) {
    const int64_t *strides = leaf_strides(leaf);
    int64_t size = dtype_size(leaf->dtype);
    if (strides_are_contiguous(leaf->ndim - dim, leaf->shape + dim, strides + dim)) {
        digest_bytes(digest, start,
                     (size_t)(size * shape_numel(leaf->ndim - dim, leaf->shape + dim)));
        return;
    }
    for (int64_t at = 0; at < leaf->shape[dim]; at++)
        digest_elements(digest, leaf, dim + 1, start + at * strides[dim] * size);
}

static void digest_node(uint64_t *digest, const struct node *node) {
    DIGEST(digest, node->kind, is_leaf(node) ? node->dtype : (unsigned)node->count);
    digest_bytes(digest, node->shape, (size_t)node->ndim * sizeof *node->shape);
    if (is_leaf(node)) {
        DIGEST(digest, node->flags);
        if (node_numel(node) && !node->device) digest_elements(digest, node, 0, node->data);
        return;
    }
    for (int at = 0; at < node->count; at++) {
        const char *key = branch_key(node, at);
        if (key) digest_bytes(digest, key, strlen(key));
        digest_node(digest, node->children[at]);
    }
}

tensord_status digest_value(uint64_t *digest, tensord_value *value) {
    if (!value || value_is_service(value)) return TENSORD_OK;
    AUTO_VALUE tensord_value *on_cpu = NULL;
    AUTO_MOMENT struct moment tree = {0};
    TRY(value_moment(value, &tree));
    DIGEST(digest, (int64_t)node_devices(tree.node));
    if (on_gpu(tree.node)) TRY(tensord_to(value, TENSORD_CPU, &on_cpu));
    digest_node(digest, on_cpu ? on_cpu->node : tree.node);
    if (value->extras) digest_node(digest, (on_cpu ? on_cpu : value)->extras);
    return TENSORD_OK;
}

static tensord_status digest_rows(uint64_t *digest, tensord_value *buffer) {
    tensord_replay *replay = NULL;
    AUTO_VALUE tensord_value *rows = NULL;
    TRY(tensord_replay_open(buffer, &replay));
    tensord_status status = tensord_replay_rows(replay, 0, INT64_MAX, &rows);
    tensord_replay_close(replay);
    return status ? status : digest_value(digest, rows);
}

static tensord_status digest_name(uint64_t *digest, const tensord_name_stats *name) {
    AUTO_VALUE tensord_value *value = NULL;
    digest_bytes(digest, name->name, strlen(name->name));
    DIGEST(digest, name->kind, name->length, name->capacity, name->added, name->finished);
    TRY(tensord_get(observer, name->name, NULL, &value));
    if (name->kind == TENSORD_REPLAY && name->length) return digest_rows(digest, value);
    return digest_value(digest, value);
}

static tensord_status digest_store(uint64_t *digest) {
    tensord_stats *stats = NULL;
    TRY(tensord_get_stats(observer, &stats));
    DIGEST(digest, stats->tickets);
    faulty_free(stats);
    tensord_name_stats *names = NULL;
    size_t count = 0;
    TRY(tensord_list(observer, NULL, &names, &count));
    tensord_status status = TENSORD_OK;
    for (size_t at = 0; at < count && !status; at++) status = digest_name(digest, &names[at]);
    faulty_free(names);
    return status;
}

// Loading checks a file's hashes.
static tensord_status digest_file(uint64_t *digest, const char *name) {
    AUTO_VALUE tensord_value *value = NULL;
    digest_bytes(digest, name, strlen(name));
    TRY(tensord_load(observer, NULL, name, NULL, &value));
    return digest_value(digest, value);
}

static int is_of_interest(const struct dirent *entry) {
    if (entry->d_type != DT_REG || strstr(entry->d_name, ".lock")) return false;
    return *entry->d_name != '.' || !control->kept_file;
}

uint64_t digest_world(void) {
    uint64_t digest = 0;
    tensord_status status = digest_store(&digest);
    AUTO_FREE struct dirent **files = NULL;
    int count = scandir(".", &files, is_of_interest, alphasort);
    for (int at = 0; at < count; at++) {
        if (!status) status = digest_file(&digest, files[at]->d_name);
        free(files[at]);
    }
    if (status) problem("another client fails: %s", tensord_error());
    return digest;
}
