/* The gated delta rule, always row by row, so that training and decoding do the same arithmetic.
 *
 * A state's columns do not mix, so a task takes a strip of LANES of them through one tree, in the level 1 cache.
 *
 * The backward pass keeps no states. With G the gradient of S, and do, dq and so on those of the rest:
 *   1. backward in time,  G += q do',  dv = strength G'k,  G = decay (G - k dv');
 *   2. the same again on strips of G's rows, now that dv is known, for  dk = strength G surprise;
 *   3. forward in time on strips of S's rows, now that the surprises are known, for  dk -= decay S dv  and  dq = S do;
 *   4. the gradient of log(decay) is the sum of do . out - dv . v over this row and all that descend from it. */
#include "kernels/cpu/ops/attention.h"

#define CHAINS 4 /* of a dot product, to keep the multipliers busy */

/* `size` vectors: a strip of a state or of its transpose. */
struct strip {
    float (*values)[LANES];
    size_t size;
};

INLINE void sweep_one(float *line, float keep, const float *x, vec y, const float *z, size_t i, vec *sum)
{
    vec value = vec_load(line);
    if (x) {
        value = vec_fma(vec_splat(x[i]), y, vec_mul(value, vec_splat(keep)));
        vec_store(line, value);
    }
    if (z)
        *sum = vec_fma(vec_splat(z[i]), value, *sum);
}

/* If there is an x, strip = keep * strip + x y'. If there is a z, returns strip' z after that. */
INLINE vec sweep(const struct strip *given, float keep, const float *x, vec y, const float *z)
{
    const struct strip strip = *given; /* or it would be read again after every store */
    vec sums[CHAINS] = {vec_zero(), vec_zero(), vec_zero(), vec_zero()};
    size_t first = 0;
    for (; first + CHAINS <= strip.size; first += CHAINS) {
        UNROLLED
        for (size_t chain = 0; chain < CHAINS; chain++)
            sweep_one(strip.values[first + chain], keep, x, y, z, first + chain, &sums[chain]);
    }
    UNROLLED
    for (size_t chain = 0; chain < CHAINS - 1; chain++)
        if (first + chain < strip.size)
            sweep_one(strip.values[first + chain], keep, x, y, z, first + chain, &sums[chain]);
    return vec_add(vec_add(sums[0], sums[1]), vec_add(sums[2], sums[3]));
}

__attribute__((nonnull)) static vec read_out(const struct strip *strip, const float *z)
{
    return sweep(strip, 1, NULL, vec_zero(), z);
}

__attribute__((nonnull)) static void update(const struct strip *strip, float keep, const float *x, vec y)
{
    (void)sweep(strip, keep, x, y, NULL);
}

__attribute__((nonnull)) static vec update_and_read(const struct strip *strip, float keep, const float *x, vec y,
                                                    const float *z)
{
    return sweep(strip, keep, x, y, z);
}

INLINE vec scaled(vec x, float factor)
{
    return vec_mul(x, vec_splat(factor));
}

/* One head of one row, and the lanes that a strip has of it. */
struct token {
    const struct delta_rule *op;
    const struct delta_gradients *d;
    size_t key, value, head_key; /* where it starts in q and k, in v, and in the gradients for each head */
    size_t lane, left;
    float decay, strength, key_scale, query_scale;
};

typedef void token_step(const struct token *token, const struct strip *strip);

INLINE vec lanes_at(const struct token *t, const float *head)
{
    return vec_load_some(head + t->lane, t->left);
}

static void forward_step(const struct token *t, const struct strip *state)
{
    const struct delta_rule *op = t->op;
    vec expected = scaled(read_out(state, op->k + t->key), t->decay * t->key_scale);
    vec surprise = vec_sub(lanes_at(t, op->v + t->value), expected);
    vec out =
        update_and_read(state, t->decay, op->k + t->key, scaled(surprise, t->strength * t->key_scale), op->q + t->key);
    vec_store_some(op->surprises + t->value + t->lane, t->left, surprise);
    vec_store_some(op->out + t->value + t->lane, t->left, scaled(out, t->query_scale));
}

static void value_step(const struct token *t, const struct strip *gradient)
{
    const struct delta_rule *op = t->op;
    vec dout = scaled(lanes_at(t, t->d->out + t->value), t->query_scale);
    vec dv = scaled(update_and_read(gradient, 1, op->q + t->key, dout, op->k + t->key), t->strength * t->key_scale);
    update(gradient, t->decay, op->k + t->key, scaled(dv, -t->decay * t->key_scale));
    vec_store_some(t->d->v + t->value + t->lane, t->left, dv);
}

static void key_step(const struct token *t, const struct strip *gradient)
{
    const struct delta_rule *op = t->op;
    vec q = scaled(lanes_at(t, op->q + t->key), t->query_scale);
    vec dk = update_and_read(gradient, 1, t->d->out + t->value, q, op->surprises + t->value);
    update(gradient, t->decay, t->d->v + t->value, scaled(lanes_at(t, op->k + t->key), -t->decay * t->key_scale));
    vec_store_some(t->d->head_k + t->head_key + t->lane, t->left, scaled(dk, t->strength * t->key_scale));
}

static void query_step(const struct token *t, const struct strip *state)
{
    const struct delta_rule *op = t->op;
    vec dk = vec_fma(read_out(state, t->d->v + t->value), vec_splat(-t->decay * t->key_scale),
                     lanes_at(t, t->d->head_k + t->head_key));
    vec k = scaled(lanes_at(t, op->k + t->key), t->strength * t->key_scale);
    vec dq = update_and_read(state, t->decay, op->surprises + t->value, k, t->d->out + t->value);
    vec_store_some(t->d->head_k + t->head_key + t->lane, t->left, dk);
    vec_store_some(t->d->head_q + t->head_key + t->lane, t->left, scaled(dq, t->query_scale));
}

struct job {
    const struct delta_rule *op;
    const struct delta_gradients *d;
    token_step *step;
    bool backward;
    size_t length, across; /* of the strips, and of the side that is cut into them */
};

static void run_stretch(const struct job *job, const struct stretch *stretch, size_t head, size_t lane,
                        const struct strip *strip)
{
    const struct delta_rule *op = job->op;
    size_t heads = (size_t)op->heads.queries, size = (size_t)op->heads.size;
    size_t key_head = (head + (size_t)op->heads.group_offset) / (size_t)op->heads.group;
    struct token token = {op,
                          job->d,
                          .lane = lane,
                          .left = job->across - lane,
                          .key_scale = 1 / sqrtf((float)size),
                          .query_scale = 1 / (float)size};
    for (int i = 0; i < stretch->rows; i++) {
        size_t row = (size_t)stretch->first_row + (size_t)(job->backward ? stretch->rows - 1 - i : i),
               index = row * heads + head;
        token.key = (row * (size_t)op->heads.keys + key_head) * size;
        token.value = index * (size_t)op->value_size;
        token.head_key = index * size;
        token.decay = op->decays[index];
        token.strength = op->strengths[index];
        job->step(&token, strip);
    }
}

/* Going forward a stretch sets its slot, and going backward it adds to what its siblings have left there. */
static void strip_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct recurrence *recurrence = &job->op->recurrence;
    size_t strips = CEIL_DIV(job->across, LANES), per_tree = strips * (size_t)job->op->heads.queries,
           floats = job->length * LANES;
    _Alignas(64) float values[job->length][LANES];
    for (size_t task = begin; task < end; task++) {
        int first = recurrence->trees[task / per_tree], count = recurrence->trees[task / per_tree + 1] - first;
        float *slots = recurrence->slots + task % per_tree * floats;
        for (int i = 0; i < count; i++) {
            const struct stretch *stretch = &recurrence->stretches[first + (job->backward ? count - 1 - i : i)];
            int from = job->backward ? stretch->to : stretch->from, to = job->backward ? stretch->from : stretch->to;
            if (from < 0)
                memset(values, 0, sizeof values);
            else
                memcpy(values, slots + (size_t)from * recurrence->slot_stride, sizeof values);
            run_stretch(job, stretch, task % per_tree / strips, task % strips * LANES,
                        &(struct strip){values, job->length});
            if (to < 0)
                continue;
            float *slot = slots + (size_t)to * recurrence->slot_stride;
            if (job->backward)
                row_add(slot, (float *)values, floats, slot);
            else
                memcpy(slot, values, sizeof values);
        }
    }
}

static void run_strips(struct device *device, const struct job *job)
{
    size_t strips = CEIL_DIV(job->across, LANES);
    if (job->backward)
        recurrence_clear(device, &job->op->recurrence);
    pool_run(cpu_of(device)->pool, (size_t)job->op->recurrence.tree_count * (size_t)job->op->heads.queries * strips,
             strips, strip_task, job);
}

static void delta_rule(struct device *device, const struct delta_rule *op)
{
    size_t heads = (size_t)op->heads.queries;
    for (size_t i = 0; i < (size_t)op->recurrence.rows * heads; i++) {
        float x = op->a[i] + op->biases[i % heads], softplus = x > 20 ? x : log1pf(expf(x));
        float log_decay = -expf(op->rates[i % heads]) * softplus;
        op->decays[i] = log_decay < -40 ? 0 : expf(log_decay); /* keeps slow subnormals out of the state */
        op->strengths[i] = sigmoid(op->b[i]);
    }
    run_strips(device, &(struct job){op, NULL, forward_step, false, (size_t)op->heads.size, (size_t)op->value_size});
}

static void gates_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct job *job = context;
    const struct delta_rule *op = job->op;
    const struct recurrence *recurrence = &op->recurrence;
    size_t heads = (size_t)op->heads.queries, size = (size_t)op->value_size;
    for (size_t head = begin; head < end; head++) {
        for (int i = recurrence->trees[recurrence->tree_count] - 1; i >= 0; i--) {
            const struct stretch *stretch = &recurrence->stretches[i];
            double sum = stretch->to < 0 ? 0 : recurrence->slots[(size_t)stretch->to * recurrence->slot_stride + head];
            for (int row = stretch->first_row + stretch->rows - 1; row >= stretch->first_row; row--) {
                size_t index = (size_t)row * heads + head, value = index * size;
                sum += (double)row_dot(job->d->out + value, op->out + value, size) -
                       row_dot(job->d->v + value, op->v + value, size);
                job->d->a[index] = (float)-sum * expf(op->rates[head]) * sigmoid(op->a[index] + op->biases[head]);
                job->d->b[index] = row_dot(job->d->v + value, op->surprises + value, size) * (1 - op->strengths[index]);
            }
            if (stretch->from >= 0)
                recurrence->slots[(size_t)stretch->from * recurrence->slot_stride + head] += (float)sum;
        }
    }
}

static void delta_rule_backward(struct device *device, const struct delta_rule *op, const struct delta_gradients *d)
{
    size_t keys = (size_t)op->heads.size, values = (size_t)op->value_size, rows = (size_t)op->recurrence.rows;
    run_strips(device, &(struct job){op, d, value_step, true, keys, values});
    run_strips(device, &(struct job){op, d, key_step, true, values, keys});
    run_strips(device, &(struct job){op, d, query_step, false, values, keys});
    recurrence_clear(device, &op->recurrence);
    pool_run(cpu_of(device)->pool, (size_t)op->heads.queries, 1, gates_task, &(struct job){op, d});
    attention_sum_groups(device, &op->heads, rows, d->head_q, d->q);
    attention_sum_groups(device, &op->heads, rows, d->head_k, d->k);
}

void delta_rule_install(struct device *device)
{
    device->delta_rule = delta_rule;
    device->delta_rule_backward = delta_rule_backward;
}
