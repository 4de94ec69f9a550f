// Makes the nth call of one kind fail, in libtensord or in a running daemon.
//
// tests/faults.mk renames each import `name` of the product's objects to `faulty_name`, wherever
// the files here define that. So the product has no hooks, and the tests' own calls never fail.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum fault_side { CLIENT_SIDE, DAEMON_SIDE, SIDE_COUNT };
// Each kind is counted apart, since the number of calls on sockets depends on timing.
enum fault_kind { FAULT_HEAP, FAULT_SYSTEM, FAULT_SOCKET, FAULT_DRIVER, KIND_COUNT };

// Beside the values of errno.
enum { DRIVER_ERROR = 255, ERROR_COUNT };

// What the product has taken and not given back.
struct books {
    atomic_long allocations, mapped_bytes;
};

struct fault {
    enum fault_side side;
    enum fault_kind kind;
    bool persists; // later calls fail too, until the outage is ended
    long nth;
};

// One page, which a test shares with its daemons.
struct control {
    struct fault fault;
    atomic_bool is_armed;
    atomic_long calls, failures;
    _Atomic int64_t outage_end;
    atomic_bool errors[ERROR_COUNT]; // that calls have failed with
    atomic_bool kept_file;           // one that should have been removed
    char first_call[40];
    uintptr_t first_site; // for addr2line

    struct books daemon; // of the one that lasts for a whole sweep
    atomic_int guest;    // the pid of any other
    atomic_int unclean_exits;
};

// A daemon finds these files through the environment. Only one that lasts has the third.
#define CONTROL_VARIABLE "FAULTS_CONTROL"
#define LOG_VARIABLE "FAULTS_LOG"
#define LASTING_VARIABLE "FAULTS_LASTING"

extern struct control *control;
extern struct books *books;

void control_open(enum fault_side side);
// Whether this call is to fail. It then has set errno.
bool fault_is_due(enum fault_kind kind, const char *call, int error, const void *site);
#define FAILS(kind, call, error)                                                                   \
    fault_is_due(FAULT_##kind, #call, error, __builtin_return_address(0))

// For what the product allocates and its caller frees.
void faulty_free(void *pointer);

#define WRAPPER(type, name, parameters)                                                            \
    type faulty_##name parameters;                                                                 \
    type faulty_##name parameters
// The wrapper of a call that fails by returning `failure`.
#define WRAP(kind, error, failure, type, name, parameters, arguments)                              \
    WRAPPER(type, name, parameters) {                                                              \
        return FAILS(kind, name, error) ? (failure) : name arguments;                              \
    }
// With _FORTIFY_SOURCE a call has another name, and one more argument at its end.
#define FORTIFIED(name)                                                                            \
    extern typeof(faulty_##name) faulty___##name##_chk __attribute__((alias("faulty_" #name)))
