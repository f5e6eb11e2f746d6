/* The harness that checks the kernels, for `tinkerd selftest` and for the unit tests.
 *
 * A check is a function that builds its cases, runs them on the harness's device and records results. A front end
 * (selftest.c, or tests/unit/test_kernels.c) runs it with the same random numbers on the device under test and on the
 * reference, and then compares the two lists of results. The reference is the portable CPU kernels on one thread. In
 * the unit tests, the reference also records what plain formulas give (formula.h), which checks the portable kernels
 * too. With large shapes, a check is timed and its results are not compared. harness_same_bits() applies in every mode.
 *
 * docs/contributing.md says how to add a check. This folder needs no library but libm, so that the unit tests are easy
 * to build for another processor. */
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "kernels/device.h"

struct communicator;

/* One execution of one check on one device. The front end sets the first two groups of fields, and zeroes the rest. */
struct harness {
    struct device *device;
    bool is_reference;
    int large;                              /* the size that large shapes scale with, or 0 for the small shapes */
    bool unit_test;                         /* formulas are checked too; the device's memory must be the host's */
    uint64_t seed;                          /* of the random inputs; must be the same as the reference's */
    size_t (*stride)(int width);            /* elements from one row of a new tensor to the next */
    void (*fatal)(const char *format, ...); /* reports a failure such as a lack of memory, and does not return */

    struct communicator *ranks; /* NULL in the unit tests, and for the reference, which stands for all the ranks */
    int rank_count;
    int (*collective_minimum)(struct communicator *ranks, int value); /* needed only with large shapes */

    uint64_t draws; /* random numbers used so far */
    struct buffer allocations, results;
    struct arena arena;
    const char *bits_differ; /* the file and line of a harness_same_bits() that failed, or NULL */
    int repeats;             /* calls of harness_repeat() in the current loop */
    double started;          /* when that loop's warm-up ended */
    double seconds, work;    /* of one iteration of each timed loop, summed over the loops */
};

enum check_scope {
    SMALL_SHAPES,    /* the default: both front ends run the check, but never with large shapes */
    ALL_SHAPES,      /* `tinkerd selftest` calls the check again with large shapes, unless it is given --quick */
    UNIT_TESTS_ONLY, /* cases for the CPU's tiles and vector tails, which may read the device's memory directly */
};

struct check {
    /* Users give this to `tinkerd selftest`, so it must not change. A name that ends in "-aligned" promises shapes like
     * a real model's: the tests count a GPU's memory accesses in those checks, and the unit tests skip them. */
    const char *name;
    void (*run)(struct harness *h);
    enum check_scope scope;
    const char *unit; /* of the work that the check times: "B" for bytes, "FLOP", or NULL */
};

/* Each table ends with an empty row. KERNEL_CHECKS has the order in which they run. */
extern const struct check linear_checks[], routing_checks[], attention_checks[], page_checks[], rope_checks[],
    indexer_checks[], recurrence_checks[], row_checks[], logit_checks[];
extern const struct check activation_checks[];
extern const struct check latent_checks[];
extern const struct check attention_chunk_checks[];
extern const struct check stream_checks[], ngram_checks[];
extern const struct check dimuon_checks[];
extern const struct check vision_checks[];
extern const struct check summary_checks[], penalty_checks[];
#define KERNEL_CHECKS                                                                                             \
    linear_checks, activation_checks, routing_checks, attention_checks, page_checks, rope_checks, indexer_checks, \
        attention_chunk_checks, latent_checks, recurrence_checks, row_checks, stream_checks, ngram_checks,        \
        vision_checks, logit_checks, summary_checks, penalty_checks, dimuon_checks

/* The result that is furthest from the reference's. */
struct harness_error {
    double share;      /* of its tolerance, so that more than 1 is a failure */
    const char *where; /* the file and line that recorded it */
    int index;         /* among the check's results */
};

struct harness_error harness_error(const struct harness *h, const struct harness *reference);

/* Frees all that the functions below have allocated. */
void harness_end(struct harness *h);

/* Memory. The first function returns zeroed host memory, and the others return device memory. */

void *harness_host(struct harness *h, size_t count, size_t size);
float *harness_zeros(struct harness *h, size_t count);
void *harness_nans(struct harness *h, size_t size); /* every byte is 0xff */
void *harness_upload(struct harness *h, const void *host, size_t count, size_t size);

/* Random inputs, in [-1, 1). They are exact in bf16, so that every device gets the same ones, except in the unit
 * tests, where they use all the bits of fp32. */

float harness_random(struct harness *h);
float *harness_floats(struct harness *h, size_t count);

/* Tensors have NaNs between their rows. A scaled tensor is fp32, with random elements in [-scale, scale). */
struct tensor harness_tensor(struct harness *h, enum dtype dtype, int rows, int width);
struct tensor harness_activations(struct harness *h, int rows, int width);
struct tensor harness_scaled(struct harness *h, int rows, int width, float scale);

/* Returns a tensor of NaNs. */
struct tensor harness_blank(struct harness *h, enum dtype dtype, int rows, int width);

/* Returns a copy of whole rows, followed by `padding` rows of NaNs. */
struct tensor harness_copy(struct harness *h, struct tensor from, int padding);

/* Fills in matrices whose types, formats and shapes are given. They are packed end to end, each `experts` times over.
 * `plain[i]` gets the elements of matrix i in host memory, as [experts * outputs][inputs]. */
void harness_matrices(struct harness *h, struct matrix *matrices, struct tensor *plain, int count, int experts);

/* The prefix trees of a batch. The segments and their lists of pages are on the host, and `descendants` need not be
 * set. The checks write a segment as {first row, rows, position, parent}. */
struct forest {
    const struct segment *segments;
    int count;
    int padding;    /* rows to add after the segments' own, with as many empty segments */
    int chunk_rows; /* if not 0, a check also computes the rows in row chunks of this size, which have no padding */
};

/* Returns the number of rows without the padding. */
int forest_rows(struct forest forest);

/* Returns the row of the token before a row's, or -1. It reads the segments, and so does not rely on scan ranges. */
int forest_row_before(struct forest forest, int row);

/* These describe a batch to the device: to attention and routing, and to the recurrent operations. */
const struct batch_description *harness_batch(struct harness *h, struct forest forest);
struct recurrence harness_scan_ranges(struct harness *h, struct forest forest);

/* Describes the row chunk that starts at `first_row` to the recurrent operations. */
struct recurrence harness_chunk_scan_ranges(struct harness *h, struct forest forest, int first_row);

/* Results. A tolerance is a share of the largest element that the reference recorded. */

enum precision {
    EXACT,
    FP32,
    ACTIVATIONS, /* that of the device's activations, for results that are stored as such or computed from such */
    FORMULA,     /* that of fp32 against a formula in double precision */
};

struct harness_result {
    const float *values; /* on the host */
    size_t count;
    enum precision precision;
    const char *where;
    double scale; /* if not 0, the tolerance is a share of this instead */
};

#define HARNESS_QUOTE(text) #text
#define HARNESS_LINE(line) HARNESS_QUOTE(line)
#define HARNESS_WHERE __FILE__ ":" HARNESS_LINE(__LINE__)

/* Records a tensor, to be compared with the reference's. */
#define harness_record(...) harness_record_at(HARNESS_WHERE, __VA_ARGS__)
void harness_record_at(const char *where, struct harness *h, struct tensor values, enum precision precision);

/* Records a list in host memory, which must equal the reference's. */
#define harness_record_integers(...) harness_record_integers_at(HARNESS_WHERE, __VA_ARGS__)
void harness_record_integers_at(const char *where, struct harness *h, const int32_t *host, size_t count);

/* Requires two tensors of one device to have the same bits. */
#define harness_same_bits(...) harness_same_bits_at(HARNESS_WHERE, __VA_ARGS__)
void harness_same_bits_at(const char *where, struct harness *h, struct tensor a, struct tensor b);

void harness_add_result(struct harness *h, struct harness_result result);

/* Returns a tensor's elements in host memory, without the gaps between its rows. */
float *harness_download(struct harness *h, struct tensor tensor);

/* The condition of a loop that is timed. With small shapes it is true once. `work` is what one iteration does, in the
 * check's unit. */
bool harness_repeat(struct harness *h, double work);
