#include "model/pass/chunk_segments.h"

/* A row chunk, and the batch's segments that have rows in it. */
struct cut {
    const struct batch *batch;
    int first_row, rows;
    int first_segment, segment_count;
};

/* Returns the chunk's segment `index`. One that branches off before the chunk's first row continues the context. */
static struct segment own_segment(const struct cut *cut, int index)
{
    const struct segment *whole = &cut->batch->segments[cut->first_segment + index];
    int first = whole->first_row - cut->first_row, skipped = MAX(-first, 0);
    struct segment part = {first + skipped, MIN(first + whole->rows, cut->rows) - first - skipped,
                           whole->position + skipped, -1};
    if (part.position == 0)
        return part;
    const struct segment *parent = skipped > 0 ? whole : &cut->batch->segments[whole->parent];
    int row_before = parent->first_row + part.position - 1 - parent->position;
    part.parent = row_before < cut->first_row ? cut->segment_count : whole->parent - cut->first_segment;
    return part;
}

/* Sets the chunk's `context_rows`, and returns the number of its context segments. They are written after its own in
 * `segments`, unless that is NULL. */
static int find_context(const struct cut *cut, struct batch_description *chunk, struct segment *segments)
{
    const struct segment *all = cut->batch->segments;
    int count = 0;
    chunk->context_rows = 0;
    for (int index = cut->first_segment, end = chunk->context; end > 0; index = all[index].parent) {
        const struct segment *holder = &all[index];
        if (holder->position == end)
            continue;
        int at = cut->segment_count + count++;
        if (segments)
            segments[at] = (struct segment){holder->first_row - cut->first_row, end - holder->position,
                                            holder->position, holder->position > 0 ? at + 1 : -1};
        chunk->context_rows = cut->first_row - holder->first_row;
        end = holder->position;
    }
    return count;
}

void chunk_segments_describe(const struct batch *batch, int first_row, struct batch_description *chunk,
                             struct list_writer *lists)
{
    struct cut cut = {batch, first_row, chunk->rows, batch_segment_from(batch, first_row)};
    cut.segment_count = batch_segment_from(batch, first_row + chunk->rows - 1) + 1 - cut.first_segment;
    chunk->segment_count = cut.segment_count;
    chunk->context = own_segment(&cut, 0).position;
    chunk->max_segment_rows = chunk->max_context = 0;
    chunk->attended_positions = 0;
    int context_segments = find_context(&cut, chunk, NULL);
    struct list row_segments = list_add(lists, (size_t)chunk->rows, sizeof(int32_t));
    struct list list = list_add(lists, (size_t)cut.segment_count + (size_t)context_segments, sizeof(struct segment));
    struct segment *segments = list.host;
    chunk->row_segments = row_segments.device;
    chunk->segments = list.device;
    for (int i = 0; i < cut.segment_count; i++) {
        struct segment segment = own_segment(&cut, i);
        batch_description_include(chunk, &segment);
        if (segments)
            segments[i] = segment;
    }
    if (!segments)
        return;
    (void)find_context(&cut, chunk, segments);
    segments_index(segments, cut.segment_count, row_segments.host);
}
