#include "model/train/packing.h"

/* The batch's prefix trees while they are being built. `struct batch` later points at these arrays as constants. */
struct forest {
    struct segment *segments;
    int32_t *tokens, *positions;
    int *rows; /* the row of each position of each datum, end to end */
    const struct adapter **adapters;
    struct image_rows *images; /* this and the next are NULL if no datum has images */
    int32_t *rotary_positions;
    int segment_count, row_count, token_count, image_count;
};

/* Adds one segment for each datum, with the tokens after the prefix that it shares with the previous datum. A
 * segment's children thus come in order of falling position, as row chunks require (see kernels/batch.h). */
static void add_to_forest(struct forest *forest, const struct train_input *input)
{
    const struct train_request *training = input->training;
    int *rows = forest->rows + forest->token_count;
    int last_segment = -1; /* the segment in which the previous datum ends */
    for (int i = 0; i < training->datum_count; i++) {
        const struct datum *datum = &training->datums[i];
        int shared = i > 0 ? datum_shared_prefix(datum - 1, datum) : 0;
        if (shared > 0)
            memcpy(rows, rows - datum[-1].length, (size_t)shared * sizeof *rows);
        while (last_segment >= 0 && forest->segments[last_segment].position >= shared)
            last_segment = forest->segments[last_segment].parent;
        if (shared < datum->length) {
            forest->segments[forest->segment_count] =
                (struct segment){forest->row_count, datum->length - shared, shared, last_segment};
            last_segment = forest->segment_count++;
        }
        if (forest->images)
            forest->image_count +=
                batch_add_images(datum->images, input->tenant, shared, datum->length - shared, forest->row_count,
                                 forest->images + forest->image_count, forest->rotary_positions);
        for (int position = shared; position < datum->length; position++) {
            rows[position] = forest->row_count++;
            forest->tokens[rows[position]] = datum->tokens[position];
            forest->positions[rows[position]] = position;
            forest->adapters[rows[position]] = input->adapter;
        }
        rows += datum->length;
        forest->token_count += datum->length;
    }
}

/* What is known of one row of the batch while its targets are turned into cells. */
struct row_info {
    int cells;
    bool has_loss;
    int next_cell; /* where the row's next target goes */
};

static void count_cells(const struct train_request *training, const int *rows, struct row_info *infos)
{
    for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
         rows += datum++->length) {
        for (size_t target = 0; target < datum_target_count(datum); target++) {
            struct row_info *info = &infos[rows[target / datum_targets_per_position(datum)]];
            info->cells += 1 + (datum_needs_summary(datum, target) ? SUMMARY_CELLS : 0);
            info->has_loss =
                info->has_loss || (!training->forward_only && loss_includes_target(&training->loss, datum, target));
        }
    }
}

/* Sets `outputs`, `loss_starts` and `first_cells`. The rows of input i end at ends[i]. */
static void order_outputs(struct packed_batch *packed, struct row_info *infos, const int *ends, int count)
{
    int row_count = ends[count - 1], next = 0;
    for (int input = 0, row = 0; input < count; packed->loss_starts[++input] = next)
        for (; row < ends[input]; row++)
            if (infos[row].has_loss)
                packed->outputs[next++] = row;
    for (int row = 0; row < row_count; row++)
        if (!infos[row].has_loss)
            packed->outputs[next++] = row;
    for (int i = 0; i < row_count; i++) {
        struct row_info *info = &infos[packed->outputs[i]];
        info->next_cell = packed->first_cells[i];
        packed->first_cells[i + 1] = packed->first_cells[i] + info->cells;
    }
}

static void add_targets(struct packed_batch *packed, const struct loss *loss, const struct datum *datum,
                        const int *rows, struct row_info *infos)
{
    const struct cell *next_summary = datum->summaries;
    for (size_t target = 0; target < datum_target_count(datum); target++) {
        struct row_info *info = &infos[rows[target / datum_targets_per_position(datum)]];
        const struct cell *summary = datum_needs_summary(datum, target) ? next_summary : NULL;
        packed->targets[packed->target_count++] =
            (struct packed_target){loss, datum, summary, packed->datum_count, (int)target, info->next_cell};
        packed->cells[info->next_cell++] = (struct cell){datum->targets[target]};
        for (int i = 0; summary && i < SUMMARY_CELLS; i++)
            packed->cells[info->next_cell++] = (struct cell){next_summary++->token};
    }
    packed->datum_count++;
}

static void fill_cells(struct packed_batch *packed, const struct train_input *inputs, int count, const int *rows,
                       struct row_info *infos)
{
    for (const struct train_input *input = inputs; input < inputs + count; input++) {
        const struct train_request *training = input->training;
        for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
             rows += datum++->length)
            add_targets(packed, &training->loss, datum, rows, infos);
    }
}

bool packing_make(const struct train_input *inputs, int count, struct arena *arena, struct packed_batch *out,
                  struct error *err)
{
    size_t datums = 0, tokens = 0, targets = 0, cells = 0, images = 0;
    for (const struct train_input *input = inputs; input < inputs + count; input++) {
        for (int i = 0; i < input->training->datum_count; i++, datums++) {
            tokens += (size_t)input->training->datums[i].length;
            targets += datum_target_count(&input->training->datums[i]);
            cells += datum_cell_count(&input->training->datums[i]);
            images += (size_t)input->training->datums[i].images.count;
        }
    }
    struct forest forest = {
        .segments = arena_new(arena, datums, sizeof *forest.segments, err),
        .tokens = arena_new(arena, tokens, sizeof *forest.tokens, err),
        .positions = arena_new(arena, tokens, sizeof *forest.positions, err),
        .rows = arena_new(arena, tokens, sizeof *forest.rows, err),
        .adapters = arena_new(arena, tokens, sizeof(const struct adapter *), err),
        .images = images > 0 ? arena_new(arena, images, sizeof *forest.images, err) : NULL,
        .rotary_positions = images > 0 ? arena_new(arena, tokens, ROPE_AXES * sizeof(int32_t), err) : NULL,
    };
    *out = (struct packed_batch){
        .outputs = arena_new(arena, tokens, sizeof *out->outputs, err),
        .loss_starts = arena_new(arena, (size_t)count + 1, sizeof *out->loss_starts, err),
        .first_cells = arena_new(arena, tokens + 1, sizeof *out->first_cells, err),
        .cells = arena_new(arena, cells, sizeof *out->cells, err),
        .targets = arena_new(arena, targets, sizeof *out->targets, err),
    };
    int *ends = arena_new(arena, (size_t)count, sizeof *ends, err);
    struct row_info *infos = arena_new(arena, tokens, sizeof *infos, err);
    if (!forest.segments || !forest.tokens || !forest.positions || !forest.rows || !out->outputs || !out->first_cells ||
        !out->cells || !out->targets || !out->loss_starts || !forest.adapters || !ends || !infos ||
        (images > 0 && (!forest.images || !forest.rotary_positions)))
        return false;

    for (int i = 0; i < count; i++) {
        const int *rows = forest.rows + forest.token_count;
        add_to_forest(&forest, &inputs[i]);
        count_cells(inputs[i].training, rows, infos);
        ends[i] = forest.row_count;
    }
    order_outputs(out, infos, ends, count);
    fill_cells(out, inputs, count, forest.rows, infos);
    bool backward_through_layers = false;
    for (int i = 0; i < count; i++)
        backward_through_layers = backward_through_layers ||
                                  (out->loss_starts[i + 1] > out->loss_starts[i] &&
                                   (inputs[i].adapter->config.train_attention || inputs[i].adapter->config.train_mlp));
    out->batch = (struct batch){
        .rows = forest.row_count,
        .segment_count = forest.segment_count,
        .segments = forest.segments,
        .tokens = forest.tokens,
        .positions = forest.positions,
        .adapters = forest.adapters,
        .image_count = forest.image_count,
        .images = forest.images,
        .rotary_positions = forest.rotary_positions,
        .output_count = forest.row_count,
        .outputs = out->outputs,
        .first_cells = out->first_cells,
        .cells = out->cells,
        .backward_through_layers = backward_through_layers,
    };
    return true;
}
