/* Every rank computes the latents whole, and the rest for its own heads. As in hosted Tinker, the projections from the
 * latents to the heads have no LoRA. */
#include "model/blocks/latent.h"

#include "kernels/latent_backward.h"
#include "model/blocks/attention.h"
#include "model/blocks/block.h"
#include "model/json_file.h"

#define MAX_LATENT_SIZE (1 << 14)
#define LATENT_EPSILON 1e-6F /* the norms of the latents do not use rms_norm_eps */

static const struct setting settings_table[] = {
    SETTING("heads", latent_settings, shape.heads),
    SETTING("latent_size", latent_settings, shape.latent),
    SETTING("rope_key_size", latent_settings, shape.rope),
    SETTING("key_size", latent_settings, shape.key),
    SETTING("value_size", latent_settings, shape.value),
    SETTING("query_latent_size", latent_settings, query_latent),
    SETTING("rope_interleaved", latent_settings, interleaved),
    UNHASHED_SETTING(latent_settings, has_bias), /* biases are hashed from the tensor list */
    ROPE_SETTINGS(latent_settings),
    INDEXER_SETTINGS(latent_settings),
    {0},
};

bool latent_read(const json_t *json, const struct model_config *config, struct latent_settings *out, struct error *err)
{
    struct latent_shape *shape = &out->shape;
    int key_heads;
    if (!json_read_bounded(json, "num_attention_heads", shape->heads, MAX_HEADS, &shape->heads, err) ||
        !json_read_size(json, "num_key_value_heads", shape->heads, &key_heads, err) ||
        !json_read_bounded(json, "q_lora_rank", out->query_latent, MAX_LATENT_SIZE, &out->query_latent, err) ||
        !json_read_bounded(json, "kv_lora_rank", shape->latent, MAX_LATENT_SIZE, &shape->latent, err) ||
        !json_read_bounded(json, "qk_rope_head_dim", shape->rope, MAX_HEAD_SIZE, &shape->rope, err) ||
        !json_read_bounded(json, "qk_nope_head_dim", shape->key, MAX_HEAD_SIZE, &shape->key, err) ||
        !json_read_bounded(json, "v_head_dim", shape->value, MAX_HEAD_SIZE, &shape->value, err) ||
        !json_read_flag(json, "attention_bias", &out->has_bias, err))
        return false;
    if (json_is_null(json_object_get(json, "q_lora_rank")))
        out->query_latent = 0;
    if (key_heads != shape->heads)
        return fail(err, ERROR_USER, "num_key_value_heads (%d) must equal num_attention_heads (%d) in latent attention",
                    key_heads, shape->heads);
    if (shape->rope % 2 != 0)
        return fail(err, ERROR_USER, "qk_rope_head_dim (%d) must be even", shape->rope);
    return rope_read(json, (struct rope_defaults){0}, shape->rope, config->context_length, &out->rope, err);
}

static bool check_size(const char *name, int size, int limit, struct error *err)
{
    return size <= limit || fail(err, ERROR_USER, "on a GPU, %s may be %d at most: use --device cpu", name, limit);
}

static bool check_device(const void *settings, const struct device *device, struct error *err)
{
    const struct latent_shape *shape = &((const struct latent_settings *)settings)->shape;
    return check_size("kv_lora_rank", shape->latent, device->latent.max_latent, err) &&
           check_size("qk_rope_head_dim", shape->rope, device->latent.max_rope, err) &&
           check_size("qk_nope_head_dim + qk_rope_head_dim", shape->key + shape->rope, device->max_head_size, err) &&
           check_size("v_head_dim", shape->value, device->max_head_size, err);
}

/* Without a query latent, Q_DOWN gives the queries themselves, and there is no Q_NORM or Q_UP. */
enum { Q_DOWN, KV_DOWN, Q_NORM, KV_NORM, Q_UP, K_UP, V_UP, O, INDEXER /* the first of the indexer's tensors */ };

/* kv_b_proj has, for each head, the rows of its key and then those of its value. */
static void describe_up_projections(const struct latent_shape *shape, struct range heads, struct tensor_spec *t)
{
    t[K_UP] = column_parallel("k_b_proj", LORA_FROZEN, shape->latent, shape->key, range_whole(shape->latent));
    t[V_UP] = column_parallel("v_b_proj", LORA_FROZEN, shape->value, shape->latent, range_whole(shape->value));
    t[K_UP].transposed = true;
    for (int i = K_UP; i <= V_UP; i++) {
        t[i].stack = (struct stack){"kv_b_proj.weight", i == K_UP ? 0 : shape->key, shape->key + shape->value};
        t[i].heads = shape->heads;
        t[i].local_heads = heads;
    }
}

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct latent_settings *s = settings;
    const struct latent_shape *shape = &s->shape;
    struct range heads = split_range(split, shape->heads);
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size, query = shape->key + shape->rope, compressed = shape->latent + shape->rope;
    if (s->query_latent > 0) {
        t[Q_DOWN] = column_parallel("q_a_proj", LORA_ATTENTION, s->query_latent, hidden, range_whole(s->query_latent));
        t[Q_DOWN].has_bias = s->has_bias;
        t[Q_NORM] = norm_spec("q_a_layernorm.weight", s->query_latent, false);
        t[Q_UP] =
            column_parallel("q_b_proj", LORA_FROZEN, shape->heads * query, s->query_latent, range_scale(heads, query));
    } else {
        t[Q_DOWN] = column_parallel("q_proj", LORA_ATTENTION, shape->heads * query, hidden, range_scale(heads, query));
    }
    t[KV_DOWN] = column_parallel("kv_a_proj_with_mqa", LORA_ATTENTION, compressed, hidden, range_whole(compressed));
    t[KV_DOWN].fused = true;
    t[KV_NORM] = norm_spec("kv_a_layernorm.weight", shape->latent, false);
    describe_up_projections(shape, heads, t);
    t[O] =
        row_parallel("o_proj", LORA_ATTENTION, hidden, shape->heads * shape->value, range_scale(heads, shape->value));
    t[KV_DOWN].has_bias = t[O].has_bias = s->has_bias;
    out->cache = (struct cache_spec){latent_planes(shape->latent) + latent_planes(shape->rope), LATENT_PLANE_WIDTH,
                                     (compressed + shape->latent) * heads.count};
    out->rope = s->rope;
    out->max_ranks = shape->heads;
    indexer_describe(config, &s->indexer, INDEXER, s->query_latent, out);
}

/* `struct latent_attention` in kernels/ops/latent.h says what most of these hold. */
struct latent_tensors {
    struct tensor down, q, keys, out; /* kept for the backward pass, with `logsumexps` */
    float *logsumexps;
    struct tensor query_latent; /* scratch: Q_DOWN's output after its norm */
    struct tensor dout, dq, ddown;
    struct tensor dkeys; /* only in a row chunk, where it and `keys` are views of carried tensors */
    struct indexer_state indexer;
};

BLOCK_STATE(struct latent_tensors, tensors_of)

static struct latent_attention attention_of(const struct block *block)
{
    const struct pass *pass = block->pass;
    const struct latent_settings *s = block->settings;
    const struct latent_tensors *t = tensors_of(block);
    struct latent_attention op = {
        .shape = s->shape,
        .batch = &pass->chunk.description,
        .cache = {pass->batch->kv_plane_stride, block_cache_start(block).planes},
        .q = t->q,
        .compressed = block_columns(block, t->down, KV_DOWN),
        .keys = t->keys,
        .dkeys = t->dkeys,
        .latent_norm = block->weights[KV_NORM].vector,
        .epsilon = LATENT_EPSILON,
        .angles = pass->angles[block->index],
        .interleaved = s->interleaved,
        .key_weights = block->weights[K_UP].matrix,
        .value_weights = block->weights[V_UP].matrix,
        .scale = (float)(rope_softmax_factor(&s->rope) / sqrt(s->shape.key + s->shape.rope)),
        .selection = t->indexer.mask,
        .max_selected = indexer_max_selected(&s->indexer),
        .out = t->out,
        .logsumexps = t->logsumexps,
        .workspace = pass->workspace,
    };
    op.shape.heads = block->spec->tensors[K_UP].local_heads.count;
    return op;
}

/* Returns a tensor for the queries or their gradient: Q_DOWN's columns of `down`, if there is no query latent. */
static struct tensor allocate_queries(const struct block *block, struct tensor down, struct bump_allocator *allocator)
{
    const struct latent_settings *s = block->settings;
    return s->query_latent > 0 ? block_alloc_activations(block, allocator, block_width(block, Q_UP))
                               : block_columns(block, down, Q_DOWN);
}

static void allocate_keys(const struct block *block, struct latent_tensors *t, struct bump_allocator *kept)
{
    struct pass *pass = block->pass;
    int width = block_width(block, KV_DOWN);
    if (!pass_is_chunked(pass)) {
        t->keys = block_alloc_activations(block, kept, pass->chunk.description.paged ? 0 : width);
        return;
    }
    t->keys = block_alloc_all_rows(block, &pass->carried, block->device->activations, width);
    if (block->trains)
        t->dkeys = block_alloc_all_rows(block, &pass->carried_gradients, DTYPE_F32, width);
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct latent_settings *s = block->settings;
    struct latent_tensors *t = tensors_of(block);
    *t = (struct latent_tensors){.down = block_alloc_activations(block, kept, block_fused_width(block, Q_DOWN))};
    t->q = allocate_queries(block, t->down, kept);
    allocate_keys(block, t, kept);
    t->out = block_alloc_activations(block, kept, block->spec->tensors[O].shard.inputs.count);
    t->query_latent = block_alloc_activations(block, scratch, s->query_latent);
    t->indexer = indexer_allocate(block, &s->indexer, INDEXER, kept, scratch);
    struct latent_attention op = attention_of(block);
    pass_need_workspace(block->pass, block->device->latent.workspace(block->device, &op));
    if (!block->trains)
        return;
    pass_need_workspace(block->pass, latent_backward_workspace(block->device, &op));
    t->logsumexps = bump_alloc(kept, (size_t)block->rows * (size_t)op.shape.heads, sizeof *t->logsumexps);
    t->dout = block_alloc_activations(block, scratch, t->out.width);
    t->ddown = block_alloc_activations(block, scratch, t->down.width);
    t->dq = allocate_queries(block, t->ddown, scratch);
}

static struct norm query_norm_of(const struct block *block)
{
    const struct latent_tensors *t = tensors_of(block);
    return (struct norm){block_columns(block, t->down, Q_DOWN), .y = t->query_latent,
                         .weight = block->weights[Q_NORM].vector, .epsilon = LATENT_EPSILON};
}

static void forward(const struct block *block, struct tensor y)
{
    struct device *device = block->device;
    const struct latent_tensors *t = tensors_of(block);
    struct latent_attention op = attention_of(block);
    block_project(block, Q_DOWN, block->pass->normed, t->down);
    if (t->query_latent.width > 0) {
        struct norm norm = query_norm_of(block);
        device->rows.norm(device, &norm);
        block_project(block, Q_UP, t->query_latent, t->q);
    }
    indexer_forward(block, &t->indexer, t->query_latent);
    device->latent.prepare(device, &op);
    device->latent.forward(device, &op);
    block_project(block, O, t->out, y);
}

/* A rank gets only its heads' term of the latents' gradient. All that follows is linear in it, so the terms need not be
 * summed here. Q_UP has no LoRA, so its input is not read, and need not be recomputed. */
static void backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    struct device *device = block->device;
    const struct latent_tensors *t = tensors_of(block);
    struct latent_attention op = attention_of(block);
    block_project_backward(block, O, t->out, dy, SET, t->dout);
    latent_backward(device, &op, t->dout, t->dq, block_columns(block, t->ddown, KV_DOWN));
    if (t->query_latent.width > 0) {
        struct norm norm = query_norm_of(block);
        struct tensor dquery_latent = block_columns(block, t->ddown, Q_DOWN);
        block_project_backward(block, Q_UP, t->query_latent, t->dq, SET, dquery_latent);
        device->rows.norm_backward(device, &norm, dquery_latent, (struct tensor){0}, dquery_latent);
    }
    block_project_backward(block, Q_DOWN, block->pass->normed, t->ddown, SET, dx);
}

const struct block_kind latent_block = {"latent_attention", 512,      settings_table, describe,
                                        check_device,       allocate, forward,        backward};
