/* What scan.c, which runs a `struct scan`, shares with the files of its rules. A scan always goes row by row, never in
 * the chunked form, so that training and decoding do the same arithmetic.
 *
 * The columns of a state S do not depend on each other. So the unit of work is a "strip" of LANES columns of one head's
 * state, which stays in the level 1 cache while it is carried through one tree of scan ranges. */
#pragma once

#include "kernels/cpu/ops/ops.h"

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

__attribute__((nonnull)) static inline vec read_out(const struct strip *strip, const float *z)
{
    return sweep(strip, 1, NULL, vec_zero(), z);
}

__attribute__((nonnull)) static inline void update(const struct strip *strip, float decay, const float *x, vec y)
{
    (void)sweep(strip, decay, x, y, NULL);
}

__attribute__((nonnull)) static inline vec update_and_read(const struct strip *strip, float decay, const float *x,
                                                           vec y, const float *z)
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

/* The arguments of one step of the recurrence, for one row, one value head and one strip. */
struct token {
    const struct scan *op;
    const struct scan_gradients *d;
    const struct scratch *scratch;
    int head;
    size_t row, key_offset, value_offset; /* the offsets are the head's first column in q and k, and in v */
    size_t head_offset;                   /* where this row and head start in head_dq and head_dk */
    size_t first_column, left;            /* where the strip starts in the head, and the columns from there on */
    float decay, beta, key_scale, query_scale;
    float previous_decay; /* of the sweep's previous row in the range, or 1 */
    bool starts_range;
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

/* A row's gates: the logarithm of its decay, and the factor with which it writes to the state. */
struct gates {
    float log_decay, beta;
};

/* What a rule does with one row of one value head. The backward pass needs saved states only at cuts. With G the
 * gradient of S, it makes a sweep over the rows for each of the last four functions, in their order. */
struct scan_steps {
    struct gates (*gates)(const struct scan *op, size_t row, int head);
    token_step *forward;
    token_step *dv; /* backward in time, on strips of G's columns */
    token_step *dk; /* backward in time, on strips of G's rows */
    token_step *dq; /* forward in time, on strips of S's rows */

    /* Sets the gradients of the gates' inputs, backward in time. The gradient of a row's log(decay) is a sum over that
     * row and all rows that descend from it. This is given the sum without the row, and returns the sum with it. */
    double (*gates_backward)(const struct token *token, double dlog_decay);
};

extern const struct scan_steps delta_rule_steps PER_TARGET(delta_rule_steps);
extern const struct scan_steps mamba_steps PER_TARGET(mamba_steps);
