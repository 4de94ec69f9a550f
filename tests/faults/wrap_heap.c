// Every call that allocates, and a count of what is not freed yet. msgpack and libuv use these too.
#include <dirent.h>
#include <errno.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/faults/inject.h"

static void *counted(void *pointer) {
    books->allocations += pointer != NULL;
    return pointer;
}

WRAPPER(void *, malloc, (size_t size)) {
    return FAILS(HEAP, malloc, ENOMEM) ? NULL : counted(malloc(size));
}

WRAPPER(void *, calloc, (size_t count, size_t size)) {
    return FAILS(HEAP, calloc, ENOMEM) ? NULL : counted(calloc(count, size));
}

WRAPPER(void *, realloc, (void *old, size_t size)) {
    if (FAILS(HEAP, realloc, ENOMEM)) return NULL;
    return old ? realloc(old, size) : counted(malloc(size));
}

WRAPPER(void *, reallocarray, (void *old, size_t count, size_t size)) {
    if (FAILS(HEAP, reallocarray, ENOMEM)) return NULL;
    return old ? reallocarray(old, count, size) : counted(reallocarray(NULL, count, size));
}

WRAPPER(char *, strdup, (const char *text)) {
    return FAILS(HEAP, strdup, ENOMEM) ? NULL : counted(strdup(text));
}

void faulty_free(void *pointer) {
    books->allocations -= pointer != NULL;
    free(pointer);
}

#define PRINT_TO_HEAP()                                                                            \
    if (FAILS(HEAP, asprintf, ENOMEM)) return -1;                                                  \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    int length = vasprintf(text, format, arguments);                                               \
    va_end(arguments);                                                                             \
    books->allocations += length >= 0;                                                             \
    return length

WRAPPER(int, asprintf, (char **text, const char *format, ...)) { PRINT_TO_HEAP(); }

WRAPPER(int, __asprintf_chk, (char **text, int level, const char *format, ...)) {
    (void)level;
    PRINT_TO_HEAP();
}

WRAPPER(char *, getcwd, (char *room, size_t size)) {
    if (FAILS(SYSTEM, getcwd, ENOENT)) return NULL;
    return room ? getcwd(room, size) : counted(getcwd(NULL, 0));
}
FORTIFIED(getcwd);

WRAPPER(int, scandirat,
        (int folder, const char *path, struct dirent ***entries,
         int (*picks)(const struct dirent *),
         int (*order)(const struct dirent **, const struct dirent **))) {
    if (FAILS(HEAP, scandirat, ENOMEM)) return -1;
    int count = scandirat(folder, path, entries, picks, order);
    if (count >= 0) books->allocations += count + (*entries != NULL);
    return count;
}

WRAPPER(void *, tsearch, (const void *key, void **root, comparison_fn_t order)) {
    void *found = tfind(key, root, order);
    if (found) return found;
    return FAILS(HEAP, tsearch, ENOMEM) ? NULL : counted(tsearch(key, root, order));
}

WRAPPER(void *, tdelete, (const void *key, void **root, comparison_fn_t order)) {
    books->allocations -= tfind(key, root, order) != NULL;
    return tdelete(key, root, order);
}

static void discount_node(const void *node, VISIT visit, int depth) {
    (void)node, (void)depth;
    books->allocations -= visit == postorder || visit == leaf;
}

WRAPPER(void, tdestroy, (void *root, void (*destroy)(void *))) {
    twalk(root, discount_node);
    tdestroy(root, destroy);
}
