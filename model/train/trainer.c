#include "model/train/trainer.h"

#include "model/train/packing.h"
#include "model/transformer/transformer.h"
#include "model/transformer/unembed.h"

struct trainer {
    struct packed_batch packed;
    struct pass pass;
    struct output_chunk *chunks;
    int loss_chunk_count;                 /* the chunks with a loss, which come first */
    struct loss_gradient *loss_gradients; /* for each cell */
    float *logprobs;                      /* for each target, datum after datum */
    double *sequence_log_ratios;          /* for each datum */
};

/* Splits the outputs [first, end) into the fewest chunks of at most `max_rows` rows, of nearly equal size. */
static void add_chunks(struct trainer *trainer, int first, int end, int max_rows)
{
    for (int left = CEIL_DIV(end - first, max_rows); left > 0; left--) {
        int rows = CEIL_DIV(end - first, left);
        trainer->chunks[trainer->packed.batch.chunk_count++] = (struct output_chunk){first, rows};
        first += rows;
    }
}

/* Splits the outputs of the pass's `count` micro-batches into chunks. Micro-batches share a chunk only if they fit in
 * it whole, so each is split just as it would be in a pass of its own. */
static void split_into_chunks(struct trainer *trainer, int count, int max_rows)
{
    const int *starts = trainer->packed.loss_starts;
    for (int first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && starts[end + 1] - starts[first] <= max_rows;)
            end++;
        add_chunks(trainer, starts[first], starts[end], max_rows);
    }
    trainer->loss_chunk_count = trainer->packed.batch.chunk_count;
    add_chunks(trainer, starts[count], trainer->packed.batch.output_count, max_rows);
}

/* Gives each cell that has a loss the rule for its gradient (kernels/loss_gradient.h). The rule holds coefficients, and
 * the device evaluates it once it has the cell's logprob. */
static void make_loss_gradient_rules(struct trainer *trainer, int count)
{
    const struct packed_batch *packed = &trainer->packed;
    for (int cell = 0; cell < packed->first_cells[packed->loss_starts[count]]; cell++) {
        const struct target_origin *origin = &packed->origins[cell];
        trainer->loss_gradients[cell] = loss_gradient_rule(origin->loss, origin->datum, (size_t)origin->target,
                                                           trainer->sequence_log_ratios[origin->datum_index]);
    }
}

static int cell_count(const struct trainer *trainer)
{
    return trainer->packed.first_cells[trainer->packed.batch.output_count];
}

/* Builds the batch on the host, with its chunks and loss gradient rules. */
static bool prepare(struct trainer *trainer, const struct model *model, const struct train_input *inputs, int count,
                    struct arena *arena, struct error *err)
{
    struct batch *batch = &trainer->packed.batch;
    int max_rows = unembed_chunk_rows(model, false);
    if (!packing_make(inputs, count, arena, &trainer->packed, err))
        return false;
    size_t cells = (size_t)cell_count(trainer);
    bool has_loss = trainer->packed.loss_starts[count] > 0;
    trainer->chunks =
        arena_new(arena, (size_t)(batch->rows / max_rows) + (size_t)count + 1, sizeof(struct output_chunk), err);
    trainer->loss_gradients = arena_new(arena, has_loss ? cells : 0, sizeof *trainer->loss_gradients, err);
    trainer->logprobs = arena_new(arena, cells, sizeof(float), err);
    trainer->sequence_log_ratios = arena_new(arena, (size_t)trainer->packed.datum_count, sizeof(double), err);
    if (!trainer->chunks || !trainer->loss_gradients || !trainer->logprobs || !trainer->sequence_log_ratios)
        return false;
    split_into_chunks(trainer, count, max_rows);
    make_loss_gradient_rules(trainer, count);
    batch->chunks = trainer->chunks;
    batch->loss_gradients = has_loss ? trainer->loss_gradients : NULL;
    return true;
}

/* Waits for the device, and puts the cells' logprobs in the order of the targets. */
static void download_logprobs(struct trainer *trainer)
{
    const struct cell *cells = unembed_download_cells(&trainer->pass);
    for (int cell = 0; cell < cell_count(trainer); cell++)
        trainer->logprobs[trainer->packed.origins[cell].flat_index] = cells[cell].logprob;
}

/* A sequence-level loss needs all of a datum's logprobs before any of its loss gradients. If a micro-batch has such a
 * loss, this runs its chunks forward an extra time, waits for the logprobs, and uploads the rules again. */
static void compute_sequence_log_ratios(struct trainer *trainer, const struct train_input *inputs, int count)
{
    const int *starts = trainer->packed.loss_starts;
    bool needed = false;
    for (int i = 0; i < trainer->loss_chunk_count; i++) {
        const struct output_chunk *chunk = &trainer->chunks[i];
        bool wanted = false;
        for (int input = 0; input < count; input++)
            wanted = wanted || (loss_needs_sequence_log_ratio(&inputs[input].training->loss) &&
                                starts[input] < chunk->first + chunk->count && starts[input + 1] > chunk->first);
        if (wanted)
            unembed_forward(&trainer->pass, i);
        needed = needed || wanted;
    }
    if (!needed)
        return;
    download_logprobs(trainer);
    const float *logprobs = trainer->logprobs;
    double *log_ratio = trainer->sequence_log_ratios;
    for (const struct train_input *input = inputs; input < inputs + count; input++) {
        const struct train_request *training = input->training;
        for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
             logprobs += datum_target_count(datum++))
            *log_ratio++ = loss_sequence_log_ratio(&training->loss, datum, logprobs);
    }
    make_loss_gradient_rules(trainer, count);
    unembed_upload_loss_gradients(&trainer->pass);
}

const float *trainer_run(struct model *model, const struct train_input *inputs, int count, struct arena *arena,
                         struct error *err)
{
    struct trainer trainer = {0};
    struct pass *pass = &trainer.pass;
    const struct batch *batch = &trainer.packed.batch;
    bool ok = prepare(&trainer, model, inputs, count, arena, err);
    if (!collective_agree(model->replica, ok, err) || !ok || !transformer_begin(pass, model, batch, err))
        return NULL;

    /* The chunks without a loss need only their logprobs. Each of the others runs backward while its logits are at
     * hand. */
    transformer_forward(pass);
    for (int chunk = trainer.loss_chunk_count; chunk < batch->chunk_count; chunk++)
        unembed_forward(pass, chunk);
    compute_sequence_log_ratios(&trainer, inputs, count);
    if (batch->backward_through_layers)
        unembed_clear_gradient(pass);
    for (int chunk = 0; chunk < trainer.loss_chunk_count; chunk++) {
        unembed_forward(pass, chunk);
        unembed_backward(pass, chunk);
    }
    if (batch->backward_through_layers)
        transformer_backward(pass);
    download_logprobs(&trainer);
    return trainer.logprobs;
}
