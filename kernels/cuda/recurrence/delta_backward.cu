/* The workspace of the delta rule's backward pass, and the order of its steps. */
#include "kernels/cuda/recurrence/delta_backward.cuh"

/* A short chunk needs as much workspace as a full one. A batch with many of them is therefore taken a few key heads at
 * a time, so that it needs about twice what one long sequence of as many rows would, at most. */
static int key_heads_at_once(const struct delta_rule &op)
{
    int64_t keys = op.shape.heads.keys, allowed_chunks = 2 * (int64_t)CEIL_DIV(op.v.rows, SCAN_CHUNK);
    return (int)MAX(MIN(keys * allowed_chunks / MAX(op.recurrence.chunk_count, 1), keys), 1);
}

/* Returns the workspace's size, and points the pass at its parts if there is one. */
static size_t lay_out(delta_backward &pass)
{
    const struct delta_rule &op = pass.op;
    size_t chunks = (size_t)op.recurrence.chunk_count, items = sliced_state_items(op);
    size_t branches = (size_t)(op.recurrence.range_count - op.recurrence.tree_count);
    size_t factors = chunks * (size_t)op.shape.heads.queries;
    if (op.workspace) {
        pass.factors = (chunk_factors *)op.workspace;
        pass.states = (bf16 *)(pass.factors + factors);
        pass.gradients = pass.states + chunks * items;
        pass.forks = (float *)(pass.gradients + chunks * items);
    }
    return factors * sizeof(chunk_factors) + 2 * chunks * items * sizeof(bf16) + branches * items * sizeof(float);
}

size_t delta_backward_workspace(const struct delta_rule *op)
{
    delta_backward pass = {*op};
    pass.op.workspace = nullptr;
    pass.op.shape.heads.queries = MIN(key_heads_at_once(*op) * op->shape.heads.group, op->shape.heads.queries);
    return lay_out(pass);
}

/* Restricts a pass to some key heads and their value heads. */
static delta_backward some_heads(delta_backward pass, int first_key, int keys)
{
    struct delta_rule &op = pass.op;
    struct delta_gradients &d = pass.d;
    const struct head_shape all = op.shape.heads;
    int first = MAX(first_key * all.group - all.group_offset, 0);
    int count = MIN((first_key + keys) * all.group - all.group_offset, all.queries) - first;
    struct tensor *by_key[] = {&op.q, &op.k, &d.q, &d.k}, *by_value[] = {&op.v, &op.deltas, &d.out, &d.v};
    struct tensor *by_head[] = {&op.a, &op.b, &d.a, &d.b};
    for (struct tensor *tensor : by_key)
        *tensor = tensor_columns(*tensor, first_key * all.size, keys * all.size);
    for (struct tensor *tensor : by_value)
        *tensor = tensor_columns(*tensor, first * op.shape.value_size, count * op.shape.value_size);
    for (struct tensor *tensor : by_head)
        *tensor = tensor_columns(*tensor, first, count);
    op.shape.heads = {count, keys, all.size, all.group, first_key == 0 ? all.group_offset : 0};
    op.rates += first;
    op.biases += first;
    return pass;
}

static void delta_rule_backward(struct device *device, const struct delta_rule *op, const struct delta_gradients *d)
{
    int keys = op->shape.heads.keys, step = key_heads_at_once(*op);
    for (int first = 0; first < keys; first += step) {
        delta_backward pass = some_heads({*op, *d}, first, MIN(step, keys - first));
        lay_out(pass);
        delta_compute_factors(device, pass);
        delta_scan_states(device, pass);
        delta_scan_gradients(device, pass);
        delta_compute_gradients(device, pass);
    }
}

void delta_backward_install(struct recurrence_ops *ops)
{
    ops->delta_rule_backward = delta_rule_backward;
}
