#include "daemon/rehearsal.h"

enum { GRANT_BYTES = 64 }; // at most, in a reply's list of holds

bool reply_is_sure(struct request *request) {
    struct writer *writer = &request->writer;
    if (!writer->status &&
        !buffer_reserve(writer->buffer, (request->grant_count + 1) * GRANT_BYTES))
        writer->status = TENSORD_E_NOMEM;
    return !writer->status;
}

tensord_status reply_rehearse(struct request *request,
                              void (*write)(struct request *request, const void *context),
                              const void *context) {
    struct buffer *out = request->writer.buffer;
    size_t length = buffer_length(out);
    write(request, context);
    if (!reply_is_sure(request)) return frame_end(&request->writer);
    while (request->grant_count)
        holds_release(&request->connection->holds, request->grants[--request->grant_count]);
    request->mark = ++request->server->last_mark;
    out->end = out->start + length;
    return TENSORD_OK;
}
