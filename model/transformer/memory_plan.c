#include "model/transformer/memory_plan.h"

#include "model/transformer/pass_buffer.h"

#define TYPICAL_LORA_RANK 32

/* CUDA does not report the memory that lazily loaded kernels, graphs and the rounding of allocations take. The
 * allowance for them is the device's memory divided by RUNTIME_DIVISOR, up to MAX_RUNTIME_BYTES. */
#define RUNTIME_DIVISOR 32
#define MAX_RUNTIME_BYTES GIB

/* A worker belongs to up to three communicators: its replica's, that of its group's awake ranks, and briefly one that
 * wakes a parked replica. */
static size_t library_bytes(const struct memory_plan_options *options)
{
    int waking_ranks = options->group_ranks > options->ranks_per_replica ? options->ranks_per_replica + 1 : 1;
    return MIN(options->device->memory / RUNTIME_DIVISOR, MAX_RUNTIME_BYTES) +
           tensors_transport_memory(options->ranks_per_replica) + tensors_transport_memory(options->group_ranks) +
           tensors_transport_memory(waking_ranks);
}

struct memory_plan memory_plan_make(const struct memory_plan_options *options)
{
    bool on_gpu = device_is_gpu(options->device);
    int ranks = MIN(options->ranks_per_replica, config_max_ranks(options->config));
    struct model model = {*options->config, config_shard(options->config, ranks - 1, ranks, 1),
                          .device = options->device};
    model.config.dtype = on_gpu ? options->device->activations : model.config.dtype;
    struct lora_config lora = {TYPICAL_LORA_RANK, true, true, true};
    struct memory_plan plan = {
        .weights = weights_estimate(&model.config, &model.shard, options->device->activations),
        .libraries = on_gpu ? library_bytes(options) : 0,
        .pass_buffer = pass_buffer_min_size(&model, options->token_budget, options->token_budget, TYPICAL_LORA_RANK),
    };
    size_t spare = options->memory - MIN(plan.weights + plan.libraries, options->memory);
    plan.adapter = adapter_memory(options->config, &lora, true, options->device->activations,
                                  memory_limits_make(spare, on_gpu, (struct memory_limits){0}).offload_above);
    return plan;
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
