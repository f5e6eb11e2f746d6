#include "model/train/packing.h"

/* The arrays that `struct batch` shows as constant, while they are being filled. */
struct forest {
    struct segment *segments;
    int32_t *tokens, *positions;
    int *rows; /* of every datum's every position, end to end */
    int segment_count, row_count;
};

static void grow_forest(struct forest *forest, const struct training *training)
{
    int *rows = forest->rows, tip = -1; /* the segment in which the previous datum ends */
    for (int i = 0; i < training->datum_count; i++) {
        const struct datum *datum = &training->datums[i];
        int shared = i > 0 ? datum_shared_prefix(datum - 1, datum) : 0;
        if (shared > 0)
            memcpy(rows, rows - datum[-1].length, (size_t)shared * sizeof *rows);
        while (tip >= 0 && forest->segments[tip].position >= shared)
            tip = forest->segments[tip].parent;
        if (shared < datum->length) {
            forest->segments[forest->segment_count] =
                (struct segment){forest->row_count, datum->length - shared, shared, tip, NULL};
            tip = forest->segment_count++;
        }
        for (int position = shared; position < datum->length; position++) {
            rows[position] = forest->row_count++;
            forest->tokens[rows[position]] = datum->tokens[position];
            forest->positions[rows[position]] = position;
        }
        rows += datum->length;
    }
}

struct row_tally {
    int targets;
    bool learns;
    int output, next_cell;
};

static void tally_rows(const struct training *training, const int *rows, struct row_tally *tallies)
{
    for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
         rows += datum++->length) {
        for (size_t target = 0; target < datum_target_count(datum); target++) {
            struct row_tally *tally = &tallies[rows[target / datum_row_size(datum)]];
            tally->targets++;
            tally->learns = tally->learns || (!training->forward_only && loss_counts(&training->loss, datum, target));
        }
    }
}

static void order_outputs(struct packing *packing, struct row_tally *tallies, int row_count)
{
    for (int row = 0; row < row_count; row++)
        packing->learning_rows += tallies[row].learns;
    int learning = 0, other = packing->learning_rows;
    for (int row = 0; row < row_count; row++) {
        tallies[row].output = tallies[row].learns ? learning++ : other++;
        packing->outputs[tallies[row].output] = row;
    }
    for (int i = 0; i < row_count; i++) {
        struct row_tally *tally = &tallies[packing->outputs[i]];
        tally->next_cell = packing->first_cell[i];
        packing->first_cell[i + 1] = packing->first_cell[i] + tally->targets;
    }
}

static void place_cells(struct packing *packing, const struct training *training, const int *rows,
                        struct row_tally *tallies)
{
    int place = 0;
    for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
         rows += datum++->length) {
        for (size_t target = 0; target < datum_target_count(datum); target++) {
            struct row_tally *tally = &tallies[rows[target / datum_row_size(datum)]];
            packing->cells[tally->next_cell] = (struct cell){tally->output, datum->targets[target]};
            packing->origins[tally->next_cell++] = (struct origin){datum, (int)target, place++};
        }
    }
}

bool packing_make(const struct training *training, const struct adapter *adapter, struct arena *arena,
                  struct packing *out, struct error *err)
{
    size_t tokens = 0, targets = 0;
    for (int i = 0; i < training->datum_count; i++) {
        tokens += (size_t)training->datums[i].length;
        targets += datum_target_count(&training->datums[i]);
    }
    struct forest forest = {
        .segments = arena_new(arena, (size_t)training->datum_count, sizeof *forest.segments, err),
        .tokens = arena_new(arena, tokens, sizeof *forest.tokens, err),
        .positions = arena_new(arena, tokens, sizeof *forest.positions, err),
        .rows = arena_new(arena, tokens, sizeof *forest.rows, err),
    };
    *out = (struct packing){
        .outputs = arena_new(arena, tokens, sizeof *out->outputs, err),
        .first_cell = arena_new(arena, tokens + 1, sizeof *out->first_cell, err),
        .cells = arena_new(arena, targets, sizeof *out->cells, err),
        .origins = arena_new(arena, targets, sizeof *out->origins, err),
    };
    const struct adapter **adapters = arena_new(arena, tokens, sizeof(const struct adapter *), err);
    struct row_tally *tallies = arena_new(arena, tokens, sizeof *tallies, err);
    if (!forest.segments || !forest.tokens || !forest.positions || !forest.rows || !out->outputs || !out->first_cell ||
        !out->cells || !out->origins || !adapters || !tallies)
        return false;

    grow_forest(&forest, training);
    tally_rows(training, forest.rows, tallies);
    order_outputs(out, tallies, forest.row_count);
    place_cells(out, training, forest.rows, tallies);
    for (int row = 0; row < forest.row_count; row++)
        adapters[row] = adapter;
    out->batch = (struct batch){
        .rows = forest.row_count,
        .segment_count = forest.segment_count,
        .segments = forest.segments,
        .tokens = forest.tokens,
        .positions = forest.positions,
        .adapters = adapters,
        .output_rows = forest.row_count,
        .output_cells = (int)targets,
        .backward = out->learning_rows > 0,
        .deep_backward = out->learning_rows > 0 && (adapter->config.train_attention || adapter->config.train_mlp),
    };
    return true;
}
