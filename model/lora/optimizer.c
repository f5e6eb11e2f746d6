#include "model/lora/optimizer.h"

#include "model/model.h"

#include <math.h>

/* Clears the gradient from a parameter of the rank's array on. */
static void clear_gradient(struct adapter *adapter, size_t first)
{
    adapter->device->zero(adapter->device, adapter->gradient + first, (adapter->layout.count - first) * sizeof(float));
}

void optimizer_discard_gradient(struct adapter *adapter)
{
    clear_gradient(adapter, 0);
}

/* Gives every holder of a parameter the sum of all holders' gradients. Each replica's terms are added in rank order,
 * and then the replicas' sums in their order. So ranks and replicas whose gradient is zero change no bit of a sum,
 * which is why a replay may use other replicas, and may reduce at another time or not at all.
 *
 * Once a stage has summed its shared matrices, each of its ranks takes one part of them across the replicas. */
static void sum_gradient(struct adapter *adapter, struct communicator *peers)
{
    const struct model *model = adapter->model;
    const struct lora_layout *layout = &adapter->layout;
    float *shared = adapter->gradient + layout->split_count;
    size_t shared_count = layout->count - layout->split_count, shared_size = shared_count * sizeof *shared;
    tensors_sum(model->stage, shared, DTYPE_F32, shared_count);
    tensors_chain_sum(peers, adapter->gradient, layout->split_count);
    if (shared_count == 0 || communicator_size(peers) == 1)
        return;
    struct byte_range part = tensors_part(shared, shared_size, model->shard.rank, model->shard.ranks);
    tensors_chain_sum(peers, (float *)part.start, part.size / sizeof *shared);
    tensors_all_gather(model->stage, shared, shared_size);
}

void optimizer_reduce_gradient(struct adapter *adapter, struct communicator *peers, bool is_destination)
{
    sum_gradient(adapter, peers);
    tensors_barrier(peers);
    clear_gradient(adapter, is_destination ? adapter->layout.owned_count : 0);
}

/* Adds the squares of the gradient that this rank owns in each layer to sums[layer]. */
static void add_squares(const struct adapter *adapter, enum matrix_kind kind, double *sums)
{
    const struct lora_matrix *matrix = adapter->layout.matrices, *end = matrix + adapter->layout.matrix_count;
    while (matrix < end) {
        int layer = matrix->layer;
        struct parameter_range range = {0};
        for (; matrix < end && matrix->layer == layer; matrix++)
            if (matrix->kind == kind && matrix->held.first < adapter->layout.owned_count)
                range = (struct parameter_range){matrix->held.first - range.count, range.count + matrix->held.count};
        if (range.count > 0)
            sums[layer] +=
                adapter->device->rows.sum_of_squares(adapter->device, adapter->gradient + range.first, range.count);
    }
}

/* Returns the norm of the summed gradient, the same on every rank. The squares are added layer by layer and then rank
 * by rank, so where the stages are cut changes no bit. A replica of one rank adds them in one go instead, as it did for
 * the journals that are stored. */
static double gradient_norm(const struct adapter *adapter)
{
    const struct model *model = adapter->model;
    if (model->shard.ranks * model->shard.stages == 1)
        return sqrt(adapter->device->rows.sum_of_squares(adapter->device, adapter->gradient, adapter->layout.count));
    double of_stage[MAX_LAYERS + 1] = {0}, of_layers[MAX_LAYERS + 1], of_ranks[model->shard.ranks], own = 0, total = 0;
    for (enum matrix_kind kind = 0; kind < MATRIX_KINDS; kind++)
        add_squares(adapter, kind, of_stage);

    /* A layer's sum is +0, which has no bit set, in every stage but its own. */
    collective_bitwise_or(model->pipeline, of_stage, of_layers, (size_t)(model->config.layers + 1) * sizeof(double));
    for (int layer = 0; layer <= model->config.layers; layer++)
        own += of_layers[layer];
    collective_all_gather(model->stage, &own, sizeof own, of_ranks);
    for (int rank = 0; rank < model->shard.ranks; rank++)
        total += of_ranks[rank];
    return sqrt(total);
}

struct step_outcome optimizer_step(struct adapter *adapter, const struct optimizer_step *step,
                                   struct communicator *peers)
{
    sum_gradient(adapter, peers);
    double norm = gradient_norm(adapter);
    enum overflow overflow =
        isfinite(norm) ? optimizer_kind_of(adapter->config.optimizer)->step(adapter, step, norm) : OVERFLOW_NONE;
    if (!isfinite(norm) || overflow != OVERFLOW_NONE)
        optimizer_discard_gradient(adapter);
    else
        (step->unchecked ? adapter_note_overwritten : adapter_update_compute_weights)(adapter);
    return (struct step_outcome){norm, overflow};
}

bool step_outcome_check(const struct step_outcome *outcome, enum optimizer_id optimizer, struct error *err)
{
    const struct optimizer_kind *kind = optimizer_kind_of(optimizer);
    if (!isfinite(outcome->gradient_norm))
        return fail(err, ERROR_USER, "the gradient is not finite, and was discarded; the weights are unchanged");
    if (outcome->overflow == OVERFLOW_IN_STATE)
        return fail(err, ERROR_USER,
                    "the gradient, of norm %.3g, would overflow %s, and was discarded; the weights are unchanged: "
                    "scale the loss down, or set grad_clip_norm",
                    outcome->gradient_norm, kind->state_name);
    return outcome->overflow == OVERFLOW_NONE || fail(err, ERROR_USER,
                                                      "the step would overflow the weights, so its gradient was "
                                                      "discarded; the weights are unchanged: check %s",
                                                      kind->step_sizes);
}
