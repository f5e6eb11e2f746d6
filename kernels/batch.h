/* The description of a batch: which tokens it holds, how they form sequences, and which adapter each one uses. A pass
 * (one forward, and perhaps backward, run over a batch) uploads these lists once, and all its operations refer to them.
 * A "row" is one token of the batch, and the matching row of each tensor of activations.
 *
 * Every pointer here is to device memory. An operation may choose its kernels, their grids and their arguments only
 * from the numbers and pointers in these structures, never from the contents of the lists. That rule lets a decoding
 * step be recorded as a graph, which is then launched for other batches.
 *
 * So that more batches fit one graph, rows, segments and LoRA spans may be padded. A padding row belongs to no segment
 * or span, and its activations are undefined. A padding segment or span has no rows and comes after the real ones, with
 * its `first_row` at the end of their rows. */
#pragma once

#include "kernels/tensor.h"

/* A segment is consecutive rows of one sequence. Each of its tokens attends to all earlier positions of the sequence
 * and to itself. Positions before the segment come from the KV cache in a paged batch, and otherwise from the parent
 * segment and its ancestors. Sequences with a shared prefix thus form a tree, and the prefix is computed once. For
 * example, the sequences "a b c d" and "a b x" take five rows, "a b c d x":
 *
 *     segment 0:  first_row 0, rows 4, position 0, parent -1, descendants 1
 *     segment 1:  first_row 4, rows 1, position 2, parent  0, descendants 0
 *
 * As here, a parent may continue past the position where its child starts. Segments lie end to end in the batch, and
 * each is followed directly by its descendants, so a tree is contiguous.
 *
 * A long batch is computed in "row chunks", and an operation then gets one chunk as its batch. The positions before the
 * chunk's first row are its "context". Their rows are in earlier chunks, and so have negative numbers. The "context
 * segments" that hold them are listed after the `segment_count` others, each followed by its parent. A segment that
 * continues the context, from any position, has the first of them as its parent. If the chunk is "d x" above:
 *
 *     segment 0:  first_row  0, rows 1, position 3, parent  2, descendants 0
 *     segment 1:  first_row  1, rows 1, position 2, parent  2, descendants 0
 *     segment 2:  first_row -3, rows 3, position 0, parent -1
 *
 * One context serves all of a chunk's segments because, in such a batch, a segment's children come in order of falling
 * position. Each segment thus branches off the sequence of the one that is listed before it. */
struct segment {
    int first_row, rows;
    int position;       /* the position of the segment's first token in its sequence */
    int parent;         /* the index of an earlier segment or of a context segment, or -1 for a root */
    int descendants;    /* the number of segments below this one in its tree */
    void *const *pages; /* paged batch: a page's address for every KV_PAGE positions up to the segment's end */
    float *state;       /* paged batch of a recurrent model: the sequence's states, layer after layer */
};

/* A batch is either paged, as in sampling, where each segment continues a sequence from the KV cache; or unpaged, as in
 * training, where the segments form prefix trees and nothing is cached. */
struct batch_description {
    int rows, segment_count;
    const int32_t *tokens, *positions; /* [rows] */
    const int32_t *row_segments;       /* [rows]: the index of each row's segment, or -1 for padding */
    const struct segment *segments;
    bool paged;                /* if true, all segments have pages and none has a parent; if false, none has pages */
    int max_segment_rows;      /* an upper bound on a segment's rows */
    int max_context;           /* an upper bound on a segment's position + rows */
    size_t attended_positions; /* the sum of position + rows over the segments; only for statistics of bytes read */
    int context;               /* in a row chunk, the position of its first row; otherwise 0 */
    int context_rows;          /* the context's first position is in row -context_rows */
};

/* Returns how many positions of an unpaged segment's sequence lie in the rows before `row`. */
static inline HOST_DEVICE int segment_positions_before(const struct segment *segments, int index, int row)
{
    int end = segments[index].position + segments[index].rows;
    for (; index >= 0; index = segments[index].parent) {
        int rows = row - segments[index].first_row, limit = segments[index].position + (rows > 0 ? rows : 0);
        end = limit < end ? limit : end;
        if (rows > 0)
            break;
    }
    return end;
}

/* One of the two LoRA matrices of a projection, as [LoRA rank][width]. The width of A is the projection's inputs, and
 * that of B its outputs, so B is the transpose of PEFT's lora_B. A factor need not be aligned in memory. */
struct factor {
    const void *values;   /* in the device's activation type */
    float *gradient;      /* laid out like `values`; NULL if the adapter is not being trained */
    size_t stride;        /* elements from one row to the next */
    size_t expert_stride; /* elements from one expert's factor to the next, or 0 if all experts share one */
};

/* An adapter's two factors for one projection. Their `values` are NULL if the adapter does not adapt that
 * projection. */
struct lora {
    struct factor a, b;
};

/* A LoRA span is consecutive rows of a batch that use the same adapter. Spans let one batch serve many adapters: the
 * frozen weight is applied to all rows at once, and then each span adds its own LoRA term. */
struct lora_span {
    int first_row, rows, rank; /* `rank` is the adapter's LoRA rank */
    float scale;               /* multiplies the LoRA term */
    const struct lora *loras;  /* the adapter's factors, with one entry for every projection of the model */
};

/* The LoRA spans of a batch, in row order. A row outside all spans uses the base model alone. In a backward pass, no
 * two spans have the same adapter. */
struct lora_spans {
    const struct lora_span *each;
    int count;
    int rank; /* an upper bound on the spans' LoRA ranks, and a multiple of ROW_ALIGNMENT; 0 without spans */
};
