#include "model/train/trainer.h"

#include "model/pass/unembed.h"
#include "model/train/packing.h"
#include "model/transformer/transformer.h"

struct trainer {
    struct packed_batch packed;
    struct pass pass;
    struct chunk *chunks;
    int learning_chunks; /* the first so many have a loss */
    struct loss_gradient *loss_gradients;
    float *logprobs; /* in the caller's order */
    double *datum_gaps;
};

/* The outputs [first, end), in as few chunks as will do, of nearly equal size. */
static void add_chunks(struct trainer *trainer, int first, int end, int capacity)
{
    for (int left = CEIL_DIV(end - first, capacity); left > 0; left--) {
        int rows = CEIL_DIV(end - first, left);
        trainer->chunks[trainer->packed.batch.chunk_count++] = (struct chunk){first, rows};
        first += rows;
    }
}

/* Shares go into one chunk only whole, so each is cut as it would be alone. */
static void cut_chunks(struct trainer *trainer, int inputs, int capacity)
{
    const int *starts = trainer->packed.learning_rows;
    for (int first = 0, end; first < inputs; first = end) {
        for (end = first + 1; end < inputs && starts[end + 1] - starts[first] <= capacity;)
            end++;
        add_chunks(trainer, starts[first], starts[end], capacity);
    }
    trainer->learning_chunks = trainer->packed.batch.chunk_count;
    add_chunks(trainer, starts[inputs], trainer->packed.batch.output_count, capacity);
}

static void find_loss_gradients(struct trainer *trainer, int inputs)
{
    const struct packed_batch *packed = &trainer->packed;
    for (int cell = 0; cell < packed->first_cell[packed->learning_rows[inputs]]; cell++) {
        const struct target_origin *origin = &packed->origins[cell];
        trainer->loss_gradients[cell] = loss_gradient_rule(origin->loss, origin->datum, (size_t)origin->target,
                                                           trainer->datum_gaps[origin->datum_index]);
    }
}

static int cell_count(const struct trainer *trainer)
{
    return trainer->packed.first_cell[trainer->packed.batch.output_count];
}

static bool prepare(struct trainer *trainer, const struct model *model, const struct adapter_datums *inputs, int count,
                    struct arena *arena, struct error *err)
{
    struct batch *batch = &trainer->packed.batch;
    int capacity = unembed_chunk_rows(model, false);
    if (!packing_make(inputs, count, arena, &trainer->packed, err))
        return false;
    size_t cells = (size_t)cell_count(trainer);
    bool learns = trainer->packed.learning_rows[count] > 0;
    trainer->chunks = arena_new(arena, (size_t)(batch->rows / capacity) + (size_t)count + 1, sizeof(struct chunk), err);
    trainer->loss_gradients = arena_new(arena, learns ? cells : 0, sizeof *trainer->loss_gradients, err);
    trainer->logprobs = arena_new(arena, cells, sizeof(float), err);
    trainer->datum_gaps = arena_new(arena, (size_t)trainer->packed.datum_count, sizeof(double), err);
    if (!trainer->chunks || !trainer->loss_gradients || !trainer->logprobs || !trainer->datum_gaps)
        return false;
    cut_chunks(trainer, count, capacity);
    find_loss_gradients(trainer, count);
    batch->chunks = trainer->chunks;
    batch->loss_gradients = learns ? trainer->loss_gradients : NULL;
    return true;
}

/* This is where the host waits for the device. */
static void fetch_logprobs(struct trainer *trainer)
{
    const struct cell *cells = unembed_fetch(&trainer->pass);
    for (int cell = 0; cell < cell_count(trainer); cell++)
        trainer->logprobs[trainer->packed.origins[cell].place] = cells[cell].logprob;
}

/* A loss that looks at whole datums needs all their logprobs before any slope. */
static void find_datum_gaps(struct trainer *trainer, const struct adapter_datums *inputs, int count)
{
    const int *starts = trainer->packed.learning_rows;
    bool needed = false;
    for (int i = 0; i < trainer->learning_chunks; i++) {
        const struct chunk *chunk = &trainer->chunks[i];
        bool wanted = false;
        for (int input = 0; input < count; input++)
            wanted = wanted || (loss_needs_datum_gap(&inputs[input].training->loss) &&
                                starts[input] < chunk->first + chunk->count && starts[input + 1] > chunk->first);
        if (wanted)
            unembed_forward(&trainer->pass, i);
        needed = needed || wanted;
    }
    if (!needed)
        return;
    fetch_logprobs(trainer);
    const float *logprobs = trainer->logprobs;
    double *gap = trainer->datum_gaps;
    for (const struct adapter_datums *input = inputs; input < inputs + count; input++) {
        const struct train_request *training = input->training;
        for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
             logprobs += datum_target_count(datum++))
            *gap++ = loss_datum_gap(&training->loss, datum, logprobs);
    }
    find_loss_gradients(trainer, count);
    unembed_update_loss_gradients(&trainer->pass);
}

const float *trainer_run(struct model *model, const struct adapter_datums *inputs, int count, struct arena *arena,
                         struct error *err)
{
    struct trainer trainer = {0};
    struct pass *pass = &trainer.pass;
    const struct batch *batch = &trainer.packed.batch;
    bool ok = prepare(&trainer, model, inputs, count, arena, err);
    if (!collective_agree(model->replica, ok, err) || !ok || !transformer_begin(pass, model, batch, err))
        return NULL;

    transformer_forward(pass);
    for (int chunk = trainer.learning_chunks; chunk < batch->chunk_count; chunk++)
        unembed_forward(pass, chunk);
    find_datum_gaps(&trainer, inputs, count);
    if (batch->deep_backward)
        unembed_clear_gradient(pass);
    for (int chunk = 0; chunk < trainer.learning_chunks; chunk++) {
        unembed_forward(pass, chunk);
        unembed_backward(pass, chunk);
    }
    if (batch->deep_backward)
        transformer_backward(pass);
    fetch_logprobs(&trainer);
    return trainer.logprobs;
}
