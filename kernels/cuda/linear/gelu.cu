/* The bias and the ungated GELU of a projection, with a thread for each vector. After cuBLAS's GEMM, this kernel takes
 * the place of the usual epilogue, so it moves no more bytes, and the other activations' kernels are spared its code.
 */
#include "kernels/cuda/linear/activation.cuh"
#include "kernels/cuda/linear/projection.cuh"
#include "kernels/cuda/rows.cuh"

template <bool EXACT> static void launch_gelu_of_kind(struct device *device, const struct linear *op)
{
    const struct activation activation = op->activation;
    const struct glu glu = activation_glu(activation.function);
    const struct tensor y = op->y;
    const float *bias = op->parts[0].bias;
    const bool keeps_y = op->keeps_y;
    size_t bytes = (2 + keeps_y) * tensor_bytes(y) + (bias ? y.width * sizeof(float) : 0);
    for_each_vector(device, y.rows, y.width, bytes, [=] __device__(size_t row, size_t column, int remaining) {
        const float scale = activation_scale(activation, row);
        float ups[VEC], biases[VEC], hidden[VEC];
        load_vector(ups, bf16_row(y, row) + column, remaining);
        load_vector(biases, bias ? bias + column : NULL, bias ? remaining : 0);
        UNROLLED
        for (int k = 0; k < VEC; k++) {
            const float up = ups[k] = low_to_float(pack_bf16(ups[k] + biases[k], 0));
            hidden[k] =
                scale * (EXACT ? 0.5F * up * (1 + erff(up * (float)M_SQRT1_2)) : glu_factors_of(glu, up, 0).gate);
        }
        if (keeps_y)
            store_vector(bf16_row(y, row) + column, remaining, ups);
        store_vector(bf16_row(activation.hidden, row) + column, remaining, hidden);
    });
}

void launch_gelu(struct device *device, const struct linear *op)
{
    (op->activation.function.kind == ACTIVATION_GELU ? launch_gelu_of_kind<true> : launch_gelu_of_kind<false>)(device,
                                                                                                               op);
}
