/* To match PyTorch, the width is resized first and then the height, each pass rounds to bytes, a side that keeps its
 * length has no pass, and the weights are 16-bit integers with as many fraction bits as a pass's largest allows.
 *
 * Both passes are weighted sums of lines of bytes, which compilers vectorize. For the height, a line is a row. For the
 * width, a band of rows is first transposed, so that a line is one column of the band. */
#include "image/resize.h"

#include "base/memory.h"
#include "base/progress.h"

#include <math.h>
#include <string.h>

#define CUBIC_RADIUS 2.0
#define MAX_FRACTION_BITS 22 /* so that a sum of weighted bytes fits 32 bits */
#define BAND_ROWS 16
#define LANES ((size_t)BAND_ROWS * IMAGE_CHANNELS)

/* The inputs that contribute to one output. */
struct span {
    int first, count;
};

/* The resizing of one side. */
struct filter {
    int max_count, fraction_bits;
    struct span *spans; /* [outputs], or NULL if the side keeps its length */
    int16_t *weights;   /* [outputs][max_count] */
};

/* Keys' cubic convolution kernel, with a = -0.5. */
static double cubic(double x)
{
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Writes one output's weights, which sum to 1. `scale` is the number of inputs for each output. When shrinking, the
 * kernel is stretched by that much, which is the antialiasing. */
static struct span exact_weights(int output, int inputs, double scale, int max_count, double *weights)
{
    double stretch = MAX(scale, 1.0), radius = CUBIC_RADIUS * stretch, center = scale * (output + 0.5);
    int first = MAX((int)floor(center - radius + 0.5), 0), end = MIN((int)floor(center + radius + 0.5), inputs);
    struct span span = {first, MIN(end - first, max_count)};
    double inverse = 1 / stretch, total = 0;
    for (int i = 0; i < span.count; i++) {
        weights[i] = cubic((first + i - center + 0.5) * inverse);
        total += weights[i];
    }
    for (int i = 0; i < span.count; i++)
        weights[i] /= total;
    return span;
}

static bool filter_init(struct filter *filter, int inputs, int outputs, struct arena *arena, struct error *err)
{
    *filter = (struct filter){.max_count = 1};
    if (inputs == outputs)
        return true;
    double scale = (double)inputs / outputs;
    int max_count = filter->max_count = MIN(2 * (int)ceil(CUBIC_RADIUS * MAX(scale, 1.0)) + 1, inputs);
    double *exact = arena_new(arena, max_count, sizeof *exact, err);
    if (!exact || !(filter->spans = arena_new(arena, outputs, sizeof *filter->spans, err)) ||
        !(filter->weights = arena_new(arena, outputs, max_count * sizeof *filter->weights, err)))
        return false;
    double largest = 0;
    for (int output = 0; output < outputs; output++) {
        filter->spans[output] = exact_weights(output, inputs, scale, max_count, exact);
        for (int i = 0; i < filter->spans[output].count; i++)
            largest = MAX(largest, exact[i]);
    }
    while (filter->fraction_bits < MAX_FRACTION_BITS && round(ldexp(largest, filter->fraction_bits + 1)) <= INT16_MAX)
        filter->fraction_bits++;
    for (int output = 0; output < outputs; output++) {
        struct span span = exact_weights(output, inputs, scale, max_count, exact);
        for (int i = 0; i < span.count; i++)
            filter->weights[(size_t)output * max_count + i] = (int16_t)round(exact[i] * (1 << filter->fraction_bits));
    }
    return true;
}

/* Computes LANES bytes of one output. `lines` points at those of its first input. */
static void filter_apply(const struct filter *filter, int output, const uint8_t *restrict lines, size_t line_step,
                         uint8_t *restrict out)
{
    const int16_t *weights = filter->weights + (size_t)output * filter->max_count;
    int count = filter->spans[output].count, bits = filter->fraction_bits;
    int32_t sums[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        sums[lane] = 1 << (bits - 1);
    for (int i = 0; i < count; i++, lines += line_step)
        for (size_t lane = 0; lane < LANES; lane++)
            sums[lane] += weights[i] * (int16_t)lines[lane];
    for (size_t lane = 0; lane < LANES; lane++) {
        int16_t value = (int16_t)(sums[lane] >> bits);
        out[lane] = (uint8_t)MIN(MAX(value, 0), UINT8_MAX);
    }
}

static void copy_pixels(uint8_t *to, ptrdiff_t to_step, const uint8_t *from, ptrdiff_t from_step, int count)
{
    for (int i = 0; i < count; i++)
        memcpy(to + i * to_step, from + i * from_step, IMAGE_CHANNELS);
}

struct resizer {
    struct image_view source;
    struct image_size size;
    struct filter horizontal, vertical;
    uint8_t *band; /* [source.size.width][BAND_ROWS][IMAGE_CHANNELS] */

    /* The source's rows from first_row up to end_row, at their new width. They slide down the image. */
    uint8_t *window; /* [capacity][row_step] */
    size_t row_step; /* a multiple of LANES */
    int capacity, first_row, end_row;
};

/* Writes up to BAND_ROWS of the source's rows at their new width. */
static void resize_band(const struct resizer *resizer, int first_row, int rows, uint8_t *out)
{
    struct image_view source = resizer->source;
    const uint8_t *in = source.origin + first_row * source.row_step;
    ptrdiff_t out_step = (ptrdiff_t)resizer->row_step;
    if (!resizer->horizontal.spans) {
        for (int row = 0; row < rows; row++)
            copy_pixels(out + row * out_step, IMAGE_CHANNELS, in + row * source.row_step, source.column_step,
                        source.size.width);
        return;
    }
    for (int x = 0; x < source.size.width; x++)
        copy_pixels(resizer->band + x * LANES, IMAGE_CHANNELS, in + x * source.column_step, source.row_step, rows);
    for (int x = 0; x < resizer->size.width; x++) {
        uint8_t column[LANES];
        filter_apply(&resizer->horizontal, x, resizer->band + resizer->horizontal.spans[x].first * LANES, LANES,
                     column);
        copy_pixels(out + (size_t)x * IMAGE_CHANNELS, out_step, column, IMAGE_CHANNELS, rows);
    }
}

/* Slides the window until it holds these rows, and returns the first. Spans never move up. */
static const uint8_t *window_rows(struct resizer *resizer, struct span span)
{
    size_t step = resizer->row_step;
    while (resizer->end_row < span.first + span.count) {
        int rows = MIN(BAND_ROWS, resizer->source.size.height - resizer->end_row);
        if (resizer->end_row + rows - resizer->first_row > resizer->capacity) {
            memmove(resizer->window, resizer->window + (span.first - resizer->first_row) * step,
                    (resizer->end_row - span.first) * step);
            resizer->first_row = span.first;
        }
        resize_band(resizer, resizer->end_row, rows, resizer->window + (resizer->end_row - resizer->first_row) * step);
        resizer->end_row += rows;
        progress_advance_if_watched();
    }
    return resizer->window + (span.first - resizer->first_row) * step;
}

static void resize_rows(struct resizer *resizer, uint8_t *pixels)
{
    size_t row_size = (size_t)resizer->size.width * IMAGE_CHANNELS;
    for (int y = 0; y < resizer->size.height; y++, pixels += row_size) {
        if (!resizer->vertical.spans) {
            memcpy(pixels, window_rows(resizer, (struct span){y, 1}), row_size);
            continue;
        }
        const uint8_t *rows = window_rows(resizer, resizer->vertical.spans[y]);
        size_t done = 0;
        for (; done + LANES <= row_size; done += LANES)
            filter_apply(&resizer->vertical, y, rows + done, resizer->row_step, pixels + done);
        if (done < row_size) {
            uint8_t rest[LANES];
            filter_apply(&resizer->vertical, y, rows + done, resizer->row_step, rest);
            memcpy(pixels + done, rest, row_size - done);
        }
        progress_advance_if_watched();
    }
}

bool resize_bicubic(struct image_view source, struct image_size size, uint8_t *pixels, struct error *err)
{
    /* An odd multiple keeps the rows of a band from falling into the same sets of the processor's cache. */
    size_t row_step = (CEIL_DIV((size_t)size.width * IMAGE_CHANNELS, LANES) | 1) * LANES;
    struct resizer resizer = {.source = source, .size = size, .row_step = row_step};
    struct arena arena = {0};
    bool ok = filter_init(&resizer.horizontal, source.size.width, size.width, &arena, err) &&
              filter_init(&resizer.vertical, source.size.height, size.height, &arena, err);
    if (ok) {
        resizer.capacity = MIN(2 * resizer.vertical.max_count + BAND_ROWS, source.size.height);
        ok = (resizer.band = arena_new(&arena, resizer.horizontal.spans ? source.size.width : 0, LANES, err)) &&
             (resizer.window = arena_new(&arena, resizer.capacity, row_step, err));
    }
    if (ok)
        resize_rows(&resizer, pixels);
    arena_free(&arena);
    return ok;
}
