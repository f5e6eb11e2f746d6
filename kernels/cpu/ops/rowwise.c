/* Operations in which every row, or every element, is on its own. */
#include "kernels/cpu/ops/ops.h"

struct norm_job {
    const struct norm *op;
    const float *dy;
    float *out;
};

static float inverse_rms(const struct norm *op, const float *x)
{
    return 1 / sqrtf(row_dot(x, x, (size_t)op->width) / (float)op->width + op->epsilon);
}

INLINE vec weighted(const struct norm *op, vec x, size_t first, size_t left)
{
    return op->weight ? vec_mul(x, vec_load_some(op->weight + first, left)) : x;
}

static void norm_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct norm_job *job = context;
    size_t width = (size_t)job->op->width;
    for (size_t row = begin; row < end; row++) {
        const float *x = job->op->x + row * width;
        vec scale = vec_splat(inverse_rms(job->op, x));
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec normed = vec_mul(vec_load_some(x + i, left), scale);
            vec_store_some(job->out + row * width + i, left, weighted(job->op, normed, i, left));
        }
    }
}

/* With g = weight * dy and s = 1 / rms(x): dx = s g - x s^3 mean(g x). */
static void norm_backward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct norm_job *job = context;
    size_t width = (size_t)job->op->width;
    for (size_t row = begin; row < end; row++) {
        const float *x = job->op->x + row * width, *dy = job->dy + row * width;
        float *dx = job->out + row * width;
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES)
            vec_store_some(dx + i, left, weighted(job->op, vec_load_some(dy + i, left), i, left));
        float s = inverse_rms(job->op, x);
        vec pull = vec_splat(-s * s * s * row_dot(dx, x, width) / (float)width);
        for (size_t i = 0, left = width; i < width; i += LANES, left -= LANES) {
            vec scaled = vec_mul(vec_load_some(dx + i, left), vec_splat(s));
            vec_store_some(dx + i, left, vec_fma(vec_load_some(x + i, left), pull, scaled));
        }
    }
}

static void norm(struct device *device, const struct norm *op, float *y)
{
    pool_run(cpu_of(device)->pool, op->rows, rows_per_task((size_t)op->width), norm_task,
             &(struct norm_job){op, NULL, y});
}

static void norm_backward(struct device *device, const struct norm *op, const float *dy, float *dx)
{
    pool_run(cpu_of(device)->pool, op->rows, rows_per_task((size_t)op->width), norm_backward_task,
             &(struct norm_job){op, dy, dx});
}

/* The angle is rounded to fp32 before its cosine is taken, as in the code that the models were trained with. */
static void rope_angles(struct device *device, const int32_t *positions, int rows, const float *frequencies, int size,
                        float *angles)
{
    (void)device;
    for (int row = 0; row < rows; row++, angles += size) {
        for (int i = 0; i < size / 2; i++) {
            float angle = (float)positions[row] * frequencies[i];
            angles[i] = cosf(angle);
            angles[size / 2 + i] = sinf(angle);
        }
    }
}

struct rope_job {
    float *x;
    const float *angles;
    size_t heads, size, turned;
    float direction;
};

static void rope_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct rope_job *job = context;
    size_t half = job->turned / 2;
    for (size_t row = begin; row < end; row++) {
        const float *angles = job->angles + row * job->turned;
        for (size_t i = 0, left = half; i < half; i += LANES, left -= LANES) {
            vec cosine = vec_load_some(angles + i, left);
            vec sine = vec_mul(vec_load_some(angles + half + i, left), vec_splat(job->direction));
            for (size_t head = 0; head < job->heads; head++) {
                float *x = job->x + (row * job->heads + head) * job->size + i;
                vec first = vec_load_some(x, left), second = vec_load_some(x + half, left);
                vec_store_some(x, left, vec_sub(vec_mul(first, cosine), vec_mul(second, sine)));
                vec_store_some(x + half, left, vec_add(vec_mul(second, cosine), vec_mul(first, sine)));
            }
        }
    }
}

static void rope(struct device *device, const struct rope *op, bool backward)
{
    struct rope_job job = {
        op->x, op->angles, (size_t)op->heads, (size_t)op->size, (size_t)op->turned, backward ? -1.0F : 1.0F};
    pool_run(cpu_of(device)->pool, (size_t)op->rows, rows_per_task(job.heads * job.size), rope_task, &job);
}

struct gate_job {
    const struct gate *op;
    float *y, *dgates;
};

static void gate_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct gate_job *job = context;
    const struct gate op = *job->op;
    size_t width = (size_t)op.width;
    for (size_t i = begin; width == 1 && i < end; i += LANES) {
        vec gates = vec_load_some(op.gates + i, end - i);
        vec_store_some(job->y + i, end - i,
                       vec_mul(vec_load_some(op.x + i, end - i), op.sigmoid ? vec_sigmoid(gates) : gates));
    }
    for (size_t row = begin; width > 1 && row < end; row++)
        row_scale(op.x + row * width, width, op.sigmoid ? sigmoid(op.gates[row]) : op.gates[row], job->y + row * width);
}

static void gate_backward_task(const void *context, size_t begin, size_t end, int thread)
{
    const struct gate_job *job = context;
    struct gate op = *job->op;
    size_t width = (size_t)op.width;
    for (size_t row = begin; row < end; row++)
        job->dgates[row] =
            width == 1 ? job->y[row] * op.x[row] : row_dot(job->y + row * width, op.x + row * width, width);
    for (size_t i = begin; op.sigmoid && i < end; i += LANES) {
        vec open = vec_sigmoid(vec_load_some(op.gates + i, end - i)),
            slope = vec_mul(open, vec_sub(vec_splat(1), open));
        vec_store_some(job->dgates + i, end - i, vec_mul(vec_load_some(job->dgates + i, end - i), slope));
    }
    op.x = job->y;
    gate_task(&(struct gate_job){&op, job->y}, begin, end, thread);
}

static void apply_gate(struct device *device, const struct gate *op, float *y)
{
    pool_run(cpu_of(device)->pool, op->rows, rows_per_task((size_t)op->width), gate_task, &(struct gate_job){op, y});
}

static void gate_backward(struct device *device, const struct gate *op, float *dy, float *dgates)
{
    pool_run(cpu_of(device)->pool, op->rows, rows_per_task((size_t)op->width), gate_backward_task,
             &(struct gate_job){op, dy, dgates});
}

struct binary_job {
    const float *a, *b;
    float *out;
};

static void swiglu_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct binary_job job = *(const struct binary_job *)context;
    for (size_t i = begin; i < end; i += LANES) {
        vec gate = vec_load_some(job.a + i, end - i), up = vec_load_some(job.b + i, end - i);
        vec_store_some(job.out + i, end - i, vec_mul(vec_mul(gate, vec_sigmoid(gate)), up));
    }
}

static void swiglu(struct device *device, const float *gate, const float *up, size_t count, float *out)
{
    pool_run(cpu_of(device)->pool, count, TASK_FLOATS, swiglu_task, &(struct binary_job){gate, up, out});
}

struct swiglu_backward_job {
    float *gate, *up;
    const float *dout;
};

static void swiglu_backward_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct swiglu_backward_job job = *(const struct swiglu_backward_job *)context;
    for (size_t i = begin; i < end; i += LANES) {
        vec gate = vec_load_some(job.gate + i, end - i), up = vec_load_some(job.up + i, end - i);
        vec dout = vec_load_some(job.dout + i, end - i);
        vec s = vec_sigmoid(gate), silu = vec_mul(gate, s);
        vec slope = vec_silu_slope(gate, s);
        vec_store_some(job.gate + i, end - i, vec_mul(vec_mul(dout, up), slope));
        vec_store_some(job.up + i, end - i, vec_mul(dout, silu));
    }
}

static void swiglu_backward(struct device *device, float *gate, float *up, const float *dout, size_t count)
{
    pool_run(cpu_of(device)->pool, count, TASK_FLOATS, swiglu_backward_task,
             &(struct swiglu_backward_job){gate, up, dout});
}

static void add_task(const void *context, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct binary_job *job = context;
    row_add(job->a + begin, job->b + begin, end - begin, job->out + begin);
}

static void add(struct device *device, const float *a, const float *b, size_t count, float *out)
{
    pool_run(cpu_of(device)->pool, count, TASK_FLOATS, add_task, &(struct binary_job){a, b, out});
}

static void gather(struct device *device, const float *from, const int *index, int rows, int width, float *to)
{
    (void)device;
    for (int row = 0; row < rows; row++, to += width)
        memcpy(to, from + (size_t)index[row] * (size_t)width, (size_t)width * sizeof *to);
}

static void scatter(struct device *device, const float *from, const int *index, int rows, int width, float *to)
{
    (void)device;
    for (int row = 0; row < rows; row++, from += width)
        memcpy(to + (size_t)index[row] * (size_t)width, from, (size_t)width * sizeof *to);
}

static void copy_rows(struct device *device, float *to, size_t to_stride, const float *from, size_t from_stride,
                      size_t rows, int width)
{
    (void)device;
    for (size_t row = 0; row < rows; row++)
        memcpy(to + row * to_stride, from + row * from_stride, (size_t)width * sizeof *to);
}

void rowwise_install(struct device *device)
{
    device->gate = apply_gate;
    device->gate_backward = gate_backward;
    device->copy_rows = copy_rows;
    device->norm = norm;
    device->norm_backward = norm_backward;
    device->rope_angles = rope_angles;
    device->rope = rope;
    device->swiglu = swiglu;
    device->swiglu_backward = swiglu_backward;
    device->add = add;
    device->gather = gather;
    device->scatter = scatter;
}
