#include "launcher/placement/sizing.h"

#include "base/text.h"
#include "kernels/cuda/planning.h"
#include "launcher/slurm.h"
#include "model/stages.h"

#define DEFAULT_LORA_RANK 32   /* the SDK's */
#define MIN_ADVISED_BUDGET 128 /* a smaller micro-batch would waste the device */
#define MIN_ADVISED_LORA_RANK 8
#define MAX_ADVISED_RANKS 512

/* On a CPU, the image cache gets one part in so many of a worker's surplus: by default, and at most. */
#define IMAGE_CACHE_DEFAULT_DIVISOR 16
#define IMAGE_CACHE_LIMIT_DIVISOR 2
#define DEFAULT_IMAGE_CACHE GIB

/* The driver, the CUDA context and cuBLAS take about this fraction of a GPU's memory before a worker measures what is
 * free. It leaves 78 GiB of an "80 GB" card, whose size is really in GiB. */
#define GPU_RESERVED_DIVISOR 40
#define TYPICAL_MULTIPROCESSORS 132 /* an H100's; their number decides only a few small workspaces */

/* Returns whether the replicas use up every worker rank. */
static bool distribute_replicas(const struct options *options, int ranks, int *replicas)
{
    int left = MAX(ranks - 1, 1);
    for (int i = 0; i < options->group_count; i++) {
        replicas[i] = MAX(options->groups[i].min_replicas, 1);
        left -= replicas[i] * options->groups[i].ranks_per_replica;
    }
    for (int before = 0; left != before;) {
        before = left;
        for (int i = 0; i < options->group_count; i++) {
            const struct group_settings *group = &options->groups[i];
            if (left >= group->ranks_per_replica && replicas[i] != group->max_replicas) {
                replicas[i]++;
                left -= group->ranks_per_replica;
            }
        }
    }
    return left == 0;
}

/* Appends the replicas that a group may have to a message. */
static void describe_group(const struct group_settings *group, char *text, size_t size)
{
    int fewest = MAX(group->min_replicas, 1);
    text_append(text, size, "%sgroup %s needs %d", text[0] ? "; " : "", group->name, fewest);
    if (group->max_replicas <= 0)
        text_append(text, size, " or more");
    else if (group->max_replicas > fewest)
        text_append(text, size, " to %d", group->max_replicas);
    text_append(text, size, " replica(s) of %d rank(s)", group->ranks_per_replica);
}

void sizing_describe_groups(const struct options *options, char *text, size_t size)
{
    for (int i = 0; i < options->group_count; i++)
        describe_group(&options->groups[i], text, size);
}

bool sizing_replicas(const struct options *options, int ranks, int replicas[MAX_GROUPS], struct error *err)
{
    if (distribute_replicas(options, ranks, replicas))
        return true;
    char nearest[64] = "", sizes[512] = "";
    int fewer = ranks - 1, more = ranks + 1, search_range = 0;
    for (const struct group_settings *group = options->groups; group < options->groups + options->group_count; group++)
        search_range += MAX(group->min_replicas, 1) * group->ranks_per_replica;
    sizing_describe_groups(options, sizes, sizeof sizes);
    while (fewer > 1 && !distribute_replicas(options, fewer, replicas))
        fewer--;
    while (more <= ranks + search_range && !distribute_replicas(options, more, replicas))
        more++;
    if (fewer > 1)
        text_format(nearest, sizeof nearest, "%d", fewer);
    if (more <= ranks + search_range)
        text_append(nearest, sizeof nearest, "%s%d", nearest[0] ? " or " : "", more);
    return fail(err, ERROR_USER,
                "%d rank(s) are the head and %d worker(s), which do not make whole replicas (%s): start %s ranks%s",
                ranks, ranks - 1, sizes, nearest,
                slurm_job() ? " (for tinkerd launch, ask Slurm for one task fewer: the head needs none)" : "");
}

/* Distributes the workers evenly over the hosts. The head is not counted, because it reserves nothing. A replica
 * stays on one host under strict_pack, and under pack if there are enough replicas for every host to have one. */
static void distribute_ranks(const struct options *options, const int *replicas, struct hostlist *hosts)
{
    int total = 0;
    for (int i = 0; i < options->group_count; i++)
        total += replicas[i];
    for (int i = 0; i < options->group_count; i++) {
        enum strategy strategy = options->groups[i].strategy;
        int size = options->groups[i].ranks_per_replica;
        int ranks_together =
            strategy == STRATEGY_STRICT_PACK || (strategy == STRATEGY_PACK && total >= hosts->count) ? size : 1;
        for (int left = replicas[i] * size; left > 0; left -= ranks_together) {
            struct listed_host *emptiest = hosts->hosts;
            for (struct listed_host *host = hosts->hosts; host < hosts->hosts + hosts->count; host++)
                emptiest = host->ranks < emptiest->ranks ? host : emptiest;
            emptiest->ranks += ranks_together;
        }
    }
}

bool sizing_ranks(const struct options *options, struct hostlist *hosts, int *ranks, struct error *err)
{
    int listed = 0, numbered = 0, max_job_ranks = 1, replicas[MAX_GROUPS];
    for (int i = 0; i < hosts->count; i++) {
        listed += hosts->hosts[i].ranks;
        numbered += hosts->hosts[i].ranks > 0;
    }
    for (int i = 0; i < options->group_count && max_job_ranks; i++)
        max_job_ranks = options->groups[i].max_replicas > 0
                            ? max_job_ranks + options->groups[i].max_replicas * options->groups[i].ranks_per_replica
                            : 0;
    *ranks = options->ranks ? options->ranks : listed ? listed : max_job_ranks;
    if (*ranks == 0)
        return fail(err, ERROR_USER,
                    "-n is missing: give the number of ranks, which is one for the head and one for each worker, or "
                    "set `replicas` for every group in a --config file");
    if (numbered > 0 && (numbered < hosts->count || listed != *ranks))
        return fail(err, ERROR_USER,
                    "--hosts: give every host its number of ranks, or none; with the head they must add up to %d",
                    *ranks);
    if (!sizing_replicas(options, *ranks, replicas, err))
        return false;
    if (hosts->count > 0 && numbered == 0) {
        distribute_ranks(options, replicas, hosts);
        hosts->hosts[0].ranks += *ranks > 1;
    }
    return true;
}

struct memory_plan_options sizing_options(const struct options *options, const struct group_layout *layout,
                                          const struct model_config *config, struct device *device)
{
    return (struct memory_plan_options){
        .config = config,
        .device = device,
        .ranks_per_replica = layout->ranks_per_replica,
        .stages = layout->stages,
        .group_ranks = group_layout_workers(layout),
        .token_budget = options_token_budget(options, device_is_gpu(device)),
        .lora_rank = options->lora_rank ? options->lora_rank : DEFAULT_LORA_RANK,
        .sequence_length = options->sequence_length,
        .optimizer = options->optimizer,
    };
}

size_t sizing_gpu_share(const struct group_settings *group, size_t memory)
{
    bool is_fraction = group->bundle.gpu > 0 && group->bundle.gpu < AMOUNT_ONE;
    return is_fraction ? (size_t)((double)memory * (double)group->bundle.gpu / AMOUNT_ONE) : memory;
}

struct host_load sizing_planned_gpu(const struct options *options, int group, const struct group_layout *layout,
                                    const struct model_config *config, struct device *device)
{
    size_t memory = options->gpu_memory ? options->gpu_memory : DEFAULT_GPU_MEMORY;
    *device = gpu_for_planning(memory - memory / GPU_RESERVED_DIVISOR, TYPICAL_MULTIPROCESSORS);
    struct host_load gpu = {options->gpu_memory ? "a GPU" : "a GPU of the size that is assumed without --gpu-memory", 1,
                            sizing_options(options, layout, config, device)};
    gpu.options.memory = sizing_gpu_share(&options->groups[group], device->memory);
    return gpu;
}

struct memory_limits sizing_limits(const struct options *options, size_t pool_size, bool on_gpu)
{
    struct memory_limits given = {0, options->activation_memory, options->kv_cache_memory, options->adapter_memory};
    return memory_limits_make(pool_size, on_gpu, given);
}

size_t sizing_image_cache(const struct group_settings *group, const struct model_config *config, bool on_gpu,
                          size_t surplus)
{
    if (!vision_is_served(&config->vision))
        return 0;
    bool is_given = group->image_cache_memory != SIZE_NOT_GIVEN;
    size_t wanted = is_given ? group->image_cache_memory : DEFAULT_IMAGE_CACHE;
    return on_gpu ? wanted
                  : MIN(wanted, surplus / (is_given ? IMAGE_CACHE_LIMIT_DIVISOR : IMAGE_CACHE_DEFAULT_DIVISOR));
}

static bool check_stages(const struct model_config *config, int ranks, int stages, struct error *err)
{
    int max_stages = stages_max(config), max_ranks = config_max_ranks(config);
    if (stages > max_stages)
        return fail(err, ERROR_USER,
                    "--pipeline-stages is %d, but each stage needs a layer%s, so %d is the most for this model", stages,
                    max_stages < config->layers ? " (or those that share a sparse attention's indexer)" : "",
                    max_stages);
    if (ranks % stages != 0)
        return fail(err, ERROR_USER, "--pipeline-stages is %d, which does not divide --ranks-per-replica %d", stages,
                    ranks);
    return ranks / stages <= max_ranks || fail(err, ERROR_USER,
                                               "--ranks-per-replica is %d, which makes stages of %d ranks, but each "
                                               "rank needs a head (in Mamba-2, a group of "
                                               "heads), and an expert if there are any, of its own, so %d is the most "
                                               "for this model: use fewer ranks, or more --pipeline-stages",
                                               ranks, ranks / stages, max_ranks);
}

bool sizing_plan(const struct memory_plan_options *options, struct memory_plan *out, struct error *err)
{
    const struct model_config *config = options->config;
    if (options->sequence_length > config->context_length)
        return fail(err, ERROR_USER, "--sequence-length is %d, but the model's context has %d tokens",
                    options->sequence_length, config->context_length);
    if (!model_check_device(config, options->device, err) ||
        !check_stages(config, options->ranks_per_replica, options->stages, err))
        return false;
    *out = memory_plan_make(options);
    return true;
}

static bool fits(const struct host_load *host)
{
    if (memory_plan_lower_bound(&host->options, host->workers) > host->options.memory)
        return false;
    struct memory_plan plan = memory_plan_make(&host->options);
    return memory_plan_needed(&plan, host->workers) <= host->options.memory;
}

bool sizing_smallest_layout(const struct host_load *host, struct group_layout *out)
{
    int max_stages = stages_max(host->options.config), largest_stage = config_max_ranks(host->options.config);
    if (device_is_gpu(host->options.device))
        largest_stage = MIN(largest_stage, host->gpus_per_host ? host->gpus_per_host : DEFAULT_GPUS_PER_HOST);
    *out = (struct group_layout){host->options.group_ranks / host->options.ranks_per_replica};
    struct host_load tried = *host;
    for (int ranks = 1; ranks <= MIN(max_stages * largest_stage, MAX_ADVISED_RANKS); ranks++) {
        tried.options.ranks_per_replica = out->ranks_per_replica = ranks;
        tried.options.group_ranks = group_layout_workers(out);
        for (int stages = CEIL_DIV(ranks, largest_stage); stages <= MIN(ranks, max_stages); stages++) {
            tried.options.stages = out->stages = stages;
            if (ranks % stages == 0 && fits(&tried))
                return true;
        }
    }
    return false;
}

/* Halves one of the host's options until the model fits, and returns whether it does at `lowest` or above. */
static bool fits_with_less(const struct host_load *host, int *option, int lowest)
{
    while ((*option /= 2) >= lowest)
        if (fits(host))
            return true;
    return false;
}

/* Writes which change of options would make the model fit. */
static void format_advice(const struct host_load *host, char *out, size_t size)
{
    bool on_gpu = device_is_gpu(host->options.device);
    struct group_layout smallest;
    if (sizing_smallest_layout(host, &smallest))
        text_format(out, size, "the smallest replica that fits%s is --ranks-per-replica %d --pipeline-stages %d",
                    on_gpu ? "" : ", with as many workers to a host,", smallest.ranks_per_replica, smallest.stages);
    else
        text_format(out, size, "no replica size would make it fit at this token budget, length and LoRA rank: %s",
                    on_gpu ? "find larger GPUs" : "put fewer workers on each host, or find larger hosts");
    struct host_load changed = *host;
    if (fits_with_less(&changed, &changed.options.token_budget, MIN_ADVISED_BUDGET))
        text_append(out, size, "; or else give --token-budget %d", changed.options.token_budget);
    changed = *host;
    if (fits_with_less(&changed, &changed.options.lora_rank, MIN_ADVISED_LORA_RANK))
        text_append(out, size, "; or else give --lora-rank %d, and train at that rank", changed.options.lora_rank);
    struct model_config text_model = *host->options.config;
    text_model.vision = (struct vision_config){0};
    changed = *host;
    changed.options.config = &text_model;
    if (vision_is_served(&host->options.config->vision) && fits(&changed))
        text_append(out, size, "; or else give --text-only");
}

bool sizing_check(const struct host_load *host, const struct memory_plan *plan, struct error *err)
{
    size_t needed = memory_plan_needed(plan, host->workers);
    if (needed <= host->options.memory)
        return true;
    char advice[400];
    format_advice(host, advice, sizeof advice);
    return fail(err, ERROR_USER,
                "the model does not fit on %s: its %d worker(s) would need about %s, with %s of weights each, and it "
                "has %s; %s",
                host->name, host->workers, text_size((double)needed).text, text_size((double)plan->weights).text,
                text_size((double)host->options.memory).text, advice);
}

bool sizing_fail_in_group(const struct options *options, int group, struct error *err)
{
    return options->group_count > 1 && fail_within(err, "group %s", options->groups[group].name);
}
