#include "proto/channel.h"

#include <arpa/inet.h>
#include <errno.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shm/memfd.h"

enum { CLIENT, DAEMON };
enum { RING_BYTES = 32 << 10, SOCKET_READ = 16 << 10, DOORBELL_READ = 1024 };
// One read goes on for as long as the peer keeps sending, so the buffer could double with each.
enum { LONGEST_READ = 256 << 10 };

struct lane_end {
    alignas(CACHE_LINE) atomic_uint wants_bytes; // set before sleeping, cleared by whoever rings
    atomic_uint wants_room;
    atomic_int cpu;
    atomic_uint defers; // see channel_set_deferring
};

// Each array is indexed by the end that writes.
struct lane {
    struct lane_end ends[2];
    struct ring_positions positions[2];
    char bytes[2][RING_BYTES];
    struct shelf shelf;
};

static const char empty_frame[FRAME_HEADER];

void channel_close(struct channel *channel) {
    if (channel->socket >= 0) close(channel->socket);
    for (int at = 0; at < channel->fd_count; at++)
        if (channel->fds[at] >= 0) close(channel->fds[at]);
    if (channel->lane) munmap(channel->lane, sizeof *channel->lane);
    buffer_free(&channel->out);
    buffer_free(&channel->socket_in);
    buffer_free(&channel->lane_in);
    *channel = (struct channel){.socket = -1};
}

union fd_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static ssize_t send_bytes(int socket, const void *bytes, size_t length, int fd) {
    union fd_control control = {.header = {.cmsg_len = CMSG_LEN(sizeof fd),
                                           .cmsg_level = SOL_SOCKET,
                                           .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, length},
                             .msg_iovlen = 1,
                             .msg_control = fd >= 0 ? &control : NULL,
                             .msg_controllen = fd >= 0 ? sizeof control : 0};
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool socket_send_frame(int socket, const struct buffer *frame) {
    return send_bytes(socket, frame->data + frame->start, buffer_length(frame), -1) ==
           (ssize_t)buffer_length(frame);
}

// A full socket needs no more ringing, and a closed one shows as end of file.
static void ring(struct channel *channel) {
    channel->owes_ring = send_bytes(channel->socket, empty_frame, FRAME_HEADER, -1) < 0 &&
                         (errno == ENOBUFS || errno == ENOMEM);
}

static void ring_if(struct channel *channel, atomic_uint *wanted) {
    if (*wanted && atomic_exchange(wanted, 0)) ring(channel);
}

static void flush_to_lane(struct channel *channel) {
    struct buffer *out = &channel->out;
    while (buffer_length(out)) {
        size_t written = ring_write(&channel->sending, out->data + out->start, buffer_length(out));
        buffer_consume(out, written);
        if (written) ring_if(channel, &channel->peer->wants_bytes);
        // Before giving up, ask for a doorbell and look once more.
        else if (atomic_exchange(&channel->own->wants_room, 1)) break;
    }
}

static void flush_to_socket(struct channel *channel) {
    struct buffer *out = &channel->out;
    while (buffer_length(out)) {
        ssize_t sent = send_bytes(channel->socket, out->data + out->start, buffer_length(out), -1);
        if (sent < 0) {
            channel->deaf = errno == EPIPE || errno == ECONNRESET;
            break;
        }
        buffer_consume(out, (size_t)sent);
    }
}

void channel_flush(struct channel *channel) {
    if (channel->owes_ring) ring(channel);
    if (!channel->deaf && channel->lane) flush_to_lane(channel);
    else if (!channel->deaf) flush_to_socket(channel);
    if (channel->deaf) buffer_consume(&channel->out, buffer_length(&channel->out));
}

tensord_status channel_send_fd(struct channel *channel, int fd) {
    if (send_bytes(channel->socket, empty_frame, FRAME_HEADER, fd) == FRAME_HEADER)
        return TENSORD_OK;
    return FAIL_ERRNO(errno == EPIPE ? TENSORD_E_DISCONNECTED : TENSORD_E_SYSTEM,
                      "cannot pass a descriptor");
}

static tensord_status map_lane(struct channel *channel, int fd, int side) {
    char *base = NULL;
    TRY(memfd_map(fd, sizeof(struct lane), &base));
    struct lane *lane = channel->lane = (struct lane *)base;
    channel->shelf = &lane->shelf;
    channel->own = &lane->ends[side];
    channel->peer = &lane->ends[!side];
    channel->sending = (struct ring){&lane->positions[side], lane->bytes[side], RING_BYTES};
    channel->receiving = (struct ring){&lane->positions[!side], lane->bytes[!side], RING_BYTES};
    return TENSORD_OK;
}

tensord_status channel_accept_lane(struct channel *channel, int fd) {
    return map_lane(channel, fd, DAEMON);
}

tensord_status channel_offer_lane(struct channel *channel) {
    CLEANUP(buffer_free) struct buffer notice = {0};
    struct writer writer;
    request_begin(&writer, &notice, 0, OP_LANE, 0);
    TRY(frame_end(&writer));
    int fd = -1;
    TRY(memfd_new("tensord-lane", sizeof(struct lane), &fd));
    tensord_status status = map_lane(channel, fd, CLIENT);
    if (!status && send_bytes(channel->socket, notice.data, notice.end, fd) < 0) {
        status = FAIL_ERRNO(TENSORD_E_DISCONNECTED, "cannot reach the daemon");
        munmap(channel->lane, sizeof *channel->lane);
        channel->lane = NULL;
        channel->shelf = NULL;
    }
    close(fd);
    return status;
}

// The only socket that is ever passed is one end of a pair of streams. With any other, such as the
// sender's own connection, end of file might never come.
static bool is_stray_socket(int fd) {
    int type = 0;
    if (getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type})) return false;
    struct sockaddr_storage name;
    socklen_t own = sizeof name;
    socklen_t peer = sizeof name;
    if (type != SOCK_STREAM) return true;
    if (getsockname(fd, (struct sockaddr *)&name, &own) ||
        getpeername(fd, (struct sockaddr *)&name, &peer))
        return errno != ENOBUFS; // which is no fault of the sender's
    return own != sizeof(sa_family_t) || peer != sizeof(sa_family_t);
}

// The peer sends one descriptor at a time. If none was free here, the kernel has dropped it.
static tensord_status queue_fds(struct channel *channel, struct msghdr *message) {
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    size_t count = header ? (header->cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    int fds[sizeof(union fd_control) / sizeof(int)] = {-1};
    if (count) memcpy(fds, CMSG_DATA(header), count * sizeof(int));
    if (!count && !(message->msg_flags & MSG_CTRUNC)) return TENSORD_OK;
    if (count == 1 && is_stray_socket(fds[0])) {
        close(fds[0]);
        return FAIL(TENSORD_E_PROTOCOL, "a socket was sent that is not one end of a pair");
    }
    if (count <= 1 && channel->fd_count < MAX_QUEUED_FDS) {
        channel->fds[channel->fd_count++] = fds[0];
        return TENSORD_OK;
    }
    while (count) close(fds[--count]);
    return FAIL(TENSORD_E_PROTOCOL, "too many descriptors were sent");
}

void channel_end_frame(struct channel *channel) {
    if (channel->opened) buffer_consume(channel->opened, channel->opened_length);
    channel->opened = NULL;
}

tensord_status channel_read_socket(struct channel *channel, bool *got) {
    *got = false;
    struct buffer *in = &channel->socket_in;
    size_t room = channel->lane ? DOORBELL_READ : SOCKET_READ;
    if (channel->opened == in) channel_end_frame(channel);
    if (!buffer_reserve(in, room)) return FAIL_NOMEM();
    union fd_control control;
    size_t most = in->capacity - in->end < LONGEST_READ ? in->capacity - in->end : LONGEST_READ;
    struct msghdr message = {.msg_iov = &(struct iovec){in->data + in->end, most},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t length = recvmsg(channel->socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length == 0 || (length < 0 && errno == ECONNRESET)) channel->hung_up = channel->deaf = true;
    if (length <= 0) return TENSORD_OK;
    *got = true;
    in->end += (size_t)length;
    // At once, so that doorbells do not pile up while the frames behind them wait.
    while (buffer_length(in) >= FRAME_HEADER &&
           memcmp(in->data + in->start, empty_frame, FRAME_HEADER) == 0)
        buffer_consume(in, FRAME_HEADER);
    return queue_fds(channel, &message);
}

static tensord_status open_frame(struct channel *channel, struct buffer *in, struct slice *body) {
    while (buffer_length(in) >= FRAME_HEADER) {
        uint32_t length = 0;
        memcpy(&length, in->data + in->start, FRAME_HEADER);
        length = ntohl(length);
        if (length > MAX_FRAME)
            return FAIL(TENSORD_E_LIMIT, "a message of %s is past the limit of %s", BYTES(length),
                        BYTES(MAX_FRAME));
        if (!length && in == &channel->lane_in)
            return FAIL(TENSORD_E_PROTOCOL, "an empty frame in the lane");
        if (buffer_length(in) - FRAME_HEADER < length) break;
        if (length) {
            *body = (struct slice){in->data + in->start + FRAME_HEADER, length};
            channel->opened = in;
            channel->opened_length = FRAME_HEADER + length;
            break;
        }
        buffer_consume(in, FRAME_HEADER);
    }
    return TENSORD_OK;
}

// Frames are parsed in private memory, where the peer cannot change them.
static tensord_status read_lane(struct channel *channel) {
    struct buffer *in = &channel->lane_in;
    if (!buffer_reserve(in, DOORBELL_READ)) return FAIL_NOMEM();
    in->end += ring_read(&channel->receiving, in->data + in->end, in->capacity - in->end);
    // Or else the same bytes would be read round and round.
    if (channel->receiving.peer - channel->receiving.own > RING_BYTES)
        return FAIL(TENSORD_E_PROTOCOL, "the lane claims more bytes than it has room for");
    ring_if(channel, &channel->peer->wants_room);
    return TENSORD_OK;
}

bool channel_reserve(struct channel *channel) {
    return buffer_reserve(&channel->socket_in, channel->lane ? DOORBELL_READ : SOCKET_READ) &&
           (!channel->lane || buffer_reserve(&channel->lane_in, DOORBELL_READ));
}

tensord_status channel_next(struct channel *channel, struct slice *body) {
    channel_end_frame(channel);
    *body = (struct slice){0};
    TRY(open_frame(channel, &channel->lane_in, body));
    while (!body->length && channel_lane_has_bytes(channel)) {
        TRY(read_lane(channel));
        TRY(open_frame(channel, &channel->lane_in, body));
    }
    return body->length ? TENSORD_OK : open_frame(channel, &channel->socket_in, body);
}

tensord_status channel_take_fd(struct channel *channel, int *fd) {
    // It was sent before its frame, but a frame in the lane may be seen first.
    for (bool got = channel->opened == &channel->lane_in; got && !channel->fd_count;) {
        TRY(channel_read_socket(channel, &got));
        got = got || (!channel->hung_up && errno == ENOMEM); // it is still there
    }
    if (!channel->fd_count) return FAIL(TENSORD_E_PROTOCOL, "a descriptor is missing");
    *fd = channel->fds[0];
    memmove(channel->fds, channel->fds + 1, (size_t)--channel->fd_count * sizeof(int));
    return *fd >= 0 ? TENSORD_OK : FAIL_NO_DESCRIPTOR();
}

bool channel_is_worth_polling(struct channel *channel) {
    if (!channel->lane) return false;
    int cpu = sched_getcpu() + 1; // 0 is "not known yet"
    if (atomic_load_explicit(&channel->own->cpu, memory_order_relaxed) != cpu)
        atomic_store_explicit(&channel->own->cpu, cpu, memory_order_relaxed);
    return atomic_load_explicit(&channel->peer->cpu, memory_order_relaxed) != cpu &&
           !channel->peer->wants_bytes;
}

void channel_set_deferring(struct channel *channel, bool defers) {
    if (channel->lane && channel->own->defers != defers)
        atomic_store_explicit(&channel->own->defers, defers, memory_order_relaxed);
}

bool channel_peer_defers(const struct channel *channel) { return channel->peer->defers; }

bool channel_doze(struct channel *channel) {
    if (channel->lane) channel->own->wants_bytes = 1;
    return !channel_lane_has_bytes(channel);
}

void channel_wake(struct channel *channel) {
    if (channel->lane && channel->own->wants_bytes) channel->own->wants_bytes = 0;
}
