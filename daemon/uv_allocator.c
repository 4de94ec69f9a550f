// libuv aborts if it cannot enlarge its table of descriptors, which is all that it ever reallocates
// here. So the table has a spare place, which takes no memory until the heap is exhausted.
#include <malloc.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <uv.h>

static void *spare[(1 << 16) + 2];
static bool is_spare_taken;

static void release(void *table) {
    if (table == spare) is_spare_taken = false;
    else free(table);
}

static void *resize(void *table, size_t size) {
    if (table == spare && size <= sizeof spare) return spare;
    void *moved = table == spare ? malloc(size) : realloc(table, size);
    if (table != spare && (moved || is_spare_taken || size > sizeof spare)) return moved;
    if (table != spare) moved = spare;
    if (!moved) return NULL;
    size_t old_size = table == spare ? sizeof spare : malloc_usable_size(table);
    if (table) memcpy(moved, table, old_size < size ? old_size : size);
    release(table);
    is_spare_taken = moved == spare;
    return moved;
}

// It must come before any other call to libuv.
__attribute__((constructor)) static void give_libuv_an_allocator(void) {
    uv_replace_allocator(malloc, resize, calloc, release);
}
