// The snapshot reader, and the restoring of what it has read.
//
// An input is a file in parts, which are put together with the right lengths and hashes: options,
// then the data in pieces of bytes, and the frames of the index. Whatever loads must be fit for
// use, and saving it must give a file that loads as the same again.
#include <arpa/inet.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/replay/buffer.h"
#include "daemon/snapshots.h"
#include "snapshot/format.h"
#include "tests/fuzz/stage.h"

enum { PIECE = EXTENT_ALIGNMENT, MOST_SEED_BYTES = 4096 };

// Read as the daemon does; move to the host; take only some keys; a byte to change once the file is
// sealed; and a length to cut it to.
#define OPTIONS "[true false false nil nil]"

#define GET "[1 hello 2] [1 get a false 0 false] [1 list nil] "
static const char *const uses[] = {
    [TENSORD_DICT] = GET "[1 derive [$t0] [[index [[int8 [2] nil <1 0 -1> 0 0]]]]] "
                         "[1 assign $t0 [0] [[int8 [] nil <1 1> 0 0]] $r0]",
    [TENSORD_QUEUE] = GET "[1 join $r0] [2 pop $l0] [3 push $r0 $t0] [1 finish $r0] [4 pop $l0]",
    [TENSORD_REPLAY] =
        GET "[1 sample $r0 3 0 false nil false] [2 sample $r0 2 2 false nil false] "
            "[3 sample $r0 2 3 true nil false] [1 rows $r0 0 99] "
            "[1 prioritize $r0 <8 5 7> <8 3.0 0.0>] [1 reserve [140000]] [1 writer $r0 $b0 1] "
            "[adds 0 5 -1.0 0 1] [4 sample $r0 2 0 false nil false]",
};

static int file;

static void write_file(const struct buffer *data, const struct buffer *frames,
                       struct reader damage) {
    AUTO_BUFFER struct buffer index = {0};
    if (data->end) buffer_append(&index, &(uint64_t){hash_of(data->data, (int64_t)data->end)}, 8);
    buffer_append(&index, frames->data, frames->end);
    struct header header = {.version = SNAPSHOT_VERSION,
                            .data_bytes = data->end,
                            .index_bytes = index.end,
                            .digest = hash_of(index.data, (int64_t)index.end)};
    memcpy(header.magic, SNAPSHOT_MAGIC, sizeof header.magic);
    AUTO_BUFFER struct buffer whole = {0};
    buffer_append(&whole, &header, sizeof header);
    buffer_append(&whole, (char[DATA_OFFSET]){0}, DATA_OFFSET - sizeof header);
    buffer_append(&whole, data->data, data->end);
    buffer_append(&whole, index.data, index.end);
    if (!skip_nil(&damage)) whole.data[read_uint(&damage) % whole.end] ^= 1;
    if (!skip_nil(&damage)) whole.end = read_uint(&damage) % (whole.end + 1);
    CHECK(!ftruncate(file, 0) && pwrite(file, whole.data, whole.end, 0) == (ssize_t)whole.end);
}

static tensord_status reserve(void *context, int device, int count, const int64_t *sizes,
                              struct storage **blocks) {
    (void)context;
    if (device) return FAIL(TENSORD_E_DEVICE, "there is no GPU");
    AUTO_FREE struct storage **made = calloc((size_t)count, sizeof(struct storage *));
    TRY(pool_allocate(stage->pools[TENSORD_CPU], count, sizes, NULL, made));
    memcpy(blocks, made, (size_t)count * sizeof(struct storage *));
    return TENSORD_OK;
}

static tensord_status load(const struct image_reading *reading, struct record **record) {
    AUTO_IMAGE struct image image = {0};
    CLEANUP(thawed_free) struct thawed thawed = {0};
    TRY(image_read(file, reading, &image, &(uint64_t){0}));
    TRY(image_thaw(stage, &image, &thawed));
    return record_from(stage, "a", image.tag, &thawed, record);
}

static tensord_status save(struct record *record, uint64_t *digest) {
    struct frozen frozen;
    CHECK(!ftruncate(file, 0));
    tensord_status status = record_freeze(record, &frozen);
    if (!status) status = image_write(&frozen.image, file, NULL, digest);
    frozen_release(&frozen, NULL);
    return status;
}

// No count ever gets near the most that a file may have, but a made-up one can then pass it.
static bool has_absurd_counts(const struct service *service) {
    tensord_name_stats stats = {0};
    service->kind->describe(service, &stats);
    int64_t counts = stats.added | stats.taken | stats.finished;
    const struct replay *replay = (const struct replay *)service;
    if (service->kind->kind == TENSORD_REPLAY)
        counts |= replay->stale_updates | (replay->table ? replay->table->evicted_early : 0);
    return counts >= MAX_ELEMENTS / 2;
}

static void check_round_trip(struct record *record) {
    uint64_t digests[2];
    struct record *again = NULL;
    if (record->service && has_absurd_counts(record->service)) return;
    if (save(record, &digests[0])) return; // it is too large
    tensord_status status = load(&(struct image_reading){reserve, .is_in_daemon = true}, &again);
    if (status == TENSORD_E_FULL) return;
    CHECK_OK(status);
    CHECK_OK(save(again, &digests[1]));
    CHECK(digests[0] == digests[1]);
    record_unref(again);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    AUTO_ZONE msgpack_zone *zone = zone_new();
    AUTO_BUFFER struct buffer data = {0};
    AUTO_BUFFER struct buffer frames = {0};
    struct reader parts = input_open(bytes, length, zone);
    struct reader options = read_list(&parts);
    while (parts.left && data.end < CHUNK_BYTES) {
        if (!next_is(&parts, MSGPACK_OBJECT_BIN)) {
            frame_append(&frames, read_value(&parts), NULL);
            continue;
        }
        struct slice given = read_bytes(&parts);
        char piece[PIECE] = {0};
        memcpy(piece, given.bytes, given.length < PIECE ? given.length : PIECE);
        buffer_append(&data, piece, PIECE);
    }
    struct image_reading reading = {reserve, .is_in_daemon = read_bool(&options), .key_count = 2};
    const tensord_key keys[] = {(const char *[]){"x", NULL}, (const char *[]){"next", "y", NULL}};
    reading.moves = read_bool(&options);
    reading.keys = read_bool(&options) ? keys : NULL;
    write_file(&data, &frames, options);

    struct record *record = NULL;
    if (!load(&reading, &record)) {
        check_round_trip(record);
        CHECK_OK(catalog_put(&stage->catalog, record));
        stage_play(
            values_parse(uses[record->service ? record->service->kind->kind : TENSORD_DICT], zone));
        check_round_trip(record);
        record_unref(record);
    }
    stage_clear();
    return 0;
}

static msgpack_object take_frame(struct slice *rest, msgpack_zone *zone) {
    uint32_t length = 0;
    memcpy(&length, rest->bytes, FRAME_HEADER);
    struct slice body = {rest->bytes + FRAME_HEADER, ntohl(length)};
    *rest = (struct slice){body.bytes + body.length, rest->length - FRAME_HEADER - body.length};
    return list_of(input_open(body.bytes, body.length, zone));
}

// Takes a record's file apart. The only bytes in its head are the state, a frame of its own.
static void add_seed(struct record *record, void *context) {
    (void)context;
    AUTO_ZONE msgpack_zone *zone = zone_new();
    struct header header;
    char bytes[MOST_SEED_BYTES];
    CHECK_OK(save(record, &(uint64_t){0}));
    CHECK(pread(file, &header, sizeof header, 0) == sizeof header);
    if (header.data_bytes + header.index_bytes > sizeof bytes) return;
    CHECK(pread(file, bytes, sizeof bytes, DATA_OFFSET) > 0);

    msgpack_object parts[MOST_SEED_BYTES / 16] = {*values_parse(OPTIONS, zone).next};
    size_t count = 1;
    for (size_t at = 0; at < header.data_bytes; at += PIECE)
        parts[count++] = (msgpack_object){MSGPACK_OBJECT_BIN, {.bin = {PIECE, bytes + at}}};
    size_t hashes = header.data_bytes ? sizeof(uint64_t) : 0;
    struct slice rest = {bytes + header.data_bytes + hashes, header.index_bytes - hashes};
    msgpack_object_array head = (parts[count++] = take_frame(&rest, zone)).via.array;
    for (msgpack_object *field = head.ptr; field < head.ptr + head.size; field++)
        if (field->type == MSGPACK_OBJECT_BIN && field->via.bin.size)
            *field = framed(
                take_frame(&(struct slice){field->via.bin.ptr, field->via.bin.size}, zone), zone);
    while (rest.length) parts[count++] = take_frame(&rest, zone);
    seed_add_values((struct reader){parts, count});
}

static void add_seeds(const char *text, struct reader script) {
    (void)text;
    stage_play(script);
    catalog_each(&stage->catalog, add_seed, NULL);
    stage_clear();
}

void fuzz_start(bool wants_seeds) {
    file = memfd_create("snapshot", 0);
    stage_open();
    if (wants_seeds) scripts_each(add_seeds);
}
