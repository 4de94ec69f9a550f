// Adds the episodes of a random walk to the replay buffer "walks", for any process to sample.
//
//     cc write_steps.c $(pkg-config --cflags --libs tensord) -o write_steps
//     ./write_steps SOCKET
//
// Then, in Python:
//
//     windows = tensord.connect(SOCKET)["walks"].sample(16, length=8)
#include <stdio.h>
#include <stdlib.h>

#include <tensord.h>

enum { EPISODES = 100, GOAL = 5, MOST_STEPS = 40 };

struct step {
    int32_t obs, action, next_obs;
    float reward;
    bool terminated, truncated;
};

static _Noreturn void fail(const char *message) {
    fprintf(stderr, "write_steps: %s\n", message);
    exit(EXIT_FAILURE);
}

static void check(tensord_status status) {
    if (status != TENSORD_OK) fail(tensord_error());
}

static void point_at(tensord_value *row, const char *key, void *number, tensord_dtype dtype) {
    check(tensord_set_array(row, TENSORD_KEY(key), &(tensord_array){number, dtype}));
}

// The row only points at `step`, so it is described once and added again and again.
static tensord_value *describe(struct step *step) {
    tensord_value *row = NULL;
    check(tensord_new(0, NULL, &row));
    point_at(row, "obs", &step->obs, TENSORD_INT32);
    point_at(row, "action", &step->action, TENSORD_INT32);
    point_at(row, "reward", &step->reward, TENSORD_FLOAT32);
    point_at(row, "next_obs", &step->next_obs, TENSORD_INT32);
    point_at(row, "terminated", &step->terminated, TENSORD_BOOL);
    point_at(row, "truncated", &step->truncated, TENSORD_BOOL);
    return row;
}

// Walks from 0 until it is GOAL away, or out of time. Either flag ends the episode in the buffer.
static int walk(tensord_writer *writer, tensord_value *row, struct step *step) {
    int count = 0;
    for (*step = (struct step){0}; !step->terminated && !step->truncated;) {
        step->obs = step->next_obs;
        step->action = random() % 2 ? 1 : -1;
        step->next_obs = step->obs + step->action;
        step->reward = step->next_obs == GOAL ? 1.0F : 0.0F;
        step->terminated = abs(step->next_obs) == GOAL;
        step->truncated = ++count == MOST_STEPS;
        check(tensord_writer_add(writer, row, NULL, NULL));
    }
    return count;
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage: write_steps SOCKET");
    struct step step = {0};
    tensord_value *row = describe(&step);

    tensord_replay_options options = TENSORD_REPLAY_OPTIONS;
    options.settings.capacity = 100000;
    options.like = row;
    options.exist_ok = true; // so that several of these can run at once

    tensord_store *store = NULL;
    tensord_value *named = NULL;
    tensord_replay *buffer = NULL;
    tensord_writer *writer = NULL;
    check(tensord_connect(&(tensord_options){.socket = argv[1]}, &store));
    check(tensord_replay_new(store, "walks", &options, &named));
    check(tensord_replay_open(named, &buffer));
    check(tensord_writer_open(buffer, 0, &writer));

    int steps = 0;
    for (int episode = 0; episode < EPISODES; episode++) steps += walk(writer, row, &step);
    printf("added %d steps in %d episodes\n", steps, EPISODES);

    tensord_writer_close(writer);
    tensord_replay_close(buffer);
    tensord_free(named);
    tensord_free(row);
    tensord_close(store);
    return EXIT_SUCCESS;
}
