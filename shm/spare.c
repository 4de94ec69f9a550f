#include "shm/spare.h"

#include <malloc.h>
#include <stdbool.h>
#include <sys/resource.h>

#include "shm/host.h"
#include "tensor/layout.h"

// Left beyond the fence, for what the kernel takes on the process's behalf.
#define MARGIN (INT64_C(8) << 20)
// However little others leave, the heap may grow this much in all, so that old data can be read.
#define LEAST_HEAP (INT64_C(16) << 20)
#define FEW_ADDRESSES (INT64_C(64) << 20)

static bool has_fence;
static struct rlimit given;

void spare_raise_fence(void) { has_fence = !getrlimit(RLIMIT_DATA, &given); }

static int64_t left_under(rlim_t limit, int64_t taken) {
    return limit > INT64_MAX ? INT64_MAX : (int64_t)limit - taken;
}

static void move_fence(struct host_process process, int64_t memory) {
    int64_t room = memory - MARGIN;
    if (room < LEAST_HEAP - process.resident_data) room = LEAST_HEAP - process.resident_data;
    if (room < 0) room = 0;
    rlim_t fence = (rlim_t)(process.data + room);
    setrlimit(RLIMIT_DATA,
              &(struct rlimit){fence < given.rlim_cur ? fence : given.rlim_cur, given.rlim_max});
}

struct spare spare_now(int64_t promised) {
    struct host_process process = host_process();
    struct spare spare = {host_memory("").available - promised, INT64_MAX};
    struct rlimit addresses;
    if (!getrlimit(RLIMIT_AS, &addresses))
        spare.addresses = left_under(addresses.rlim_cur, process.addresses);
    int64_t allowed = spare.addresses;
    if (has_fence && process.data) {
        // What is about to be refused must not take the heap from other threads meanwhile.
        move_fence(process, spare.memory < HEADROOM ? spare.memory + promised : spare.memory);
        allowed = least(allowed, left_under(given.rlim_cur, process.data));
    }
    // What the heap has freed mostly keeps its addresses. Adding it up is slow.
    if (allowed < FEW_ADDRESSES) allowed += (int64_t)mallinfo2().fordblks;
    spare.heap = least(spare.memory, allowed);
    spare.heap_taken = process.resident_data;
    return spare;
}
