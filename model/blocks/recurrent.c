#include "model/blocks/recurrent.h"

#include "model/json_file.h"

#define L2_NORM_EPSILON 1e-6F /* added to the sum of squares when a head of q or k is normalized */

bool recurrent_check_taps(const json_t *json, const char *key, struct error *err)
{
    int taps;
    return json_read_size(json, key, CONVOLUTION_TAPS, &taps, err) &&
           (taps == CONVOLUTION_TAPS ||
            fail(err, ERROR_USER, "%s %d is not supported, only %d", key, taps, CONVOLUTION_TAPS));
}

struct tensor_spec recurrent_taps_spec(const struct tensor_spec *projection, int first, int channels)
{
    return (struct tensor_spec){
        .name = "conv1d.weight",
        .is_vector = true,
        .outputs = projection->outputs,
        .inputs = CONVOLUTION_TAPS,
        .shard = {projection->shard.outputs, range_whole(CONVOLUTION_TAPS)},
        .stack = {"conv1d.weight", first, channels},
        .random = distribution_for_sum(CONVOLUTION_TAPS),
    };
}

struct recurrent_tensors {
    struct recurrent_form form;
    struct recurrent_states convolution_states, scan_states;

    /* Kept for the backward pass, which replaces `qkvz` with its gradient. */
    struct tensor qkvz, ab;    /* the outputs of the two fused input projections */
    struct tensor qkv;         /* after the convolution */
    struct tensor deltas, out; /* of the scan */

    /* Scratch. */
    struct tensor gated; /* the output of the gated norm */
    struct tensor dout, dqkv, dab;
};

BLOCK_STATE(struct recurrent_tensors, tensors_of)

/* Returns NULL if the block leaves the vector out. */
static const float *vector_of(const struct block *block, int index)
{
    return block->spec->tensors[index].name ? block->weights[index].vector : NULL;
}

static struct convolution convolution_of(const struct block *block)
{
    const struct recurrent_tensors *t = tensors_of(block);
    struct convolution op = {
        .recurrence = block->pass->chunk.recurrence,
        .shape = t->form.shape,
        .normalizes = t->form.rule == SCAN_DELTA,
        .epsilon = L2_NORM_EPSILON / (float)t->form.shape.heads.size,
        .x = tensor_columns(t->qkvz, 0, t->qkv.width),
        .y = t->qkv,
        .states = t->convolution_states,
        .workspace = block->pass->workspace,
    };
    for (int part = 0; part < 3; part++) {
        op.weights[part] = vector_of(block, TAPS + part);
        op.biases[part] = vector_of(block, CONVOLUTION_BIASES + part);
    }
    return op;
}

static struct scan scan_of(const struct block *block, const struct convolution *convolution)
{
    const struct recurrent_tensors *t = tensors_of(block);
    return (struct scan){
        .recurrence = convolution->recurrence,
        .shape = convolution->shape,
        .rule = t->form.rule,
        .rates = vector_of(block, RATES),
        .biases = vector_of(block, BIASES),
        .q = block_columns(block, t->qkv, Q),
        .k = block_columns(block, t->qkv, K),
        .v = block_columns(block, t->qkv, V),
        .a = block_columns(block, t->ab, A),
        .b = block_columns(block, t->ab, B),
        .out = t->out,
        .deltas = t->deltas,
        .states = t->scan_states,
        .workspace = convolution->workspace,
        .skips = vector_of(block, SKIPS),
        .min_step = t->form.min_step,
        .max_step = t->form.max_step,
    };
}

static struct gated_norm norm_of(const struct block *block)
{
    const struct recurrent_tensors *t = tensors_of(block);
    return (struct gated_norm){
        .x = t->out,
        .z = block_columns(block, t->qkvz, Z),
        .y = t->gated,
        .size = t->form.norm_size,
        .gate = t->form.gate,
        .weight = vector_of(block, NORM),
        .epsilon = block->config->norm_epsilon,
    };
}

void recurrent_allocate(struct block *block, struct recurrent_form form, struct bump_allocator *kept,
                        struct bump_allocator *scratch)
{
    struct recurrent_tensors *t = tensors_of(block);
    int channels = scan_channels(form.shape);
    int values = block_width(block, V), gates = block_fused_width(block, A);
    *t = (struct recurrent_tensors){form};
    size_t convolution_floats = convolution_state_floats(form.shape), scan_floats = scan_state_floats(form.shape);
    t->convolution_states = block_allocate_states(block, convolution_floats, convolution_floats);
    t->scan_states = block_allocate_states(block, scan_floats, scan_floats);
    t->scan_states.offset += convolution_floats;
    t->qkvz = block_alloc_activations(block, kept, channels + values);
    t->ab = bump_alloc_tensor(kept, DTYPE_F32, block->rows, gates);
    t->qkv = block_alloc_activations(block, kept, channels);
    t->out = block_alloc_activations(block, kept, values);
    t->gated = block_alloc_activations(block, scratch, values);
    if (block->trains) {
        if (form.rule == SCAN_DELTA)
            t->deltas = block_alloc_activations(block, kept, values);
        t->dout = block_alloc_activations(block, scratch, values);
        t->dqkv = block_alloc_activations(block, scratch, channels);
        t->dab = block_alloc_activations(block, scratch, gates);
    }

    const struct recurrence_ops *ops = &block->device->recurrence;
    struct convolution convolution = convolution_of(block);
    struct scan scan = scan_of(block, &convolution);
    pass_need_workspace(block->pass, ops->convolution_workspace(block->device, &convolution, block->trains));
    pass_need_workspace(block->pass, ops->scan_workspace(block->device, &scan, block->trains));
}

void recurrent_forward(const struct block *block, struct tensor y)
{
    struct device *device = block->device;
    const struct recurrent_tensors *t = tensors_of(block);
    struct convolution convolution = convolution_of(block);
    struct scan scan = scan_of(block, &convolution);
    struct gated_norm norm = norm_of(block);

    block_project(block, Q, block->pass->normed, t->qkvz);
    block_project(block, A, block->pass->normed, t->ab);
    device->recurrence.convolve(device, &convolution);
    device->recurrence.scan(device, &scan);
    device->recurrence.gated_norm(device, &norm);
    block_project(block, OUT, t->gated, y);
}

void recurrent_backward(const struct block *block, struct tensor dy, struct tensor dx)
{
    struct device *device = block->device;
    const struct recurrent_tensors *t = tensors_of(block);
    struct convolution convolution = convolution_of(block);
    struct scan scan = scan_of(block, &convolution);
    struct gated_norm norm = norm_of(block);
    struct scan_gradients d = {
        .out = t->dout,
        .q = block_columns(block, t->dqkv, Q),
        .k = block_columns(block, t->dqkv, K),
        .v = block_columns(block, t->dqkv, V),
        .a = block_columns(block, t->dab, A),
        .b = block_columns(block, t->dab, B),
    };

    /* The output projection's input is not kept. The norm's backward pass recomputes it, just before the LoRA gradients
     * need it. */
    struct linear last = block_linear(block, OUT, NULL, t->gated, dy);
    struct linear_gradients dlast = block_gradients(block, &last, dy, SET, t->dout);
    device->linear.backward(device, &last, &dlast);
    device->recurrence.gated_norm_backward(device, &norm, t->dout);
    device->linear.lora_gradients(device, &last, &dlast);

    device->recurrence.scan_backward(device, &scan, &d);
    device->recurrence.convolve_backward(device, &convolution, t->dqkv);
    block_project_backward(block, Q, block->pass->normed, t->qkvz, SET, dx);
    block_project_backward(block, A, block->pass->normed, t->dab, ADD, dx);
}
