// Interleaves the columns of one call into rows: in a ring, or straight in their cells.
#include "client/c/replay/entries.h"
#include "shm/convert.h"
#include "shm/kernel.h"
#include "shm/lines.h"

enum {
    TILE_BYTES = 8 << 10,    // stays in the first-level cache
    NARROW = TILE_BYTES / 2, // rows up to this are put together in a tile
    FEWEST_ROWS = 16,        // of a part with narrow leaves, which are slow to read in less
    // What one thread takes at a time. Stores that lie a power of two apart get in each other's
    // way.
    PART_BYTES = 2014 * CACHE_LINE,
};

// Some bytes of some rows, and where the first of those rows starts.
struct area {
    int64_t first, count;
    int64_t start, end;
    char *to;
    int64_t step;
    const struct isa *streaming;
};

static void lay_out_field(const struct field *field, const struct column *column,
                          const struct area *area) {
    int64_t skipped = area->start > field->offset ? area->start - field->offset : 0;
    int64_t bytes = least(field->bytes, area->end - field->offset) - skipped;
    if (field->depth || bytes <= 0) return;
    tensord_dtype dtype = field->model->dtype;
    char *to = area->to + field->offset + skipped;
    const char *from = column->data + area->first * column->step;
    if (column->dtype == dtype) {
        line_copy(&(struct line){to, from + skipped, area->count, bytes, area->step, column->step,
                                 .streaming = area->streaming});
    } else if (column->length == 1) {
        convert(dtype, to, area->step, column->dtype, from, column->step, area->count);
    } else {
        int64_t size = dtype_size(dtype);
        from += skipped / size * dtype_size(column->dtype);
        for (int64_t at = 0; at < area->count; at++)
            convert(dtype, to + at * area->step, size, column->dtype, from + at * column->step,
                    dtype_size(column->dtype), bytes / size);
    }
}

static void lay_out(const struct packer *packer, const struct area *area) {
    for (int at = 0; at < packer->packing->field_count; at++)
        lay_out_field(&packer->packing->fields[at], &packer->columns[at], area);
}

void packer_lay_out(const struct packer *packer, int64_t first, int64_t count, char *to,
                    int64_t step) {
    lay_out(packer, &(struct area){first, count, 0, packer->packing->widths[0], to, step});
}

// A part is `rows` rows, or one of the `slices` into which their bytes are cut.
struct placing {
    const struct packer *packer;
    int64_t first, count, width;
    char *base;
    const int64_t *addresses;
    int64_t rows, slices;
};

// How many of the cells from `at` to `end` follow each other in memory.
static int64_t adjacent(const struct placing *placing, int64_t at, int64_t end) {
    const int64_t *addresses = placing->addresses + at;
    int64_t units = placing->width / CELL_UNIT;
    int64_t count = 1;
    while (at + count < end && addresses[count] == addresses[0] + count * units) count++;
    return count;
}

static char *cell_at(const struct placing *placing, int64_t at) {
    return placing->base + placing->addresses[at] * CELL_UNIT;
}

// Stores that pass the cache must fill whole lines, so the rows are put together first.
static void place_narrow(const struct placing *placing, int64_t at, int64_t end) {
    const struct isa *isa = isa_best();
    int64_t width = placing->width;
    alignas(CACHE_LINE) char tile[TILE_BYTES];
    memset(tile, 0, sizeof tile); // for what no leaf covers
    while (at < end) {
        int64_t tile_end = least(end, at + TILE_BYTES / width);
        __builtin_prefetch(cell_at(placing, tile_end - 1) + width - 1, 1); // it is only part filled
        packer_lay_out(placing->packer, placing->first + at, tile_end - at, tile, width);
        for (const char *from = tile; at < tile_end;) {
            int64_t count = adjacent(placing, at, tile_end);
            size_t bytes = (size_t)(count * width);
            if (bytes >= STREAM_MIN_WIDTH) isa->stream(cell_at(placing, at), from, bytes);
            else memcpy(cell_at(placing, at), from, bytes);
            from += bytes;
            at += count;
        }
    }
}

static void place_wide(const struct placing *placing, int64_t at, int64_t end, int64_t slice) {
    int64_t start = slice * PART_BYTES;
    int64_t stop = slice + 1 < placing->slices ? start + PART_BYTES : placing->width;
    for (int64_t count = 0; at < end; at += count) {
        count = adjacent(placing, at, end);
        lay_out(placing->packer, &(struct area){placing->first + at, count, start, stop,
                                                cell_at(placing, at), placing->width, isa_best()});
    }
}

static void place_part(void *context, int64_t part) {
    const struct placing *placing = context;
    int64_t at = part / placing->slices * placing->rows;
    int64_t end = least(placing->count, at + placing->rows);
    if (placing->width <= NARROW) place_narrow(placing, at, end);
    else place_wide(placing, at, end, part % placing->slices);
    isa_best()->fence();
}

void packer_place(const struct packer *packer, int64_t first, int64_t count,
                  struct cell_memory memory, const int64_t *addresses) {
    int64_t width = packer->packing->widths[0];
    int64_t rows = (PART_BYTES - 1) / width + 1;
    if (rows < FEWEST_ROWS && width / packer->packing->field_count < STREAM_MIN_WIDTH)
        rows = FEWEST_ROWS;
    int64_t slices = width > PART_BYTES ? width / PART_BYTES : 1;
    struct placing placing = {packer, first, count, width, memory.base, addresses, rows, slices};
    parallel_for(count * width >= transient_threads.least_cost ? &transient_threads : NULL,
                 ((count - 1) / rows + 1) * slices, place_part, &placing);
}
