/* The projections, as sequences of launches. LoRA's shrink always comes first.
 *
 *     dense      cuBLAS's product, and then one kernel for LoRA's expand, the bias and the activation
 *     experts    the grouped product, which does all of that itself, and then the sum of each row's places if need be
 *
 * The grouped product also stands in for cuBLAS. Whether it does follows from the shape, and never from the batch. */
#include "kernels/cuda/linear/blas.h"
#include "kernels/cuda/linear/projection.cuh"

static projection describe(const struct linear *op, bool backward, struct tensor in, struct tensor intermediate,
                           struct tensor out)
{
    projection p = {};
    p.part_count = op->part_count;
    p.inputs = op->parts[0].weight.inputs;
    p.backward = backward;
    for (int i = 0, column = 0; i < op->part_count; column += op->parts[i++].weight.outputs) {
        const struct linear_part *part = &op->parts[i];
        p.parts[i] = {(const bf16 *)part->weight.data,
                      part->weight.expert_stride / sizeof(bf16),
                      backward ? NULL : part->bias,
                      part->lora,
                      column,
                      part->weight.outputs};
        if (part->lora >= 0)
            p.spans = op->spans;
    }
    p.in = in;
    p.out = out;
    p.stores_out = true;
    if (p.spans.count > 0)
        p.intermediate = tensor_columns(tensor_rows(intermediate, 0, in.rows), 0, op->part_count * op->spans.rank);
    if (op->routing) {
        p.sources = op->routing->sources;
        p.tiles = op->routing->tiles;
        p.gathers = op->combines == backward;
    }
    return p;
}

static struct tensor in_workspace(const struct linear *op, int rows, int width)
{
    return {op->workspace, DTYPE_BF16, rows, width, tensor_stride(width)};
}

/* What the experts give for each place, on the side that has the batch's rows. */
static struct tensor grouped_of(const struct linear *op)
{
    struct matrix all = blas_matrix_of(op);
    return in_workspace(op, routing_permuted_rows(op->routing), op->combines ? all.outputs : all.inputs);
}

static struct tensor summed_intermediate_of(const struct linear *op)
{
    return op->routing ? in_workspace(op, op->routing->batch->rows, op->part_count * op->spans.rank) : tensor{};
}

static size_t workspace(const struct device *, const struct linear *op, bool backward)
{
    if (!op->routing)
        return 0;
    size_t grouped = op->combines || backward ? tensor_extent(grouped_of(op)) : 0;
    return MAX(grouped, backward ? tensor_extent(summed_intermediate_of(op)) : 0);
}

static void project(struct device *device, const struct linear *op, projection p)
{
    launch_shrink(device, p, op->routing);
    if (!p.out.data || p.in.rows == 0)
        return;
    if (op->routing && !p.gathers) {
        const struct tensor out = p.out;
        const bool accumulates = p.accumulates;
        p.out = grouped_of(op);
        p.accumulates = false;
        launch_product(device, p, op->routing);
        launch_combine(device, op->routing, p.out, accumulates, out);
        return;
    }
    /* The gradients that are added to others come from routers and gates. Their sums are so short that all the time
     * goes in the result, which the grouped product reads and writes just once. */
    if (!op->routing && !p.accumulates && blas_multiply(device, blas_matrix_of(op), p.backward, p.in, p.out))
        launch_expand(device, p);
    else
        launch_product(device, p, op->routing);
}

static void forward(struct device *device, const struct linear *op)
{
    projection p = describe(op, false, op->x, op->intermediate, op->y);
    p.activation = op->activation;
    p.stores_out = !op->activation.hidden.data || op->keeps_y;
    p.accumulates = op->combines && op->accumulates;
    project(device, op, p);
}

static void backward(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    projection p = describe(op, true, d->y, d->intermediate, d->x);
    p.accumulates = d->accumulates;
    project(device, op, p);
}

static void lora_gradients(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    projection p = describe(op, false, op->x, op->intermediate, {});
    if (p.spans.count > 0)
        launch_gradients(device, p, describe(op, true, d->y, d->intermediate, {}), op->routing,
                         summed_intermediate_of(op));
}

static bool prepare(struct device *device, const struct linear *op, struct error *err)
{
    return op->routing || (blas_prepare(device, blas_matrix_of(op), false, op->y.dtype, err) &&
                           blas_prepare(device, blas_matrix_of(op), true, DTYPE_BF16, err));
}

void cuda_install_linear(struct device *device)
{
    device->linear.prepare = prepare;
    device->linear.workspace = workspace;
    device->linear.forward = forward;
    device->linear.backward = backward;
    device->linear.lora_gradients = lora_gradients;
    install_routing(device);
    install_swiglu(device);
}
