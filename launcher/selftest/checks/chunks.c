#include "launcher/selftest/checks/chunks.h"

#include "model/pass/chunk_segments.h"

/* With chunks of 43 rows, one chunk's context lies in three segments, and one chunk starts with a segment. With 107, a
 * child branches off a segment before the row at which a chunk cuts that. */
struct forest forest_to_cut(int chunk_rows)
{
    static const struct segment trees[] = {{0, 150, 0, -1},   {150, 20, 150, 0}, {170, 3, 161, 1},
                                           {173, 40, 101, 0}, {213, 2, 120, 3},  {215, 1, 101, 0},
                                           {216, 35, 9, 0},   {251, 1, 0, -1},   {252, 12, 0, -1}};
    return (struct forest){trees, COUNT_OF(trees), .chunk_rows = chunk_rows};
}

/* As in a pass, a first call without memory measures the lists. */
const struct batch_description *harness_chunk(struct harness *h, struct forest forest, int first_row)
{
    struct batch batch = {forest_rows(forest), forest.count, forest.chunk_rows, forest.segments};
    struct batch_description *chunk = harness_host(h, 1, sizeof *chunk);
    struct list_writer lists = {0};
    chunk->rows = MIN(forest.chunk_rows, batch.rows - first_row);
    chunk_segments_describe(&batch, first_row, chunk, &lists);
    size_t size = lists.host.used;
    lists = (struct list_writer){{harness_host(h, size, 1)}, harness_nans(h, size)};
    chunk_segments_describe(&batch, first_row, chunk, &lists);
    h->device->upload(h->device, lists.device, lists.host.base, size);
    chunk->positions = harness_batch(h, forest)->positions + first_row;
    return chunk;
}
