#include "daemon/waits.h"

#include "daemon/tasks.h"

enum { MAX_LISTED = 4096 };

static bool is_held_up(const struct task *task) { return task->connection && !task->admitted; }

int64_t waits_count(struct server *server) {
    int64_t count = 0;
    LIST_EACH(&server->connections)
        count += CONTAINER_OF(link, struct connection, link)->waiter_count;
    LIST_EACH(&server->tasks) count += is_held_up(CONTAINER_OF(link, struct task, link));
    return count;
}

struct report {
    struct writer *writer;
    int64_t left, now;
};

static void write_wait(struct report *report, const struct connection *connection,
                       struct timing timing, const char *name, const char *reason) {
    struct writer *writer = report->writer;
    if (report->left-- <= 0) return;
    write_map(writer, 5);
    write_field(writer, "pid", connection->pid);
    write_field(writer, "waited_ns", report->now - timing.began);
    const char *const pairs[] = {"operation", op_infos[timing.op].name, "name", name, "reason",
                                 reason};
    for (size_t at = 0; at < sizeof pairs / sizeof *pairs; at++) write_string(writer, pairs[at]);
}

static void write_waiters(struct report *report, const struct connection *connection) {
    LIST_EACH(&connection->waiters) {
        const struct waiter *waiter = CONTAINER_OF(link, struct waiter, own);
        const struct waiter_kind *kind = waiter->kind;
        const char *name = waiter->about ? waiter->about->name : "";
        const char *reason = kind->explain ? kind->explain(waiter, &name) : kind->reason;
        write_wait(report, connection, waiter->timing, name, reason ? reason : "turn");
    }
}

void waits_write(struct server *server, struct writer *writer) {
    int64_t count = waits_count(server);
    struct report report = {writer, count < MAX_LISTED ? count : MAX_LISTED, host_now()};
    write_list(writer, (size_t)report.left);
    LIST_EACH(&server->connections)
        write_waiters(&report, CONTAINER_OF(link, struct connection, link));
    LIST_EACH(&server->tasks) {
        const struct task *task = CONTAINER_OF(link, struct task, link);
        if (is_held_up(task))
            write_wait(&report, task->connection, task->timing,
                       task->record ? task->record->name : "",
                       task->waits_for_file ? "save" : "turn");
    }
}
