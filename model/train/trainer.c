/* The stages follow the schedule "one forward, one backward" (1F1B). A stage first runs one pass forward for each later
 * stage, and from then on alternates. With three stages and four passes:
 *
 *     stage 0:  F0 F1 F2       B0 F3 B1    B2    B3
 *     stage 1:     F0 F1    B0 F2 B1 F3 B2    B3
 *     stage 2:        F0 B0 F1 B1 F2 B2 F3 B3
 *
 * So a stage holds no more passes than there are stages, and it runs them backward in their order, which fixes the
 * order in which a gradient is summed. A send waits for its receiver. Neighbours therefore send and receive in one
 * exchange wherever both would otherwise send first. */
#include "model/train/trainer.h"

#include "model/train/train_pass.h"
#include "model/transformer/pass_buffer.h"
#include "model/transformer/pipeline.h"
#include "model/transformer/transformer.h"
#include "model/vision/encodings.h"

struct trainer {
    struct model *model;
    int count;
    struct pass *passes;
    struct train_pass *trainings; /* one for each pass */
    struct pass_buffer buffer;
    float *outputs;
    const struct batch **batches; /* of the passes */
};

static bool prepare(struct trainer *trainer, const struct train_input *inputs, int count, struct arena *arena,
                    struct error *err)
{
    size_t output_count = 0;
    for (int i = 0; i < count; i++) {
        trainer->count += i == 0 || !inputs[i].shares_pass;
        output_count += train_request_output_count(inputs[i].training);
    }
    trainer->passes = arena_new(arena, (size_t)trainer->count, sizeof *trainer->passes, err);
    trainer->trainings = arena_new(arena, (size_t)trainer->count, sizeof *trainer->trainings, err);
    float *outputs = trainer->outputs = arena_new(arena, output_count, sizeof *outputs, err);
    trainer->batches = (const struct batch **)arena_new(arena, (size_t)trainer->count, sizeof(struct batch *), err);
    bool ok = trainer->passes && trainer->trainings && outputs && trainer->batches;
    for (int index = 0, next = 0; ok && index < trainer->count; index++) {
        struct train_pass *training = &trainer->trainings[index];
        *training = (struct train_pass){&inputs[next], 0, &trainer->passes[index], outputs};
        do {
            outputs += train_request_output_count(inputs[next++].training);
            training->input_count++;
        } while (next < count && inputs[next].shares_pass);
        trainer->batches[index] = &training->packed.batch;
        ok = train_pass_prepare(training, trainer->model, arena, err);
    }
    return ok;
}

/* These return a tensor without data for a pass that does not exist, or that has no such gradient. */

static struct tensor stream_of(const struct trainer *trainer, int index)
{
    return index < trainer->count ? trainer->passes[index].stream : (struct tensor){0};
}

static struct tensor gradient_of(const struct trainer *trainer, int index)
{
    return index >= 0 ? trainer->passes[index].stream_gradient : (struct tensor){0};
}

static void run_forward(struct trainer *trainer, int index)
{
    pass_buffer_place(&trainer->buffer, &trainer->passes[index], index);
    transformer_forward(&trainer->passes[index]);
    if (shard_is_last_stage(&trainer->model->shard))
        train_pass_compute_loss(&trainer->trainings[index]);
}

static void run_schedule(struct trainer *trainer)
{
    const struct model *model = trainer->model;
    int ahead = shard_passes_in_flight(&model->shard) - 1;
    pipeline_receive(model, PREVIOUS_STAGE, stream_of(trainer, 0));
    for (int forward = 0, backward = -ahead; backward < trainer->count; forward++, backward++) {
        if (forward < trainer->count)
            run_forward(trainer, forward);
        struct tensor gradient = gradient_of(trainer, backward);
        pipeline_exchange(model, NEXT_STAGE, stream_of(trainer, forward), NEXT_STAGE, gradient);
        if (gradient.data)
            transformer_backward(&trainer->passes[backward]);
        pipeline_exchange(model, PREVIOUS_STAGE, gradient, PREVIOUS_STAGE, stream_of(trainer, forward + 1));
        if (shard_is_last_stage(&model->shard))
            train_pass_download_outputs(&trainer->trainings[backward]);
    }
}

static bool run_passes(struct trainer *trainer, struct error *err)
{
    if (!pass_buffer_reserve(trainer->passes, trainer->count, &trainer->buffer, err))
        return false;
    int together = trainer->buffer.one_at_a_time ? 1 : trainer->count;
    for (int first = 0; first < trainer->count; first += together)
        run_schedule(&(struct trainer){trainer->model, together, trainer->passes + first, trainer->trainings + first,
                                       trainer->buffer});

    /* The last stage ends first. It waits for the others, so that its result stands for work that is done. */
    tensors_barrier(trainer->model->pipeline);
    return true;
}

const float *trainer_run(struct model *model, const struct train_input *inputs, int count, struct arena *arena,
                         struct error *err)
{
    struct trainer trainer = {model};
    bool ok = prepare(&trainer, inputs, count, arena, err);
    if (!collective_agree(model->replica, ok, err) || !ok)
        return NULL;
    const struct image_rows *blamed;
    ok = encodings_get(model, trainer.batches, trainer.count, &blamed, err) && run_passes(&trainer, err);
    for (int i = 0; i < trainer.count; i++)
        encodings_release(model, trainer.batches[i]);
    return ok ? trainer.outputs : NULL;
}
