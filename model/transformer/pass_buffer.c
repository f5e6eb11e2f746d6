#include "model/transformer/pass_buffer.h"

#include "base/log.h"
#include "base/text.h"
#include "model/transformer/layout.h"

#include <math.h>
#include <stdlib.h>

#define MAX_KEPT_HOST_BUFFER (32 * MIB)

/* The layers that are recomputed need the memory of one layer anyway, which the last one may as well keep. In a chunked
 * pass that would be memory for each row chunk. */
static int min_kept_layers(const struct pass *pass)
{
    return pass->batch->backward_through_layers && !pass_is_chunked(pass);
}

/* Recomputation has levels, each of which takes less memory than the one before. Level 0 keeps everything. The next
 * levels keep one layer fewer each, and the rest lengthen the interval between kept inputs. That stops at the square
 * root of the number of inputs, where they take the least memory. */
static int max_level(const struct pass *pass)
{
    int recomputed = pass->model->shard.layers.count - min_kept_layers(pass);
    return recomputed + MAX((int)sqrt(recomputed), 1) - 1;
}

/* Sets the pass's recomputation, and returns its size. */
static struct layout_size set_level(struct pass *pass, int level)
{
    int kept = pass->model->shard.layers.count - level, fewest = min_kept_layers(pass);
    pass->recomputation = (struct recomputation){MAX(kept, fewest), MAX(fewest - kept, 0) + 1};
    return layout_size(pass);
}

/* Returns the lowest level at which a pass fits in a slot of `available` bytes and within the model's limit on
 * activations, or the highest level if there is none. */
static int min_level(struct pass *pass, size_t available, int slots)
{
    int low = 0;
    for (int high = max_level(pass); low < high;) {
        int middle = (low + high) / 2;
        struct layout_size size = set_level(pass, middle);
        if (size.saved <= available && (size.activations <= pass->model->limits.activations / (size_t)slots ||
                                        pass->recomputation.kept_layers == min_kept_layers(pass)))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static struct tensor stream_shape(const struct pass *pass)
{
    return bump_tensor_shape(DTYPE_F32, pass_is_chunked(pass) ? pass->batch->rows : pass->chunk_rows,
                             config_stream_width(&pass->model->config));
}

/* The unembedding replaces each row chunk of the stream with its gradient. Only a pipeline needs both at once, since it
 * receives the next pass's stream while it sends the gradient. */
static bool gradient_replaces_stream(const struct pass *pass)
{
    return pass_is_chunked(pass) && pass->model->shard.stages == 1;
}

/* Returns whether the pass is a step of decoding that earlier steps may be in flight with. */
static bool joins_steps_in_flight(const struct pass *pass)
{
    return pass->batch->paged && pass->model->shard.stages > 1;
}

/* Returns the parts that the passes need with the most recomputation, and sets them to that. See layout_measure for
 * `first_chunk`. */
static struct pass_buffer measure(struct pass *passes, int count, int first_chunk)
{
    const struct shard *shard = &passes->model->shard;
    struct pass_buffer buffer = {.slots = 1};
    for (struct pass *pass = passes; pass < passes + count; pass++) {
        layout_measure(pass, first_chunk);
        struct layout_size size = set_level(pass, max_level(pass));
        size_t stream = ROUND_UP(tensor_extent(stream_shape(pass)), BUMP_ALIGNMENT);
        buffer.stream = MAX(buffer.stream, stream);
        buffer.scratch = MAX(buffer.scratch, MAX(size.scratch, joins_steps_in_flight(pass) ? stream : 0));
        buffer.slot = MAX(buffer.slot, size.saved);
        buffer.host_slot = MAX(buffer.host_slot, size.host);
        if (!pass->batch->backward_through_layers)
            continue;
        buffer.gradient = MAX(buffer.gradient, gradient_replaces_stream(pass) ? 0 : stream);
        buffer.slots = MIN(count, shard_passes_in_flight(shard));
    }
    return buffer;
}

static size_t shared_size(const struct pass_buffer *buffer)
{
    return buffer->stream + buffer->gradient + buffer->scratch;
}

static size_t total_size(const struct pass_buffer *buffer)
{
    return shared_size(buffer) + (size_t)buffer->slots * buffer->slot;
}

static void replace_on_host(struct model *model, void *buffer, size_t size)
{
    free(model->host_pass_buffer);
    model->host_pass_buffer = buffer;
    model->host_pass_buffer_size = size;
}

/* The buffer is outside the memory pool, so one that a pass with very many targets has left is not kept. Steps in
 * flight need its size but not its contents, so while it `is_shared` with them, only a larger one replaces it. */
static bool reserve_on_host(struct model *model, size_t size, bool is_shared, struct error *err)
{
    if (!is_shared) {
        memory_pool_drain_steps(&model->pool);
        if (model->host_pass_buffer_size < size || model->host_pass_buffer_size > MAX(2 * size, MAX_KEPT_HOST_BUFFER))
            replace_on_host(model, NULL, 0);
    }
    void *larger = model->host_pass_buffer_size < size ? memory_new(size, 1, err) : NULL;
    if (larger)
        replace_on_host(model, larger, size);
    return collective_agree(model->replica, model->host_pass_buffer_size >= size, err);
}

/* Gives each pass as little recomputation as fits in a buffer of `available` bytes, and sets the size of a slot. The
 * ranks of a stage recompute together, so they use the highest level that any of them needs. */
static void choose_levels(struct pass *passes, int count, struct pass_buffer *buffer, size_t available)
{
    size_t slot = (available - MIN(shared_size(buffer), available)) / (size_t)buffer->slots;
    buffer->slot = 0;
    for (struct pass *pass = passes; pass < passes + count; pass++) {
        int level = pass->batch->backward_through_layers
                        ? collective_maximum(pass->model->stage, min_level(pass, slot, buffer->slots))
                        : max_level(pass);
        size_t size = set_level(pass, level).saved;
        buffer->slot = MAX(buffer->slot, size);
    }
}

/* Reserves as much as the pool allows, and retries with less if the device proves to have less memory free. */
static bool reserve_with_recomputation(struct pass *passes, int count, struct pass_buffer *buffer, size_t min_size,
                                       struct error *err)
{
    struct memory_pool *pool = &passes->model->pool;
    for (size_t available = memory_pool_pass_buffer_limit(pool);;) {
        choose_levels(passes, count, buffer, available);
        size_t size = memory_pool_agree_size(pool, total_size(buffer));
        if (memory_pool_reserve_pass_buffer(pool, size, err))
            break;
        if (size <= min_size || available == 0)
            return false;
        available = MIN(available, size) / 4 * 3;
    }
    for (const struct pass *pass = passes; pass < passes + count; pass++)
        log_debug("a pass over %d tokens in %d chunk(s) has a buffer of %s, keeping the activations of %d layer(s) and "
                  "one input in %d",
                  pass->batch->rows, pass->chunk_count, text_size((double)total_size(buffer)).text,
                  pass->recomputation.kept_layers, pass->recomputation.input_interval);
    return true;
}

static bool reserve_on_device(struct pass *passes, int count, struct pass_buffer *buffer, struct error *err)
{
    struct memory_pool *pool = &passes->model->pool;
    size_t min_size = memory_pool_agree_size(pool, total_size(buffer));
    if (count > 1 && passes->model->shard.stages > 1 && !memory_pool_can_fit(pool, min_size)) {
        log_debug("memory is short, so %d passes go through the stages one at a time", count);
        buffer->slots = 1;
        buffer->one_at_a_time = true;
        min_size = memory_pool_agree_size(pool, total_size(buffer));
    }
    bool backward = false;
    for (int i = 0; i < count; i++)
        backward = backward || passes[i].batch->backward_through_layers;
    if (!(backward                        ? reserve_with_recomputation(passes, count, buffer, min_size, err)
          : joins_steps_in_flight(passes) ? memory_pool_share_pass_buffer(pool, min_size, err)
                                          : memory_pool_reserve_pass_buffer(pool, min_size, err)))
        return false;
    if (passes->batch->paged)
        pool->decode_headroom = MAX(pool->decode_headroom, min_size);
    else
        pool->training_headroom = min_size;
    return true;
}

bool pass_buffer_reserve(struct pass *passes, int count, struct pass_buffer *out, struct error *err)
{
    struct model *model = passes->model;
    *out = measure(passes, count, 0);
    bool ok = reserve_on_host(model, (size_t)out->slots * out->host_slot, joins_steps_in_flight(passes), err) &&
              reserve_on_device(passes, count, out, err);
    int most_rows = 0;
    for (struct pass *pass = passes; pass < passes + count; pass++) {
        most_rows = MAX(most_rows, pass->batch->rows);
        pass->stream = pass->stream_gradient = stream_shape(pass);
        pass->stream.data = model->pool.pass_buffer;
        if (ok && pass->batch->backward_through_layers)
            pass->stream_gradient.data = (char *)pass->stream.data + (gradient_replaces_stream(pass) ? 0 : out->stream);
    }
    return ok || fail_within(err, "a pass over %d tokens", most_rows);
}

void pass_buffer_place(const struct pass_buffer *buffer, struct pass *pass, int index)
{
    size_t slot = (size_t)(index % buffer->slots);
    char *scratch = (char *)pass->model->pool.pass_buffer + buffer->stream + buffer->gradient;
    layout_place(pass, (struct layout_memory){scratch, scratch + buffer->scratch + slot * buffer->slot,
                                              (char *)pass->model->host_pass_buffer + slot * buffer->host_slot});
}

struct pass_buffer_parts pass_buffer_min_size(struct model *model, int rows, int token_budget, int lora_rank)
{
    struct batch batch = {
        .rows = rows,
        .chunk_rows = batch_chunk_rows(rows, token_budget),
        .segment_count = 1,
        .segments = &(struct segment){0, rows, 0, -1},
        .rotary_positions = vision_is_served(&model->config.vision) ? &(int32_t){0} : NULL,
        .output_count = rows,
        .loss_gradients = &(struct loss_gradient){0},
        .backward_through_layers = true,
    };
    struct pass pass = {
        .model = model,
        .batch = &batch,
        .chunk_rows = batch.chunk_rows,
        .chunk_count = CEIL_DIV(rows, batch.chunk_rows),
        .chunk.description = {rows, 1, .max_segment_rows = rows, .max_context = rows},
        .chunk.spans = {.count = 1, .rank = ROUND_UP(lora_rank, ROW_ALIGNMENT)},
        .unembedding = {.output_count = rows, .cell_count = rows},
    };
    /* A sequence's chunks need more the later they come, except that the last may have fewer rows. */
    struct pass_buffer buffer = measure(&pass, 1, MAX(pass.chunk_count - 2, 0));
    buffer.slots = shard_passes_in_flight(&model->shard);
    struct layout_size slot = layout_size(&pass);
    return (struct pass_buffer_parts){total_size(&buffer),
                                      buffer.stream + buffer.gradient + (size_t)buffer.slots * slot.inputs,
                                      pass.needs.carried_gradients + (size_t)buffer.slots * slot.carried};
}
