#include "model/sample/work.h"

/* A step may cost as much as this many rows with their logits. A training pass costs about two for each token. */
#define CPU_STEP_ROWS 1024
#define GPU_STEP_ROWS 16384

/* How many multiply-adds of a matmul fit in the time of these slower operations. */
#define READ_COST 16  /* reading one number from memory */
#define DRAW_COST 32  /* for each logit of a draw */
#define TOP_K_COST 64 /* for each pair of tokens in a top-k list, which is sorted by insertion */

/* Returns how many weights of a projection one row is multiplied with, over all layers. */
static int64_t active_weights(const struct model_config *config, const struct shard *whole, enum projection projection)
{
    const struct projection_kind *kind = &projection_kinds[projection];
    const struct matrix_shard *matrix = &whole->projections[projection];
    return (int64_t)matrix->outputs.count * matrix->inputs.count *
           config_count(config, kind->block, config->layers + 1) * (kind->per_expert ? config->experts_per_token : 1);
}

struct work_model work_model_make(const struct model *model)
{
    const struct model_config *config = &model->config;
    struct shard whole = config_unsharded(config);
    /* One head's keys and values, in all layers. */
    int64_t head = (int64_t)2 * config->head_size * config_count(config, BLOCK_ATTENTION, config->layers);
    struct work_model work = {
        .logits = active_weights(config, &whole, PROJECTION_UNEMBED),
        .attend = head * config->query_heads,
        .read_cache = head * config->key_heads * READ_COST,
        .draw = (int64_t)config->vocab_size * DRAW_COST,
    };
    for (enum projection projection = 0; projection < PROJECTION_COUNT; projection++)
        work.layers += projection != PROJECTION_UNEMBED ? active_weights(config, &whole, projection) : 0;
    work.step_limit = (work.layers + work.logits) * (device_is_gpu(model->device) ? GPU_STEP_ROWS : CPU_STEP_ROWS);
    return work;
}

int64_t work_of_row(const struct work_model *work, int position, struct wanted_cells cells, bool begins_segment)
{
    return work->layers + position * (work->attend + begins_segment * work->read_cache) + cells.next * work->logits +
           cells.alternatives * work->draw + (int64_t)cells.top * cells.top * TOP_K_COST;
}
