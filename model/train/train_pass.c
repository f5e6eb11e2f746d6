#include "model/train/train_pass.h"

#include "model/transformer/transformer.h"
#include "model/transformer/unembed.h"

static int row_chunk_of(const struct batch *batch, int output)
{
    return batch->outputs[output] / batch->chunk_rows;
}

/* Splits the outputs [first, end), whose rows rise, into chunks of at most `max_rows` rows. Those of each row chunk get
 * the fewest chunks that are possible, of nearly equal size. */
static void add_chunks(struct train_pass *training, int first, int end, int max_rows)
{
    struct batch *batch = &training->packed.batch;
    for (int stop = first; first < end;) {
        while (stop < end && row_chunk_of(batch, stop) == row_chunk_of(batch, first))
            stop++;
        for (int left = CEIL_DIV(stop - first, max_rows); left > 0; left--) {
            int rows = CEIL_DIV(stop - first, left);
            training->chunks[batch->output_chunk_count++] = (struct output_chunk){first, rows};
            first += rows;
        }
    }
}

/* Splits the outputs of the pass's `count` micro-batches into chunks. Micro-batches share a chunk only if they fit in
 * it whole, so each is split just as it would be in a pass of its own. */
static void split_into_chunks(struct train_pass *training, int count, int max_rows)
{
    const int *starts = training->packed.loss_starts;
    for (int first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && starts[end + 1] - starts[first] <= max_rows;)
            end++;
        add_chunks(training, starts[first], starts[end], max_rows);
    }
    training->loss_chunk_count = training->packed.batch.output_chunk_count;
    add_chunks(training, starts[count], training->packed.batch.output_count, max_rows);
}

/* Gives each cell that has a loss the rule for its gradient (kernels/loss_gradient.h). The rule holds coefficients, and
 * the device evaluates it once it has the cell's logprob. */
static void make_loss_gradient_rules(struct train_pass *training, int count)
{
    const struct packed_batch *packed = &training->packed;
    for (const struct packed_target *at = packed->targets; at < packed->targets + packed->target_count; at++) {
        if (at->cell >= packed->first_cells[packed->loss_starts[count]])
            continue;
        struct loss_gradient *rules = &training->loss_gradients[at->cell];
        *rules =
            loss_gradient_rule(at->loss, at->datum, (size_t)at->target, training->sequence_log_ratios[at->datum_index]);
        if (at->summary)
            loss_summary_gradient_rules(at->datum, (size_t)at->target, at->summary, rules + 1);
    }
}

static int cell_count(const struct train_pass *training)
{
    return training->packed.first_cells[training->packed.batch.output_count];
}

bool train_pass_prepare(struct train_pass *training, struct model *model, struct arena *arena, struct error *err)
{
    struct batch *batch = &training->packed.batch;
    int count = training->input_count, max_rows = unembed_chunk_rows(model, false);
    if (!packing_make(training->inputs, count, arena, &training->packed, err))
        return false;
    batch->chunk_rows = count == 1 ? batch_chunk_rows(batch->rows, training->inputs->token_budget) : batch->rows;
    int max_chunks = batch->rows / max_rows + count + 2 * CEIL_DIV(batch->rows, batch->chunk_rows);
    bool has_loss = training->packed.loss_starts[count] > 0;
    training->chunks = arena_new(arena, (size_t)max_chunks, sizeof *training->chunks, err);
    training->loss_gradients =
        arena_new(arena, has_loss ? (size_t)cell_count(training) : 0, sizeof *training->loss_gradients, err);
    training->sequence_log_ratios = arena_new(arena, (size_t)training->packed.datum_count, sizeof(double), err);
    if (!training->chunks || !training->loss_gradients || !training->sequence_log_ratios)
        return false;
    split_into_chunks(training, count, max_rows);
    make_loss_gradient_rules(training, count);
    batch->output_chunks = training->chunks;
    batch->loss_gradients = has_loss ? training->loss_gradients : NULL;
    transformer_init(training->pass, model, batch);
    return true;
}

void train_pass_download_outputs(struct train_pass *training)
{
    const struct packed_batch *packed = &training->packed;
    const struct cell *cells = unembed_download_cells(training->pass);
    float *logprobs = training->outputs, *baselines = logprobs;
    for (const struct packed_target *at = packed->targets; at < packed->targets + packed->target_count; at++) {
        if (at->target == 0) {
            logprobs = baselines;
            baselines += datum_target_count(at->datum);
        }
        logprobs[at->target] = cells[at->cell].logprob;
        if (at->summary)
            *baselines++ = loss_baseline(at->summary, &cells[at->cell + 1]);
    }
}

/* A sequence-level loss needs all of a datum's logprobs before any of its loss gradients. If a micro-batch has such a
 * loss, this runs its chunks forward an extra time, waits for the logprobs, and uploads the rules again. */
static void compute_sequence_log_ratios(struct train_pass *training, const struct train_input *inputs, int count)
{
    const int *starts = training->packed.loss_starts;
    bool needed = false;
    for (int i = 0; i < training->loss_chunk_count; i++) {
        const struct output_chunk *chunk = &training->chunks[i];
        bool wanted = false;
        for (int input = 0; input < count; input++)
            wanted = wanted || (loss_needs_sequence_log_ratio(&inputs[input].training->loss) &&
                                starts[input] < chunk->first + chunk->count && starts[input + 1] > chunk->first);
        if (wanted)
            unembed_forward(training->pass, i);
        needed = needed || wanted;
    }
    if (!needed)
        return;
    train_pass_download_outputs(training);
    const float *logprobs = training->outputs;
    double *log_ratio = training->sequence_log_ratios;
    for (const struct train_input *input = inputs; input < inputs + count; input++) {
        const struct train_request *request = input->training;
        for (const struct datum *datum = request->datums; datum < request->datums + request->datum_count;
             logprobs += datum_output_count(datum++))
            *log_ratio++ = loss_sequence_log_ratio(&request->loss, datum, logprobs);
    }
    make_loss_gradient_rules(training, count);
    unembed_upload_loss_gradients(training->pass);
}

/* The chunks without a loss need only their logprobs. Each of the others runs backward while its logits are at hand. */
void train_pass_compute_loss(struct train_pass *training)
{
    struct pass *pass = training->pass;
    const struct batch *batch = pass->batch;
    for (int chunk = training->loss_chunk_count; chunk < batch->output_chunk_count; chunk++)
        unembed_forward(pass, chunk);
    compute_sequence_log_ratios(training, training->inputs, training->input_count);
    for (int row_chunk = 0, chunk = 0; row_chunk < pass->chunk_count; row_chunk++) {
        if (batch->backward_through_layers)
            unembed_begin_gradient(pass, row_chunk);
        for (; chunk < training->loss_chunk_count && pass->unembedding.chunks[chunk].row_chunk == row_chunk; chunk++) {
            unembed_forward(pass, chunk);
            unembed_backward(pass, chunk);
        }
        if (batch->backward_through_layers)
            unembed_end_gradient(pass, row_chunk);
    }
}
