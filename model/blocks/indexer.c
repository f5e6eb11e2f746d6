#include "model/blocks/indexer.h"

#include "model/blocks/block.h"
#include "model/json_file.h"

#define MAX_GROUP 1024
#define DSA_NORM_EPSILON 1e-6F

/* The rows are scored in chunks of about this many scores, so that memory does not grow with the context's square. */
#define CHUNK_SCORES ((size_t)1 << 24)

static bool read_head_size(const json_t *json, const char *key, int fallback, const struct rope_settings *rope,
                           int *out, struct error *err)
{
    return json_read_bounded(json, key, fallback, MAX_INDEX_HEAD_SIZE, out, err) &&
           (*out >= rope->size ||
            fail(err, ERROR_USER, "%s (%d) is less than the rotary dimension (%d)", key, *out, rope->size));
}

bool indexer_read_qsa(const json_t *json, const struct rope_settings *rope, struct indexer_settings *out,
                      struct error *err)
{
    struct indexer_shape *shape = &out->shape;
    int key_heads, positions;
    if (!json_read_bounded(json, "indexer_n_heads", 4, MAX_INDEX_HEADS, &shape->heads, err) ||
        !json_read_bounded(json, "indexer_kv_heads", 1, 1, &key_heads, err) ||
        !read_head_size(json, "indexer_head_dim", 256, rope, &shape->size, err) ||
        !json_read_bounded(json, "indexer_compress_ratio", 4, MAX_GROUP, &shape->group, err) ||
        !json_read_size(json, "indexer_budget", 2048, &positions, err))
        return false;
    out->kind = INDEXER_QSA;
    shape->budget = positions / shape->group;
    return positions % shape->group == 0 ||
           fail(err, ERROR_USER, "indexer_budget (%d) is not a multiple of indexer_compress_ratio (%d)", positions,
                shape->group);
}

bool indexer_read_dsa(const json_t *json, const struct rope_settings *rope, struct indexer_settings *out,
                      struct error *err)
{
    out->kind = INDEXER_DSA;
    out->shape.group = 1;
    if (json_is_false(json_member(json, "indexer_rope_interleave")))
        return fail(err, ERROR_USER, "indexer_rope_interleave: false is not supported");
    return json_read_bounded(json, "index_n_heads", 32, MAX_INDEX_HEADS, &out->shape.heads, err) &&
           read_head_size(json, "index_head_dim", 128, rope, &out->shape.size, err) &&
           json_read_size(json, "index_topk", 2048, &out->shape.budget, err);
}

/* In Qwen4, the projection Q also gives the key. */
enum { Q, K, WEIGHTS, QUERY_NORM, KEY_NORM, KEY_BIAS };

static bool has_tensors(const struct indexer_settings *s)
{
    return s->kind == INDEXER_QSA || s->kind == INDEXER_DSA;
}

static struct tensor_spec frozen(const char *name, int outputs, int inputs)
{
    return column_parallel(name, LORA_FROZEN, outputs, inputs, range_whole(outputs));
}

static int planes_of(const struct indexer_settings *s, const struct cache_spec *cache)
{
    return CEIL_DIV(KV_PAGE, indexer_keys_per_plane(s->shape.size, cache->plane_width));
}

void indexer_describe(const struct model_config *config, const struct indexer_settings *s, int first_tensor,
                      int query_inputs, struct block_spec *out)
{
    out->borrows_selection = s->kind == INDEXER_SHARED;
    if (!has_tensors(s))
        return;
    struct tensor_spec *t = out->tensors + first_tensor;
    int heads = s->shape.heads, size = s->shape.size;
    if (s->kind == INDEXER_QSA) {
        t[Q] = frozen("indexer.index_qk_proj", (heads + 1) * size, query_inputs);
        t[QUERY_NORM] = norm_spec("indexer.q_layernorm.weight", size, config->zero_centered_norms);
        t[KEY_NORM] = norm_spec("indexer.k_layernorm.weight", size, config->zero_centered_norms);
    } else {
        t[Q] = frozen("indexer.wq_b", heads * size, query_inputs);
        t[K] = frozen("indexer.wk", size, config->hidden_size);
        t[WEIGHTS] = frozen("indexer.weights_proj", heads, config->hidden_size);
        t[WEIGHTS].fp32_output = true;
        t[KEY_NORM] = norm_spec("indexer.k_norm.weight", size, false);
        t[KEY_BIAS] = vector_spec("indexer.k_norm.bias", size, range_whole(size), RANDOM_BIASES);
    }
    out->cache.planes += planes_of(s, &out->cache);
    out->cache.attention_work += CEIL_DIV(heads * size, s->shape.group);
    out->shares_selection = s->shares;
}

/* Returns a tensor for the scores of one chunk of rows. */
static struct tensor allocate_scores(int rows, int groups, struct bump_allocator *scratch)
{
    struct tensor scores = bump_tensor_shape(DTYPE_F32, rows, groups);
    size_t count = MIN((size_t)rows * scores.stride, MAX(CHUNK_SCORES, scores.stride));
    scores.data = bump_alloc(scratch, count, sizeof(float));
    scores.rows = (int)(count / scores.stride);
    return scores;
}

/* While the budget covers every context, there is no mask and nothing is scored. A sampler still caches the keys, and
 * a row chunk keeps them if a later one may select. */
struct indexer_state indexer_allocate(const struct block *block, const struct indexer_settings *s, int first_tensor,
                                      struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct pass *pass = block->pass;
    struct indexer_state t = {.settings = s, .first_tensor = first_tensor};
    if (s->kind == INDEXER_NONE)
        return t;
    int groups = pass->chunk.description.max_context / s->shape.group, queries = s->shape.heads * s->shape.size;
    bool selects = groups > s->shape.budget;
    if (selects)
        t.mask = s->shares || !has_tensors(s) ? pass_shared_selection(pass, block->layer)
                                              : pass_alloc_selections(pass, 1, kept);
    bool carries = pass_is_chunked(pass) && pass->batch->rows / s->shape.group > s->shape.budget;
    if (!has_tensors(s) || !(selects || carries || pass->chunk.description.paged))
        return t;
    if (carries)
        t.carried_k = block_alloc_all_rows(block, &pass->carried, block->device->activations, s->shape.size);
    if (s->kind == INDEXER_QSA) {
        t.q = block_alloc_activations(block, scratch, queries + s->shape.size);
        t.k = tensor_columns(t.q, queries, s->shape.size);
    } else {
        t.k = block_alloc_activations(block, scratch, s->shape.size);
    }
    if (selects && s->kind == INDEXER_DSA) {
        t.q = block_alloc_activations(block, scratch, queries);
        t.weights = bump_alloc_tensor(scratch, DTYPE_F32, block->rows, s->shape.heads);
    }
    if (selects)
        t.scores = allocate_scores(block->rows, groups, scratch);
    return t;
}

static struct indexer indexer_of(const struct block *block, const struct indexer_state *state)
{
    const struct pass *pass = block->pass;
    const struct indexer_settings *s = state->settings;
    const struct cache_spec *cache = &block->spec->cache;
    const struct weight *weights = block->weights + state->first_tensor;
    bool is_dsa = s->kind == INDEXER_DSA;
    return (struct indexer){
        .shape = s->shape,
        .batch = &pass->chunk.description,
        .cache = {pass->batch->kv_plane_stride, block_cache_start(block).planes + cache->planes - planes_of(s, cache)},
        .keys_per_plane = indexer_keys_per_plane(s->shape.size, cache->plane_width),
        .q = state->mask.bits ? tensor_columns(state->q, 0, s->shape.heads * s->shape.size) : (struct tensor){0},
        .k = state->carried_k.data ? state->carried_k : state->k,
        .weights = state->weights,
        .query_norm = is_dsa ? NULL : weights[QUERY_NORM].vector,
        .key_norm = weights[KEY_NORM].vector,
        .key_bias = is_dsa ? weights[KEY_BIAS].vector : NULL,
        .epsilon = is_dsa ? DSA_NORM_EPSILON : block->config->norm_epsilon,
        .angles = pass->angles[block->index],
        .frequencies = pass->rope_frequencies[block->index],
        .amplitude = rope_amplitude(&block->spec->rope),
        .interleaved = is_dsa,
    };
}

void indexer_forward(const struct block *block, const struct indexer_state *state, struct tensor query_input)
{
    struct device *device = block->device;
    const struct pass *pass = block->pass;
    if (!state->k.data || (state->settings->shares && pass->is_recomputing)) /* a shared mask lasts through the pass */
        return;
    if (state->q.data)
        block_project(block, state->first_tensor + Q, query_input, state->q);
    if (state->settings->kind == INDEXER_DSA)
        block_project(block, state->first_tensor + K, pass->normed, state->k);
    if (state->weights.data)
        block_project(block, state->first_tensor + WEIGHTS, pass->normed, state->weights);
    if (state->carried_k.data)
        device->rows.copy(device, state->carried_k, state->k);
    struct indexer op = indexer_of(block, state);
    device->indexer.prepare(device, &op);
    for (int first = 0; state->mask.bits && first < block->rows; first += state->scores.rows) {
        struct tensor scores = tensor_rows(state->scores, 0, MIN(state->scores.rows, block->rows - first));
        device->indexer.score(device, &op, first, scores);
        device->indexer.select(device, &op, first, scores, state->mask);
    }
}
