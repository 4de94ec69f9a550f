// What the daemon tells a service manager at $NOTIFY_SOCKET. Without one, nothing here does
// anything.
#pragma once

#include <semaphore.h>
#include <sys/un.h>
#include <uv.h>

#include "tensor/error.h"

struct server;

// What the status line shows.
struct figures {
    int64_t names, clients, used_bytes;
};

struct notifier {
    bool is_open;
    int socket;
    struct sockaddr_un address;
    socklen_t address_size;
    uv_timer_t watchdog, refresh;
    struct figures shown;

    bool is_extending; // the thread runs
    pthread_t extender;
    sem_t work_ended;
};

// These four come in this order. A start that fails skips the second.
tensord_status notify_starting(struct server *server);
void notify_ready(struct server *server);
void notify_stopping(struct server *server);
void notify_close(struct server *server);

// Before the loop sleeps. Has the status line follow within a second, if it is out of date.
void notify_keep_up(struct server *server);
