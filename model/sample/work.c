#include "model/sample/work.h"

#include "base/memory.h"
#include "model/vision.h"

/* A step may cost as much as this many rows with their logits. A training pass costs about two for each token. */
#define CPU_STEP_ROWS 1024
#define GPU_STEP_ROWS 16384

/* How many multiply-adds of a matmul fit in the time of these slower operations. */
#define READ_COST 16          /* reading one number from memory */
#define DRAW_COST 32          /* for each logit of a draw */
#define TOP_K_COST 64         /* for each pair of tokens in a top-k list, which is sorted by insertion */
#define GPU_UPLOAD_COST 65536 /* for each byte, at a few GB/s against a few hundred TFLOP/s */

struct work_model work_model_make(const struct model *model)
{
    const struct model_config *config = &model->config;
    struct shard whole = config_unsharded(config);
    struct work_model work = {.draw = (int64_t)config->vocab_size * DRAW_COST,
                              .upload = device_is_gpu(model->device) ? GPU_UPLOAD_COST : READ_COST,
                              .window = shard_window_cache(config, &whole).window};
    for (struct tensor_cursor at = {0}; shard_next_tensor(config, &whole, &at);)
        *(at.layer < config->layers ? &work.layers : &work.logits) += tensor_spec_work(at.spec);
    for (int block = 0; block < config->block_count; block++) {
        const struct cache_spec *cache = &whole.blocks[block].cache;
        int64_t layers = config_count(config, block);
        struct position_work *sum = cache->window > 0 ? &work.windowed : &work.full;
        sum->attend += layers * cache->attention_work;
        sum->read_cache += layers * cache->planes * cache->plane_width * READ_COST;
    }
    work.step_limit = (work.layers + work.logits) * (device_is_gpu(model->device) ? GPU_STEP_ROWS : CPU_STEP_ROWS);
    return work;
}

int64_t work_of_row(const struct work_model *work, int position, struct wanted_cells cells, bool begins_segment)
{
    return work->layers + position * (work->full.attend + begins_segment * work->full.read_cache) +
           MIN(position, work->window) * (work->windowed.attend + begins_segment * work->windowed.read_cache) +
           cells.next * work->logits + (cells.alternatives + (cells.summary > 0)) * work->draw +
           (int64_t)cells.top * cells.top * TOP_K_COST;
}

int64_t work_of_image(const struct model_config *config, struct input_images images, int position)
{
    int index = input_images_from(images, position);
    if (index == images.count || position < images.each[index].position)
        return 0;
    return vision_work_per_token(config, token_grid_count(images.each[index].image.grid));
}

/* Copying the row and changing its logits takes no longer than a draw. */
int64_t work_of_penalties(const struct work_model *work, size_t bytes)
{
    return work->draw + (int64_t)bytes * work->upload;
}
