#include "model/blocks/attention.h"

#include "model/blocks/block.h"
#include "model/json_file.h"

static const struct setting settings_table[] = {
    SETTING("query_heads", attention_settings, query_heads),
    SETTING("key_heads", attention_settings, key_heads),
    SETTING("head_size", attention_settings, head_size),
    SETTING("head_norms", attention_settings, head_norms),
    SETTING("gated_attention", attention_settings, gated),
    SETTING("attention_sinks", attention_settings, sinks),
    SETTING("sliding_window", attention_settings, window),
    SETTING("softmax_scale", attention_settings, scale),
    UNHASHED_SETTING(attention_settings, qkv_bias), /* biases are hashed from the tensor list */
    UNHASHED_SETTING(attention_settings, output_bias),
    ROPE_SETTINGS(attention_settings),
    INDEXER_SETTINGS(attention_settings),
    {0},
};

bool attention_read(const json_t *json, const struct model_config *config, struct attention_defaults defaults,
                    struct attention_settings *out, struct error *err)
{
    bool bias;
    if (!json_read_bounded(json, "num_attention_heads", 0, MAX_HEADS, &out->query_heads, err) ||
        !json_read_flag(json, "attention_bias", &bias, err))
        return false;
    bool derives_key_heads = !defaults.key_heads || json_is_null(json_object_get(json, "num_key_value_heads"));
    int head_size = defaults.head_size ? defaults.head_size : config->hidden_size / out->query_heads;
    if (!json_read_size(json, "num_key_value_heads", derives_key_heads ? out->query_heads : defaults.key_heads,
                        &out->key_heads, err) ||
        !json_read_bounded(json, "head_dim", head_size, MAX_HEAD_SIZE, &out->head_size, err))
        return false;
    if (out->query_heads % out->key_heads != 0)
        return fail(err, ERROR_USER, "num_attention_heads (%d) is not a multiple of num_key_value_heads (%d)",
                    out->query_heads, out->key_heads);
    if (out->head_size % 2 != 0)
        return fail(err, ERROR_USER, "head_dim (%d) must be even", out->head_size);
    if (defaults.obeys_attention_bias)
        out->qkv_bias = out->output_bias = bias;
    return defaults.without_rope ||
           rope_read(json, defaults.rope, out->head_size, config->context_length, &out->rope, err);
}

static bool check_device(const void *settings, const struct device *device, struct error *err)
{
    return ((const struct attention_settings *)settings)->head_size <= device->max_head_size ||
           fail(err, ERROR_USER, "on a GPU, head_dim may be %d at most: use --device cpu", device->max_head_size);
}

enum { Q, K, V, O, QUERY_NORM, KEY_NORM, SINKS, INDEXER /* the first of the indexer's tensors */ };

static struct head_split heads_of(const struct attention_settings *s, struct split split)
{
    return split_heads(split, s->query_heads, s->key_heads, s->head_size);
}

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct attention_settings *s = settings;
    struct head_split heads = heads_of(s, split);
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size, size = s->head_size, query_size = s->gated ? 2 * size : size;
    t[Q] = column_parallel("q_proj", LORA_ATTENTION, s->query_heads * query_size, hidden,
                           range_scale(heads.queries, query_size));
    t[K] = column_parallel("k_proj", LORA_ATTENTION, s->key_heads * size, hidden, range_scale(heads.keys, size));
    t[V] = column_parallel("v_proj", LORA_ATTENTION, s->key_heads * size, hidden, range_scale(heads.keys, size));
    t[O] = row_parallel("o_proj", LORA_ATTENTION, hidden, s->query_heads * size, range_scale(heads.queries, size));
    t[K].fused = t[V].fused = true;
    t[Q].has_bias = t[K].has_bias = t[V].has_bias = s->qkv_bias;
    t[O].has_bias = s->output_bias;
    if (s->head_norms) {
        t[QUERY_NORM] = norm_spec("q_norm.weight", size, config->zero_centered_norms);
        t[KEY_NORM] = norm_spec("k_norm.weight", size, config->zero_centered_norms);
    }
    if (s->sinks)
        t[SINKS] = vector_spec("sinks", s->query_heads, heads.queries, (struct distribution){0, 1});
    out->cache = (struct cache_spec){2 * heads.keys.count, size, 2 * size * heads.queries.count, .window = s->window};
    out->rope = s->rope;
    out->max_ranks = s->query_heads;
    indexer_describe(config, &s->indexer, INDEXER, hidden, out);
}

/* `struct attention` in kernels/ops/attention.h says what most of these hold. */
struct attention_tensors {
    struct tensor qkv, out; /* kept for the backward pass, with `logsumexps` */
    float *logsumexps;
    struct tensor q, k;      /* scratch, unless they are columns of qkv or k is carried */
    struct tensor v, dk, dv; /* only in a row chunk, where they and k are views of carried tensors */
    struct tensor gated;     /* the output projection's input: scratch, or `out` itself */
    struct tensor dout, dqkv;
    struct indexer_state indexer;
};

BLOCK_STATE(struct attention_tensors, tensors_of)

/* Returns whether the normalized and rotated q and k can overwrite the projected queries and keys. They cannot if the
 * backward pass of the head norms needs the projected values, or if gates lie between the queries. Then q and k are
 * scratch, and the backward pass recomputes them, which costs less than keeping them. */
static bool prepares_in_place(const struct block *block)
{
    const struct attention_settings *s = block->settings;
    return !s->gated && !(s->head_norms && block->trains);
}

static void allocate_carried(const struct block *block, struct attention_tensors *t, int width)
{
    struct pass *pass = block->pass;
    t->k = block_alloc_all_rows(block, &pass->carried, block->device->activations, width);
    t->v = block_alloc_all_rows(block, &pass->carried, block->device->activations, width);
    if (!block->trains)
        return;
    t->dk = block_alloc_all_rows(block, &pass->carried_gradients, DTYPE_F32, width);
    t->dv = block_alloc_all_rows(block, &pass->carried_gradients, DTYPE_F32, width);
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct attention_settings *s = block->settings;
    struct head_shape heads = heads_of(s, block_split(block)).shape;
    struct attention_tensors *t = tensors_of(block);
    bool in_place = prepares_in_place(block);
    int queries = heads.queries * heads.size, keys = heads.keys * heads.size;
    *t = (struct attention_tensors){.qkv = block_alloc_activations(block, kept, block_fused_width(block, Q))};
    t->out = t->gated = block_alloc_activations(block, kept, queries);
    t->q = in_place ? tensor_columns(t->qkv, 0, queries) : block_alloc_activations(block, scratch, queries);
    if (pass_is_chunked(block->pass))
        allocate_carried(block, t, keys);
    else
        t->k = in_place ? tensor_columns(t->qkv, queries, keys) : block_alloc_activations(block, scratch, keys);
    t->indexer = indexer_allocate(block, &s->indexer, INDEXER, kept, scratch);
    pass_need_workspace(block->pass, block->device->attention.workspace(
                                         block->device, &heads, &block->pass->chunk.description, block->trains));
    if (!block->trains)
        return;
    t->logsumexps = bump_alloc(kept, (size_t)block->rows * (size_t)heads.queries, sizeof *t->logsumexps);
    if (s->gated)
        t->gated = block_alloc_activations(block, scratch, queries);
    t->dout = block_alloc_activations(block, scratch, queries);
    t->dqkv = block_alloc_activations(block, scratch, t->qkv.width);
}

/* Returns a row chunk's keys and values together with those of its context, or none if the pass is not chunked. */
static struct key_rows key_rows_of(const struct block *block)
{
    const struct attention_tensors *t = tensors_of(block);
    int first = -block->pass->chunk.description.context_rows, count = block->rows - first;
    if (!pass_is_chunked(block->pass))
        return (struct key_rows){0};
    return (struct key_rows){first,
                             tensor_rows(t->k, first, count),
                             tensor_rows(t->v, first, count),
                             tensor_rows(t->dk, first, count),
                             tensor_rows(t->dv, first, count),
                             .accumulates = true};
}

static struct attention attention_of(const struct block *block)
{
    const struct pass *pass = block->pass;
    const struct attention_settings *s = block->settings;
    const struct attention_tensors *t = tensors_of(block);
    return (struct attention){
        .heads = heads_of(s, block_split(block)).shape,
        .batch = s->window > 0 ? &pass->chunk.window_description : &pass->chunk.description,
        .cache = {s->window > 0 ? pass->batch->window_plane_stride : pass->batch->kv_plane_stride,
                  block_cache_start(block).planes},
        .qkv = t->qkv,
        .gated = s->gated,
        .query_norm = s->head_norms ? block->weights[QUERY_NORM].vector : NULL,
        .key_norm = s->head_norms ? block->weights[KEY_NORM].vector : NULL,
        .epsilon = block->config->norm_epsilon,
        .angles = pass->angles[block->index],
        .scale = s->scale,
        .window = s->window,
        .selection = t->indexer.mask,
        .sinks = s->sinks ? block->weights[SINKS].vector : NULL,
        .q = t->q,
        .k = t->k,
        .key_rows = key_rows_of(block),
        .out = t->out,
        .logsumexps = t->logsumexps,
        .workspace = pass->workspace,
    };
}

/* Returns false if q and k are just the projected queries and keys, in their place. */
static bool prepares_heads(const struct attention *op)
{
    return op->angles.width > 0 || op->query_norm || op->gated;
}

static void forward(const struct block *block, struct tensor y)
{
    struct device *device = block->device;
    const struct attention_tensors *t = tensors_of(block);
    struct attention op = attention_of(block);
    block_project(block, Q, block->pass->normed, t->qkv);
    if (prepares_heads(&op) || op.batch->paged || pass_is_chunked(block->pass))
        device->attention.prepare(device, &op);
    if (pass_is_chunked(block->pass))
        device->rows.copy(device, t->v, attention_values(&op, t->qkv));
    indexer_forward(block, &t->indexer, block->pass->normed);
    device->attention.forward(device, &op);
    if (op.gated)
        device->attention.gate(device, &op, t->gated);
    block_project(block, O, t->gated, y);
}

static void backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    struct device *device = block->device;
    const struct attention_tensors *t = tensors_of(block);
    struct attention op = attention_of(block);
    if (!prepares_in_place(block))
        device->attention.prepare(device, &op);
    if (op.gated)
        device->attention.gate(device, &op, t->gated);

    block_project_backward(block, O, t->gated, dy, SET, t->dout);
    if (op.gated)
        device->attention.gate_backward(device, &op, t->dout, t->dqkv);
    device->attention.backward(device, &op, t->dout, t->dqkv);
    if (pass_is_chunked(block->pass)) { /* no earlier chunk attends to these rows, so their sums are complete */
        device->rows.copy(device, attention_keys(&op, t->dqkv), t->dk);
        device->rows.copy(device, attention_values(&op, t->dqkv), t->dv);
    }
    if (prepares_heads(&op))
        device->attention.prepare_backward(device, &op, t->dqkv);
    block_project_backward(block, Q, block->pass->normed, t->dqkv, SET, dx);
}

const struct block_kind attention_block = {"attention",  0,        settings_table, describe,
                                           check_device, allocate, forward,        backward};
