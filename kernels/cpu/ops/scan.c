/* Runs a `struct scan`: it lays out the workspace, and takes the steps of the scan's rule through the prefix trees. */
#include "kernels/cpu/ops/scan.h"

#include "kernels/cpu/ops/attention.h"
#include "kernels/cpu/ops/recurrence.h"

static const struct scan_steps *const rules[] = {[SCAN_DELTA] = &delta_rule_steps, [SCAN_MAMBA] = &mamba_steps};

static size_t slot_floats(const struct scan *op)
{
    return (size_t)op->recurrence.slot_count * scan_state_floats(op->shape);
}

static size_t gate_floats(const struct scan *op)
{
    return ROUND_UP((size_t)op->a.rows * (size_t)op->a.width, LANES);
}

static size_t scan_workspace(const struct device *device, const struct scan *op, bool backward)
{
    (void)device;
    size_t per_gate = backward ? 2 + 2 * (size_t)op->shape.heads.size : 2;
    return (slot_floats(op) + per_gate * gate_floats(op)) * sizeof(float);
}

static struct scratch scratch_of(const struct scan *op, bool backward)
{
    struct scratch scratch = {op->workspace};
    scratch.decays = scratch.slots + slot_floats(op);
    scratch.betas = scratch.decays + gate_floats(op);
    if (backward) {
        scratch.head_dq = scratch.betas + gate_floats(op);
        scratch.head_dk = scratch.head_dq + gate_floats(op) * (size_t)op->shape.heads.size;
    }
    return scratch;
}

struct scan_args {
    const struct scan *op;
    const struct scan_gradients *d;
    struct scratch scratch;
    token_step *step;
    bool reverse_time;
    size_t length, total_width; /* the state is [length][total_width], and is cut into strips by columns */
};

/* Returns a token for one head and strip, which is not yet at a row. */
INLINE struct token token_of(const struct scan_args *args, size_t head, size_t first_column)
{
    const struct head_shape *heads = &args->op->shape.heads;
    size_t size = (size_t)heads->size;
    return (struct token){
        .op = args->op,
        .d = args->d,
        .scratch = &args->scratch,
        .head = (int)head,
        .key_offset = (head + (size_t)heads->group_offset) / (size_t)heads->group * size,
        .value_offset = head * (size_t)args->op->shape.value_size,
        .first_column = first_column,
        .left = args->total_width - first_column,
        .decay = 1,
        .key_scale = 1 / sqrtf((float)size),
        .query_scale = 1 / (float)size,
    };
}

/* Moves the token to row `i` of a range. */
INLINE void token_move(struct token *token, const struct scan_range *range, int i)
{
    const struct head_shape *heads = &token->op->shape.heads;
    token->row = (size_t)range->first_row + (size_t)i;
    size_t index = token->row * (size_t)heads->queries + (size_t)token->head;
    token->head_offset = index * (size_t)heads->size;
    token->previous_decay = token->decay;
    token->decay = token->scratch->decays[index];
    token->beta = token->scratch->betas[index];
    token->starts_range = i == 0;
}

static void run_range(const struct scan_args *args, const struct scan_range *range, size_t head, size_t first_column,
                      const struct strip *strip)
{
    struct token token = token_of(args, head, first_column);
    for (int i = 0; i < range->rows; i++) {
        token_move(&token, range, args->reverse_time ? range->rows - 1 - i : i);
        args->step(&token, strip);
    }
}

/* Returns where the state before a range's first row, or its gradient, is kept; NULL if it is not kept. */
static float *state_before(const struct scan_args *args, const struct scan_range *range)
{
    const struct scan *op = args->op;
    if (range->parent >= 0)
        return args->scratch.slots + (size_t)op->recurrence.ranges[range->parent].slot * scan_state_floats(op->shape);
    return range->resumes ? range->states + op->state_offset : NULL;
}

/* Returns where the state after a range's last row, or its gradient, is kept; NULL if it is not kept. */
static float *state_after(const struct scan_args *args, const struct scan_range *range)
{
    if (range->slot >= 0)
        return args->scratch.slots + (size_t)range->slot * scan_state_floats(args->op->shape);
    return range->states ? range->states + args->op->state_offset : NULL;
}

/* Carries each strip through the ranges of its tree. Forward in time, a range starts from its parent's slot and sets
 * its own. Backward in time, it starts from its own slot and adds to its parent's, as its siblings do. */
static void strip_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct scan_args *args = argument;
    const struct recurrence *recurrence = &args->op->recurrence;
    size_t strips = CEIL_DIV(args->total_width, LANES), per_tree = strips * (size_t)args->op->shape.heads.queries,
           floats = args->length * LANES;
    _Alignas(64) float values[args->length][LANES];
    for (size_t task = begin; task < end; task++) {
        int first = recurrence->tree_starts[task / per_tree],
            count = recurrence->tree_starts[task / per_tree + 1] - first;
        size_t offset = task % per_tree * floats;
        for (int i = 0; i < count; i++) {
            const struct scan_range *range = &recurrence->ranges[first + (args->reverse_time ? count - 1 - i : i)];
            const float *from = args->reverse_time ? state_after(args, range) : state_before(args, range);
            float *to = args->reverse_time ? state_before(args, range) : state_after(args, range);
            if (from)
                memcpy(values, from + offset, sizeof values);
            else
                memset(values, 0, sizeof values);
            run_range(args, range, task % per_tree / strips, task % strips * LANES,
                      &(struct strip){values, args->length});
            if (to && args->reverse_time)
                row_add(to + offset, (float *)values, floats, to + offset);
            else if (to)
                memcpy(to + offset, values, sizeof values);
        }
    }
}

static void run_strips(struct device *device, const struct scan_args *args)
{
    const struct scan *op = args->op;
    size_t strips = CEIL_DIV(args->total_width, LANES);
    if (args->reverse_time)
        memset(args->scratch.slots, 0, slot_floats(op) * sizeof(float));
    thread_pool_run(cpu_of(device)->thread_pool,
                    (size_t)op->recurrence.tree_count * (size_t)op->shape.heads.queries * strips, strips, strip_task,
                    args);
}

static void gates_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct scan_args *args = argument;
    const struct scan *op = args->op;
    size_t heads = (size_t)op->shape.heads.queries;
    for (size_t row = begin; row < end; row++) {
        for (size_t head = 0; head < heads; head++) {
            struct gates gates = rules[op->rule]->gates(op, row, (int)head);
            /* A tiny decay becomes zero, to keep slow subnormals out of the state. */
            args->scratch.decays[row * heads + head] = gates.log_decay < -40 ? 0 : expf(gates.log_decay);
            args->scratch.betas[row * heads + head] = gates.beta;
        }
    }
}

/* Lays out the workspace, and fills in the decays and betas. */
static struct scratch prepare(struct device *device, const struct scan *op, bool backward)
{
    struct scan_args args = {op, .scratch = scratch_of(op, backward)};
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->a.rows, rows_per_task((size_t)op->a.width * LANES),
                    gates_task, &args);
    return args.scratch;
}

static void scan_forward(struct device *device, const struct scan *op)
{
    size_t key_size = (size_t)op->shape.heads.size, value_size = (size_t)op->shape.value_size;
    run_strips(device, &(struct scan_args){op, NULL, prepare(device, op, false), rules[op->rule]->forward, false,
                                           key_size, value_size});
}

/* Sets the gradients of a and b. Here a slot holds one running sum for each head, instead of a state. */
static void gates_backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct scan_args *args = argument;
    const struct scan *op = args->op;
    for (size_t head = begin; head < end; head++) {
        struct token token = token_of(args, head, 0);
        for (int i = op->recurrence.range_count - 1; i >= 0; i--) {
            const struct scan_range *range = &op->recurrence.ranges[i];
            float *before = state_before(args, range), *after = state_after(args, range);
            double sum = after ? after[head] : 0;
            for (int row = range->rows - 1; row >= 0; row--) {
                token_move(&token, range, row);
                sum = rules[op->rule]->gates_backward(&token, sum);
            }
            if (before)
                before[head] += (float)sum;
        }
    }
}

static void scan_backward(struct device *device, const struct scan *op, const struct scan_gradients *d)
{
    size_t key_size = (size_t)op->shape.heads.size, value_size = (size_t)op->shape.value_size;
    const struct scan_steps *steps = rules[op->rule];
    struct scratch scratch = prepare(device, op, true);
    run_strips(device, &(struct scan_args){op, d, scratch, steps->dv, true, key_size, value_size});
    run_strips(device, &(struct scan_args){op, d, scratch, steps->dk, true, value_size, key_size});
    run_strips(device, &(struct scan_args){op, d, scratch, steps->dq, false, value_size, key_size});
    memset(scratch.slots, 0, slot_floats(op) * sizeof(float));
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->shape.heads.queries, 1, gates_backward_task,
                    &(struct scan_args){op, d, scratch});
    attention_sum_groups(device, &op->shape.heads, scratch.head_dq, d->q);
    attention_sum_groups(device, &op->shape.heads, scratch.head_dk, d->k);
}

void recurrence_install(struct device *device)
{
    convolution_install(&device->recurrence);
    gated_norm_install(&device->recurrence);
    device->recurrence.scan_workspace = scan_workspace;
    device->recurrence.scan = scan_forward;
    device->recurrence.scan_backward = scan_backward;
}
