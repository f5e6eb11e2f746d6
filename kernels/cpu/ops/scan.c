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
    bool transposed;            /* the sweep is over the transpose of the state, or of its gradient */
    size_t length, total_width; /* that matrix is [length][total_width], and is cut into strips by columns */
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

/* Returns where a range's last state, or that state's gradient, is kept within a call; NULL for a leaf or for -1. */
static float *slot_of(const struct scan_args *args, int range)
{
    int slot = range >= 0 ? args->op->recurrence.ranges[range].slot : -1;
    return slot >= 0 ? args->scratch.slots + (size_t)slot * scan_state_floats(args->op->shape) : NULL;
}

/* A state that outlasts a call is never transposed, and nor is its gradient. Each is the heads' strips end to end, and
 * this returns the size of one head's. */
static size_t head_floats(const struct scan *op)
{
    return (size_t)op->shape.heads.size * ROUND_UP((size_t)op->shape.value_size, LANES);
}

/* One strip of one head. */
struct strip_place {
    size_t head, first_column;
    size_t offset; /* where it starts in a slot */
};

/* Adds its part of a state or gradient that outlasts the call to a strip. */
static void add_to_strip(const struct scan_args *args, struct strip_place at, const float *state,
                         const struct strip *strip)
{
    if (!args->transposed) {
        row_add((float *)strip->values, state + at.offset, strip->size * LANES, (float *)strip->values);
        return;
    }
    size_t keys = args->total_width;
    const float *first = state + at.head * head_floats(args->op) + at.first_column * LANES;
    for (size_t value = 0; value < strip->size; value++)
        for (size_t key = 0; key < MIN(LANES, keys - at.first_column); key++)
            strip->values[value][key] += first[(value / LANES * keys + key) * LANES + value % LANES];
}

/* Sets a strip to its part of `from`, or to zeros if that is NULL. */
static void set_strip(struct strip_place at, const float *from, const struct strip *strip)
{
    if (from)
        memcpy(strip->values, from + at.offset, strip->size * sizeof *strip->values);
    else
        memset(strip->values, 0, strip->size * sizeof *strip->values);
}

/* Forward in time, a range starts from its parent's slot or from its initial state, and sets its own slot and its final
 * state. */
static void carry_forward(const struct scan_args *args, int index, struct strip_place at, const struct strip *strip)
{
    const struct scan *op = args->op;
    const struct scan_range *range = &op->recurrence.ranges[index];
    const float *initial = scan_initial_state(op->states, range);
    set_strip(at, initial && !args->transposed ? initial : slot_of(args, range->parent), strip);
    if (initial && args->transposed)
        add_to_strip(args, at, initial, strip);
    run_range(args, range, at.head, at.first_column, strip);
    float *ends[] = {slot_of(args, index), args->transposed ? NULL : scan_final_state(op->states, range)};
    for (size_t i = 0; i < COUNT_OF(ends); i++)
        if (ends[i])
            memcpy(ends[i] + at.offset, strip->values, strip->size * sizeof *strip->values);
}

/* Backward in time, a range starts from its own slot plus the gradient of its outgoing cut. It adds to its parent's
 * slot, as its siblings do, or to the gradient of its incoming cut, which only one of the two sweeps may do. */
static void carry_backward(const struct scan_args *args, int index, struct strip_place at, const struct strip *strip)
{
    const struct scan *op = args->op;
    const struct scan_range *range = &op->recurrence.ranges[index];
    const float *later = scan_at_cut(op->states.carried_gradients, range->outgoing_cut);
    set_strip(at, slot_of(args, index), strip);
    if (later)
        add_to_strip(args, at, later, strip);
    run_range(args, range, at.head, at.first_column, strip);
    float *total = range->parent >= 0 || args->transposed
                       ? slot_of(args, range->parent)
                       : scan_at_cut(op->states.carried_gradients, range->incoming_cut);
    if (total)
        row_add(total + at.offset, (float *)strip->values, strip->size * LANES, total + at.offset);
}

/* Carries each strip through the ranges of its tree. */
static void strip_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct scan_args *args = argument;
    const struct recurrence *recurrence = &args->op->recurrence;
    size_t strips = CEIL_DIV(args->total_width, LANES), per_tree = strips * (size_t)args->op->shape.heads.queries;
    _Alignas(64) float values[args->length][LANES];
    const struct strip strip = {values, args->length};
    for (size_t task = begin; task < end; task++) {
        int first = recurrence->tree_starts[task / per_tree],
            count = recurrence->tree_starts[task / per_tree + 1] - first;
        struct strip_place at = {task % per_tree / strips, task % strips * LANES,
                                 task % per_tree * args->length * LANES};
        for (int i = 0; i < count; i++) {
            if (args->reverse_time)
                carry_backward(args, first + count - 1 - i, at, &strip);
            else
                carry_forward(args, first + i, at, &strip);
        }
    }
}

/* Makes one sweep over the rows. This sets the matrix's sizes in `args`. */
static void run_strips(struct device *device, struct scan_args args)
{
    const struct scan *op = args.op;
    args.length = (size_t)(args.transposed ? op->shape.value_size : op->shape.heads.size);
    args.total_width = (size_t)(args.transposed ? op->shape.heads.size : op->shape.value_size);
    size_t strips = CEIL_DIV(args.total_width, LANES);
    if (args.reverse_time)
        memset(args.scratch.slots, 0, slot_floats(op) * sizeof(float));
    thread_pool_run(cpu_of(device)->thread_pool,
                    (size_t)op->recurrence.tree_count * (size_t)op->shape.heads.queries * strips, strips, strip_task,
                    &args);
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
    run_strips(device, (struct scan_args){op, NULL, prepare(device, op, false), rules[op->rule]->forward});
}

/* Returns what the rows beyond a cut add to the gradient of log(decay) in the rows before it. A decay scales the state
 * S at the cut, so that is S . G. */
static double dlog_decay_at_cut(const struct scan *op, int cut, size_t head)
{
    size_t floats = head_floats(op);
    return cut < 0 ? 0
                   : row_dot(scan_at_cut(op->states.carried, cut) + head * floats,
                             scan_at_cut(op->states.carried_gradients, cut) + head * floats, floats);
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
            float *before = slot_of(args, range->parent), *after = slot_of(args, i);
            double sum = (after ? after[head] : 0) + dlog_decay_at_cut(op, range->outgoing_cut, head);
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
    const struct scan_steps *steps = rules[op->rule];
    struct scratch scratch = prepare(device, op, true);
    run_strips(device, (struct scan_args){op, d, scratch, steps->dv, .reverse_time = true});
    run_strips(device, (struct scan_args){op, d, scratch, steps->dk, .reverse_time = true, .transposed = true});
    run_strips(device, (struct scan_args){op, d, scratch, steps->dq, .transposed = true});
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
