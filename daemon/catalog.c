#include "daemon/catalog.h"

#include <search.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "proto/board.h"
#include "shm/pool.h"

tensord_status catalog_open(struct catalog *catalog) {
    *catalog = (struct catalog){.board_fd = -1};
    link_init(&catalog->claims);
    char *board = NULL;
    tensord_status status = board_create(&catalog->board_fd, &board);
    catalog->board = (_Atomic uint64_t *)board;
    return status;
}

static void drop_record(void *record) { record_unref(record); }

void catalog_close(struct catalog *catalog) {
    tdestroy(catalog->records, drop_record);
    if (catalog->board) munmap((void *)catalog->board, BOARD_BYTES);
    if (catalog->board_fd >= 0) close(catalog->board_fd);
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

struct record *catalog_find(const struct catalog *catalog, const char *name) {
    struct record **found = tfind(&name, &catalog->records, by_name);
    return found ? *found : NULL;
}

struct walk {
    void (*visit)(struct record *record, void *context);
    void *context;
};

static void walk_node(const void *node, VISIT order, void *context) {
    const struct walk *walk = context;
    if (order == postorder || order == leaf)
        walk->visit(*(struct record *const *)node, walk->context);
}

void catalog_each(const struct catalog *catalog,
                  void (*visit)(struct record *record, void *context), void *context) {
    twalk_r(catalog->records, walk_node, &(struct walk){visit, context});
}

tensord_status catalog_put(struct catalog *catalog, struct record *record) {
    struct record **slot = tsearch(record, &catalog->records, by_name);
    if (!slot) return FAIL_NOMEM();
    if (*slot == record) catalog->count++;
    else record_unref(*slot);
    *slot = record_ref(record);
    catalog->changed = true;
    return TENSORD_OK;
}

void catalog_remove(struct catalog *catalog, struct record *record) {
    tdelete(record, &catalog->records, by_name);
    catalog->count--;
    record_unref(record);
}

tensord_status record_new(struct catalog *catalog, const char *name, const char *tag,
                          struct node *tree, struct record **record) {
    struct record *made = malloc(sizeof *made + strlen(name) + strlen(tag) + 2);
    if (!made) return FAIL_NOMEM();
    char *own_name = (char *)(made + 1);
    char *own_tag = stpcpy(own_name, name) + 1;
    stpcpy(own_tag, tag);
    uint64_t version = ++catalog->last_version;
    *made =
        (struct record){own_name, own_tag, 1, node_ref(tree), version, version, catalog->next_slot};
    catalog->next_slot = (catalog->next_slot + 1) % BOARD_WORDS;
    *record = made;
    return TENSORD_OK;
}

tensord_status record_new_service(struct catalog *catalog, const char *name,
                                  struct service *service, struct record **record) {
    AUTO_NODE struct node *empty = NULL;
    tensord_status status = dict_new(0, NULL, NULL, &empty);
    if (!status) status = record_new(catalog, name, "", empty, record);
    if (status) {
        service->kind->destroy(service);
        return status;
    }
    (*record)->service = service;
    waitlist_init(service->waiting, *record);
    return TENSORD_OK;
}

static tensord_status find_latest_write(struct node *leaf, void *context) {
    uint64_t *latest = context;
    const struct block *block = block_of(leaf->storage);
    if (block && block->written > *latest) *latest = block->written;
    return TENSORD_OK;
}

// A write through a view, or through another name, leaves the version as it was.
uint64_t record_changes(struct record *record) {
    struct service *service = record->service;
    if (service) return record->revision + service->kind->count_changes(service);
    uint64_t latest = record->version;
    tree_visit(record->tree, find_latest_write, &latest);
    return latest;
}

void record_unref(struct record *record) {
    if (!record || --record->refs) return;
    if (record->service) record->service->kind->destroy(record->service);
    node_unref(record->tree);
    free(record);
}

void record_visit(struct record *record, leaf_visitor *visit, void *context) {
    if (record->service) record->service->kind->visit(record->service, visit, context);
    else tree_visit(record->tree, visit, context);
}

void record_update(struct catalog *catalog, struct record *record, struct node *tree) {
    uint64_t version = ++catalog->last_version;
    if (!record->service) record->version = version; // a service's tells it from a later one
    catalog->changed = true;
    if (!tree) return;
    node_replace(&record->tree, node_ref(tree));
    record->revision = version;
    catalog->board[record->slot] = record->revision;
}

struct posting {
    _Atomic uint64_t *board;
    uint64_t change;
    const struct block *last;
};

static tensord_status post_leaf(struct node *leaf, void *context) {
    struct posting *posting = context;
    const struct block *block = block_of(leaf->storage);
    if (!block || block == posting->last) return TENSORD_OK;
    posting->board[board_word_of(block->segment->id, block_offset(block))] += posting->change;
    posting->last = block;
    return TENSORD_OK;
}

void catalog_begin_write(const struct catalog *catalog, struct node *target) {
    tree_visit(target, post_leaf, &(struct posting){catalog->board, 1});
}

void catalog_end_write(const struct catalog *catalog, struct node *target) {
    tree_visit(target, post_leaf, &(struct posting){catalog->board, WRITE_ENDED - 1});
}

static tensord_status date_block(struct node *leaf, void *catalog) {
    struct block *block = block_of(leaf->storage);
    if (block) block->written = ((struct catalog *)catalog)->last_version;
    return TENSORD_OK;
}

void catalog_note_write(struct catalog *catalog, struct node *written) {
    catalog->last_version++;
    tree_visit(written, date_block, catalog);
}

bool catalog_is_claimed(const struct catalog *catalog, const char *name) {
    LIST_EACH(&catalog->claims) {
        if (strcmp(CONTAINER_OF(link, struct claim, link)->name, name) == 0) return true;
    }
    return false;
}

static void claim_end(struct lease *lease) {
    struct claim *claim = (struct claim *)lease;
    claim->catalog->changed = true;
    link_remove(&claim->link);
    free(claim);
}

tensord_status claim_new(struct catalog *catalog, const char *name, struct claim **claim) {
    *claim = malloc(sizeof **claim + strlen(name) + 1);
    if (!*claim) return FAIL_NOMEM();
    (*claim)->lease = (struct lease){1, claim_end};
    (*claim)->catalog = catalog;
    stpcpy((*claim)->name, name);
    link_append(&catalog->claims, &(*claim)->link);
    return TENSORD_OK;
}
