/* The steps of the gated delta rule: see scan.h. Those of the backward pass are:
 *
 *     dv_step          G += q dout',  dv = beta G'k,  G = decay (G - k dv')
 *     dk_step          the same recurrence, which is possible on rows of G once dv is known:  dk = beta G delta
 *     dq_step          which the saved deltas allow:  dk -= decay S dv before the row's update, and dq = S dout after
 * it gates_backward   a row adds dout . out - dv . v to the gradient of log(decay) */
#include "kernels/cpu/ops/scan.h"

static void forward_step(const struct token *t, const struct strip *state)
{
    const struct scan *op = t->op;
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
    const struct scan *op = t->op;
    vec q = scaled(load_lanes(t, keys_in(t, &op->q)), t->query_scale);
    vec dk = update_and_read(gradient, 1, values_in(t, &t->d->out), q, values_in(t, &op->deltas));
    vec k = scaled(load_lanes(t, keys_in(t, &op->k)), -t->decay * t->key_scale);
    update(gradient, t->decay, values_in(t, &t->d->v), k);
    store_lanes(t, t->scratch->head_dk + t->head_offset, scaled(dk, t->beta * t->key_scale));
}

static void dq_step(const struct token *t, const struct strip *state)
{
    const struct scan *op = t->op;
    float *head_dk = t->scratch->head_dk + t->head_offset;
    vec dk =
        vec_fma(read_out(state, values_in(t, &t->d->v)), vec_splat(-t->decay * t->key_scale), load_lanes(t, head_dk));
    vec k = scaled(load_lanes(t, keys_in(t, &op->k)), t->beta * t->key_scale);
    vec dq = update_and_read(state, t->decay, values_in(t, &op->deltas), k, values_in(t, &t->d->out));
    store_lanes(t, head_dk, dk);
    store_lanes(t, t->scratch->head_dq + t->head_offset, scaled(dq, t->query_scale));
}

static struct gates gates_of(const struct scan *op, size_t row, int head)
{
    return (struct gates){-expf(op->rates[head]) * softplus(tensor_floats(op->a, row)[head] + op->biases[head]),
                          sigmoid(tensor_floats(op->b, row)[head])};
}

static double gates_backward(const struct token *t, double dlog_decay)
{
    const struct scan *op = t->op;
    const struct scan_gradients *d = t->d;
    const float *dv = values_in(t, &d->v);
    size_t size = (size_t)op->shape.value_size;
    float x = tensor_floats(op->a, t->row)[t->head] + op->biases[t->head];
    dlog_decay +=
        (double)row_dot(values_in(t, &d->out), values_in(t, &op->out), size) - row_dot(dv, values_in(t, &op->v), size);
    tensor_floats(d->a, t->row)[t->head] = (float)-dlog_decay * expf(op->rates[t->head]) * sigmoid(x);
    tensor_floats(d->b, t->row)[t->head] = row_dot(dv, values_in(t, &op->deltas), size) * (1 - t->beta);
    return dlog_decay;
}

const struct scan_steps delta_rule_steps = {gates_of, forward_step, dv_step, dk_step, dq_step, gates_backward};
