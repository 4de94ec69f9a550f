// The names, and what they stand for. Only the loop thread uses this.
#pragma once

#include "daemon/waiters.h"
#include "tensor/node.h"

struct image;

// What a name stands for if it is no TensorDict. Its own record starts with this.
struct service {
    const struct service_kind {
        tensord_kind kind;
        const char *noun;
        void (*visit)(struct service *service, leaf_visitor *visit, void *context);
        void (*destroy)(struct service *service);
        // Grows whenever a snapshot would differ.
        uint64_t (*count_changes)(struct service *service);
        // If this sets `*held`, even in a failure, `unfreeze` must follow. See daemon/snapshots.h.
        tensord_status (*freeze)(struct service *service, struct image *image, void **held);
        void (*unfreeze)(struct service *service, void *held, struct storage *token);
        // Sets the figures of its kind, except `bytes`.
        void (*describe)(const struct service *service, tensord_name_stats *stats);
    } *kind;
    struct waitlist *waiting;
};

// A stored TensorDict or a service. Attached handles hold it, so it outlives its name.
struct record {
    const char *name; // first, so that a pointer to a name is a search key
    const char *tag;
    int refs;
    struct node *tree;
    uint64_t version;        // grows as a TensorDict changes; never the same for two records
    uint64_t revision;       // the version at which `tree` was last replaced
    int slot;                // its word on the board, which other records may share
    struct service *service; // if set, `tree` is empty
    uint64_t saved_changes;  // record_changes when it was last saved or loaded
    uint64_t kept_digest;    // of its file in the state folder, or 0
};

// The start of something that ends with the connection that has it, and that no fork inherits.
struct lease {
    int refs;
    void (*end)(struct lease *lease);
};

static inline struct lease *lease_ref(struct lease *lease) {
    lease->refs++;
    return lease;
}
static inline void lease_unref(struct lease *lease) {
    if (!--lease->refs) lease->end(lease);
}

// The right to load a name for get_or_create.
struct claim {
    struct lease lease;
    struct link link;
    struct catalog *catalog;
    char name[];
};

struct catalog {
    void *records; // a tsearch tree
    int64_t count;
    struct link claims;
    uint64_t last_version;
    int next_slot;
    bool changed; // since those who wait for a name last looked
    int board_fd;
    _Atomic uint64_t *board; // clients watch it to learn that a key tree has been replaced
};

tensord_status catalog_open(struct catalog *catalog);
void catalog_close(struct catalog *catalog);

// Borrowed; NULL if there is none.
struct record *catalog_find(const struct catalog *catalog, const char *name);
// In order of name.
void catalog_each(const struct catalog *catalog,
                  void (*visit)(struct record *record, void *context), void *context);
// Takes a reference to `record`, and replaces whatever had its name.
tensord_status catalog_put(struct catalog *catalog, struct record *record);
void catalog_remove(struct catalog *catalog, struct record *record);

tensord_status record_new(struct catalog *catalog, const char *name, const char *tag,
                          struct node *tree, struct record **record);
// Takes over `service`, even if it fails.
tensord_status record_new_service(struct catalog *catalog, const char *name,
                                  struct service *service, struct record **record);
static inline struct record *record_ref(struct record *record) {
    record->refs++;
    return record;
}
void record_unref(struct record *record);
// Never 0, and grows with each change that the daemon knows of.
uint64_t record_changes(struct record *record);
// Calls `visit` on every leaf that the record keeps alive.
void record_visit(struct record *record, leaf_visitor *visit, void *context);
// Records a write to its leaves, or with `tree` a new key tree.
void record_update(struct catalog *catalog, struct record *record, struct node *tree);

// Tells those who have read ahead in these leaves that they have been written to.
void catalog_note_write(struct catalog *catalog, struct node *written);
// On any thread, around a write's kernels: shows it on the board, for clients that copy by
// themselves.
void catalog_begin_write(const struct catalog *catalog, struct node *target);
void catalog_end_write(const struct catalog *catalog, struct node *target);

bool catalog_is_claimed(const struct catalog *catalog, const char *name);
tensord_status claim_new(struct catalog *catalog, const char *name, struct claim **claim);
