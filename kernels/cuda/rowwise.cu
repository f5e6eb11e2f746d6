/* Operations in which every row, or every element, is on its own. */
#include "kernels/cuda/kernel.cuh"

constexpr int SUM_PARTS = 4096; /* whichever GPU shares them out */

INLINE float inverse_rms(const struct norm &op, const float *x, int lane)
{
    return 1 / sqrtf(warp_dot(x, x, op.width, lane) / (float)op.width + op.epsilon);
}

INLINE float weight_at(const struct norm &op, int i)
{
    return op.weight ? op.weight[i] : 1;
}

static void normalize(struct device *device, const struct norm *given, float *y)
{
    const struct norm op = *given;
    for_each<WARP>(device, op.rows, [=] __device__(size_t row, int lane) {
        const float *x = op.x + row * op.width;
        float scale = inverse_rms(op, x, lane);
        for (int i = lane; i < op.width; i += WARP)
            y[row * op.width + i] = x[i] * scale * weight_at(op, i);
    });
}

/* With g = weight * dy and s = 1 / rms(x): dx = s g - x s^3 mean(g x). */
static void normalize_backward(struct device *device, const struct norm *given, const float *dy, float *dx)
{
    const struct norm op = *given;
    for_each<WARP>(device, op.rows, [=] __device__(size_t row, int lane) {
        const float *x = op.x + row * op.width, *g = dy + row * op.width;
        float s = inverse_rms(op, x, lane), sum = 0;
        for (int i = lane; i < op.width; i += WARP)
            sum = fmaf(g[i] * weight_at(op, i), x[i], sum);
        float pull = -s * s * s * team_sum(sum) / (float)op.width;
        for (int i = lane; i < op.width; i += WARP)
            dx[row * op.width + i] = fmaf(x[i], pull, s * g[i] * weight_at(op, i));
    });
}

static void rope_angles(struct device *device, const int32_t *positions, int rows, const float *frequencies, int size,
                        float *angles)
{
    const int32_t *listed = describe(device, positions, rows);
    const float *turns = describe(device, frequencies, size / 2);
    for_each(device, (size_t)rows * size, [=] __device__(size_t i) {
        int column = (int)(i % size);
        float angle = (float)listed[i / size] * turns[column % (size / 2)];
        angles[i] = column < size / 2 ? cosf(angle) : sinf(angle);
    });
}

static void turn(struct device *device, const struct rope *given, bool backward)
{
    const struct rope op = *given;
    size_t half = op.turned / 2;
    for_each(device, (size_t)op.rows * op.heads * half, [=] __device__(size_t i) {
        const float *angle = op.angles + i / half / op.heads * op.turned + i % half;
        float *x = op.x + i / half * op.size + i % half;
        float first = x[0], second = x[half], sine = backward ? -angle[half] : angle[half];
        x[0] = first * angle[0] - second * sine;
        x[half] = second * angle[0] + first * sine;
    });
}

static void apply_gate(struct device *device, const struct gate *given, float *y)
{
    const struct gate op = *given;
    for_each(device, op.rows * op.width, [=] __device__(size_t i) {
        float open = op.gates[i / op.width];
        y[i] = op.x[i] * (op.sigmoid ? sigmoid(open) : open);
    });
}

template <int TEAM> INLINE void gate_row_backward(const struct gate &op, size_t row, int lane, float *dy, float *dgates)
{
    float open = op.sigmoid ? sigmoid(op.gates[row]) : op.gates[row], sum = 0;
    for (size_t i = row * op.width + lane; i < (row + 1) * op.width; i += TEAM) {
        sum = fmaf(dy[i], op.x[i], sum);
        dy[i] *= open;
    }
    sum = team_sum<TEAM>(sum);
    if (lane == 0)
        dgates[row] = op.sigmoid ? sum * open * (1 - open) : sum;
}

static void gate_backward(struct device *device, const struct gate *given, float *dy, float *dgates)
{
    const struct gate op = *given;
    if (op.width == 1)
        for_each(device, op.rows, [=] __device__(size_t row) { gate_row_backward<1>(op, row, 0, dy, dgates); });
    else
        for_each<WARP>(device, op.rows,
                       [=] __device__(size_t row, int lane) { gate_row_backward<WARP>(op, row, lane, dy, dgates); });
}

static void swiglu(struct device *device, const float *gates, const float *up, size_t count, float *out)
{
    for_each(device, count, [=] __device__(size_t i) { out[i] = gates[i] * sigmoid(gates[i]) * up[i]; });
}

static void swiglu_backward(struct device *device, float *gates, float *up, const float *dout, size_t count)
{
    for_each(device, count, [=] __device__(size_t i) {
        float x = gates[i];
        gates[i] = dout[i] * up[i] * silu_slope(x);
        up[i] = dout[i] * x * sigmoid(x);
    });
}

static void add(struct device *device, const float *a, const float *b, size_t count, float *out)
{
    for_each(device, count, [=] __device__(size_t i) { out[i] = a[i] + b[i]; });
}

static void gather(struct device *device, const float *from, const int *index, int rows, int width, float *to)
{
    const int *listed = describe(device, index, rows);
    for_each(device, (size_t)rows * width,
             [=] __device__(size_t i) { to[i] = from[(size_t)listed[i / width] * width + i % width]; });
}

static void scatter(struct device *device, const float *from, const int *index, int rows, int width, float *to)
{
    const int *listed = describe(device, index, rows);
    for_each(device, (size_t)rows * width,
             [=] __device__(size_t i) { to[(size_t)listed[i / width] * width + i % width] = from[i]; });
}

static void copy_rows(struct device *device, float *to, size_t to_stride, const float *from, size_t from_stride,
                      size_t rows, int width)
{
    for_each(device, rows * width, [=] __device__(size_t i) {
        to[i / width * to_stride + i % width] = from[i / width * from_stride + i % width];
    });
}

/* In double precision: the square of a large but finite gradient overflows fp32. */
static double sum_of_squares(struct device *device, const float *x, size_t count)
{
    double parts[SUM_PARTS], total = 0, *sums = (double *)cuda_borrow(device, sizeof parts);
    size_t used = MIN(CEIL_DIV(count, KIB), (size_t)SUM_PARTS);
    for_each<WARP>(device, used, [=] __device__(size_t part, int lane) {
        double sum = 0;
        for (size_t i = part * WARP + lane; i < count; i += used * WARP)
            sum += (double)x[i] * x[i];
        sum = team_sum(sum);
        if (lane == 0)
            sums[part] = sum;
    });
    device->download(device, parts, sums, used * sizeof *parts);
    for (size_t i = 0; i < used; i++)
        total += parts[i];
    return total;
}

static void step_adamw(struct device *device, const struct adamw *given)
{
    const struct adamw op = *given;
    for_each(device, op.count, [=] __device__(size_t i) {
        float gradient = op.gradient[i] * op.gradient_scale;
        float first = op.first_moment[i] = fmaf(gradient, op.one_minus_beta1, op.first_moment[i] * op.beta1);
        float second = op.second_moment[i] =
            fmaf(gradient * op.one_minus_beta2, gradient, op.second_moment[i] * op.beta2);
        op.weights[i] =
            fmaf(first / (sqrtf(second) / op.root_correction + op.epsilon), -op.step_size, op.weights[i] * op.decay);
        op.gradient[i] = 0;
    });
}

void cuda_install_rowwise(struct device *device)
{
    device->norm = normalize;
    device->norm_backward = normalize_backward;
    device->rope_angles = rope_angles;
    device->rope = turn;
    device->gate = apply_gate;
    device->gate_backward = gate_backward;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->add = add;
    device->gather = gather;
    device->scatter = scatter;
    device->copy_rows = copy_rows;
    device->sum_of_squares = sum_of_squares;
    device->adamw = step_adamw;
}
