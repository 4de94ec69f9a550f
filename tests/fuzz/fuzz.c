#include "tests/fuzz/fuzz.h"

#include <limits.h>
#include <poll.h>
#include <sys/stat.h>

static const char *corpus;

// Seeds go into the corpus, if the last argument is one and not a finding to run again.
int LLVMFuzzerInitialize(int *argc, char ***argv) {
    struct stat file;
    corpus = (*argv)[*argc - 1];
    fuzz_start(!stat(corpus, &file) && S_ISDIR(file.st_mode));
    return 0;
}

void seed_add(const void *bytes, size_t length) {
    static int count;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/seed-%d", corpus, count++);
    FILE *file = fopen(path, "we");
    CHECK(file && fwrite(bytes, 1, length, file) == length && !fclose(file));
}

void check_failed(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: this does not hold: %s\nThe last error was: %s\n", file, line,
            condition, error_message());
    abort();
}

uint64_t open_descriptors(void) {
    struct pollfd fds[64];
    for (int fd = 0; fd < 64; fd++) fds[fd] = (struct pollfd){fd};
    while (poll(fds, 64, 0) < 0) {}
    uint64_t open = 0;
    for (int fd = 0; fd < 64; fd++) open |= (uint64_t)!(fds[fd].revents & POLLNVAL) << fd;
    return open;
}
