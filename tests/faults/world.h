// What lasts from one run to the next: a daemon, a client that no fault reaches, and a working
// folder. This is also where each run is checked for leaks.
#pragma once

#include <tensord.h>

// A folder for the lasting daemon's socket.
#define HOME_VARIABLE "FAULTS_HOME"

extern tensord_store *observer;

// In the folder that the process works in, which must be empty.
void world_open(bool has_gpu);
void world_close(void);
// Whether the last run may have left memory in the daemon by design: what a fork's child shares if
// it cannot be served, or what a process that uses a GPU held when its connection was ended.
bool world_is_spoiled(void);

// Gives a new connection.
tensord_store *world_begin_run(void);
// Returns once the daemon has all of a client's holds back, without its having hung up.
void world_await_releases(tensord_store *client);
// Returns once the daemon has closed the run's connections. It makes no request.
void world_await_hang_up(void);
// Deletes all names and files, and waits for both sides to have what they had at the start.
void world_end_run(void);

// What the daemons have logged during this run.
const char *world_log(void);
void world_clear_log(void);

// Waits for `condition`, which no machine is too slow to meet within this time.
#define AWAIT(condition, ...)                                                                      \
    for (long naps = 0; !(condition); naps++)                                                      \
        if (!world_nap(naps)) problem(__VA_ARGS__)
bool world_nap(long naps);
