#include "model/vision/encodings.h"

#include "base/buffer.h"
#include "base/log.h"
#include "model/vision/encoder.h"

#include <xxhash.h>

/* The images that a rank has to encode. */
struct missing {
    struct buffer tasks; /* of struct encoder_task */
    int count;
    const struct image *largest;
    const struct image *failed; /* the one that there was no memory for */
};

static int tokens_of(const struct image *image)
{
    return image ? token_grid_count(image->grid) : 0;
}

static bool is_own(const struct shard *shard, const struct image *image)
{
    return shard->stage == 0 &&
           XXH3_64bits(image->digest, sizeof image->digest) % (uint64_t)shard->ranks == (uint64_t)shard->rank;
}

static size_t row_size(const struct model *model)
{
    return tensor_extent(bump_tensor_shape(model->device->activations, 1, model->config.hidden_size));
}

static bool hold(struct model *model, struct image_rows *rows, struct missing *missing, struct error *err)
{
    rows->encoding = image_cache_hold(&model->image_cache, rows->tenant, rows->image, row_size(model), err);
    if (rows->encoding && (rows->encoding->is_computed || rows->encoding->references > 1))
        return true; /* it is cached, or listed already */
    struct encoder_task task = {rows->image, rows->encoding};
    if (tokens_of(rows->image) > tokens_of(missing->largest))
        missing->largest = rows->image;
    missing->count++;
    bool ok = rows->encoding && buffer_append(&missing->tasks, &task, sizeof task, err);
    missing->failed = ok ? NULL : rows->image;
    return ok;
}

/* `most_tokens` are those of the largest image that any rank has to encode, which decides the pass buffer's size. */
static bool encode(struct model *model, struct missing *missing, int most_tokens, bool is_decoding, struct error *err)
{
    struct memory_pool *pool = &model->pool;
    const struct encoder_task *tasks = (const struct encoder_task *)missing->tasks.data;
    size_t available = memory_pool_pass_buffer_limit(pool);
    size_t size = memory_pool_agree_size(pool, encoder_size(model, tasks, missing->count, available));
    if (!memory_pool_reserve_for_images(pool, size, err)) {
        missing->failed = tokens_of(missing->largest) == most_tokens ? missing->largest : NULL;
        return false;
    }
    if (is_decoding)
        pool->decode_headroom = MAX(pool->decode_headroom, size);
    bool ok = encoder_run(model, tasks, missing->count, available, pool->pass_buffer, &missing->failed, err);
    if (ok && missing->count > 0)
        log_debug("encoded %d image(s), and the image cache holds %zu bytes", missing->count, model->image_cache.size);
    return collective_agree(model->replica, ok, err);
}

/* Collective. Returns the rows of an image that has failed on some rank. */
static const struct image_rows *agree_on_blame(const struct model *model, const struct batch *const *batches, int count,
                                               const struct image *failed)
{
    int index = 0, found = 0; /* among the images of all batches */
    for (const struct batch *const *batch = batches; batch < batches + count; batch++)
        for (int i = 0; i < (*batch)->image_count; i++, index++)
            found = (*batch)->images[i].image == failed ? index : found;
    for (index = collective_maximum(model->replica, found); index >= (*batches)->image_count; batches++)
        index -= (*batches)->image_count;
    return &(*batches)->images[index];
}

bool encodings_get(struct model *model, const struct batch *const *batches, int count, const struct image_rows **blamed,
                   struct error *err)
{
    struct missing missing = {0};
    bool ok = true, has_images = false;
    for (const struct batch *const *batch = batches; batch < batches + count; batch++) {
        for (int i = 0; i < (*batch)->image_count; i++) {
            struct image_rows *rows = &(*batch)->images[i];
            has_images = true;
            ok = ok && (!is_own(&model->shard, rows->image) || hold(model, rows, &missing, err));
        }
    }
    int most_tokens = has_images ? collective_maximum(model->replica, tokens_of(missing.largest)) : 0;
    ok = most_tokens == 0 ||
         (collective_agree(model->replica, ok, err) && encode(model, &missing, most_tokens, batches[0]->paged, err));
    buffer_free(&missing.tasks);
    if (ok)
        return true;
    *blamed = agree_on_blame(model, batches, count, missing.failed);
    return fail_within(err, "encoding an image of %d tokens", tokens_of((*blamed)->image));
}

void encodings_release(struct model *model, const struct batch *batch)
{
    for (int i = 0; i < batch->image_count; i++) {
        image_cache_release(&model->image_cache, batch->images[i].encoding);
        batch->images[i].encoding = NULL;
    }
}

void encodings_embed(const struct pass *pass, struct tensor embeddings)
{
    const struct batch *batch = pass->batch;
    struct device *device = pass->model->device;
    int chunk = pass->chunk.first_row;
    for (int i = 0; i < batch->image_count; i++) {
        const struct image_rows *rows = &batch->images[i];
        int first = MAX(rows->first_row, chunk), end = MIN(rows->first_row + rows->rows, chunk + embeddings.rows);
        if (first >= end)
            continue;
        struct tensor to = tensor_rows(embeddings, first - chunk, end - first);
        size_t token = (size_t)(rows->first_token + first - rows->first_row);
        if (rows->encoding)
            device->upload(device, to.data, rows->encoding->rows + token * row_size(pass->model), tensor_extent(to));
        else
            device->zero(device, to.data, tensor_extent(to));
    }
}
