#include "proto/key.h"

#include "tensor/keys.h"

tensord_status name_copy(struct slice name, struct arena *arena, const char **copy) {
    TRY(name_check(name.bytes, name.length));
    char *text = arena_take(arena, name.length + 1, 1);
    if (!text) return FAIL_NOMEM();
    *(char *)mempcpy(text, name.bytes, name.length) = '\0';
    *copy = text;
    return TENSORD_OK;
}

void write_key(struct writer *writer, tensord_key key) {
    size_t depth = 0;
    while (key && key[depth]) depth++;
    write_list(writer, depth);
    for (size_t at = 0; at < depth; at++) write_string(writer, key[at]);
}

tensord_status read_key(struct reader *reader, struct arena *arena, tensord_key *key) {
    struct reader parts = read_list(reader);
    if (parts.left > TENSORD_MAX_DEPTH) return FAIL(TENSORD_E_LIMIT, "a key is nested too deeply");
    const char **next = arena_take(arena, parts.left + 1, sizeof *next);
    if (!next) return FAIL_NOMEM();
    *key = next;
    while (parts.left) TRY(name_copy(read_string(&parts), arena, next++));
    *next = NULL;
    return read_check(&parts, "key");
}
