#include "tests/c/harness.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static _Thread_local uint64_t seed = 88172645463325252U;
static int resources_before;

void check_status(tensord_status status, tensord_status expected, const char *words,
                  const char *file, int line) {
    if (status == expected && (!status || strstr(error_message(), words))) return;
    print_error("status %d, not %d with \"%s\": %s\n", status, expected, words, error_message());
    _fail(file, line);
}

int64_t random_below(int64_t bound) {
    seed ^= seed << 13;
    seed ^= seed >> 7;
    seed ^= seed << 17;
    return (int64_t)(seed % (uint64_t)bound);
}

int count_resources(void) {
    int count = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!descriptors || !maps) abort();
    while (readdir(descriptors)) count++;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:tensord") != NULL;
    closedir(descriptors);
    fclose(maps);
    return count;
}

int remember_resources(void **state) {
    (void)state;
    resources_before = count_resources();
    return 0;
}

int compare_resources(void **state) {
    (void)state;
    // A connection outlasts its store until the replies to what it had sent ahead have come.
    for (int tries = 0; count_resources() > resources_before && tries < 10000; tries++)
        usleep(1000);
    int leaked = count_resources() - resources_before;
    if (leaked) print_error("%d descriptors or mappings have leaked\n", leaked);
    return leaked;
}

void await_empty(tensord_store *store) {
    for (int64_t used = 1, tries = 0; used; tries++) {
        AUTO_FREE tensord_stats *stats = NULL;
        assert_ok(tensord_get_stats(store, &stats));
        used = stats->used_bytes;
        assert_true(tries < 30000);
        if (used) usleep(1000);
    }
}
