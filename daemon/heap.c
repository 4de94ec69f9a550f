#include "daemon/heap.h"

#include <malloc.h>

#include "daemon/server.h"
#include "shm/spare.h"

// Less than the pool leaves, so that data which has found room can also be named.
#define RESERVE (INT64_C(32) << 20)
// How far the heap may go into it unnoticed, and then with results.
#define STEP (RESERVE / 4)
// No heap grows faster, in bytes a nanosecond.
enum { FASTEST_GROWTH = 4 };
// Other processes take and free memory too.
enum { LONGEST_TRUST_NANOSECONDS = 1000000000 };
// A heap this large gives back what it has freed. That takes a while, so it waits for a rest.
#define LARGE_HEAP (INT64_C(64) << 20)
enum { REST_MS = 2000 };

// Results mostly take the place of earlier ones, so they are refused only if they pile up.
static bool is_refused(enum op op, enum shortage shortage) {
    switch (op) {
    case OP_PUT:
    case OP_COMMIT:
    case OP_PUSH:
    case OP_QUEUE:
    case OP_REPLAY:
    case OP_RESTORE:
    case OP_TICKET: return shortage >= SHORT;
    case OP_DERIVE:
    case OP_RESERVE:
    case OP_KEEP:
    case OP_SAMPLE:
    case OP_ROWS: return shortage == SHORT_AND_GROWING;
    default: return false;
    }
}

static int64_t look(struct heap *heap) {
    struct spare spare = spare_now(0);
    int64_t trust = (STEP + (spare.heap > RESERVE ? spare.heap - RESERVE : 0)) / FASTEST_GROWTH;
    if (trust > LONGEST_TRUST_NANOSECONDS) trust = LONGEST_TRUST_NANOSECONDS;
    heap->next_look = host_now() + trust;
    heap->is_large = spare.heap_taken > LARGE_HEAP;
    if (heap->shortage == PLENTY) heap->taken_when_short = spare.heap_taken;
    if (spare.heap >= RESERVE) heap->shortage = PLENTY;
    else if (spare.heap_taken > heap->taken_when_short + STEP) heap->shortage = SHORT_AND_GROWING;
    else heap->shortage = SHORT;
    return spare.heap > 0 ? spare.heap : 0;
}

// Not only before a request: reading one takes memory, and so do saves.
static void look_if_due(uv_check_t *waking) {
    struct heap *heap = CONTAINER_OF(waking, struct heap, waking);
    if (host_now() >= heap->next_look) look(heap);
}

static void trim(uv_timer_t *resting) {
    (void)resting;
    malloc_trim(0);
}

void heap_watch(struct server *server) {
    uv_timer_init(&server->loop, &server->heap.resting);
    uv_check_init(&server->loop, &server->heap.waking);
    uv_check_start(&server->heap.waking, look_if_due);
}

tensord_status heap_refuse(struct server *server) {
    shelves_clear(server);
    malloc_trim(0);
    pool_shed(server->pools[TENSORD_CPU]);
    return FAIL(TENSORD_E_FULL,
                "the daemon is out of heap memory, which holds names, keys, queue items and "
                "indices: the machine, its cgroup or the daemon's limits have only %s to spare",
                BYTES(look(&server->heap)));
}

tensord_status heap_admit(struct server *server, struct timing call) {
    struct heap *heap = &server->heap;
    if (call.began >= heap->next_look) look(heap);
    if (heap->is_large) uv_timer_start(&heap->resting, trim, REST_MS, 0);
    if (!heap->shortage || !is_refused(call.op, heap->shortage)) return TENSORD_OK;
    tensord_status refusal = heap_refuse(server);
    return is_refused(call.op, heap->shortage) ? refusal : TENSORD_OK;
}
