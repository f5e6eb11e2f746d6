#include "model/sample/step_pipeline.h"

#include "base/log.h"
#include "model/transformer/pass_buffer.h"
#include "model/transformer/pipeline.h"
#include "model/transformer/transformer.h"
#include "model/transformer/unembed.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct step_slot {
    struct step step;
    struct copies copies; /* which come before the step */
    struct pass pass;
    struct pass_buffer buffer;
    int stages_left; /* that have yet to compute the step */
    bool has_step;   /* a step began in the slot's last tick */
};

bool step_pipeline_create(struct step_pipeline *pipeline, struct model *model, struct copies *copies, struct error *err)
{
    *pipeline = (struct step_pipeline){model, copies};
    pipeline->slots = memory_new((size_t)model->shard.stages, sizeof *pipeline->slots, err);
    return pipeline->slots != NULL;
}

void step_pipeline_destroy(struct step_pipeline *pipeline)
{
    graphs_clear(&pipeline->graphs, pipeline->model->device);
    for (int i = 0; pipeline->slots && i < pipeline->model->shard.stages; i++)
        step_free(&pipeline->slots[i].step);
    free(pipeline->slots);
}

struct step *step_pipeline_next(const struct step_pipeline *pipeline)
{
    return &pipeline->slots[pipeline->next_slot].step;
}

bool step_pipeline_reserve(struct step_pipeline *pipeline, struct error *err)
{
    struct step_slot *slot = &pipeline->slots[pipeline->next_slot];
    transformer_init(&slot->pass, pipeline->model, &slot->step.batch);
    return pass_buffer_reserve(&slot->pass, 1, &slot->buffer, err);
}

/* Returns the slot of the step that a stage computes next, or NULL. */
static struct step_slot *slot_at(const struct step_pipeline *pipeline, int stage)
{
    int stages = pipeline->model->shard.stages;
    for (struct step_slot *slot = pipeline->slots; slot < pipeline->slots + stages; slot++)
        if (slot->stages_left == stages - stage)
            return slot;
    return NULL;
}

static void compute(struct step_pipeline *pipeline, struct step_slot *slot)
{
    const struct shard *shard = &pipeline->model->shard;
    if (shard->stages > 1 && shard->rank == 0)
        log_debug("in tick %" PRIu64 ", stage %d computes a step of %d row(s) of %d sequence(s)", pipeline->ticks,
                  shard->stage, slot->step.batch.rows, slot->step.batch.segment_count);
    copies_run(&slot->copies, pipeline->model->device);
    pass_buffer_place(&slot->buffer, &slot->pass, 0);
    graphs_run(&pipeline->graphs, &slot->pass); /* the forward pass and the unembedding, with or without a graph */
}

/* Gives every rank the cells that the last stage has computed. */
static void share_cells(const struct model *model, struct step_slot *slot)
{
    struct outputs *outputs = &slot->step.outputs;
    size_t size = (size_t)outputs->first_cells[outputs->count] * sizeof *outputs->cells;
    if (shard_is_last_stage(&model->shard))
        memcpy(outputs->cells, unembed_download_cells(&slot->pass), size);
    collective_broadcast_from(model->pipeline, model->shard.stages - 1, outputs->cells, size);
}

/* Sends the stream of the step that this stage has computed, and receives that of its next. Either may be NULL. Both
 * streams begin the pass buffer, so the one that leaves first moves out of the way. */
static void pass_streams_on(const struct model *model, const struct step_slot *leaving, const struct step_slot *coming)
{
    struct tensor none = {0};
    struct tensor sent = leaving && !shard_is_last_stage(&model->shard) ? leaving->pass.stream : none;
    struct tensor received = coming ? coming->pass.stream : none;
    if (sent.data && received.data) {
        void *aside = (char *)sent.data + MAX(leaving->buffer.stream, coming->buffer.stream);
        model->device->copy(model->device, aside, sent.data, tensor_extent(sent));
        sent.data = aside;
    }
    pipeline_exchange(model, NEXT_STAGE, sent, PREVIOUS_STAGE, received);
}

/* Takes each step in flight through one stage, and returns whether there was any. On GPUs, only the last stage waits
 * for its device, and the streams travel while the hosts schedule the next step. */
static bool run_stages(struct step_pipeline *pipeline)
{
    const struct shard *shard = &pipeline->model->shard;
    struct step_slot *own = slot_at(pipeline, shard->stage), *last = slot_at(pipeline, shard->stages - 1);
    if (own)
        compute(pipeline, own);
    if (last && last->step.outputs.count > 0)
        share_cells(pipeline->model, last);
    bool any = false;
    for (struct step_slot *slot = pipeline->slots; slot < pipeline->slots + shard->stages; slot++) {
        any = any || slot->stages_left > 0;
        slot->stages_left -= slot->stages_left > 0;
    }
    pass_streams_on(pipeline->model, own, slot_at(pipeline, shard->stage));
    pipeline->ticks += any;
    return any;
}

const struct step *step_pipeline_tick(struct step_pipeline *pipeline, bool begins)
{
    int stages = pipeline->model->shard.stages;
    struct step_slot *newest = &pipeline->slots[pipeline->next_slot];
    newest->has_step = begins;
    if (begins) {
        newest->stages_left = stages;
        copies_move(&newest->copies, pipeline->copies);
    }
    (void)run_stages(pipeline);
    pipeline->next_slot = (pipeline->next_slot + 1) % stages;
    const struct step_slot *oldest = &pipeline->slots[pipeline->next_slot];
    return oldest->has_step ? &oldest->step : NULL;
}

void step_pipeline_drain(struct step_pipeline *pipeline)
{
    while (run_stages(pipeline))
        continue;
    copies_run(pipeline->copies, pipeline->model->device);
}

void step_pipeline_clear(struct step_pipeline *pipeline)
{
    step_pipeline_drain(pipeline);
    for (int i = 0; i < pipeline->model->shard.stages; i++)
        pipeline->slots[i].has_step = false;
}
