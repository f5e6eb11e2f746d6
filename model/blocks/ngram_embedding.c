#include "model/blocks/ngram_embedding.h"

#include "model/blocks/block.h"
#include "model/json_file.h"

static const struct setting settings_table[] = {
    SETTING("ngram_size", ngram_settings, size),
    SETTING("heads_per_ngram", ngram_settings, heads_per_ngram),
    SETTING("ngram_width", ngram_settings, width),
    SETTING("ngram_head_rows", ngram_settings, min_head_rows),
    SETTING("ngram_seed", ngram_settings, seed),
    SETTING("ngram_end_token", ngram_settings, end_token),
    SETTING("ngram_row_multiple", ngram_settings, row_multiple),
    UNHASHED_SETTING(ngram_settings, parts),
    {0},
};

static bool read_layers(const json_t *json, const struct model_config *config, struct layer_set *out, struct error *err)
{
    const json_t *list = json_member(json, "ple_layer_ids"), *id;
    bool ok = !list || json_is_array(list);
    size_t index;
    json_array_foreach (list, index, id) {
        ok = ok && json_integer_value(id) >= 1 && json_integer_value(id) <= config->layers;
        if (ok)
            layer_set_add(out, (int)json_integer_value(id) - 1);
    }
    return (ok && layer_set_count(out, config->layers) <= MAX_NGRAM_TABLES) ||
           fail(err, ERROR_USER, "ple_layer_ids must be a list of up to %d layers, each from 1 to %d", MAX_NGRAM_TABLES,
                config->layers);
}

bool ngram_embedding_add(const json_t *json, struct model_config *config, struct error *err)
{
    struct layer_set layers = {0};
    struct ngram_settings settings = {0};
    int taps;
    if (!read_layers(json, config, &layers, err))
        return false;
    if (layer_set_count(&layers, config->layers) == 0)
        return true;
    if (!ngram_settings_read(json, config->hidden_size, config->vocab_size, &settings, err) ||
        !json_read_size(json, "ple_conv_kernel_size", NGRAM_TAPS, &taps, err))
        return false;
    if (taps != NGRAM_TAPS)
        return fail(err, ERROR_USER, "ple_conv_kernel_size %d is not supported, only %d", taps, NGRAM_TAPS);
    config_add_block(config, &ngram_embedding_block, "ple", &settings, layers);
    return true;
}

enum { KEYS, VALUE, KEY_NORM, QUERY_NORM, VALUE_NORM, TAPS };

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    (void)split;
    const struct ngram_settings *s = settings;
    struct tensor_spec *t = out->tensors;
    int width = config_stream_width(config);
    t[KEYS] = replicated("key_proj", width, s->width);
    t[VALUE] = replicated("value_proj", config->hidden_size, s->width);
    t[VALUE].fused = true;
    t[KEY_NORM] = norm_spec("norm_key.weight", width, config->zero_centered_norms);
    t[QUERY_NORM] = norm_spec("norm_query.weight", width, config->zero_centered_norms);
    t[VALUE_NORM] = norm_spec("norm_conv.weight", width, config->zero_centered_norms);
    t[TAPS] = replicated("conv1d.weight", width, NGRAM_TAPS);
    t[TAPS].is_vector = true;
    t[TAPS].random = distribution_for_sum(NGRAM_TAPS);
    out->ngrams = *s;
    out->cache.state_floats = ngram_state_floats(config->streams, config->hidden_size, s->size);
}

struct ngram_tensors {
    struct recurrent_states states;

    /* Kept for the backward pass. */
    struct tensor projected; /* the keys and the value */
    struct ngram_gate *gates;
};

BLOCK_STATE(struct ngram_tensors, tensors_of)

static struct ngram_layer layer_of(const struct block *join, struct tensor y)
{
    const struct ngram_tensors *t = tensors_of(join);
    return (struct ngram_layer){
        .recurrence = join->pass->chunk.recurrence,
        .positions = join->pass->chunk.description.positions,
        .streams = join->config->streams,
        .dilation = join->spec->ngrams.size,
        .x = join->stream,
        .y = y,
        .keys = block_columns(join, t->projected, KEYS),
        .value = block_columns(join, t->projected, VALUE),
        .key_norm = join->weights[KEY_NORM].vector,
        .query_norm = join->weights[QUERY_NORM].vector,
        .value_norm = join->weights[VALUE_NORM].vector,
        .taps = join->weights[TAPS].vector,
        .epsilon = join->config->norm_epsilon,
        .gates = t->gates,
        .states = t->states,
        .workspace = join->pass->workspace,
    };
}

static void allocate(struct block *join, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    (void)scratch;
    struct ngram_tensors *t = tensors_of(join);
    int gradient_floats = ngram_gradient_floats(join->config->streams, join->spec->ngrams.size);
    t->states = block_allocate_states(join, join->spec->cache.state_floats, (size_t)gradient_floats);
    t->projected = block_alloc_activations(join, kept, block_fused_width(join, KEYS));
    t->gates = bump_alloc(kept, (size_t)join->rows * (size_t)join->config->streams, sizeof *t->gates);
    struct ngram_layer op = layer_of(join, (struct tensor){0});
    op.x = bump_tensor_shape(DTYPE_F32, join->rows, op.keys.width); /* the join has no stream yet */
    pass_need_workspace(join->pass, join->device->ngrams.workspace(join->device, &op, join->trains));
}

static void read_streams(const struct block *join, struct residual input, struct tensor normed)
{
    (void)normed;
    pass_store_residual(join->pass, input, join->stream);
}

static struct residual write_streams(const struct block *join, struct tensor next_stream)
{
    int table = shard_count_layers(join->config, &join->pass->model->shard, join->index, join->layer);
    struct ngram_layer op = layer_of(join, next_stream);
    block_project(join, KEYS, tensor_rows(join->pass->chunk.ngram_embeddings, table * join->rows, join->rows),
                  tensors_of(join)->projected);
    join->device->ngrams.forward(join->device, &op);
    return (struct residual){next_stream};
}

static struct tensor write_backward(const struct block *join)
{
    (void)join;
    return (struct tensor){0};
}

static void read_backward(const struct block *join, struct tensor dnormed)
{
    (void)dnormed;
    struct ngram_layer op = layer_of(join, (struct tensor){0});
    join->device->ngrams.backward(join->device, &op, join->pass->dresidual);
}

const struct block_kind ngram_embedding_block = {
    .name = "ngram_embedding",
    .first_tensor_id = 832,
    .settings = settings_table,
    .describe = describe,
    .allocate = allocate,
    .join = &(const struct join_ops){read_streams, write_streams, write_backward, read_backward},
};
