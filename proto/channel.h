// One end of a connection: whole frames in and out, and descriptors. Nothing here blocks.
//
// Frames start out on the socket. Once the client has opened a lane, a pair of rings in shared
// memory, they travel there, and the socket carries only descriptors, doorbells and end of file.
// A doorbell is an empty frame, rung only when the other end has said that it sleeps.
#pragma once

#include "proto/shelf.h"
#include "proto/wire.h"

// More than a socket holds, since the forks of a client whose lane is full arrive ahead of it.
enum { MAX_QUEUED_FDS = 320 };

#define FAIL_NO_DESCRIPTOR()                                                                       \
    FAIL(TENSORD_E_SYSTEM,                                                                         \
         "no file descriptor is free to receive shared memory; close some, or raise `ulimit -n`")

struct channel {
    int socket;
    bool hung_up;   // the peer has closed its end
    bool deaf;      // the peer takes nothing more, so output is dropped
    bool owes_ring; // the kernel had no memory for a doorbell, so each flush tries again
    struct buffer out, socket_in, lane_in;
    struct buffer *opened; // holds the frame that channel_next gave last
    size_t opened_length;
    int fd_count;
    int fds[MAX_QUEUED_FDS]; // -1 for one that the kernel could not deliver
    struct lane *lane;
    struct shelf *shelf; // in the lane
    struct lane_end *own, *peer;
    struct ring sending, receiving;
};

// Closes the socket, unless it is -1, and all else.
void channel_close(struct channel *channel);

// The client's and the daemon's side of opening a lane. Nothing may be on its way meanwhile.
tensord_status channel_offer_lane(struct channel *channel);
tensord_status channel_accept_lane(struct channel *channel, int fd);

// Sends what it can of `out`.
void channel_flush(struct channel *channel);
// Sends a descriptor at once, ahead of the frame that it belongs to.
tensord_status channel_send_fd(struct channel *channel, int fd);
// Sends a small frame on the socket whether or not there is a lane.
bool socket_send_frame(int socket, const struct buffer *frame);

// Reads the socket once. `*got` says whether that brought anything.
tensord_status channel_read_socket(struct channel *channel, bool *got);
// The next whole frame's body, valid until the next call of this; its length is 0 if there is none.
tensord_status channel_next(struct channel *channel, struct slice *body);
// Ends that frame's validity at once.
void channel_end_frame(struct channel *channel);
// Has the next call of channel_next give the same frame.
static inline void channel_put_back(struct channel *channel) { channel->opened = NULL; }
// Makes room to receive a small frame and a doorbell without allocating.
bool channel_reserve(struct channel *channel);
// The descriptor of the frame just read, which the caller then owns.
tensord_status channel_take_fd(struct channel *channel, int *fd);

// Whether channel_flush has something to do once the socket can be written to.
static inline bool channel_awaits_socket(const struct channel *channel) {
    return channel->lane ? channel->owes_ring : buffer_length(&channel->out);
}
static inline bool channel_lane_has_bytes(const struct channel *channel) {
    return channel->lane && ring_has_bytes(&channel->receiving);
}
// Polling pays only while the peer is awake on another CPU.
bool channel_is_worth_polling(struct channel *channel);
// The daemon defers while answers wait for other clients or for workers, which may need the CPU
// that would poll. A client defers while it works ahead of its answers, and so needs its own.
void channel_set_deferring(struct channel *channel, bool defers);
bool channel_peer_defers(const struct channel *channel);
// Asks for a doorbell. Returns false if bytes have come meanwhile, so that none may follow.
bool channel_doze(struct channel *channel);
void channel_wake(struct channel *channel);
