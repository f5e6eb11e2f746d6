/* The host code of the linear layers, which turns each projection into a sequence of launches. The LoRA shrink always
 * comes first, and then:
 *
 *     dense      cuBLAS's GEMM, and then one kernel for the LoRA expand, the bias and the activation
 *     experts    the grouped GEMM, whose epilogue does all of that, and then, if `out` has the batch's rows,
 *                the sum of each row's permuted rows
 *
 * The grouped GEMM is also the fallback for cuBLAS. Whether it is used depends on the shape, and never on the batch.
 *
 * cuBLAS cannot read quantized weights. With few rows, the time goes into reading the weights, and the grouped GEMM
 * reads just the quantized bytes. With many, cuBLAS is faster, even after the matrix has been widened into a scratch
 * buffer for it. The two may take turns only on a shape for which the probe has found that they give the same bits. */
#include "kernels/cuda/linear/blas.h"
#include "kernels/cuda/linear/projection.cuh"

constexpr int MIN_ROWS_TO_WIDEN = 512;

static projection make_projection(const struct linear *op, bool backward, struct tensor in, struct tensor intermediate,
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
                      part->weight.outputs,
                      strip_layout_of(&part->weight)};
        p.weight_bytes += cuda_packed_size(&part->weight);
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

/* Returns whether the parts, widened end to end, can stand for the quantized ones. In the backward pass, the grouped
 * GEMM starts a new mma at each part, which must not change how the terms are grouped. */
static bool may_widen(const projection &p)
{
    bool same_sums = true;
    for (int i = 0; p.backward && i < p.part_count; i++)
        same_sums = same_sums && p.parts[i].column % 16 == 0;
    return same_sums && quantized_parts(p) == p.part_count;
}

/* Computes a dense projection without its epilogue. Returns false, and does nothing, if cuBLAS does not serve it. */
static bool multiply_dense(struct device *device, const struct linear *op, projection p)
{
    struct matrix all = blas_matrix_of(op);
    if (quantized_parts(p) == 0)
        return blas_multiply(device, all, p.backward, p.in, p.out);
    bf16 *widened = may_widen(p) ? (bf16 *)blas_scratch(device, all, p.backward, p.out.dtype) : NULL;
    if (!widened)
        return false;
    if (p.in.rows >= MIN_ROWS_TO_WIDEN) {
        for (int i = 0; i < op->part_count; i++)
            launch_widen(device, op->parts[i].weight, widened + p.parts[i].column * packed_stride(p.inputs));
        all.data = widened;
        if (blas_multiply(device, all, p.backward, p.in, p.out))
            return true;
    }
    p.spans = {};
    p.intermediate = {};
    p.activation = {};
    p.stores_out = true;
    for (projection_part &part : p.parts)
        part.bias = NULL;
    launch_grouped_gemm(device, p, NULL);
    return true;
}

static void project(struct device *device, const struct linear *op, projection p)
{
    launch_lora_shrink(device, p, op->routing);
    if (!p.out.data || p.in.rows == 0)
        return;
    if (op->routing && !p.gathers) {
        const struct tensor out = p.out;
        const bool accumulates = p.accumulates;
        p.out = expert_results_of(op);
        p.accumulates = false;
        launch_grouped_gemm(device, p, op->routing);
        launch_combine(device, op->routing, p.out, accumulates, out);
        return;
    }
    /* Few dense projections accumulate, and most of those, such as a router's backward pass, have so little depth that
     * all the time goes into moving the result. The grouped GEMM reads and writes it just once. */
    if (!op->routing && !p.accumulates && multiply_dense(device, op, p))
        launch_lora_expand(device, p);
    else
        launch_grouped_gemm(device, p, op->routing);
}

static void forward(struct device *device, const struct linear *op)
{
    projection p = make_projection(op, false, op->x, op->intermediate, op->y);
    if (op->activation.hidden.data && activation_is_gelu(op->activation.function)) {
        p.parts[0].bias = NULL;
        project(device, op, p);
        launch_gelu(device, op);
        return;
    }
    p.activation = op->activation;
    p.glu = activation_glu(op->activation.function);
    p.bias_scales = op->combines && op->parts[0].bias ? op->routing->weights : NULL;
    p.stores_out = !op->activation.hidden.data || op->keeps_y;
    p.accumulates = op->accumulates;
    project(device, op, p);
}

static void backward(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    projection p = make_projection(op, true, d->y, d->intermediate, d->x);
    p.accumulates = d->accumulates;
    project(device, op, p);
}

static void lora_gradients(struct device *device, const struct linear *op, const struct linear_gradients *d)
{
    projection p = make_projection(op, false, op->x, op->intermediate, {});
    if (p.spans.count > 0)
        launch_lora_gradients(device, p, make_projection(op, true, d->y, d->intermediate, {}), op->routing,
                              summed_intermediate_of(op));
}

static bool prepare(struct device *device, const struct linear *op, struct error *err)
{
    const int quantized = quantized_parts(make_projection(op, false, op->x, {}, op->y));
    if (op->routing || (quantized > 0 && quantized < op->part_count))
        return true;
    return blas_prepare(device, blas_matrix_of(op), false, op->y.dtype, err) &&
           blas_prepare(device, blas_matrix_of(op), true, DTYPE_BF16, err);
}

void probe_multiply(struct device *device, struct matrix weight, bool backward, struct tensor in, struct tensor out)
{
    struct linear op = {{{weight, NULL, -1}}, 1};
    launch_grouped_gemm(device, make_projection(&op, backward, in, {}, out), NULL);
}

void cuda_install_linear(struct device *device)
{
    device->linear.prepare = prepare;
    device->linear.forward = forward;
    device->linear.backward = backward;
    device->linear.lora_gradients = lora_gradients;
    routing_install(device);
    activation_install(device);
}
