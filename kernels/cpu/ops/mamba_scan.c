/* The steps of Mamba-2's scan: see scan.h. A token's `beta` is its step. Those of the backward pass are:
 *
 *     dv_step          G = the next row's decay * G + q dout',  dv = step G'k + skip dout
 *     dk_step          the same recurrence:  dk = step G v
 *     dq_step          the recurrence of the forward pass:  dq = S dout
 *     gates_backward   a row adds q . dq - k . dk to the gradient of log(decay), and that of log(step) is k . dk */
#include "kernels/cpu/ops/scan.h"

static struct gates gates_of(const struct scan *op, size_t row, int head)
{
    float step = mamba_step(op, head, tensor_floats(op->a, row)[head]);
    return (struct gates){-expf(op->rates[head]) * step, step};
}

static void forward_step(const struct token *t, const struct strip *state)
{
    const struct scan *op = t->op;
    vec v = load_lanes(t, values_in(t, &op->v));
    vec out = update_and_read(state, t->decay, keys_in(t, &op->k), scaled(v, t->beta), keys_in(t, &op->q));
    store_lanes(t, values_in(t, &op->out), vec_fma(vec_splat(op->skips[t->head]), v, out));
}

/* Adds x y' to the gradient of the state, and returns step * gradient' z. A row's decay waits for the pass over the
 * strip that the row before it makes anyway, unless that row is in another range. */
INLINE vec step_back(const struct token *t, const struct strip *gradient, const float *x, vec y, const float *z)
{
    vec read = update_and_read(gradient, t->previous_decay, x, y, z);
    if (t->starts_range)
        row_scale((float *)gradient->values, gradient->size * LANES, t->decay, (float *)gradient->values);
    return scaled(read, t->beta);
}

static void dv_step(const struct token *t, const struct strip *gradient)
{
    const struct scan *op = t->op;
    vec dout = load_lanes(t, values_in(t, &t->d->out));
    vec dv = step_back(t, gradient, keys_in(t, &op->q), dout, keys_in(t, &op->k));
    store_lanes(t, values_in(t, &t->d->v), vec_fma(vec_splat(op->skips[t->head]), dout, dv));
}

static void dk_step(const struct token *t, const struct strip *gradient)
{
    vec q = load_lanes(t, keys_in(t, &t->op->q));
    vec dk = step_back(t, gradient, values_in(t, &t->d->out), q, values_in(t, &t->op->v));
    store_lanes(t, t->scratch->head_dk + t->head_offset, dk);
}

static void dq_step(const struct token *t, const struct strip *state)
{
    vec k = scaled(load_lanes(t, keys_in(t, &t->op->k)), t->beta);
    vec dq = update_and_read(state, t->decay, values_in(t, &t->op->v), k, values_in(t, &t->d->out));
    store_lanes(t, t->scratch->head_dq + t->head_offset, dq);
}

static double gates_backward(const struct token *t, double dlog_decay)
{
    const struct scan *op = t->op;
    size_t size = (size_t)op->shape.heads.size;
    float dlog_step = row_dot(keys_in(t, &op->k), t->scratch->head_dk + t->head_offset, size);
    dlog_decay += (double)row_dot(keys_in(t, &op->q), t->scratch->head_dq + t->head_offset, size) - dlog_step;
    tensor_floats(t->d->a, t->row)[t->head] =
        mamba_gate_gradient(op, t->head, tensor_floats(op->a, t->row)[t->head], (float)dlog_decay, dlog_step);
    return mamba_forgets(op, t->head, t->beta) ? 0 : dlog_decay;
}

const struct scan_steps mamba_steps = {gates_of, forward_step, dv_step, dk_step, dq_step, gates_backward};
