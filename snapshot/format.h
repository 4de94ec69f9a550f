// What writing and reading a snapshot have in common.
//
// The data is a row of extents, which is hashed and moved in chunks without regard to their ends.
// So a million small leaves cost no more system calls than one large one.
#pragma once

#include "snapshot/image.h"

#define SNAPSHOT_MAGIC "\x89tensord\r\n\x1a\n"
enum { SNAPSHOT_VERSION = 1, DATA_OFFSET = 4096, EXTENT_ALIGNMENT = 64, CHUNK_BYTES = 512 << 10 };

// What one thread takes at a time: long enough a run that the kernel reads ahead.
enum { CHUNKS_PER_PART = 16 };

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "snapshots are little-endian");

struct header {
    char magic[sizeof SNAPSHOT_MAGIC - 1];
    uint32_t version;
    uint64_t data_bytes;
    uint64_t index_bytes; // a hash for each chunk, and then frames
    uint64_t digest;      // the hash of the index
};

struct extent {
    struct storage storage; // what the leaves of a tree in the index lie in
    uint64_t number;        // among its tree's, from 1
    int64_t offset;         // in the data
    int64_t room;
    // What is written, unless it is the bytes of `storage`.
    struct node *strided;
    const struct cell_list *cells;
    // What is read into, unless it is not wanted.
    struct storage *block;
};

struct extents {
    struct extent **items; // in order
    int64_t count, capacity;
    int64_t bytes;
    struct arena arena;
};

// After the trees that lie in them.
void extents_free(struct extents *extents);
tensord_status extents_add(struct extents *extents, char *data, int64_t size, int device,
                           struct extent **extent);

static inline int64_t chunk_count(int64_t bytes) { return (bytes + CHUNK_BYTES - 1) / CHUNK_BYTES; }
uint64_t hash_of(const void *bytes, int64_t length);

// The part of an extent that lies in a chunk.
struct piece {
    struct extent *extent;
    int64_t start, length; // in the extent
    int64_t place;         // in the chunk
};

struct chunk {
    int64_t number, offset, length;
    char *buffer; // of CHUNK_BYTES, for this thread
    const struct extents *extents;
    int64_t next; // the extent of the next piece
};

bool chunk_next_piece(struct chunk *chunk, struct piece *piece);

// Calls `visit` for the chunks from `first` up to `end`, on several threads, until one fails.
typedef tensord_status chunk_visitor(struct chunk chunk, void *context);
tensord_status chunks_visit(const struct extents *extents, int64_t first, int64_t end,
                            struct runner *runner, chunk_visitor *visit, void *context);

// Copies to or from an extent's memory, wherever that is, and waits for it.
tensord_status move_bytes(int device, bool uploads, char *to, const char *from, int64_t length);
