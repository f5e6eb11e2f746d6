#include "model/train/trainer.h"

#include "model/pass/transformer.h"
#include "model/pass/unembed.h"
#include "model/train/packing.h"

struct trainer {
    struct packing packing;
    struct pass pass;
    float *logprobs; /* in the caller's order */
    double *datum_gaps;
};

static void run_chunk(struct trainer *trainer, int first, int end, bool backward)
{
    const struct packing *packing = &trainer->packing;
    const struct chunk *chunk = &trainer->pass.chunk;
    int first_cell = packing->first_cell[first], count = packing->first_cell[end] - first_cell;
    for (int i = 0; i < count; i++) {
        const struct origin *origin = &packing->origins[first_cell + i];
        chunk->asked[i] =
            (struct cell){packing->cells[first_cell + i].row - first, packing->cells[first_cell + i].column};
        if (backward)
            chunk->slopes[i] = loss_slope(origin->loss, origin->datum, (size_t)origin->target,
                                          trainer->datum_gaps[origin->datum_index]);
    }
    unembed_forward(&trainer->pass, packing->outputs + first, end - first);
    unembed_score(&trainer->pass, count, first_cell);
    if (backward)
        unembed_backward(&trainer->pass);
}

/* Those of the outputs [first, end). This is where the host waits for the device. */
static void fetch_logprobs(struct trainer *trainer, int first, int end)
{
    const struct packing *packing = &trainer->packing;
    int first_cell = packing->first_cell[first], count = packing->first_cell[end] - first_cell;
    const float *values = unembed_fetch(&trainer->pass, first_cell, count);
    for (int i = 0; i < count; i++)
        trainer->logprobs[packing->origins[first_cell + i].place] = values[i];
}

/* In as few chunks as will do, of nearly equal size. */
static void run_outputs(struct trainer *trainer, int first, int end, bool backward)
{
    for (int left = CEIL_DIV(end - first, trainer->pass.chunk.capacity); left > 0; left--) {
        int rows = CEIL_DIV(end - first, left);
        run_chunk(trainer, first, first + rows, backward);
        first += rows;
    }
}

/* Shares go into one chunk only whole, so each is cut as it would be alone. */
static void learn(struct trainer *trainer, int shares)
{
    const int *starts = trainer->packing.learning_rows;
    for (int first = 0, end; first < shares; first = end) {
        for (end = first + 1; end < shares && starts[end + 1] - starts[first] <= trainer->pass.chunk.capacity;)
            end++;
        run_outputs(trainer, starts[first], starts[end], true);
    }
}

/* A loss that looks at whole datums needs all their logprobs before any gradient. */
static void find_datum_gaps(struct trainer *trainer, const struct share *shares, int count)
{
    const float *logprobs = trainer->logprobs;
    double *gap = trainer->datum_gaps;
    for (int i = 0; i < count; i++) {
        const struct training *training = shares[i].training;
        const int *starts = trainer->packing.learning_rows;
        if (loss_needs_datum_gap(&training->loss)) {
            run_outputs(trainer, starts[i], starts[i + 1], false);
            fetch_logprobs(trainer, starts[i], starts[i + 1]);
            fetch_logprobs(trainer, starts[count], trainer->packing.batch.rows);
        }
        for (const struct datum *datum = training->datums; datum < training->datums + training->datum_count;
             logprobs += datum_target_count(datum++))
            *gap++ = loss_datum_gap(&training->loss, datum, logprobs);
    }
}

const float *trainer_run(struct model *model, const struct share *shares, int count, struct arena *arena,
                         struct error *err)
{
    struct trainer trainer = {0};
    const struct batch *batch = &trainer.packing.batch;
    bool ok = packing_make(shares, count, arena, &trainer.packing, err);
    if (ok) {
        trainer.logprobs = arena_new(arena, (size_t)batch->output_cells, sizeof(float), err);
        trainer.datum_gaps = arena_new(arena, (size_t)trainer.packing.datum_count, sizeof(double), err);
        ok = trainer.logprobs && trainer.datum_gaps;
    }
    if (!collective_agree(model->replica, ok, err) || !ok || !pass_begin(&trainer.pass, model, batch, err))
        return NULL;

    transformer_forward(&trainer.pass);
    if (batch->deep_backward)
        model->device->zero(model->device, trainer.pass.dstream,
                            (size_t)batch->rows * (size_t)model->config.hidden_size * sizeof(float));
    run_outputs(&trainer, trainer.packing.learning_rows[count], batch->rows, false);
    find_datum_gaps(&trainer, shares, count);
    learn(&trainer, count);
    if (batch->deep_backward)
        transformer_backward(&trainer.pass);
    fetch_logprobs(&trainer, 0, batch->rows);
    return trainer.logprobs;
}
