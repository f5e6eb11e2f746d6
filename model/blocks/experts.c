#include "model/blocks/experts.h"

#include "model/blocks/network.h"
#include "model/json_file.h"

static const struct setting settings_table[] = {
    SETTING("experts", experts_settings, experts),
    SETTING("experts_per_token", experts_settings, experts_per_token),
    SETTING("expert_size", experts_settings, size),
    SETTING("normalized_routing", experts_settings, normalizes),
    ACTIVATION_SETTINGS(experts_settings),
    SETTING("sigmoid_routing_scale", experts_settings, sigmoid_scale),
    SETTING("expert_groups", experts_settings, groups),
    SETTING("expert_groups_per_token", experts_settings, top_groups),
    SETTING("expert_latent_size", experts_settings, latent_size),
    SETTING("interleaved_experts", experts_settings, interleaved),
    UNHASHED_SETTING(experts_settings, has_bias), /* biases are hashed from the tensor list */
    UNHASHED_SETTING(experts_settings, latent_has_bias),
    {0},
};

bool experts_read(const json_t *json, struct experts_settings *out, struct error *err)
{
    const char *count = json_member(json, "num_local_experts") ? "num_local_experts" : "num_experts";
    return json_read_bounded(json, count, 0, MAX_EXPERTS, &out->experts, err) &&
           json_read_bounded(json, "num_experts_per_tok", 8, out->experts, &out->experts_per_token, err) &&
           json_read_bounded(json, "moe_intermediate_size", 0, MAX_EXPERT_SIZE, &out->size, err) &&
           json_read_flag(json, "norm_topk_prob", &out->normalizes, err) &&
           activation_read(json, "hidden_act", ACTIVATION_SWIGLU, &out->activation, err);
}

enum { ROUTER = NETWORK_TENSORS, CHOICE_BIAS, TO_LATENT, FROM_LATENT };

/* In an adapter, the projections are numbered as in hosted Tinker: w1 is the gate, or without one the up projection. */
static void describe_experts(const struct experts_settings *s, int width, struct split split, struct tensor_spec *t)
{
    bool gated = activation_is_gated(s->activation);
    t[GATE] = column_parallel("experts.w1", LORA_MLP, s->size, width, range_whole(s->size));
    t[UP] = column_parallel(gated ? "experts.w3" : "experts.w1", LORA_MLP, s->size, width, range_whole(s->size));
    t[DOWN] = row_parallel("experts.w2", LORA_MLP, width, s->size, range_whole(s->size));
    t[GATE].stack = (struct stack){"experts.gate_up_proj", 0, 2 * s->size, s->interleaved};
    t[UP].stack =
        gated ? (struct stack){"experts.gate_up_proj", s->interleaved ? 1 : s->size, 2 * s->size, s->interleaved}
              : (struct stack){"experts.up_proj", 0, s->size};
    t[DOWN].stack = (struct stack){"experts.down_proj", 0, width};
    t[GATE].expert_name = "gate_proj";
    t[UP].expert_name = "up_proj";
    t[DOWN].expert_name = "down_proj";
    for (int i = 0; i < NETWORK_TENSORS; i++) {
        t[i].stack.inputs_first = s->interleaved;
        t[i].has_bias = s->has_bias;
        t[i].experts = s->experts;
        t[i].experts_per_token = s->experts_per_token;
        t[i].local_experts = split_range(split, s->experts);
    }
    network_fuse_gate(s->activation, t);
}

/* Every rank has both latent projections whole. It takes the sum of its own experts back from the latent space, which
 * gives its term of the output, so latent experts need no further sum over the stage. */
static void describe_latent(const struct experts_settings *s, int hidden, struct tensor_spec *t)
{
    t[TO_LATENT] = column_parallel("fc1_latent_proj", LORA_MLP, s->latent_size, hidden, range_whole(s->latent_size));
    t[FROM_LATENT] = row_parallel("fc2_latent_proj", LORA_MLP, hidden, s->latent_size, range_whole(s->latent_size));
    t[TO_LATENT].has_bias = t[FROM_LATENT].has_bias = s->latent_has_bias;
}

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct experts_settings *s = settings;
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size;
    describe_experts(s, s->latent_size > 0 ? s->latent_size : hidden, split, t);
    t[ROUTER] =
        column_parallel(s->interleaved ? "router" : "gate", LORA_FROZEN, s->experts, hidden, range_whole(s->experts));
    t[ROUTER].fp32_output = true;
    t[ROUTER].has_bias = s->has_bias;
    if (s->sigmoid_scale > 0) /* a large random bias would send all tokens to the same experts */
        t[CHOICE_BIAS] = vector_spec("gate.e_score_correction_bias", s->experts, range_whole(s->experts),
                                     (struct distribution){0, 0.01F});
    if (s->latent_size > 0)
        describe_latent(s, hidden, t);
    out->max_ranks = s->experts;
}

struct experts_tensors {
    struct routing routing; /* its lists are kept for the backward pass */
    struct network network; /* on the permuted rows */
    struct tensor dlogits;
    struct tensor latent_x, latent_y, dlatent_x, dlatent_y; /* the input and the sum of latent experts */
};

BLOCK_STATE(struct experts_tensors, tensors_of)

/* Allocates `rows` consecutive floats, as a tensor of one column. */
static struct tensor allocate_column(struct bump_allocator *allocator, int rows)
{
    return (struct tensor){bump_alloc(allocator, (size_t)rows, sizeof(float)), DTYPE_F32, rows, 1, 1};
}

static void allocate_latent(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    struct experts_tensors *t = tensors_of(block);
    int width = block_width(block, TO_LATENT), drows = block->trains ? block->rows : 0;
    t->latent_x = block_alloc_activations(block, kept, width);
    t->latent_y = block_alloc_activations(block, kept, width);
    t->dlatent_x = bump_alloc_tensor(scratch, block->device->activations, drows, width);
    t->dlatent_y = bump_alloc_tensor(scratch, block->device->activations, drows, width);
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct experts_settings *s = block->settings;
    struct experts_tensors *t = tensors_of(block);
    struct routing *routing = &t->routing;
    struct range local_experts = block->spec->tensors[DOWN].local_experts;
    *routing = (struct routing){
        .batch = &block->pass->chunk.description,
        .experts = s->experts,
        .top_k = s->experts_per_token,
        .first = local_experts.first,
        .count = local_experts.count,
        .normalizes = s->normalizes,
        .sigmoid = {s->sigmoid_scale, s->groups, s->top_groups},
    };
    int permuted_rows = routing_max_permuted_rows(routing);
    size_t pairs = (size_t)block->rows * (size_t)s->experts_per_token;
    network_allocate(block, &t->network, s->activation, routing, kept, scratch);
    struct activation *activation = &t->network.activation;
    activation->scales = allocate_column(kept, permuted_rows);
    t->network.dscales = allocate_column(scratch, block->trains ? permuted_rows : 0);
    t->dlogits = bump_alloc_tensor(scratch, block->device->activations, block->trains ? block->rows : 0, s->experts);

    routing->scores = bump_alloc_tensor(kept, DTYPE_F32, block->rows, s->experts);
    routing->top_experts = bump_alloc(kept, pairs, sizeof(int));
    routing->permuted_rows = bump_alloc(kept, pairs, sizeof(int));
    routing->starts = bump_alloc(kept, (size_t)local_experts.count + 1, sizeof(int));
    routing->sources = bump_alloc(kept, (size_t)permuted_rows, sizeof(int));
    routing->weights = activation->scales.data;
    routing->tiles = bump_alloc(kept, (size_t)routing_max_tiles(routing, MIN_EXPERT_TILE_ROWS), sizeof *routing->tiles);
    activation->used_rows = routing->starts ? &routing->starts[routing->count] : NULL;
    if (routing_is_sigmoid(routing)) {
        routing->sigmoid.choice_bias = block->weights[CHOICE_BIAS].vector;
        routing->sigmoid.row_scales = bump_alloc(kept, (size_t)block->rows, sizeof(float));
    }
    if (s->latent_size > 0)
        allocate_latent(block, kept, scratch);
}

static void forward(const struct block *block, struct tensor y)
{
    const struct experts_settings *s = block->settings;
    const struct experts_tensors *t = tensors_of(block);
    struct tensor x = block->pass->normed;
    block_project(block, ROUTER, x, t->routing.scores);
    block->device->linear.route(block->device, &t->routing);
    if (s->latent_size == 0) {
        network_forward(block, &t->network, x, block->accumulates, y);
        return;
    }
    block_project(block, TO_LATENT, x, t->latent_x);
    network_forward(block, &t->network, t->latent_x, SET, t->latent_y);
    struct linear from_latent = block_linear(block, FROM_LATENT, NULL, t->latent_y, y);
    from_latent.accumulates = block->accumulates;
    block->device->linear.forward(block->device, &from_latent);
}

static void backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    const struct experts_settings *s = block->settings;
    const struct experts_tensors *t = tensors_of(block);
    struct tensor x = block->pass->normed;
    if (s->latent_size == 0) {
        network_backward(block, &t->network, x, dy, block->accumulates, dx);
    } else {
        block_project_backward(block, FROM_LATENT, t->latent_y, dy, SET, t->dlatent_y);
        network_backward(block, &t->network, t->latent_x, t->dlatent_y, SET, t->dlatent_x);
        block_project_backward(block, TO_LATENT, x, t->dlatent_x, block->accumulates, dx);
    }
    block->device->linear.route_backward(block->device, &t->routing, t->network.dscales.data, t->dlogits);
    block_project_backward(block, ROUTER, x, t->dlogits, ADD, dx);
}

const struct block_kind experts_block = {"experts", 18, settings_table, describe, NULL, allocate, forward, backward};
