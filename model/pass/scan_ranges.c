#include "model/pass/scan_ranges.h"

#include <stdlib.h>

/* Returns where the row chunk that holds a row ends, which may be beyond the batch. */
static int chunk_end(const struct batch *batch, int row)
{
    return batch->chunk_rows > 0 ? (row / batch->chunk_rows + 1) * batch->chunk_rows : INT32_MAX;
}

/* Returns the row from which a segment continues, or -1 for a root. */
static int row_before_segment(const struct batch *batch, const struct segment *segment)
{
    if (segment->parent < 0)
        return -1;
    const struct segment *parent = &batch->segments[segment->parent];
    return parent->first_row + segment->position - 1 - parent->position;
}

/* Where a range ends, and whether any sequence continues from there in the same row chunk, and in a later one. */
struct range_end {
    int row;
    bool is_inner, is_cut;
};

/* Returns the end of the range that starts at `row` of a segment. */
static struct range_end find_end(const struct batch *batch, int index, int row)
{
    int segment_end = batch->segments[index].first_row + batch->segments[index].rows, limit = chunk_end(batch, row);
    struct range_end end = {MIN(segment_end, limit), .is_cut = limit < segment_end};
    for (int i = index + 1; i < batch->segment_count && batch->segments[i].parent >= index; i++) {
        const struct segment *child = &batch->segments[i];
        int fork = row_before_segment(batch, child) + 1;
        if (child->parent != index || fork <= row || fork > end.row)
            continue;
        if (fork < end.row)
            end = (struct range_end){fork, .is_inner = true}; /* the segment itself goes on */
        end.is_inner = end.is_inner || child->first_row < limit;
        end.is_cut = end.is_cut || child->first_row >= limit;
    }
    return end;
}

/* Returns the number of cuts, and writes their rows unless `rows` is NULL. */
static int list_cuts(const struct batch *batch, int *rows)
{
    int count = 0;
    for (int index = 0; index < batch->segment_count; index++) {
        const struct segment *segment = &batch->segments[index];
        for (int row = segment->first_row; row < segment->first_row + segment->rows;) {
            struct range_end end = find_end(batch, index, row);
            if (end.is_cut && rows)
                rows[count] = end.row - 1;
            count += end.is_cut;
            row = end.row;
        }
    }
    return count;
}

struct scan_cuts scan_ranges_find_cuts(const struct batch *batch, struct list_writer *lists)
{
    if (chunk_end(batch, 0) >= batch->rows)
        return (struct scan_cuts){0};
    int count = list_cuts(batch, NULL), *rows = list_add(lists, (size_t)count, sizeof *rows).host;
    if (rows)
        list_cuts(batch, rows);
    return (struct scan_cuts){count, rows};
}

static int compare_rows(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

/* Returns the index of the cut at a row, which must have one. */
static int cut_at(struct scan_cuts cuts, int row)
{
    return (int)((const int *)bsearch(&row, cuts.rows, (size_t)cuts.count, sizeof row, compare_rows) - cuts.rows);
}

/* Builds the description of the row chunk that starts at `first_row`. */
struct builder {
    const struct batch *batch;
    struct scan_cuts cuts;
    int first_row;
    struct recurrence counts;

    /* The lists that are being written on the host. They are NULL in the first of two runs, which only counts. */
    struct scan_range *ranges;
    struct scan_chunk *chunks;
    int *tree_starts;
};

/* A range as the whole batch sees it. */
struct batch_range {
    int first_row, row_before; /* `row_before` is -1 for a root */
    struct range_end end;
    float *states;
    bool resumes;
};

static int scan_chunk_count(int rows)
{
    return MAX(CEIL_DIV(rows, SCAN_CHUNK), 1);
}

/* Writes a range and its scan chunks to the lists. It has not been counted yet, but its tree has. */
static void write_range(const struct builder *builder, const struct batch_range *given)
{
    const struct recurrence *counts = &builder->counts;
    int index = counts->range_count, before = given->row_before - builder->first_row;
    int parent = before >= 0 ? scan_range_of_row(builder->ranges, index, before) : -1;
    bool is_branch = given->row_before >= 0;
    const struct scan_range range = {
        .first_row = given->first_row - builder->first_row,
        .rows = given->end.row - given->first_row,
        .parent = parent,
        .first_child = -1,
        .next_sibling = parent >= 0 ? builder->ranges[parent].first_child : -1,
        .slot = given->end.is_inner ? counts->slot_count : -1,
        .branch = is_branch ? counts->branch_count : -1,
        .first_chunk = counts->chunk_count,
        .states = given->states,
        .resumes = given->resumes,
        .incoming_cut = is_branch && parent < 0 ? cut_at(builder->cuts, given->row_before) : -1,
        .outgoing_cut = given->end.is_cut ? cut_at(builder->cuts, given->end.row - 1) : -1,
    };
    builder->ranges[index] = range;
    if (parent >= 0)
        builder->ranges[parent].first_child = index;
    builder->tree_starts[counts->tree_count] = index + 1;
    for (int i = 0; i < scan_chunk_count(range.rows); i++)
        builder->chunks[range.first_chunk + i] =
            (struct scan_chunk){range.first_row + i * SCAN_CHUNK, MIN(range.rows - i * SCAN_CHUNK, SCAN_CHUNK), index};
}

static void add_range(struct builder *builder, struct batch_range range)
{
    struct recurrence *counts = &builder->counts;
    int rows = range.end.row - range.first_row;
    bool is_branch = range.row_before >= 0, follows_cut = is_branch && range.row_before < builder->first_row;
    counts->tree_count += !is_branch || counts->range_count == 0;
    if (builder->ranges)
        write_range(builder, &range);
    counts->range_count++;
    counts->chunk_count += scan_chunk_count(rows);
    counts->branch_count += is_branch;
    counts->cuts.incoming += follows_cut;
    counts->cuts.outgoing += range.end.is_cut;
    if (range.end.is_inner) {
        counts->slot_count++;
        counts->inner_rows += rows;
        counts->inner_chunks += scan_chunk_count(rows);
        counts->inner_branches += is_branch;
        counts->inner_cuts.incoming += follows_cut;
        counts->inner_cuts.outgoing += range.end.is_cut;
    }
}

/* Adds the ranges of a segment's rows that lie in the row chunk. */
static void add_segment(struct builder *builder, int index)
{
    const struct batch *batch = builder->batch;
    const struct segment *segment = &batch->segments[index];
    int row = MAX(segment->first_row, builder->first_row);
    do {
        struct batch_range range = {
            .first_row = row,
            .row_before = row > segment->first_row ? row - 1 : row_before_segment(batch, segment),
            .end = find_end(batch, index, row),
            .states = batch->paged ? segment->state : NULL,
            .resumes = batch->paged && segment->position > 0,
        };
        add_range(builder, range);
        row = range.end.row;
    } while (row < MIN(segment->first_row + segment->rows, chunk_end(batch, builder->first_row)));
}

static struct recurrence build(struct builder builder, int padding)
{
    const struct batch *batch = builder.batch;
    for (int i = batch_segment_from(batch, builder.first_row);
         i < batch->segment_count && batch->segments[i].first_row < chunk_end(batch, builder.first_row); i++)
        add_segment(&builder, i);
    for (int i = 0; i < padding; i++)
        add_range(&builder, (struct batch_range){batch->rows, -1, {batch->rows}});
    return builder.counts;
}

struct recurrence scan_ranges_describe(const struct batch *batch, struct scan_cuts cuts, int first_row, int padding,
                                       struct list_writer *lists)
{
    struct builder builder = {batch, cuts, first_row};
    struct recurrence out = build(builder, padding);
    struct list ranges = list_add(lists, (size_t)out.range_count, sizeof *out.ranges);
    struct list chunks = list_add(lists, (size_t)out.chunk_count, sizeof *out.chunks);
    struct list tree_starts = list_add(lists, (size_t)out.tree_count + 1, sizeof *out.tree_starts);
    if (ranges.host && chunks.host && tree_starts.host) {
        builder.ranges = ranges.host;
        builder.chunks = chunks.host;
        builder.tree_starts = tree_starts.host;
        builder.tree_starts[0] = 0;
        build(builder, padding);
    }
    out.ranges = ranges.device;
    out.chunks = chunks.device;
    out.tree_starts = tree_starts.device;
    out.cut_count = cuts.count;
    out.paged = batch->paged;
    return out;
}
