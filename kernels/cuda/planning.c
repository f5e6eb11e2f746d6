#include "kernels/cuda/planning.h"

#include "kernels/cuda/attention/workspace.h"
#include "kernels/cuda/latent/workspace.h"
#include "kernels/cuda/linear/workspace.h"
#include "kernels/cuda/recurrence/workspace.h"

static size_t linear_workspace(const struct device *device, const struct linear *op, bool backward)
{
    (void)device;
    if (!op->routing)
        return 0;
    size_t permuted = op->combines || backward ? tensor_extent(expert_results_of(op)) : 0;
    return MAX(permuted, backward ? tensor_extent(summed_intermediate_of(op)) : 0);
}

static size_t attention_workspace(const struct device *device, const struct head_shape *heads,
                                  const struct batch_description *batch, bool backward)
{
    if (!batch->paged)
        return backward ? attention_backward_workspace(heads, batch->rows) : 0;
    size_t queries = MIN((size_t)batch->rows * heads->queries, min_busy_warps(device) * WARP_ROWS);
    return MIN(split_bytes(CEIL_DIV(batch->max_context, SPLIT_SIZE), queries, heads->size), MAX_SPLIT_BYTES);
}

static size_t bidirectional_workspace(const struct device *device, const struct head_shape *heads)
{
    (void)device, (void)heads;
    return 0;
}

static size_t latent_workspace(const struct device *device, const struct latent_attention *op)
{
    int rows = MIN(op->batch->rows, max_chunk_rows(device)), splits = CEIL_DIV(max_keys(op), SPLIT_SIZE);
    return MAX(workspace_for(op, rows, 1), workspace_for(op, MIN(rows, max_split_rows(device, op)), splits));
}

static size_t convolution_workspace(const struct device *device, const struct convolution *op, bool backward)
{
    (void)device, (void)op, (void)backward;
    return 0;
}

/* The backward pass lays out the workspace for some heads at a time: see scan_backward_params. */
static size_t scan_workspace(const struct device *device, const struct scan *op, bool backward)
{
    (void)device;
    size_t slots = (size_t)op->recurrence.slot_count * scan_state_floats(op->shape) * sizeof(float);
    if (!backward)
        return slots;
    struct scan_shape some = op->shape;
    some.heads.queries = MIN(key_heads_at_once(op) * some.heads.group, some.heads.queries);
    return MAX(slots, scan_backward_layout_of(&op->recurrence, some).size);
}

static size_t ngram_workspace(const struct device *device, const struct ngram_layer *op, bool backward)
{
    (void)device;
    return backward ? ngram_terms_size(op) : 0;
}

static size_t sample_workspace(const struct device *device, int vocabulary)
{
    (void)device, (void)vocabulary;
    return 0;
}

struct device gpu_for_planning(size_t memory, int multiprocessors)
{
    return (struct device){
        .memory = memory,
        .activations = DTYPE_BF16,
        .logits_per_chunk = 256 * MIB,
        .threads = multiprocessors,
        .max_head_size = GPU_MAX_HEAD_SIZE,
        .max_state_size = GPU_MAX_STATE_SIZE,
        .linear = {.workspace = linear_workspace},
        .attention = {.workspace = attention_workspace, .bidirectional_workspace = bidirectional_workspace},
        .latent = {.max_latent = MAX_LATENT, .max_rope = MAX_ROPE, .workspace = latent_workspace},
        .recurrence = {.convolution_workspace = convolution_workspace, .scan_workspace = scan_workspace},
        .ngrams = {.workspace = ngram_workspace},
        .logits = {.sample_workspace = sample_workspace},
    };
}
