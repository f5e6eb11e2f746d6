/* The short causal convolution before a scan, with its silu and head norms (`struct convolution`).
 *
 * The unit of work is one head in one tree of scan ranges. The forward pass goes through the tree's rows in order, and
 * sums each row's taps from oldest to newest. The backward pass goes through them in reverse, so children come before
 * their parent. */
#include "kernels/cpu/ops/recurrence.h"

#define HISTORY (CONVOLUTION_TAPS - 1) /* the number of earlier rows that a row reads */

struct convolution_args {
    const struct convolution *op;
    struct tensor dy; /* omitted in the forward pass */
};

/* The channels [first, first + size) of one head. `weights` and `zeros` are on the task's stack. */
struct head {
    const struct convolution *op;
    size_t first, size, padded;
    bool normalized;
    float *weights;     /* [CONVOLUTION_TAPS + 1][padded]: each tap's, and then the biases */
    const float *zeros; /* [padded]: the input before the start of a sequence */
};

/* Switches to head `index`, and transposes its weights so that each tap's are contiguous. */
static void head_select(struct head *head, int index)
{
    struct convolved_head chosen = convolved_head_at(head->op, index);
    head->first = (size_t)chosen.first_channel;
    head->size = (size_t)chosen.size;
    head->normalized = chosen.normalized;
    for (size_t tap = 0; tap < CONVOLUTION_TAPS; tap++)
        for (size_t i = 0; i < head->padded; i++)
            head->weights[tap * head->padded + i] = i < head->size ? chosen.weights[i * CONVOLUTION_TAPS + tap] : 0;
    for (size_t i = 0; i < head->padded; i++)
        head->weights[CONVOLUTION_TAPS * head->padded + i] = chosen.biases && i < head->size ? chosen.biases[i] : 0;
}

/* Returns the head's channels in one row of a state, or of a state's gradient. Both are [HISTORY][channels]. */
static float *state_row(const struct head *head, float *state, size_t row)
{
    return state + row * (size_t)head->op->x.width + head->first;
}

/* Points inputs[tap] at what each tap reads for `row` of range `index`: a row of x, a saved state, or zeros. */
INLINE void find_inputs(const struct head *head, int index, int row, const float *inputs[CONVOLUTION_TAPS])
{
    const struct convolution *op = head->op;
    for (int tap = 0; tap < CONVOLUTION_TAPS; tap++) {
        struct scan_row source = scan_row_before(op->recurrence.ranges, index, row, HISTORY - tap);
        if (source.row >= 0) {
            inputs[tap] = tensor_floats(op->x, (size_t)source.row) + head->first;
        } else {
            float *state = scan_initial_state(op->states, &op->recurrence.ranges[source.range]);
            int state_index = HISTORY + source.row;
            inputs[tap] = state ? state_row(head, state, (size_t)state_index) : head->zeros;
        }
    }
}

INLINE vec weighted_sum(const struct head *head, const float *const inputs[CONVOLUTION_TAPS], size_t i)
{
    vec sum = vec_load(head->weights + CONVOLUTION_TAPS * head->padded + i);
    UNROLLED
    for (size_t tap = 0; tap < CONVOLUTION_TAPS; tap++)
        sum = vec_fma(vec_load(head->weights + tap * head->padded + i),
                      vec_load_partial(inputs[tap] + i, head->size - i), sum);
    return sum;
}

static void forward_range(struct head head, int index)
{
    const struct convolution *op = head.op;
    const struct scan_range *range = &op->recurrence.ranges[index];
    float *final = scan_final_state(op->states, range);
    for (int row = range->first_row, last = row + range->rows - 1; row <= last; row++) {
        const float *inputs[CONVOLUTION_TAPS];
        float *y = tensor_floats(op->y, (size_t)row) + head.first;
        find_inputs(&head, index, row, inputs);
        for (size_t i = 0; i < head.size; i += LANES) {
            vec sum = weighted_sum(&head, inputs, i);
            vec_store_partial(y + i, head.size - i, vec_mul(sum, vec_sigmoid(sum)));
        }
        if (head.normalized)
            row_scale(y, head.size, head_inverse_rms(y, head.size, op->epsilon), y);
        for (size_t i = 0; row == last && final && i < HISTORY; i++)
            memcpy(state_row(&head, final, i), inputs[i + 1], head.size * sizeof(float));
    }
}

/* Backpropagates one row's `dy` through the norm and silu, in place, which leaves the gradient of the weighted sums. */
INLINE void activation_backward(const struct head *head, int index, int row, float *dy)
{
    const float *inputs[CONVOLUTION_TAPS];
    float silus[head->padded], derivatives[head->padded];
    find_inputs(head, index, row, inputs);
    for (size_t i = 0; i < head->size; i += LANES) {
        vec sum = weighted_sum(head, inputs, i), gate_value = vec_sigmoid(sum);
        vec_store(silus + i, vec_mul(sum, gate_value));
        vec_store(derivatives + i, vec_silu_derivative(sum, gate_value));
    }
    if (head->normalized)
        head_norm_backward(silus, head->size, head_inverse_rms(silus, head->size, head->op->epsilon), dy);
    for (size_t i = 0, left = head->size; i < head->size; i += LANES, left -= LANES)
        vec_store_partial(dy + i, left, vec_mul(vec_load_partial(dy + i, left), vec_load(derivatives + i)));
}

/* Returns an inner range's slot in the workspace, which holds the gradient of the range's last HISTORY inputs. */
static float *slot_at(const struct convolution *op, int slot)
{
    return (float *)op->workspace + (size_t)slot * convolution_state_floats(op->shape);
}

/* Replaces a range's rows of x with their gradients, from last to first, so that each row is overwritten only after all
 * rows that read it. `window` holds what the rows done so far contribute to the gradients of the HISTORY rows before
 * them. It starts as the sum of the final windows of the ranges that continue this one: the children have added theirs
 * to the range's slot, and later row chunks to the gradient of its cut. */
static void backward_range(struct head head, int index, struct tensor dy)
{
    const struct convolution *op = head.op;
    const struct scan_range *range = &op->recurrence.ranges[index];
    _Alignas(64) float window[HISTORY][head.padded];
    memset(window, 0, sizeof window);
    for (size_t i = 0; range->slot >= 0 && i < HISTORY; i++)
        memcpy(window[i], state_row(&head, slot_at(op, range->slot), i), head.size * sizeof(float));
    float *later_windows = scan_at_cut(op->states.carried_gradients, range->outgoing_cut);
    for (size_t i = 0; later_windows && i < HISTORY; i++)
        row_add(window[i], state_row(&head, later_windows, i), head.size, window[i]);
    for (int row = range->first_row + range->rows - 1; row >= range->first_row; row--) {
        float *dsums = tensor_floats(dy, (size_t)row) + head.first,
              *dx = tensor_floats(op->x, (size_t)row) + head.first;
        activation_backward(&head, index, row, dsums);
        for (size_t i = 0, left = head.size; i < head.size; i += LANES, left -= LANES) {
            vec dsum = vec_load_partial(dsums + i, left), later = vec_zero();
            UNROLLED
            for (size_t tap = 0; tap < HISTORY; tap++) {
                vec total = vec_fma(vec_load(head.weights + tap * head.padded + i), dsum, later);
                later = vec_load(window[tap] + i);
                vec_store(window[tap] + i, total);
            }
            vec_store_partial(dx + i, left, vec_fma(vec_load(head.weights + HISTORY * head.padded + i), dsum, later));
        }
    }
    float *total = range->parent >= 0 ? slot_at(op, op->recurrence.ranges[range->parent].slot)
                                      : scan_at_cut(op->states.carried_gradients, range->incoming_cut);
    for (size_t i = 0; total && i < HISTORY; i++)
        row_add(state_row(&head, total, i), window[i], head.size, state_row(&head, total, i));
}

static void heads_task(const void *argument, size_t begin, size_t end, int thread)
{
    (void)thread;
    const struct convolution_args *args = argument;
    const struct recurrence *recurrence = &args->op->recurrence;
    size_t padded = ROUND_UP((size_t)MAX(args->op->shape.heads.size, CONVOLVED_VALUE_SIZE), LANES);
    size_t trees = (size_t)recurrence->tree_count;
    _Alignas(64) float weights[(CONVOLUTION_TAPS + 1) * padded], zeros[padded];
    memset(zeros, 0, sizeof zeros);
    struct head head = {args->op, .padded = padded, .weights = weights, .zeros = zeros};
    for (size_t task = begin; task < end; task++) {
        if (task == begin || task % trees == 0)
            head_select(&head, (int)(task / trees));
        int first = recurrence->tree_starts[task % trees], count = recurrence->tree_starts[task % trees + 1] - first;
        for (int i = 0; i < count; i++) {
            if (args->dy.data)
                backward_range(head, first + count - 1 - i, args->dy);
            else
                forward_range(head, first + i);
        }
    }
}

static void run_heads(struct device *device, const struct convolution *op, struct tensor dy)
{
    size_t trees = (size_t)op->recurrence.tree_count, mean_rows = CEIL_DIV((size_t)op->x.rows, trees);
    thread_pool_run(cpu_of(device)->thread_pool, trees * (size_t)convolved_head_count(op->shape),
                    rows_per_task((mean_rows + LANES) * CONVOLVED_VALUE_SIZE), heads_task,
                    &(struct convolution_args){op, dy});
}

static size_t convolution_workspace(const struct device *device, const struct convolution *op, bool backward)
{
    (void)device;
    return backward ? (size_t)op->recurrence.slot_count * convolution_state_floats(op->shape) * sizeof(float) : 0;
}

static void convolve(struct device *device, const struct convolution *op)
{
    run_heads(device, op, (struct tensor){0});
}

static void convolve_backward(struct device *device, const struct convolution *op, struct tensor dy)
{
    if (op->recurrence.slot_count > 0)
        memset(op->workspace, 0, convolution_workspace(device, op, true));
    run_heads(device, op, dy);
}

void convolution_install(struct recurrence_ops *ops)
{
    ops->convolution_workspace = convolution_workspace;
    ops->convolve = convolve;
    ops->convolve_backward = convolve_backward;
}
