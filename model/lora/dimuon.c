/* The rule treats each copy of each factor as a matrix by itself. A step copies a "batch" of them into the workspace,
 * computes there, and subtracts the result from the weights. So it reads and writes the weights and the momentum once.
 * A batch has the same factor of several layers and experts, and each launch and each collective covers all of it.
 *
 * If a factor is split by columns, the ranks of the stage go through its batches together, and add their terms of each
 * sum in rank order. Otherwise a rank has whole matrices, and every holder of one computes the same bits. A matrix's
 * bits do not depend on its batch, and so not on the number of stages. */
#include "model/lora/dimuon.h"

#include "base/progress.h"
#include "model/lora/dimuon_overflow.h"
#include "model/memory/bump_allocator.h"
#include "model/model.h"

#include <float.h>
#include <math.h>

/* A batch may take this share of the size of a rank's weights in fp32, or MIN_BATCH_BYTES if that is more. So a step
 * has a few dozen batches, however large the adapter is. A matrix that needs more is a batch by itself. */
#define BATCH_DIVISOR 8
#define MIN_BATCH_BYTES MIB
#define MAX_BATCH 2048 /* matrices */

#define SAFETY_FACTOR 1.01 /* keeps the singular values below 1 in spite of rounding */

enum { LEARNING_RATE, BETA1, CLIP_NORM };

/* The coefficients of Polar Express (arXiv 2505.16932), before the safety factor. */
static const double polar_express[][3] = {
    {8.28721201814563, -23.595886519098837, 17.300387312530933},
    {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
    {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
    {3.3184196573706015, -2.488488024314874, 0.51004894012372},
    {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
};

/* The shape of the matrices in the batches of a factor, as one rank has them. */
struct batch_shape {
    int rows, columns;
    int ranks;       /* among which the columns are split, or 1 */
    bool transposed; /* from the adapter's, so that the Gram matrix is over the smaller dimension */
};

/* The Gram matrix of a split factor is always over the LoRA rank, since only that is a sum over the ranks. Either side
 * gives the same rule, because p(x x') x = x p(x' x) for every polynomial p. */
static struct batch_shape shape_of(const struct lora_matrix *matrix, int lora_rank, int stage_size)
{
    int columns = matrix->columns.count;
    if ((size_t)columns < matrix->whole.width)
        return (struct batch_shape){lora_rank, columns, stage_size};
    return (struct batch_shape){MIN(lora_rank, columns), MAX(lora_rank, columns), 1, lora_rank > columns};
}

/* What a batch has in the workspace. */
struct batch {
    struct matrix_places places;
    struct matrix_batch x;     /* the momentum, and in the end the change of the weights */
    struct matrix_batch spare; /* like x; it first has the old momentum, and is also the workspace of `gram` */
    struct matrix_batch gram, polynomial, product, spare_square; /* [rows][rows] */
    struct line_scales scales;
    double *column_squares;

    /* Each rank's sums of squares: [count][rows] of the rows, and then [count] of the largest column. */
    double *exchanged;
    size_t exchanged_stride;
    int ranks;
};

/* Lays out a batch in `memory`, and returns its size in bytes. With NULL, it only measures. */
static size_t place_batch(struct batch *batch, struct batch_shape shape, int count, char *memory)
{
    struct bump_allocator allocator = {memory};
    struct matrix_batch x = {NULL, count, shape.rows, shape.columns}, square = {NULL, count, shape.rows, shape.rows};
    size_t rows = (size_t)count * (size_t)shape.rows, columns = (size_t)count * (size_t)shape.columns;
    *batch = (struct batch){.x = x, .spare = x, .ranks = shape.ranks};
    batch->places = (struct matrix_places){bump_alloc(&allocator, (size_t)count, sizeof(size_t)), shape.transposed};
    size_t x_size = MAX(matrix_batch_floats(x) * sizeof(float), gram_workspace(x));
    batch->x.data = bump_alloc(&allocator, x_size, 1);
    batch->spare.data = bump_alloc(&allocator, x_size, 1);
    struct matrix_batch *squares[] = {&batch->gram, &batch->polynomial, &batch->product, &batch->spare_square};
    for (size_t i = 0; i < COUNT_OF(squares); i++) {
        *squares[i] = square;
        squares[i]->data = bump_alloc(&allocator, matrix_batch_floats(square), sizeof(float));
    }
    batch->scales.rows = bump_alloc(&allocator, rows, sizeof(float));
    batch->scales.columns = bump_alloc(&allocator, columns, sizeof(float));
    batch->column_squares = bump_alloc(&allocator, columns, sizeof(double));
    size_t exchanged = (size_t)shape.ranks * (rows + (size_t)count) * sizeof(double);
    batch->exchanged_stride = tensors_part_stride(exchanged, shape.ranks) / sizeof(double);
    batch->exchanged = bump_alloc(&allocator, (size_t)shape.ranks * batch->exchanged_stride, sizeof(double));
    return allocator.used;
}

static size_t batch_size(struct batch_shape shape, int count)
{
    struct batch batch;
    return place_batch(&batch, shape, count, NULL);
}

/* Returns how many matrices fit in `size` bytes, but at least one. */
static int batch_capacity(struct batch_shape shape, size_t size)
{
    int low = 1, high = MAX_BATCH;
    while (low < high) {
        int middle = (low + high + 1) / 2;
        if (batch_size(shape, middle) <= size)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

struct workspace_search {
    int lora_rank, stage_size, layers;
    size_t budget, largest;
};

static void fit_slice(void *context, const struct lora_matrix *matrix)
{
    struct workspace_search *search = context;
    struct batch_shape shape = shape_of(matrix, search->lora_rank, search->stage_size);
    size_t most = (size_t)search->layers * (size_t)matrix->copies.count;
    int count = (int)MIN((size_t)batch_capacity(shape, search->budget), most);
    search->largest = MAX(search->largest, batch_size(shape, count));
}

static size_t workspace_size(const struct model_config *model, const struct lora_config *config,
                             const struct adapter_target *target)
{
    size_t weights = lora_largest_share(model, config, target->ranks, target->stages) * sizeof(float);
    struct workspace_search search = {config->rank, target->ranks / target->stages, model->layers,
                                      MAX(weights / BATCH_DIVISOR, MIN_BATCH_BYTES)};
    lora_visit_slices(model, config, search.stage_size, fit_slice, &search);
    return search.largest;
}

/* Returns where this rank puts its sums of squares. */
static double *own_squares(const struct model *model, const struct batch *batch)
{
    return batch->exchanged + (batch->ranks > 1 ? (size_t)model->shard.rank * batch->exchanged_stride : 0);
}

/* Returns all ranks' sums of squares. They are gathered and not summed, since the stage sums only fp32. */
static struct rank_arrays exchange_squares(const struct model *model, const struct batch *batch)
{
    if (batch->ranks > 1)
        tensors_all_gather(model->stage, batch->exchanged,
                           (size_t)batch->ranks * batch->exchanged_stride * sizeof(double));
    return (struct rank_arrays){batch->exchanged, batch->exchanged_stride, batch->ranks};
}

static void find_scales(const struct model *model, const struct batch *batch, struct matrix_batch old_momentum)
{
    struct device *device = model->device;
    size_t rows = (size_t)old_momentum.count * (size_t)old_momentum.rows;
    device->dimuon.sum_rows(device, old_momentum, (struct line_scales){0}, own_squares(model, batch));
    device->dimuon.sum_columns(device, old_momentum, batch->column_squares, own_squares(model, batch) + rows);
    struct rank_arrays all = exchange_squares(model, batch);
    struct line_squares squares = {all, {all.first + rows, all.stride, all.ranks}, batch->column_squares};
    device->dimuon.find_scales(device, old_momentum, &squares, batch->scales);
}

/* x = norm S(x) / |S(x)| */
static void scale_and_normalize(const struct model *model, const struct batch *batch, double norm)
{
    struct device *device = model->device;
    device->dimuon.sum_rows(device, batch->x, batch->scales, own_squares(model, batch));
    device->dimuon.normalize(device, batch->x, batch->scales, exchange_squares(model, batch), (float)norm);
}

static void swap(struct matrix_batch *a, struct matrix_batch *b)
{
    struct matrix_batch old_a = *a;
    *a = *b;
    *b = old_a;
}

static struct polynomial polynomial_of(const double *coefficients)
{
    return (struct polynomial){(float)(coefficients[0] / SAFETY_FACTOR),
                               (float)(coefficients[1] / pow(SAFETY_FACTOR, 3)),
                               (float)(coefficients[2] / pow(SAFETY_FACTOR, 5))};
}

/* Takes the steps [first, end) of Polar Express. A step is x = P x, where P is a polynomial of the Gram matrix R = x
 * x'. The next Gram matrix is then P R P, so several steps need only one Gram matrix and one product of x's size. */
static void take_polar_steps(const struct model *model, struct batch *batch, size_t first, size_t end)
{
    struct device *device = model->device;
    const struct dimuon_ops *ops = &device->dimuon;
    ops->gram(device, batch->x, batch->gram, batch->spare.data);
    if (batch->ranks > 1)
        tensors_sum(model->stage, batch->gram.data, DTYPE_F32, matrix_batch_floats(batch->gram));
    for (size_t step = first; step < end; step++) {
        ops->polynomial(device, batch->gram, polynomial_of(polar_express[step]), batch->polynomial);
        if (step + 1 < end) {
            ops->multiply(device, batch->polynomial, batch->gram, batch->spare_square);
            ops->multiply(device, batch->spare_square, batch->polynomial, batch->gram);
        }
        if (step > first)
            ops->multiply(device, batch->polynomial, batch->product, batch->spare_square);
        swap(&batch->product, step > first ? &batch->spare_square : &batch->polynomial);
    }
    ops->multiply(device, batch->product, batch->x, batch->spare);
    swap(&batch->x, &batch->spare);
}

/* The five steps multiply a small singular value by 1,000, and so a rounding error in the Gram matrix by a million.
 * Starting again from x after two steps makes that 1,000 twice, which is as accurate as five products with x. */
static void orthogonalize(const struct model *model, struct batch *batch)
{
    take_polar_steps(model, batch, 0, 2);
    take_polar_steps(model, batch, 2, COUNT_OF(polar_express));
}

/* Returns the Frobenius norm of the change of a matrix whose smaller dimension is r. */
static double step_norm(double learning_rate, size_t r)
{
    return learning_rate * sqrt((double)r) * pow((double)r / 32, 0.175);
}

/* The matrices of one factor that wait for their batch to fill. */
struct factor_step {
    struct adapter *adapter;
    struct momentum_update update; /* without its batches and their places */
    struct batch_shape shape;
    double norm; /* of each matrix's change */
    int count;
    size_t starts[MAX_BATCH];
};

static void step_batch(struct factor_step *step)
{
    struct device *device = step->adapter->device;
    const struct model *model = step->adapter->model;
    struct batch batch;
    place_batch(&batch, step->shape, step->count, step->adapter->workspace);
    device->upload(device, (void *)batch.places.starts, step->starts, (size_t)step->count * sizeof *step->starts);
    step->count = 0;

    struct momentum_update update = step->update;
    update.places = batch.places;
    update.before = batch.spare;
    update.after = batch.x;
    device->dimuon.update_momentum(device, &update);
    progress_advance();
    if (step->norm == 0)
        return;
    find_scales(model, &batch, update.before);
    scale_and_normalize(model, &batch, 1 / SAFETY_FACTOR);
    orthogonalize(model, &batch);
    scale_and_normalize(model, &batch, step->norm);
    device->dimuon.subtract(device, adapter_weights(step->adapter), batch.places, batch.x);
}

static bool is_same_factor(const struct lora_matrix *a, const struct lora_matrix *b)
{
    return a->block == b->block && a->index == b->index && a->is_b == b->is_b;
}

/* Steps every copy of the factor `first`, and of the same factor of all later layers. */
static void step_factor(struct adapter *adapter, const struct momentum_update *update, double learning_rate,
                        const struct lora_matrix *first)
{
    const struct lora_layout *layout = &adapter->layout;
    struct factor_step step = {adapter, *update, shape_of(first, layout->lora_rank, adapter->model->shard.ranks),
                               step_norm(learning_rate, MIN((size_t)layout->lora_rank, first->whole.width))};
    int capacity = batch_capacity(step.shape, adapter->workspace_size);
    if (step.shape.ranks > 1) /* their slices may differ in width */
        capacity = collective_minimum(adapter->model->stage, capacity);
    size_t floats = (size_t)step.shape.rows * (size_t)step.shape.columns;
    for (const struct lora_matrix *matrix = first; matrix < layout->matrices + layout->matrix_count; matrix++) {
        for (int copy = 0; is_same_factor(matrix, first) && copy < matrix->copies.count; copy++) {
            step.starts[step.count++] = matrix->held.first + (size_t)copy * floats;
            if (step.count == capacity)
                step_batch(&step);
        }
    }
    if (step.count > 0)
        step_batch(&step);
}

static enum overflow take_step(struct adapter *adapter, const struct optimizer_step *step, double norm)
{
    const double *settings = step->settings.values;
    const struct lora_layout *layout = &adapter->layout;
    struct momentum_update update = {
        .momentum = adapter_state(adapter, 0),
        .gradient = adapter->gradient,
        .gradient_scale = optimizer_clip_scale(settings[CLIP_NORM], norm),
        .beta1 = (float)settings[BETA1],
        .one_minus_beta1 = (float)(1 - settings[BETA1]),
    };
    enum overflow overflow =
        dimuon_overflow_check(adapter, &update, norm, step_norm(settings[LEARNING_RATE], (size_t)layout->lora_rank));
    if (overflow != OVERFLOW_NONE)
        return overflow;
    bool done[MAX_BLOCKS][MAX_BLOCK_TENSORS][2] = {0};
    for (const struct lora_matrix *matrix = layout->matrices; matrix < layout->matrices + layout->matrix_count;
         matrix++) {
        if (!done[matrix->block][matrix->index][matrix->is_b])
            step_factor(adapter, &update, settings[LEARNING_RATE], matrix);
        done[matrix->block][matrix->index][matrix->is_b] = true;
    }
    return OVERFLOW_NONE;
}

const struct optimizer_kind dimuon_optimizer = {
    .name = "dimuon",
    .version = 1,
    .state_name = "Dimuon's momentum",
    .step_sizes = "learning_rate",
    .settings =
        {
            [LEARNING_RATE] = {"learning_rate", NAN, 0, FLT_MAX, "finite and not negative"},
            [BETA1] = {"beta1", 0.9, 0, 1, "at least 0 and below 1"},
            [CLIP_NORM] = {"grad_clip_norm", 0, -DBL_MAX, INFINITY, "finite"},
        },
    .state_arrays = 1,
    .workspace_size = workspace_size,
    .step = take_step,
};
