/* The operations of which model/lora/dimuon.c builds a step of the Dimuon optimizer.
 *
 * Each works on a batch of fp32 matrices of one shape. The bits of a matrix's result depend on that shape, but not on
 * the rest of the batch. Sums of squares are in double precision, in which the square of a float neither overflows nor
 * vanishes. */
#pragma once

#include "kernels/tensor.h"

#include <math.h>
#include <stdbool.h>

struct device;

/* [count][rows][columns], without padding. No size is zero. */
struct matrix_batch {
    float *data;
    int count, rows, columns;
};

static inline HOST_DEVICE size_t matrix_batch_stride(struct matrix_batch batch)
{
    return (size_t)batch.rows * (size_t)batch.columns;
}

static inline HOST_DEVICE size_t matrix_batch_floats(struct matrix_batch batch)
{
    return (size_t)batch.count * matrix_batch_stride(batch);
}

/* Where the matrices of a batch lie in an adapter's arrays. */
struct matrix_places {
    const size_t *starts; /* [count]: the index of each matrix's first element */
    bool transposed;      /* the arrays have each matrix as [columns][rows] */
};

/* Returns where a matrix of the batch has the element that is number `element` of that matrix in the arrays. */
static inline HOST_DEVICE size_t matrix_places_index(struct matrix_places places, struct matrix_batch batch,
                                                     size_t element)
{
    size_t rows = (size_t)batch.rows;
    return places.transposed ? element % rows * (size_t)batch.columns + element / rows : element;
}

/* For the batch's matrices, momentum = beta1 * momentum + one_minus_beta1 * gradient_scale * gradient, and the gradient
 * is zeroed. Each element of the momentum, which may be in mapped memory, is read and written once. */
struct momentum_update {
    float *momentum, *gradient;
    struct matrix_places places;
    float gradient_scale, beta1, one_minus_beta1;
    struct matrix_batch before, after; /* these get the old and the new momentum */
};

/* A scale for each row and for each column of a batch. S(x) is x with every element multiplied by both of its scales.
 */
struct line_scales {
    float *rows;    /* [count][rows] */
    float *columns; /* [count][columns] */
};

/* One array from each of the ranks among which a batch's columns are split, or just one array if they are not. */
struct rank_arrays {
    const double *first;
    size_t stride; /* elements from one rank's array to the next */
    int ranks;
};

static inline HOST_DEVICE double rank_arrays_sum(struct rank_arrays arrays, size_t index)
{
    double sum = 0;
    for (int rank = 0; rank < arrays.ranks; rank++)
        sum += arrays.first[(size_t)rank * arrays.stride + index];
    return sum;
}

static inline HOST_DEVICE double rank_arrays_max(struct rank_arrays arrays, size_t index)
{
    double largest = 0;
    for (int rank = 0; rank < arrays.ranks; rank++)
        largest = fmax(largest, arrays.first[(size_t)rank * arrays.stride + index]);
    return largest;
}

/* The sums of squares of a batch's rows and columns. */
struct line_squares {
    struct rank_arrays rows;            /* [count][rows]: from each rank's sum_rows */
    struct rank_arrays largest_columns; /* [count]: from each rank's sum_columns */
    const double *columns;              /* [count][columns]: from this rank's sum_columns */
};

/* Returns the scale of a row or a column from its sum of squares, and the largest sum of any row or column. */
static inline HOST_DEVICE float dimuon_line_scale(double squares, double largest)
{
    return largest > 0 ? 1 / sqrtf(sqrtf((float)(squares / largest) + 1e-4F)) : 1;
}

/* Returns the square root of the multiplier that gives a matrix with this sum of squares the Frobenius norm `norm`, or
 * 0 if the matrix is zero. The multiplier itself may be out of fp32's range, so the root is applied twice. */
static inline HOST_DEVICE float dimuon_root_multiplier(double squares, float norm)
{
    return squares > 0 ? (float)sqrt(norm / sqrt(squares)) : 0;
}

/* constant + linear x + quadratic x^2 */
struct polynomial {
    float constant, linear, quadratic;
};

/* A Gram matrix is the sum of one term for each GRAM_COLUMNS columns, so that even one wide matrix keeps a device busy,
 * and no sum in fp32 is long. */
#define GRAM_COLUMNS 1024

static inline HOST_DEVICE int gram_terms(struct matrix_batch x)
{
    return (x.columns - 1) / GRAM_COLUMNS + 1;
}

/* Returns the bytes of the workspace of `gram`, which are the same on every device. */
static inline size_t gram_workspace(struct matrix_batch x)
{
    size_t terms = gram_terms(x) > 1 ? (size_t)gram_terms(x) : 0;
    return (size_t)x.count * terms * (size_t)x.rows * (size_t)x.rows * sizeof(float);
}

/* No `out` may overlap an input. */
struct dimuon_ops {
    void (*update_momentum)(struct device *device, const struct momentum_update *op);

    /* Subtracts the batch from its matrices in `weights`. */
    void (*subtract)(struct device *device, float *weights, struct matrix_places places, struct matrix_batch x);

    /* Sets sums[count][rows] to the sum of squares of each row of S(x), or of x itself if the scales are NULL. */
    void (*sum_rows)(struct device *device, struct matrix_batch x, struct line_scales scales, double *sums);

    /* Sets sums[count][columns] to the sum of squares of each column, and largest[count] to each matrix's largest. */
    void (*sum_columns)(struct device *device, struct matrix_batch x, double *sums, double *largest);

    /* Sets each scale by dimuon_line_scale. Only the shape of x is used. */
    void (*find_scales)(struct device *device, struct matrix_batch x, const struct line_squares *squares,
                        struct line_scales out);

    /* Sets each matrix to norm * S(x) / |S(x)| in the Frobenius norm, or leaves it zero. `row_squares` are each rank's
     * sum_rows with the same scales. */
    void (*normalize)(struct device *device, struct matrix_batch x, struct line_scales scales,
                      struct rank_arrays row_squares, float norm);

    /* These set each matrix of `out` to x x', to a b, and to a polynomial of the square matrix x. */
    void (*gram)(struct device *device, struct matrix_batch x, struct matrix_batch out, void *workspace);
    void (*multiply)(struct device *device, struct matrix_batch a, struct matrix_batch b, struct matrix_batch out);
    void (*polynomial)(struct device *device, struct matrix_batch x, struct polynomial polynomial,
                       struct matrix_batch out);
};
