#include "model/pass/stretches.h"

/* The row after which a child starts. */
static int fork_of(const struct batch *batch, const struct segment *child)
{
    const struct segment *parent = &batch->segments[child->parent];
    return parent->first_row + child->position - 1 - parent->position;
}

struct recurrence stretches_make(const struct batch *batch, struct carver *host)
{
    const struct segment *segments = batch->segments, *end = segments + batch->segment_count;
    struct stretch *stretches = carve(host, 2 * (size_t)batch->segment_count, sizeof *stretches);
    int *trees = carve(host, (size_t)batch->segment_count + 1, sizeof *trees);
    int *slot_after = carve(host, (size_t)batch->rows, sizeof *slot_after), count = 0;
    struct recurrence out = {stretches, trees, .rows = batch->rows};
    for (int row = 0; slot_after && row < batch->rows; row++)
        slot_after[row] = -1;
    /* Children of one fork follow each other, but for their own descendants, which fork later. */
    for (const struct segment *segment = segments; segment < end; segment++) {
        const struct segment *before = segment - (segment > segments);
        while (before->position > segment->position && before->parent >= 0)
            before = &segments[before->parent];
        if (segment->parent < 0 || (before->parent == segment->parent && before->position == segment->position))
            continue;
        if (slot_after)
            slot_after[fork_of(batch, segment)] = out.slot_count;
        out.slot_count++;
    }
    if (!stretches || !trees || !slot_after)
        return out;

    for (const struct segment *segment = segments; segment < end; segment++) {
        int from = segment->position == 0 ? -1 : segment->pages ? segment->state : slot_after[fork_of(batch, segment)];
        int last = segment->first_row + segment->rows - 1;
        if (segment->parent < 0)
            trees[out.tree_count++] = count;
        for (int first = segment->first_row, row = first; row <= last; row++) {
            if (row < last && slot_after[row] < 0)
                continue;
            stretches[count++] =
                (struct stretch){first, row + 1 - first, from, segment->pages ? segment->state : slot_after[row]};
            from = slot_after[row];
            first = row + 1;
        }
    }
    trees[out.tree_count] = count;
    return out;
}
