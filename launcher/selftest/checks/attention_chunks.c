/* Checks of attention in row chunks. */
#include "launcher/selftest/checks/attention.h"

/* Returns the operation for one row chunk of `whole`. `dk` and `dv` have all the rows. */
static struct attention chunk_of(struct harness *h, const struct attention *whole, struct forest forest, int first_row,
                                 struct tensor dk, struct tensor dv)
{
    struct attention op = *whole;
    op.batch = harness_chunk(h, forest, first_row);
    int rows = op.batch->rows, context_rows = op.batch->context_rows;
    struct tensor *own[] = {&op.qkv, &op.q, &op.k, &op.out};
    for (size_t i = 0; i < COUNT_OF(own); i++)
        *own[i] = tensor_rows(*own[i], first_row, rows);
    op.key_rows = (struct key_rows){-context_rows, whole->k, attention_values(whole, whole->qkv), dk, dv, true};
    struct tensor *keys[] = {&op.key_rows.k, &op.key_rows.v, &op.key_rows.dk, &op.key_rows.dv};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        *keys[i] = tensor_rows(*keys[i], first_row - context_rows, context_rows + rows);
    op.selection = selection_rows(op.selection, first_row);
    op.logsumexps += (size_t)first_row * (size_t)op.heads.queries;
    op.workspace = harness_nans(h, h->device->attention.workspace(h->device, &op.heads, op.batch, true));
    return op;
}

/* The chunks must give the output of the whole batch to the bit, and the gradients of its formula. */
static void run_chunks(struct harness *h, struct test_layer layer, struct forest forest)
{
    struct device *device = h->device;
    int rows = forest_rows(forest);
    struct tensor qkv = attention_qkv(h, layer, rows), dqkv = harness_blank(h, qkv.dtype, rows, qkv.width);
    struct attention whole = attention_make(h, layer, qkv, forest), chunked = attention_make(h, layer, qkv, forest);
    struct tensor dout = harness_activations(h, rows, whole.q.width);
    struct tensor dk = harness_scaled(h, rows, whole.k.width, 0), dv = harness_scaled(h, rows, whole.k.width, 0);
    device->attention.forward(device, &whole);
    for (int first = (rows - 1) / forest.chunk_rows * forest.chunk_rows; first >= 0; first -= forest.chunk_rows) {
        struct attention op = chunk_of(h, &chunked, forest, first, dk, dv);
        device->attention.forward(device, &op);
        device->attention.backward(device, &op, tensor_rows(dout, first, op.q.rows),
                                   tensor_rows(dqkv, first, op.q.rows));
    }
    device->rows.copy(device, attention_keys(&whole, dqkv), dk);
    device->rows.copy(device, attention_values(&whole, dqkv), dv);
    harness_same_bits(h, chunked.out, whole.out);
    harness_same_bits(h, tensor_of_floats(chunked.logsumexps, rows * layer.heads.queries),
                      tensor_of_floats(whole.logsumexps, rows * layer.heads.queries));
    attention_check_results(h, layer, &chunked, qkv, chunked.out, dout, dqkv);
}

static void check_chunks(struct harness *h)
{
    static const struct segment tokens[] = {{0, 3, 0, -1}, {3, 2, 1, 0}};
    run_chunks(h, (struct test_layer){awkward_heads}, forest_to_cut(43));
    run_chunks(h, attention_masked_layer(h, (struct head_shape){2, 1, 8, 2}, 37, false), forest_to_cut(43));
    run_chunks(h, attention_masked_layer(h, (struct head_shape){1, 1, 8, 1}, 0, true), forest_to_cut(107));
    run_chunks(h, (struct test_layer){{1, 1, 202, 1}}, (struct forest){tokens, COUNT_OF(tokens), .chunk_rows = 1});
}

static void check_chunks_aligned(struct harness *h)
{
    struct forest forest = {&(struct segment){0, 100, 0, -1}, 1, .chunk_rows = 50};
    run_chunks(h, (struct test_layer){{2, 1, 128, 2}}, forest);
}

const struct check attention_chunk_checks[] = {
    {"attention-chunks", check_chunks},
    {"attention-chunks-aligned", check_chunks_aligned},
    {0},
};
