#include "model/pass/scan_ranges.h"

/* The lists that are being written on the host. They are NULL in the first of two runs, which only counts. */
struct builder {
    struct recurrence counts;
    struct scan_range *ranges;
    struct scan_chunk *chunks;
    int *tree_starts;
};

/* Returns the first position after `position` at which a child of the segment starts, or INT32_MAX. */
static int next_fork(const struct batch *batch, int segment, int position)
{
    int fork = INT32_MAX;
    for (int i = segment + 1; i < batch->segment_count && batch->segments[i].parent >= segment; i++)
        if (batch->segments[i].parent == segment && batch->segments[i].position > position)
            fork = MIN(fork, batch->segments[i].position);
    return fork;
}

/* Adds a range that continues from the row `row_before`, which is -1 for a root. An `inner` range has children. */
static void add_range(struct builder *builder, struct scan_range range, int row_before, bool inner)
{
    struct recurrence *counts = &builder->counts;
    int index = counts->range_count, chunks = MAX(CEIL_DIV(range.rows, SCAN_CHUNK), 1);
    bool root = row_before < 0;
    if (builder->ranges) {
        range.parent = root ? -1 : scan_range_of_row(builder->ranges, index, row_before);
        range.first_child = -1;
        range.next_sibling = root ? -1 : builder->ranges[range.parent].first_child;
        range.slot = inner ? counts->slot_count : -1;
        range.branch = root ? -1 : index - counts->tree_count;
        range.first_chunk = counts->chunk_count;
        builder->ranges[index] = range;
        if (!root)
            builder->ranges[range.parent].first_child = index;
        builder->tree_starts[counts->tree_count + root] = index + 1;
        for (int i = 0; i < chunks; i++)
            builder->chunks[range.first_chunk + i] = (struct scan_chunk){
                range.first_row + i * SCAN_CHUNK, MIN(range.rows - i * SCAN_CHUNK, SCAN_CHUNK), index};
    }
    counts->range_count++;
    counts->chunk_count += chunks;
    counts->tree_count += root;
    if (inner) {
        counts->slot_count++;
        counts->inner_rows += range.rows;
        counts->inner_chunks += chunks;
        counts->inner_branches += !root;
    }
}

static void add_segment(struct builder *builder, const struct batch *batch, int index)
{
    const struct segment *segment = &batch->segments[index];
    int row_before = -1, end = segment->position + segment->rows;
    if (segment->parent >= 0) {
        const struct segment *parent = &batch->segments[segment->parent];
        row_before = parent->first_row + segment->position - 1 - parent->position;
    }
    int position = segment->position;
    do {
        int fork = next_fork(batch, index, position);
        struct scan_range range = {
            .first_row = segment->first_row + position - segment->position,
            .rows = MIN(fork, end) - position,
            .states = batch->paged ? segment->state : NULL,
            .resumes = batch->paged && position > 0,
        };
        add_range(builder, range, row_before, fork <= end);
        row_before = range.first_row + range.rows - 1;
        position += range.rows;
    } while (position < end);
}

static struct recurrence build(struct builder builder, const struct batch *batch, int padded_segments)
{
    for (int i = 0; i < batch->segment_count; i++)
        add_segment(&builder, batch, i);
    for (int i = batch->segment_count; i < padded_segments; i++)
        add_range(&builder, (struct scan_range){.first_row = batch->rows}, -1, false);
    return builder.counts;
}

struct recurrence scan_ranges_describe(const struct batch *batch, const struct batch_description *description,
                                       struct list_writer *lists)
{
    struct recurrence out = build((struct builder){0}, batch, description->segment_count);
    struct list ranges = list_add(lists, (size_t)out.range_count, sizeof *out.ranges);
    struct list chunks = list_add(lists, (size_t)out.chunk_count, sizeof *out.chunks);
    struct list tree_starts = list_add(lists, (size_t)out.tree_count + 1, sizeof *out.tree_starts);
    if (ranges.host && chunks.host && tree_starts.host) {
        *(int *)tree_starts.host = 0;
        build((struct builder){.ranges = ranges.host, .chunks = chunks.host, .tree_starts = tree_starts.host}, batch,
              description->segment_count);
    }
    out.ranges = ranges.device;
    out.chunks = chunks.device;
    out.tree_starts = tree_starts.device;
    out.paged = batch->paged;
    return out;
}
