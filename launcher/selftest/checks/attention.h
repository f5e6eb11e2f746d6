/* Checks of attention, and of the norms, RoPE and gates around it. pages.c builds on them for the paged KV cache, and
 * attention_chunks.c for row chunks. */
#pragma once

#include "launcher/selftest/checks/chunks.h"
#include "launcher/selftest/checks/formula.h"

/* The checks write a head_shape as {query heads, key heads, head size, group, group offset}. */
static const struct head_shape wide_heads = {2, 1, 256, 2};

/* These heads fill no whole number of vectors, and start inside a group, as a rank's shard may. */
static const struct head_shape awkward_heads = {3, 2, 22, 3, 2};

/* On a GPU, these are the heads of Qwen3-8B for a size of 128, and of Qwen3.5-9B for 256. */
struct head_shape attention_large_heads(const struct harness *h, int size);

/* What a layer's attention has in every batch. A layer with only `heads` set is plain causal attention. */
struct test_layer {
    struct head_shape heads;
    int rope_size;
    bool gated;
    const float *frequencies, *query_norm, *key_norm;
    float scale;
    int window;
    const float *sinks;
    bool sparse; /* each row selects some positions, which depend only on its own position */
};

/* Returns a layer that has a scale, sinks, and a sliding window unless that is 0. */
struct test_layer attention_masked_layer(struct harness *h, struct head_shape heads, int window, bool sparse);

/* These draw a layer's weights and its input. */
struct test_layer attention_layer(struct harness *h, struct head_shape heads, int rope_size, bool norms, bool gated);
struct tensor attention_qkv(struct harness *h, struct test_layer layer, int rows);

/* Returns the layer's operation for a batch, with its angles computed and its outputs full of NaNs. */
struct attention attention_make(struct harness *h, struct test_layer layer, struct tensor qkv, struct forest forest);

/* Records the results of both passes, and holds them to the formula. `out` is after the gates. The tensors leave out
 * the padding. */
void attention_check_results(struct harness *h, struct test_layer layer, const struct attention *op, struct tensor qkv,
                             struct tensor out, struct tensor dout, struct tensor dqkv);

/* A key that is normalized and rotated on its way into a page has the bits of one that stays in the batch. */
void pages_compare_prepared_keys(struct harness *h);
