#include "model/transformer/memory_plan.h"

#include "model/files/vision_weights.h"
#include "model/vision.h"
#include "model/vision/encoder.h"

/* CUDA does not report the memory that lazily loaded kernels, graphs and the rounding of allocations take. The
 * allowance for them is the device's memory divided by RUNTIME_DIVISOR, up to MAX_RUNTIME_BYTES. */
#define RUNTIME_DIVISOR 32
#define MAX_RUNTIME_BYTES GIB

/* A worker's tensors travel in three communicators: its stage's, its pipeline's, and the chain of the ranks that have
 * its place in each replica. */
static size_t library_bytes(const struct memory_plan_options *options)
{
    int ranks = options->ranks_per_replica, stages = options->stages;
    return MIN(options->device->memory / RUNTIME_DIVISOR, MAX_RUNTIME_BYTES) +
           tensors_transport_memory(ranks / stages, 1) + tensors_transport_memory(stages, ranks / stages) +
           tensors_chain_memory(options->group_ranks / ranks, ranks);
}

static struct pass_buffer_parts larger_pass(struct pass_buffer_parts a, struct pass_buffer_parts b)
{
    return b.total > a.total ? b : a;
}

/* A datum that is longer than the token budget is cut into equal row chunks, which are largest if it is a multiple of
 * the budget. So a shorter datum than the longest may need more. */
static struct pass_buffer_parts largest_pass(struct model *model, const struct memory_plan_options *options)
{
    int budget = options->token_budget, longest = options->sequence_length, multiple = longest / budget * budget;
    struct pass_buffer_parts pass = pass_buffer_min_size(model, budget, budget, options->lora_rank);
    if (multiple > budget)
        pass = larger_pass(pass, pass_buffer_min_size(model, multiple, budget, options->lora_rank));
    if (longest > MAX(multiple, budget))
        pass = larger_pass(pass, pass_buffer_min_size(model, longest, budget, options->lora_rank));
    return pass;
}

static size_t pages_size(const struct model *model, struct cache_spec cache, int tokens)
{
    return (size_t)CEIL_DIV(tokens, KV_PAGE) * (size_t)cache.planes *
           kv_plane_size(model->device->activations, cache.plane_width);
}

/* The KV cache has pages even if no layer attends to all positions, since the prefix cache needs them. */
static size_t sequence_cache_size(const struct model *model, int tokens)
{
    struct cache_spec full = shard_cache(&model->config, &model->shard);
    struct cache_spec windowed = shard_window_cache(&model->config, &model->shard);
    full.planes = MAX(full.planes, 1);
    full.plane_width = MAX(full.plane_width, 1);
    return pages_size(model, full, tokens) + pages_size(model, windowed, MIN(tokens, windowed.window + KV_PAGE)) +
           full.state_floats * sizeof(float);
}

int memory_plan_image_tokens(const struct memory_plan_options *options)
{
    const struct vision_config *vision = &options->config->vision;
    return MIN(vision_tokens_for_pixels(vision, vision->max_pixels), memory_plan_sequence_length(options));
}

/* Raises the plan to the weights, the pass buffer and the KV cache of one of the replica's ranks. */
static void add_rank(struct memory_plan *plan, const struct memory_plan_options *options, int rank)
{
    struct device *device = options->device;
    struct model model = {*options->config,
                          config_shard(options->config, rank, options->ranks_per_replica, options->stages),
                          .device = device};
    model.config.dtype = device_is_gpu(device) ? device->activations : model.config.dtype;
    size_t weights = weights_estimate(&model.config, &model.shard, device->activations);
    plan->weights = MAX(plan->weights, weights);
    plan->replica_weights += weights;
    plan->pass = larger_pass(plan->pass, largest_pass(&model, options));
    if (shard_has_vision(&model.config, &model.shard) &&
        model.shard.rank == 0) { /* all of the stage are alike in this */
        plan->vision_weights = vision_weights_estimate(&model.config);
        plan->encoder = encoder_workspace_size(&model, memory_plan_image_tokens(options));
    }
    plan->sequence_cache = MAX(plan->sequence_cache, sequence_cache_size(&model, memory_plan_sequence_length(options)));
}

/* Plans for a replica's first ranks. The encoder borrows the pass buffer before a pass, so only the larger counts. */
static struct memory_plan plan_ranks(const struct memory_plan_options *options, int ranks)
{
    struct memory_plan plan = {.libraries = device_is_gpu(options->device) ? library_bytes(options) : 0};
    for (int rank = 0; rank < ranks; rank++)
        add_rank(&plan, options, rank);
    plan.pass.total = MAX(plan.pass.total, plan.encoder);
    return plan;
}

struct memory_plan memory_plan_make(const struct memory_plan_options *options)
{
    bool on_gpu = device_is_gpu(options->device);
    struct memory_plan plan = plan_ranks(options, options->ranks_per_replica);
    struct lora_config lora = {options->lora_rank, true, true, true, options->optimizer};
    struct memory_limits limits =
        memory_limits_make(memory_plan_pool_size(&plan, 1, options->memory), on_gpu, (struct memory_limits){0});
    struct adapter_target target = {options->ranks_per_replica, options->stages, options->device->activations,
                                    limits.offload_above};
    plan.run = adapter_memory(options->config, &lora, true, &target);
    plan.sampler = adapter_memory(options->config, &lora, false, &target);
    return plan;
}

size_t memory_plan_lower_bound(const struct memory_plan_options *options, int workers)
{
    struct memory_plan plan = plan_ranks(options, 1);
    return memory_plan_needed(&plan, workers);
}

/* Returns the bytes of weights and libraries. Workers of a host that have the same shard map the same file, so a host
 * holds no more weights than one replica does. */
static size_t fixed_bytes(const struct memory_plan *plan, int workers)
{
    return MIN((size_t)workers * plan->weights, plan->replica_weights) + (size_t)workers * plan->libraries;
}

size_t memory_plan_needed(const struct memory_plan *plan, int workers)
{
    return fixed_bytes(plan, workers) + (size_t)workers * (plan->run.pool + plan->pass.total);
}

size_t memory_plan_pool_size(const struct memory_plan *plan, int workers, size_t memory)
{
    return (memory - MIN(fixed_bytes(plan, workers), memory)) / (size_t)workers;
}

/* A worker has its GPU's memory to itself. A host's memory is shared with the head and with other programs, so there
 * the optional uses default to a fraction of it. Offloading slows a run's steps, so it is only for a run that would
 * leave its passes less memory than it takes itself. */
struct memory_limits memory_limits_make(size_t spare, bool on_gpu, struct memory_limits given)
{
    struct memory_limits defaults = {spare, on_gpu ? spare : spare / 3, on_gpu ? spare : spare / 4, spare / 4};
    return (struct memory_limits){spare, given.activations ? given.activations : defaults.activations,
                                  given.kv_cache ? given.kv_cache : defaults.kv_cache,
                                  given.adapters ? given.adapters : defaults.adapters,
                                  on_gpu ? spare / OFFLOAD_DIVISOR : 0};
}
