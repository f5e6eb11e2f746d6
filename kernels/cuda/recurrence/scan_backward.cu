/* The host code of a scan's backward pass, which lays out the workspace and launches the four steps of
 * scan_backward.cuh. */
#include "kernels/cuda/recurrence/scan_backward.cuh"

static void point_into_workspace(scan_backward_params &params)
{
    const scan_backward_layout layout = scan_backward_layout_of(&params.op.recurrence, params.op.shape);
    char *workspace = (char *)params.op.workspace;
    params.intra = (intra_chunk *)workspace;
    params.states = (bf16 *)(workspace + layout.states);
    params.dstates = (bf16 *)(workspace + layout.dstates);
    params.branch_states = (float *)(workspace + layout.branch_states);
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
    int keys = op->shape.heads.keys, step = key_heads_at_once(op);
    for (int first = 0; first < keys; first += step) {
        scan_backward_params params = select_heads({*op, *d}, first, MIN(step, keys - first));
        point_into_workspace(params);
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
