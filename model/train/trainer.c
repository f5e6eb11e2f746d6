#include "model/train/trainer.h"

#include "model/pass/transformer.h"
#include "model/pass/unembed.h"
#include "model/train/packing.h"

struct trainer {
    const struct loss *loss;
    struct packing packing;
    struct pass pass;
    float *logprobs; /* in the caller's order */
    float *values;   /* for a chunk's cells: first their logprobs, then their gradients */
};

static void run_chunk(struct trainer *trainer, int first, int end)
{
    const struct packing *packing = &trainer->packing;
    int first_cell = packing->first_cell[first], count = packing->first_cell[end] - first_cell;
    struct cell *cells = packing->cells + first_cell;
    for (int i = 0; i < count; i++)
        cells[i].row -= first;
    unembed_forward(&trainer->pass, packing->outputs + first, end - first);
    unembed_logprobs(&trainer->pass, cells, count, trainer->values);
    for (int i = 0; i < count; i++) {
        const struct origin *origin = &packing->origins[first_cell + i];
        trainer->logprobs[origin->place] = trainer->values[i];
        trainer->values[i] =
            (float)loss_evaluate(trainer->loss, origin->datum, (size_t)origin->target, trainer->values[i]).slope;
    }
    if (first < packing->learning_rows)
        unembed_backward(&trainer->pass, trainer->values);
}

/* In as few chunks as will do, of nearly equal size. */
static void run_outputs(struct trainer *trainer, int first, int end)
{
    for (int left = CEIL_DIV(end - first, trainer->pass.chunk.capacity); left > 0; left--) {
        int rows = CEIL_DIV(end - first, left);
        run_chunk(trainer, first, first + rows);
        first += rows;
    }
}

const float *trainer_run(struct model *model, struct adapter *adapter, const struct training *training,
                         struct arena *arena, struct error *err)
{
    struct trainer trainer = {.loss = &training->loss};
    const struct batch *batch = &trainer.packing.batch;
    bool ok = packing_make(training, adapter, arena, &trainer.packing, err);
    if (ok) {
        trainer.logprobs = arena_new(arena, (size_t)batch->output_cells, sizeof(float), err);
        trainer.values = arena_new(arena, (size_t)batch->output_cells, sizeof(float), err);
        ok = trainer.logprobs && trainer.values;
    }
    if (!collective_agree(model->replica, ok, err) || !ok || !pass_begin(&trainer.pass, model, batch, err))
        return NULL;

    transformer_forward(&trainer.pass);
    if (batch->deep_backward)
        model->device->zero(model->device, trainer.pass.dstream,
                            (size_t)batch->rows * (size_t)model->config.hidden_size * sizeof(float));
    run_outputs(&trainer, 0, trainer.packing.learning_rows);
    run_outputs(&trainer, trainer.packing.learning_rows, batch->rows);
    if (batch->deep_backward)
        transformer_backward(&trainer.pass);
    return trainer.logprobs;
}
