#include "daemon/log.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

#include "tensor/error.h"

static bool is_journal;

// The variable outlives a redirection, so it counts only if it names this very stream.
void log_open(void) {
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat stream;
    if (!journal || fstat(STDERR_FILENO, &stream)) return;
    char ours[48];
    snprintf(ours, sizeof ours, "%ju:%ju", (uintmax_t)stream.st_dev, (uintmax_t)stream.st_ino);
    is_journal = strcmp(journal, ours) == 0;
}

static void log_at(int priority, const char *format, va_list arguments) {
    char line[3 * ERROR_CAPACITY];
    vsnprintf(line, sizeof line, format, arguments);
    if (is_journal) fprintf(stderr, "<%d>%s\n", priority, line); // it adds the program's name
    else fprintf(stderr, "tensord: %s\n", line);
}

#define DEFINE_LOG(name, priority)                                                                 \
    void name(const char *format, ...) {                                                           \
        va_list arguments;                                                                         \
        va_start(arguments, format);                                                               \
        log_at(priority, format, arguments);                                                       \
        va_end(arguments);                                                                         \
    }

DEFINE_LOG(log_line, LOG_INFO)
DEFINE_LOG(log_warning, LOG_WARNING)
DEFINE_LOG(log_error, LOG_ERR)
