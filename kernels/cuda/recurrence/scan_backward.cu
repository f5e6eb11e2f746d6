/* The host code of a scan's backward pass, which lays out the workspace and launches the four steps of
 * scan_backward.cuh. */
#include "kernels/cuda/recurrence/scan_backward.cuh"

/* A short chunk needs as much workspace as a full one. A batch with many short chunks is therefore processed a few key
 * heads at a time, so that it needs at most about twice the workspace of one long sequence with as many rows. */
static int key_heads_at_once(const struct scan &op)
{
    int64_t keys = op.shape.heads.keys, allowed_chunks = 2 * (int64_t)CEIL_DIV(op.v.rows, SCAN_CHUNK);
    return (int)MAX(MIN(keys * allowed_chunks / MAX(op.recurrence.chunk_count, 1), keys), 1);
}

/* Returns the workspace's size. If the op has a workspace, also sets the pointers into it. */
static size_t lay_out(scan_backward_params &params)
{
    const struct scan &op = params.op;
    size_t chunks = (size_t)op.recurrence.chunk_count, elements = padded_state_elements(op);
    size_t branches = (size_t)op.recurrence.branch_count;
    size_t intra_count = chunks * (size_t)op.shape.heads.queries;
    if (op.workspace) {
        params.intra = (intra_chunk *)op.workspace;
        params.states = (bf16 *)(params.intra + intra_count);
        params.dstates = params.states + chunks * elements;
        params.branch_states = (float *)(params.dstates + chunks * elements);
    }
    return intra_count * sizeof(intra_chunk) + 2 * chunks * elements * sizeof(bf16) +
           branches * elements * sizeof(float);
}

size_t scan_backward_workspace(const struct scan *op)
{
    scan_backward_params params = {*op};
    params.op.workspace = nullptr;
    params.op.shape.heads.queries = MIN(key_heads_at_once(*op) * op->shape.heads.group, op->shape.heads.queries);
    return lay_out(params);
}

/* Returns the parameters restricted to some key heads and their value heads. */
static scan_backward_params select_heads(scan_backward_params params, int first_key, int keys)
{
    struct scan &op = params.op;
    struct scan_gradients &d = params.d;
    const struct head_shape all = op.shape.heads;
    int first = MAX(first_key * all.group - all.group_offset, 0);
    int count = MIN((first_key + keys) * all.group - all.group_offset, all.queries) - first;
    struct tensor *by_key[] = {&op.q, &op.k, &d.q, &d.k}, *by_value[] = {&op.v, &op.deltas, &d.out, &d.v};
    struct tensor *by_head[] = {&op.a, &op.b, &d.a, &d.b};
    struct tensor *by_state[] = {&op.states.carried, &op.states.carried_gradients};
    for (struct tensor *tensor : by_key)
        *tensor = tensor_columns(*tensor, first_key * all.size, keys * all.size);
    for (struct tensor *tensor : by_value)
        *tensor = tensor_columns(*tensor, first * op.shape.value_size, count * op.shape.value_size);
    for (struct tensor *tensor : by_head)
        *tensor = tensor_columns(*tensor, first, count);
    int head_floats = (int)(scan_state_floats(op.shape) / (size_t)all.queries);
    for (struct tensor *tensor : by_state)
        *tensor = tensor_columns(*tensor, first * head_floats, count * head_floats);
    op.shape.heads = {count, keys, all.size, all.group, first_key == 0 ? all.group_offset : 0};
    op.rates += first;
    op.biases += first;
    if (op.rule == SCAN_MAMBA) {
        op.skips += first;
        op.deltas = op.v;
    }
    return params;
}

static void scan_backward(struct device *device, const struct scan *op, const struct scan_gradients *d)
{
    int keys = op->shape.heads.keys, step = key_heads_at_once(*op);
    for (int first = 0; first < keys; first += step) {
        scan_backward_params params = select_heads({*op, *d}, first, MIN(step, keys - first));
        lay_out(params);
        scan_compute_intra_chunk(device, params);
        scan_carry_states(device, params);
        scan_carry_gradients(device, params);
        scan_compute_gradients(device, params);
    }
}

void scan_backward_install(struct recurrence_ops *ops)
{
    ops->scan_backward = scan_backward;
}
