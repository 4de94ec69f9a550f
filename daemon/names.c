#include "daemon/names.h"

#include "daemon/rehearsal.h"
#include "proto/key.h"
#include "tensor/patch.h"

// A get or a claim.
struct wish {
    struct waiter waiter;
    bool claims, waits, readonly;
    uint64_t newer_than;
    struct name name, tag;
};

static tensord_status read_name(struct request *request, struct name *name) {
    struct slice slice = read_string(&request->arguments);
    TRY(read_check(&request->arguments, "name"));
    TRY(name_check(slice.bytes, slice.length));
    *(char *)mempcpy(name->chars, slice.bytes, slice.length) = '\0';
    return TENSORD_OK;
}

static tensord_status reply_state(struct request *request, struct record *record, bool readonly,
                                  bool is_brief) {
    AUTO_NODE struct node *tree = readonly ? NULL : node_ref(record->tree);
    if (readonly) TRY(tree_flagged(record->tree, TENSORD_READONLY, &tree));
    write_uint(&request->writer, record->revision);
    write_uint(&request->writer, record->version);
    if (!is_brief) reply_tree(request, tree);
    else if (reply_hold(request, HOLD_TREE, tree)) write_nil(&request->writer);
    return TENSORD_OK;
}

static tensord_status describe(struct request *request, struct record *record, bool readonly,
                               bool is_brief) {
    write_list(&request->writer, record->service ? 7 : 6);
    reply_hold(request, HOLD_RECORD, record);
    write_int(&request->writer, record->slot);
    TRY(reply_state(request, record, readonly, is_brief));
    if (record->service) write_uint(&request->writer, record->service->kind->kind);
    return TENSORD_OK;
}

tensord_status reply_record(struct request *request, struct record *record, bool readonly) {
    return describe(request, record, readonly, false);
}

static void write_whole(struct request *request, const void *record) {
    reply_record(request, (struct record *)record, false);
}

// The reply comes first, and in full, so that a tree too large to describe is not named.
tensord_status reply_new_record(struct request *request, struct record *record, bool names,
                                bool is_brief) {
    tensord_status status = is_brief ? reply_rehearse(request, write_whole, record) : TENSORD_OK;
    if (!status) status = describe(request, record, false, is_brief);
    if (names && !status && reply_is_sure(request))
        status = catalog_put(&request->server->catalog, record);
    record_unref(record);
    return status;
}

tensord_status serve_put(struct request *request) {
    struct name name;
    struct name tag;
    AUTO_NODE struct node *tree = NULL;
    TRY(read_name(request, &name));
    TRY(read_name(request, &tag));
    TRY(read_stored_source(request, &tree));
    bool is_brief = request->arguments.left && read_bool(&request->arguments);
    TRY(arguments_end(request));
    if (is_leaf(tree)) return FAIL(TENSORD_E_TYPE, "only a TensorDict can be named, not a leaf");
    struct record *record = NULL;
    TRY(record_new(&request->server->catalog, name.chars, tag.chars, tree, &record));
    return reply_new_record(request, record, true, is_brief);
}

tensord_status read_new_name(struct request *request, const struct service_kind *kind,
                             struct name *name, struct record **existing) {
    name->chars[0] = '\0';
    name->is_none = skip_nil(&request->arguments);
    if (!name->is_none) TRY(read_name(request, name));
    bool may_exist = read_bool(&request->arguments);
    *existing = name->is_none ? NULL : catalog_find(&request->server->catalog, name->chars);
    if (!*existing) return TENSORD_OK;
    const struct service *service = (*existing)->service;
    if (!service || service->kind != kind)
        return FAIL(TENSORD_E_KEY, "%s exists, and is a %s; delete it or use another name",
                    QUOTED(name->chars), service ? service->kind->noun : "TensorDict");
    if (may_exist) return TENSORD_OK;
    return FAIL(TENSORD_E_KEY, "%s %s exists; delete it, or pass exist_ok to use it as it is",
                kind->noun, QUOTED(name->chars));
}

tensord_status reply_new_service(struct request *request, const struct name *name,
                                 struct service *service) {
    struct record *record = NULL;
    TRY(record_new_service(&request->server->catalog, name->chars, service, &record));
    return reply_new_record(request, record, !name->is_none, false);
}

static tensord_status grant_claim(struct request *request, const char *name) {
    struct claim *claim = NULL;
    TRY(claim_new(&request->server->catalog, name, &claim));
    reply_hold(request, HOLD_LEASE, claim);
    lease_unref(&claim->lease);
    return TENSORD_OK;
}

static tensord_status fulfil(struct request *request, struct waiter *waiter) {
    const struct wish *wish = (struct wish *)waiter;
    struct catalog *catalog = &request->server->catalog;
    struct record *record = catalog_find(catalog, wish->name.chars);
    if (record && record->version > wish->newer_than &&
        (!wish->claims || strcmp(record->tag, wish->tag.chars) == 0))
        return reply_record(request, record, wish->readonly);
    if (wish->claims && !catalog_is_claimed(catalog, wish->name.chars))
        return grant_claim(request, wish->name.chars);
    if (wish->waits) return STATUS_DEFER;
    write_nil(&request->writer);
    return TENSORD_OK;
}

static const char *explain_wish(const struct waiter *waiter, const char **name) {
    const struct wish *wish = (const struct wish *)waiter;
    *name = wish->name.chars;
    if (wish->claims) return "creator";
    return wish->newer_than ? "version" : "name";
}

static const struct waiter_kind wish_kind = {sizeof(struct wish), fulfil, .explain = explain_wish};

tensord_status serve_get(struct request *request) {
    struct wish wish = {{&wish_kind}};
    TRY(read_name(request, &wish.name));
    wish.readonly = read_bool(&request->arguments);
    wish.newer_than = read_uint(&request->arguments);
    wish.waits = read_bool(&request->arguments);
    TRY(arguments_end(request));
    return waiter_serve(request, &request->server->name_waiters, &wish.waiter);
}

tensord_status serve_claim(struct request *request) {
    struct wish wish = {{&wish_kind}, .claims = true, .waits = true};
    TRY(read_name(request, &wish.name));
    TRY(read_name(request, &wish.tag));
    TRY(arguments_end(request));
    return waiter_serve(request, &request->server->name_waiters, &wish.waiter);
}

tensord_status serve_delete(struct request *request) {
    struct name name;
    void *meant = NULL;
    TRY(read_name(request, &name));
    if (request->arguments.left) TRY(read_held(request, HOLD_RECORD, &meant));
    TRY(arguments_end(request));
    struct record *record = catalog_find(&request->server->catalog, name.chars);
    if (!record || (meant && record != meant))
        return FAIL(TENSORD_E_KEY, "the store has no %s", QUOTED(name.chars));
    catalog_remove(&request->server->catalog, record);
    write_nil(&request->writer);
    return TENSORD_OK;
}

tensord_status serve_contains(struct request *request) {
    struct name name;
    TRY(read_name(request, &name));
    write_bool(&request->writer, catalog_find(&request->server->catalog, name.chars));
    return arguments_end(request);
}

static void write_name(struct record *record, void *writer) { write_string(writer, record->name); }

tensord_status serve_names(struct request *request) {
    write_list(&request->writer, (size_t)request->server->catalog.count);
    catalog_each(&request->server->catalog, write_name, &request->writer);
    return arguments_end(request);
}

tensord_status serve_refresh(struct request *request) {
    void *held = NULL;
    TRY(read_held(request, HOLD_RECORD, &held));
    struct record *record = held;
    uint64_t revision = read_uint(&request->arguments);
    bool readonly = read_bool(&request->arguments);
    TRY(arguments_end(request));
    if (revision == record->revision) {
        write_nil(&request->writer);
        return TENSORD_OK;
    }
    write_list(&request->writer, 4);
    return reply_state(request, record, readonly, false);
}

static tensord_status commit_tree(struct request *request, struct record *record,
                                  struct node *tree) {
    if (!tree || is_leaf(tree)) return FAIL(TENSORD_E_TYPE, "a record must keep its kind");
    write_list(&request->writer, 2);
    if (reply_hold(request, HOLD_TREE, tree))
        record_update(&request->server->catalog, record, tree);
    write_uint(&request->writer, record->revision);
    return TENSORD_OK;
}

// It grants no hold on the new tree, which would make the next patch copy it.
static tensord_status commit_patch(struct request *request, struct record *record, tensord_key key,
                                   struct node *entry) {
    if (!reply_is_sure(request)) return TENSORD_OK;
    TRY(tree_patch(&record->tree, key, entry));
    record_update(&request->server->catalog, record, record->tree);
    write_uint(&request->writer, record->revision);
    return TENSORD_OK;
}

// Key edits are worked out by the client and take effect here, if nobody else's came first.
tensord_status serve_commit(struct request *request) {
    struct reader *arguments = &request->arguments;
    void *held = NULL;
    TRY(read_held(request, HOLD_RECORD, &held));
    struct record *record = held;
    uint64_t revision = read_uint(arguments);
    AUTO_NODE struct node *source = NULL;
    if (!skip_nil(arguments)) TRY(read_source(request, arguments, record->tree, &source));
    CLEANUP(arena_free) struct arena arena = {0};
    tensord_key key = NULL;
    if (arguments->left) TRY(read_key(arguments, &arena, &key));
    TRY(arguments_end(request));
    if (source) TRY(check_stored(source));
    if (record->service) return FAIL(TENSORD_E_TYPE, "a record must keep its kind");
    if (revision != record->revision)
        return FAIL(TENSORD_E_CONFLICT, "the keys of %s have changed meanwhile",
                    QUOTED(record->name));
    return key ? commit_patch(request, record, key, source) : commit_tree(request, record, source);
}
