/* The gated delta rule (`struct delta_rule`). It always runs row by row, never in the chunked form, so that training
 * and decoding do the same arithmetic.
 *
 * The columns of a state S do not depend on each other. So the unit of work is a "strip" of LANES columns of one head's
 * state, which stays in the level 1 cache while it is carried through one tree of scan ranges.
 *
 * The backward pass needs no saved states. With G the gradient of S, it makes four sweeps over the rows:
 *
 *     1. dv_step, backward in time, on strips of G's columns:  G += q dout',  dv = beta G'k,  G = decay (G - k dv')
 *     2. dk_step, the same recurrence on strips of G's rows, which is possible once dv is known:  dk = beta G delta
 *     3. dq_step, forward in time, on strips of S's rows, which the saved deltas allow:
 *        dk -= decay S dv before the row's update, and dq = S dout after it
 *     4. gates_backward_task: the gradient of a row's log(decay) is the sum of dout . out - dv . v over that row and
 *        all rows that descend from it */
#include "kernels/cpu/ops/attention.h"
#include "kernels/cpu/ops/recurrence.h"

#define CHAINS 4 /* independent partial sums in a dot product, to keep the FMA units busy */

/* A strip of a state, of its gradient, or of the transpose of either: [size][LANES]. */
struct strip {
    float (*values)[LANES];
    size_t size;
};

INLINE void sweep_row(float *line, float decay, const float *x, vec y, const float *z, size_t i, vec *sum)
{
    vec value = vec_load(line);
    if (x) {
        value = vec_fma(vec_splat(x[i]), y, vec_mul(value, vec_splat(decay)));
        vec_store(line, value);
    }
    if (z)
        *sum = vec_fma(vec_splat(z[i]), value, *sum);
}

/* If x is not NULL, updates strip = decay * strip + x y'. If z is not NULL, returns strip' z, using the updated
 * strip. */
INLINE vec sweep(const struct strip *given, float decay, const float *x, vec y, const float *z)
{
    const struct strip strip = *given; /* a copy, or the compiler would reload it after every store */
    vec sums[CHAINS] = {vec_zero(), vec_zero(), vec_zero(), vec_zero()};
    size_t first = 0;
    for (; first + CHAINS <= strip.size; first += CHAINS) {
        UNROLLED
        for (size_t chain = 0; chain < CHAINS; chain++)
            sweep_row(strip.values[first + chain], decay, x, y, z, first + chain, &sums[chain]);
    }
    UNROLLED
    for (size_t chain = 0; chain < CHAINS - 1; chain++)
        if (first + chain < strip.size)
            sweep_row(strip.values[first + chain], decay, x, y, z, first + chain, &sums[chain]);
    return vec_add(vec_add(sums[0], sums[1]), vec_add(sums[2], sums[3]));
}

__attribute__((nonnull)) static vec read_out(const struct strip *strip, const float *z)
{
    return sweep(strip, 1, NULL, vec_zero(), z);
}

__attribute__((nonnull)) static void update(const struct strip *strip, float decay, const float *x, vec y)
{
    (void)sweep(strip, decay, x, y, NULL);
}

__attribute__((nonnull)) static vec update_and_read(const struct strip *strip, float decay, const float *x, vec y,
                                                    const float *z)
{
    return sweep(strip, decay, x, y, z);
}

INLINE vec scaled(vec x, float factor)
{
    return vec_mul(x, vec_splat(factor));
}

/* The parts of the workspace. */
struct scratch {
    float *slots;             /* each inner range's last state, or that state's gradient */
    float *decays, *betas;    /* [rows][heads] */
    float *head_dq, *head_dk; /* backward only: dq and dk for each value head, [rows][heads][key size] */
};

static size_t slot_floats(const struct delta_rule *op)
{
    return (size_t)op->recurrence.slot_count * delta_state_floats(op->shape);
}

static size_t gate_floats(const struct delta_rule *op)
{
    return ROUND_UP((size_t)op->a.rows * (size_t)op->a.width, LANES);
}

static size_t delta_workspace(const struct device *device, const struct delta_rule *op, bool backward)
{
    (void)device;
    size_t per_gate = backward ? 2 + 2 * (size_t)op->shape.heads.size : 2;
    return (slot_floats(op) + per_gate * gate_floats(op)) * sizeof(float);
}

static struct scratch scratch_of(const struct delta_rule *op, bool backward)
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

/* The arguments of one step of the recurrence, for one row, one value head and one strip. */
struct token {
    const struct delta_rule *op;
    const struct delta_gradients *d;
    const struct scratch *scratch;
    size_t row, key_offset, value_offset; /* the offsets are the head's first column in q and k, and in v */
    size_t head_offset;                   /* where this row and head start in head_dq and head_dk */
    size_t first_column, left;            /* where the strip starts in the head, and the columns from there on */
    float decay, beta, key_scale, query_scale;
};

typedef void token_step(const struct token *token, const struct strip *strip);

/* Returns the token's head in a tensor shaped like q or k. */
INLINE float *keys_in(const struct token *t, const struct tensor *tensor)
{
    return tensor_floats(*tensor, t->row) + t->key_offset;
}

/* Returns the token's head in a tensor shaped like v. */
INLINE float *values_in(const struct token *t, const struct tensor *tensor)
{
    return tensor_floats(*tensor, t->row) + t->value_offset;
}

INLINE vec load_lanes(const struct token *t, const float *head)
{
    return vec_load_partial(head + t->first_column, t->left);
}

INLINE void store_lanes(const struct token *t, float *head, vec value)
{
    vec_store_partial(head + t->first_column, t->left, value);
}

static void forward_step(const struct token *t, const struct strip *state)
{
    const struct delta_rule *op = t->op;
    const float *k = keys_in(t, &op->k);
    vec predicted = scaled(read_out(state, k), t->decay * t->key_scale);
    vec delta = vec_sub(load_lanes(t, values_in(t, &op->v)), predicted);
    vec out = update_and_read(state, t->decay, k, scaled(delta, t->beta * t->key_scale), keys_in(t, &op->q));
    if (op->deltas.data)
        store_lanes(t, values_in(t, &op->deltas), delta);
    store_lanes(t, values_in(t, &op->out), scaled(out, t->query_scale));
}

static void dv_step(const struct token *t, const struct strip *gradient)
{
    const float *k = keys_in(t, &t->op->k);
    vec dout = scaled(load_lanes(t, values_in(t, &t->d->out)), t->query_scale);
    vec dv = scaled(update_and_read(gradient, 1, keys_in(t, &t->op->q), dout, k), t->beta * t->key_scale);
    update(gradient, t->decay, k, scaled(dv, -t->decay * t->key_scale));
    store_lanes(t, values_in(t, &t->d->v), dv);
}

static void dk_step(const struct token *t, const struct strip *gradient)
{
    const struct delta_rule *op = t->op;
    vec q = scaled(load_lanes(t, keys_in(t, &op->q)), t->query_scale);
    vec dk = update_and_read(gradient, 1, values_in(t, &t->d->out), q, values_in(t, &op->deltas));
    vec k = scaled(load_lanes(t, keys_in(t, &op->k)), -t->decay * t->key_scale);
    update(gradient, t->decay, values_in(t, &t->d->v), k);
    store_lanes(t, t->scratch->head_dk + t->head_offset, scaled(dk, t->beta * t->key_scale));
}

static void dq_step(const struct token *t, const struct strip *state)
{
    const struct delta_rule *op = t->op;
    float *head_dk = t->scratch->head_dk + t->head_offset;
    vec dk =
        vec_fma(read_out(state, values_in(t, &t->d->v)), vec_splat(-t->decay * t->key_scale), load_lanes(t, head_dk));
    vec k = scaled(load_lanes(t, keys_in(t, &op->k)), t->beta * t->key_scale);
    vec dq = update_and_read(state, t->decay, values_in(t, &op->deltas), k, values_in(t, &t->d->out));
    store_lanes(t, head_dk, dk);
    store_lanes(t, t->scratch->head_dq + t->head_offset, scaled(dq, t->query_scale));
}

struct delta_args {
    const struct delta_rule *op;
    const struct delta_gradients *d;
    struct scratch scratch;
    token_step *step;
    bool reverse_time;
    size_t length, total_width; /* the state is [length][total_width], and is cut into strips by columns */
};

static void run_range(const struct delta_args *args, const struct scan_range *range, size_t head, size_t first_column,
                      const struct strip *strip)
{
    const struct head_shape *heads = &args->op->shape.heads;
    size_t size = (size_t)heads->size;
    struct token token = {
        .op = args->op,
        .d = args->d,
        .scratch = &args->scratch,
        .key_offset = (head + (size_t)heads->group_offset) / (size_t)heads->group * size,
        .value_offset = head * (size_t)args->op->shape.value_size,
        .first_column = first_column,
        .left = args->total_width - first_column,
        .key_scale = 1 / sqrtf((float)size),
        .query_scale = 1 / (float)size,
    };
    for (int i = 0; i < range->rows; i++) {
        token.row = (size_t)range->first_row + (size_t)(args->reverse_time ? range->rows - 1 - i : i);
        size_t index = token.row * (size_t)heads->queries + head;
        token.head_offset = index * size;
        token.decay = args->scratch.decays[index];
        token.beta = args->scratch.betas[index];
        args->step(&token, strip);
    }
}

/* Returns where the state before a range's first row, or its gradient, is kept; NULL if it is not kept. */
static float *state_before(const struct delta_args *args, const struct scan_range *range)
{
    const struct delta_rule *op = args->op;
    if (range->parent >= 0)
        return args->scratch.slots + (size_t)op->recurrence.ranges[range->parent].slot * delta_state_floats(op->shape);
    return range->resumes ? range->states + op->state_offset : NULL;
}

/* Returns where the state after a range's last row, or its gradient, is kept; NULL if it is not kept. */
static float *state_after(const struct delta_args *args, const struct scan_range *range)
{
    if (range->slot >= 0)
        return args->scratch.slots + (size_t)range->slot * delta_state_floats(args->op->shape);
    return range->states ? range->states + args->op->state_offset : NULL;
}

/* Carries each strip through the ranges of its tree. Forward in time, a range starts from its parent's slot and sets
 * its own. Backward in time, it starts from its own slot and adds to its parent's, as its siblings do. */
static void strip_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct delta_args *args = argument;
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

static void run_strips(struct device *device, const struct delta_args *args)
{
    const struct delta_rule *op = args->op;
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
    const struct delta_args *args = argument;
    const struct delta_rule *op = args->op;
    size_t heads = (size_t)op->shape.heads.queries;
    for (size_t row = begin; row < end; row++) {
        for (size_t head = 0; head < heads; head++) {
            float x = tensor_floats(op->a, row)[head] + op->biases[head], softplus = x > 20 ? x : log1pf(expf(x));
            float log_decay = -expf(op->rates[head]) * softplus;
            /* A tiny decay becomes zero, to keep slow subnormals out of the state. */
            args->scratch.decays[row * heads + head] = log_decay < -40 ? 0 : expf(log_decay);
            args->scratch.betas[row * heads + head] = sigmoid(tensor_floats(op->b, row)[head]);
        }
    }
}

/* Lays out the workspace, and fills in the decays and betas. */
static struct scratch prepare(struct device *device, const struct delta_rule *op, bool backward)
{
    struct delta_args args = {op, .scratch = scratch_of(op, backward)};
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->a.rows, rows_per_task((size_t)op->a.width * LANES),
                    gates_task, &args);
    return args.scratch;
}

static void delta_rule(struct device *device, const struct delta_rule *op)
{
    size_t key_size = (size_t)op->shape.heads.size, value_size = (size_t)op->shape.value_size;
    run_strips(device,
               &(struct delta_args){op, NULL, prepare(device, op, false), forward_step, false, key_size, value_size});
}

/* Sets the gradients of a and b. Here a slot holds one running sum for each head, instead of a state. */
static void gates_backward_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct delta_args *args = argument;
    const struct delta_rule *op = args->op;
    const struct delta_gradients *d = args->d;
    size_t heads = (size_t)op->shape.heads.queries, size = (size_t)op->shape.value_size;
    for (size_t head = begin; head < end; head++) {
        for (int i = op->recurrence.range_count - 1; i >= 0; i--) {
            const struct scan_range *range = &op->recurrence.ranges[i];
            float *before = state_before(args, range), *after = state_after(args, range);
            double sum = after ? after[head] : 0;
            for (int row = range->first_row + range->rows - 1; row >= range->first_row; row--) {
                const struct token t = {.row = (size_t)row, .value_offset = head * size};
                const float *dv = values_in(&t, &d->v);
                sum += (double)row_dot(values_in(&t, &d->out), values_in(&t, &op->out), size) -
                       row_dot(dv, values_in(&t, &op->v), size);
                tensor_floats(d->a, t.row)[head] =
                    (float)-sum * expf(op->rates[head]) * sigmoid(tensor_floats(op->a, t.row)[head] + op->biases[head]);
                tensor_floats(d->b, t.row)[head] =
                    row_dot(dv, values_in(&t, &op->deltas), size) * (1 - args->scratch.betas[t.row * heads + head]);
            }
            if (before)
                before[head] += (float)sum;
        }
    }
}

static void delta_rule_backward(struct device *device, const struct delta_rule *op, const struct delta_gradients *d)
{
    size_t key_size = (size_t)op->shape.heads.size, value_size = (size_t)op->shape.value_size;
    struct scratch scratch = prepare(device, op, true);
    run_strips(device, &(struct delta_args){op, d, scratch, dv_step, true, key_size, value_size});
    run_strips(device, &(struct delta_args){op, d, scratch, dk_step, true, value_size, key_size});
    run_strips(device, &(struct delta_args){op, d, scratch, dq_step, false, value_size, key_size});
    memset(scratch.slots, 0, slot_floats(op) * sizeof(float));
    thread_pool_run(cpu_of(device)->thread_pool, (size_t)op->shape.heads.queries, 1, gates_backward_task,
                    &(struct delta_args){op, d, scratch});
    attention_sum_groups(device, &op->shape.heads, scratch.head_dq, d->q);
    attention_sum_groups(device, &op->shape.heads, scratch.head_dk, d->k);
}

void recurrence_install(struct device *device)
{
    convolution_install(&device->recurrence);
    gated_norm_install(&device->recurrence);
    device->recurrence.delta_workspace = delta_workspace;
    device->recurrence.delta_rule = delta_rule;
    device->recurrence.delta_rule_backward = delta_rule_backward;
}
