// A loader's epochs, and batches that come through a queue.
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/bench_c.h"

struct passing {
    tensord_queue *queue;
    int orders; // a byte written here has the producer put an epoch
};

static void load_epoch(const struct epochs *e, bool verifies) {
    tensord_stream *stream = NULL;
    struct output out;
    check(tensord_loader_pass(e->context, NULL, &stream));
    for (int64_t step = 0; step < e->steps; step++) {
        tensord_array ids;
        check(tensord_next(stream, &out.one));
        if (!out.one) fail("an epoch has too few batches");
        check(tensord_extra(out.one, "ids", &ids));
        use(e->w, verifies ? &(struct input){ids.data, GATHER_ROWS, 1} : NULL, &out);
        tensord_array_release(&ids);
    }
    tensord_stream_free(stream);
}

static void receive_epoch(const struct epochs *e, bool verifies) {
    const struct passing *passing = e->context;
    struct output out;
    if (write(passing->orders, "", 1) != 1) fail("the producer has gone");
    for (int64_t step = 0; step < e->steps; step++) {
        struct input in = batch_at(e, step);
        check(tensord_queue_get(passing->queue, &out.one));
        if (!out.one) fail("the queue has ended");
        use(e->w, verifies ? &in : NULL, &out);
    }
}

static _Noreturn void produce(const struct epochs *e, tensord_queue *queue, int orders) {
    for (char order = 0; read(orders, &order, 1) == 1;)
        for (int64_t step = 0; step < e->steps; step++) {
            struct input in = batch_at(e, step);
            tensord_value *batch = NULL;
            check(tensord_take(e->w->stored, &TENSORD_ROWS(in.starts, in.count), 1, &batch));
            check(tensord_queue_put(queue, batch));
            tensord_free(batch);
        }
    _exit(EXIT_SUCCESS);
}

void measure_streams(const struct workload *w, struct input *in) {
    draw_runs(w, in, w->rows, 1);
    struct epochs e = {w, w->rows / GATHER_ROWS, in->starts};
    tensord_loader_options options = {GATHER_ROWS, .shuffle = true, .drop_last = true};
    tensord_loader *loader = NULL;
    check(tensord_loader_new(w->store, NULL, w->stored, &options, &loader));
    e.context = loader;
    measure_epochs("shuffled epoch, batch 256", &e, load_epoch);
    tensord_loader_free(loader);

    tensord_value *queue = NULL;
    struct passing passing;
    int ends[2];
    check(tensord_queue_new(w->store, NULL, NULL, &queue));
    check(tensord_queue_open(queue, &passing.queue));
    pid_t producer = pipe(ends) ? -1 : fork();
    if (producer < 0) fail("cannot start a producer");
    close(ends[producer ? 0 : 1]);
    if (!producer) produce(&e, passing.queue, ends[0]);
    passing.orders = ends[1];
    e.context = &passing;
    measure_epochs("gather 256 rows and pass them to another process", &e, receive_epoch);
    close(passing.orders);
    waitpid(producer, NULL, 0);
    tensord_queue_close(passing.queue);
    tensord_free(queue);
}
