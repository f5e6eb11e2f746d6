#include "model/blocks/experts.h"

#include "model/blocks/network.h"
#include "model/json_file.h"

#define MAX_EXPERTS 4096
#define MAX_EXPERT_SIZE (1 << 16)

static const struct setting settings_table[] = {
    SETTING("experts", experts_settings, experts),
    SETTING("experts_per_token", experts_settings, experts_per_token),
    SETTING("expert_size", experts_settings, size),
    SETTING("normalized_routing", experts_settings, normalizes),
    {0},
};

bool experts_read(const json_t *json, struct experts_settings *out, struct error *err)
{
    const char *count = json_member(json, "num_local_experts") ? "num_local_experts" : "num_experts";
    return json_read_bounded(json, count, 0, MAX_EXPERTS, &out->experts, err) &&
           json_read_bounded(json, "num_experts_per_tok", 8, out->experts, &out->experts_per_token, err) &&
           json_read_bounded(json, "moe_intermediate_size", 0, MAX_EXPERT_SIZE, &out->size, err) &&
           json_read_flag(json, "norm_topk_prob", &out->normalizes, err) && network_check_activation(json, err);
}

enum { ROUTER = NETWORK_TENSORS };

static void describe(const struct model_config *config, const void *settings, struct split split,
                     struct block_spec *out)
{
    const struct experts_settings *s = settings;
    struct tensor_spec *t = out->tensors;
    int hidden = config->hidden_size;
    t[GATE] = column_parallel("experts.w1", LORA_MLP, s->size, hidden, range_whole(s->size));
    t[UP] = column_parallel("experts.w3", LORA_MLP, s->size, hidden, range_whole(s->size));
    t[DOWN] = row_parallel("experts.w2", LORA_MLP, hidden, s->size, range_whole(s->size));
    t[UP].fused = true;
    t[GATE].stack = (struct stack){"experts.gate_up_proj", 0, 2 * s->size};
    t[UP].stack = (struct stack){"experts.gate_up_proj", s->size, 2 * s->size};
    t[DOWN].stack = (struct stack){"experts.down_proj", 0, hidden};
    t[GATE].expert_name = "gate_proj";
    t[UP].expert_name = "up_proj";
    t[DOWN].expert_name = "down_proj";
    for (int i = 0; i < NETWORK_TENSORS; i++) {
        t[i].experts = s->experts;
        t[i].experts_per_token = s->experts_per_token;
        t[i].local_experts = split_range(split, s->experts);
    }
    t[ROUTER] = column_parallel("gate", LORA_FROZEN, s->experts, hidden, range_whole(s->experts));
    t[ROUTER].fp32_output = true;
    out->max_ranks = s->experts;
}

struct experts_tensors {
    struct routing routing; /* its lists are kept for the backward pass */
    struct network network; /* on the permuted rows */
    struct tensor dlogits;
};

BLOCK_STATE(struct experts_tensors, tensors_of)

/* Allocates `rows` consecutive floats, as a tensor of one column. */
static struct tensor allocate_column(struct bump_allocator *allocator, int rows)
{
    return (struct tensor){bump_alloc(allocator, (size_t)rows, sizeof(float)), DTYPE_F32, rows, 1, 1};
}

static void allocate(struct block *block, struct bump_allocator *kept, struct bump_allocator *scratch)
{
    const struct experts_settings *s = block->settings;
    struct experts_tensors *t = tensors_of(block);
    struct routing *routing = &t->routing;
    struct range local_experts = block->spec->tensors[DOWN].local_experts;
    *routing = (struct routing){
        .batch = &block->pass->description,
        .experts = s->experts,
        .top_k = s->experts_per_token,
        .first = local_experts.first,
        .count = local_experts.count,
        .normalizes = s->normalizes,
    };
    int permuted_rows = routing_max_permuted_rows(routing);
    size_t pairs = (size_t)block->rows * (size_t)s->experts_per_token;
    network_allocate(block, &t->network, routing, kept, scratch);
    struct swiglu *activation = &t->network.activation;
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
}

static void forward(const struct block *block, struct tensor y)
{
    const struct experts_tensors *t = tensors_of(block);
    block_project(block, ROUTER, block->pass->normed, t->routing.scores);
    block->device->linear.route(block->device, &t->routing);
    network_forward(block, &t->network, y);
}

static void backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    const struct experts_tensors *t = tensors_of(block);
    network_backward(block, &t->network, dy, dx);
    block->device->linear.route_backward(block->device, &t->routing, t->network.dscales.data, t->dlogits);
    block_project_backward(block, ROUTER, block->pass->normed, t->dlogits, ADD, dx);
}

const struct block_kind experts_block = {"experts", 18, settings_table, describe, NULL, allocate, forward, backward};
