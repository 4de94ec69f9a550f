#include "daemon/replay/cells.h"

#include <string.h>

#include "daemon/replay/arrays.h"

// Spare cells take the rows that arrive while a sample still reads those they replace, and the
// extra frames at the start of each episode. More come in steps that do not hold up the loop.
enum { SPARE_SHARE = 64, STEP_BYTES = 32 << 20, SMALLEST_STEP_BYTES = 64 << 10 };

void cells_init(struct cells *cells, int64_t width, int64_t wanted) {
    int64_t more = wanted / SPARE_SHARE;
    *cells = (struct cells){width, .first_count = (cell_id)(wanted + more + 2), .fresh = 1};
    cells->usual_count = cells->first_count;
    if (more > STEP_BYTES / width) more = STEP_BYTES / width;
    if (more < SMALLEST_STEP_BYTES / width) more = SMALLEST_STEP_BYTES / width;
    cells->more_count = (cell_id)more + 1;
}

void cells_free(struct cells *cells) {
    for (int at = 0; at < cells->block_count; at++) storage_unref(cells->blocks[at]);
    free(cells->blocks);
    free(cells->refs);
    free(cells->freed);
}

tensord_status cells_fit_block(struct cells *cells, const struct storage *block) {
    int64_t count = block->size / cells->width;
    if (count < 1 || count > UINT32_MAX)
        return FAIL(TENSORD_E_DAMAGED, "its cells do not match its rows");
    cells->first_count = (cell_id)count;
    return TENSORD_OK;
}

void cells_list_free(struct cells *cells) {
    cells->fresh = cells->count;
    while (cells->fresh > 1 && !cells->refs[cells->fresh - 1]) cells->fresh--;
    for (cell_id cell = cells->fresh - 1; cell; cell--)
        if (!cells->refs[cell]) cells->freed[cells->freed_count++] = cell;
}

void cells_take_many(struct cells *cells, int64_t count, cell_id *taken) {
    int64_t reused = count < cells->freed_count ? count : cells->freed_count;
    cells->freed_count -= (cell_id)reused;
    memcpy(taken, cells->freed + cells->freed_count, (size_t)reused * sizeof *taken);
    for (int64_t at = reused; at < count; at++) taken[at] = cells->fresh++;
    for (int64_t at = 0; at < count; at++) cells->refs[taken[at]] = 1;
}

tensord_status cells_grow(struct cells *cells, struct storage *given, struct pool *pool,
                          struct runner *runner) {
    int64_t count = cells_grown(cells);
    int64_t bytes = 0;
    if (count > UINT32_MAX || __builtin_mul_overflow(count - cells->count, cells->width, &bytes) ||
        bytes > INT64_MAX / 2)
        return FAIL(TENSORD_E_FULL, "that is more than any store holds");
    TRY(array_resize(&cells->blocks, cells->block_count + 1, sizeof(struct storage *)));
    TRY(array_grow(&cells->refs, cells->count, count, sizeof *cells->refs));
    TRY(array_grow(&cells->freed, cells->count, count, sizeof *cells->freed));
    struct storage **block = &cells->blocks[cells->block_count];
    if ((*block = storage_ref(given))) memset(cells->refs, 0, (size_t)count * sizeof *cells->refs);
    else TRY(pool_allocate(pool, 1, &bytes, runner, block));
    if (!cells->block_count++ && !(*block)->device) memset((*block)->data, 0, (size_t)cells->width);
    cells->count = (cell_id)count;
    return TENSORD_OK;
}
