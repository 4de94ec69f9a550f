// What a killed writer leaves beside the file that it was replacing.
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "snapshot/replace.h"
#include "tests/c/harness.h"

static bool is_like_nfs, is_read_only, dies_in_rename;

// These two stand in front of the C library's.
int open_at(int folder, const char *path, int flags, unsigned mode) __asm__("openat");
int open_at(int folder, const char *path, int flags, unsigned mode) {
    errno = EOPNOTSUPP;
    if (is_like_nfs && (flags & O_TMPFILE) == O_TMPFILE) return -1;
    errno = EACCES; // which root would never get
    if (is_read_only && (flags & (O_WRONLY | O_CREAT | O_DIRECTORY)) == O_WRONLY) return -1;
    return (int)syscall(SYS_openat, folder, path, flags, mode);
}

int rename_at(int folder, const char *from, int other, const char *to) __asm__("renameat");
int rename_at(int folder, const char *from, int other, const char *to) {
    if (dies_in_rename) raise(SIGKILL);
    return (int)syscall(SYS_renameat2, folder, from, other, to, 0);
}

static struct replacement begun(char letter) {
    struct replacement file = NO_REPLACEMENT;
    assert_false(replacement_open(&file, "file", 0600));
    assert_int_equal(write(file.fd, &letter, 1), 1);
    return file;
}

static void finish(struct replacement file) {
    assert_false(replacement_commit(&file));
    replacement_close(&file);
}

static void expect(char letter, size_t partial_files) {
    char found = 0;
    int fd = open("file", O_RDONLY);
    assert_int_equal(read(fd, &found, 1), 1);
    close(fd);
    assert_int_equal(found, letter);
    glob_t partial = {0};
    glob(".tensord-*", 0, NULL, &partial);
    assert_int_equal(partial.gl_pathc, partial_files);
    globfree(&partial);
}

static void killed_writers_leave_one_file_until_the_next(void **state) {
    (void)state;
    for (int kind = 3; kind >= 0; kind--) {
        is_like_nfs = kind & 1;
        is_read_only = kind & 2;
        finish(begun('a'));
        for (int kills = 0; kills < 3; kills++) {
            pid_t child = fork();
            if (!child) {
                dies_in_rename = true;
                finish(begun('b'));
                _exit(0);
            }
            assert_int_equal(waitpid(child, NULL, 0), child);
            expect('a', 1);
        }
        finish(begun('c'));
        expect('c', 0);
    }
}

static void a_live_writer_keeps_its_file(void **state) {
    (void)state;
    is_like_nfs = true;
    struct replacement slow = begun('a');
    for (int nfs = 0; nfs < 2; nfs++) {
        is_like_nfs = nfs;
        finish(begun('b'));
        expect('b', 1);
    }
    finish(slow);
    expect('a', 0);
}

// As by a user who tidies up, or by a writer that the lock does not reach.
static void a_writer_whose_file_was_removed_leaves_the_next_one_alone(void **state) {
    (void)state;
    is_like_nfs = true;
    finish(begun('a'));
    struct replacement robbed = begun('b');
    assert_false(unlink(robbed.temporary));
    struct replacement next = begun('c');
    assert_int_equal(replacement_commit(&robbed), TENSORD_E_SYSTEM);
    replacement_close(&robbed);
    expect('a', 1);
    finish(next);
    expect('c', 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(killed_writers_leave_one_file_until_the_next),
        cmocka_unit_test(a_live_writer_keeps_its_file),
        cmocka_unit_test(a_writer_whose_file_was_removed_leaves_the_next_one_alone),
    };
    char folder[] = "/tmp/tensord-replacing-XXXXXX";
    if (!mkdtemp(folder) || chdir(folder)) return 1;
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    unlink("file");
    rmdir(folder);
    return failures;
}
