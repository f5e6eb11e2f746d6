/* Reads PNG files with libpng, which is shown only the chunks that make up the pixels. So any fault that it finds is a
 * fault in those, and colour profiles, texts and further frames cost nothing, however large or damaged they are.
 *
 * An error leaves libpng by a longjmp to catch_errors. */
#include "base/memory.h"
#include "base/progress.h"
#include "image/png_chunks.h"
#include "image/reader.h"
#include "image/signature.h"

#include <png.h>
#include <stdlib.h>
#include <string.h>

#define PALETTE_COLORS 256
#define MAX_SURPLUS (64 * KIB) /* of compressed data after the last row, all of which libpng inflates */

struct session {
    struct image_file file;
    struct error *err;
    png_structp png;
    png_infop info;
    bool out_of_memory;

    struct png_chunk chunk; /* the one that libpng is reading */
    size_t position, surplus;
    struct png_chunk transparency;

    struct image_size size;
    uint8_t *row, *pixels;
    uint8_t palette[PALETTE_COLORS][IMAGE_CHANNELS]; /* laid over white */
};

static void *allocate(png_structp png, png_alloc_size_t size)
{
    struct session *session = png_get_mem_ptr(png);
    void *memory = malloc(size);
    session->out_of_memory |= !memory;
    return memory;
}

static void release(png_structp png, void *memory)
{
    (void)png;
    free(memory);
}

static bool fail_out_of_memory(struct error *err)
{
    return fail(err, ERROR_SERVER, "out of memory: cannot read a PNG file");
}

static void on_error(png_structp png, const char *message)
{
    struct session *session = png_get_error_ptr(png);
    if (session->out_of_memory)
        fail_out_of_memory(session->err);
    else
        error_set(session->err, ERROR_USER, "the image is a corrupt PNG file: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message)
{
    (void)png;
    (void)message;
}

static bool makes_pixels(const struct png_chunk *chunk)
{
    return chunk_is(chunk, "IHDR") || chunk_is(chunk, "PLTE") || chunk_is(chunk, "tRNS") || chunk_is(chunk, "IDAT") ||
           chunk_is(chunk, "IEND");
}

static bool move_to_next_chunk(struct session *session)
{
    struct png_chunk *chunk = &session->chunk;
    do {
        enum chunk_status status = chunk_next(session->file, chunk);
        if (status == CHUNK_CUT_SHORT)
            return signature_fail_cut_short(session->file, session->err);
        if (status == CHUNK_CORRUPT)
            return fail(session->err, ERROR_USER, "the image is a corrupt PNG file: no chunk starts at byte %zu",
                        session->position);
        if (chunk_is(chunk, "CgBI"))
            return fail(session->err, ERROR_USER,
                        "the image is in Apple's CgBI variant of PNG: convert it to standard PNG or JPEG");
        session->position = chunk->end;
    } while (!makes_pixels(chunk));
    if (chunk_is(chunk, "tRNS"))
        session->transparency = *chunk;
    session->position = chunk->start;
    return true;
}

static bool is_past_last_row(const struct session *session)
{
    if (png_get_interlace_type(session->png, session->info) != PNG_INTERLACE_NONE)
        return png_get_current_pass_number(session->png) >= PNG_INTERLACE_ADAM7_PASSES;
    return session->size.height > 0 && png_get_current_row_number(session->png) >= (uint32_t)session->size.height;
}

static void read_bytes(png_structp png, uint8_t *out, size_t size)
{
    struct session *session = png_get_io_ptr(png);
    session->surplus += is_past_last_row(session) ? size : 0;
    if (session->surplus > MAX_SURPLUS)
        png_error(png, "it has far more data than its pixels need");
    while (size > 0) {
        if (session->position >= session->chunk.end && !move_to_next_chunk(session))
            png_longjmp(png, 1);
        size_t count = MIN(size, session->chunk.end - session->position);
        memcpy(out, session->file.bytes + session->position, count);
        session->position += count;
        out += count;
        size -= count;
    }
}

static bool read_info(struct session *session)
{
    png_structp png = session->png;
    png_set_read_fn(png, session, read_bytes);
    png_set_sig_bytes(png, PNG_SIGNATURE_SIZE);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* image.c has the limits, and clearer errors */
    png_set_chunk_malloc_max(png, 0);
    png_set_crc_action(png, PNG_CRC_ERROR_QUIT, PNG_CRC_ERROR_QUIT);
    png_read_info(png, session->info);
    session->size = (struct image_size){.height = (int)png_get_image_height(png, session->info),
                                        .width = (int)png_get_image_width(png, session->info)};
    /* libpng does without the transparency if it has no memory for it. */
    return !session->out_of_memory || fail_out_of_memory(session->err);
}

static void lay_over_white(uint8_t *out, const uint8_t *color, uint8_t alpha)
{
    for (int channel = 0; channel < IMAGE_CHANNELS; channel++)
        out[channel] = UINT8_MAX - multiply_fractions(UINT8_MAX - color[channel], alpha);
}

/* libpng would drop a tRNS chunk that is longer than the palette or comes before it, which other readers accept. An
 * index beyond the palette is black. */
static void read_palette(struct session *session)
{
    png_colorp colors = NULL;
    int count = 0;
    png_get_PLTE(session->png, session->info, &colors, &count);
    for (int i = 0; i < PALETTE_COLORS; i++) {
        png_color color = i < count ? colors[i] : (png_color){0};
        uint8_t alpha = (size_t)i < session->transparency.size ? session->transparency.data[i] : UINT8_MAX;
        lay_over_white(session->palette[i], (uint8_t[]){color.red, color.green, color.blue}, alpha);
    }
}

/* Has libpng give rows of palette indices, RGB or RGBA, with a byte for each value. */
static bool prepare_to_decode(struct session *session)
{
    png_structp png = session->png;
    if (png_get_color_type(png, session->info) == PNG_COLOR_TYPE_PALETTE) {
        read_palette(session);
        png_set_packing(png);
    } else {
        png_set_expand(png);
        png_set_strip_16(png);
        png_set_gray_to_rgb(png);
    }
    png_read_update_info(png, session->info);
    session->row = memory_new(png_get_rowbytes(png, session->info), 1, session->err);
    return session->row != NULL;
}

/* Writes the row's `count` pixels, `step` bytes apart. */
static void store_row(const struct session *session, size_t count, uint8_t *out, size_t step)
{
    const uint8_t *row = session->row;
    size_t channels = png_get_channels(session->png, session->info);
    if (channels == 1) {
        for (size_t x = 0; x < count; x++)
            memcpy(out + x * step, session->palette[row[x]], IMAGE_CHANNELS);
    } else if (channels == step && channels == IMAGE_CHANNELS) {
        memcpy(out, row, count * step);
    } else {
        for (size_t x = 0; x < count; x++, row += channels)
            if (channels == IMAGE_CHANNELS || row[IMAGE_CHANNELS] == UINT8_MAX)
                memcpy(out + x * step, row, IMAGE_CHANNELS);
            else
                lay_over_white(out + x * step, row, row[IMAGE_CHANNELS]);
    }
}

/* Reads the pixels of a grid that starts at (top, left). Without a place for them, it only checks their data. */
static void read_pass(struct session *session, int top, int left, int row_step, int column_step)
{
    struct image_size size = session->size;
    for (int y = top; y < size.height && left < size.width; y += row_step) {
        png_read_row(session->png, session->row, NULL);
        if (session->pixels)
            store_row(session, CEIL_DIV(size.width - left, column_step),
                      session->pixels + ((size_t)y * size.width + left) * IMAGE_CHANNELS,
                      (size_t)column_step * IMAGE_CHANNELS);
        progress_advance_if_watched();
    }
}

/* With the last row, libpng also verifies the last checksums. Nothing after them is read. */
static bool read_image(struct session *session)
{
    if (!read_info(session) || (session->pixels && !prepare_to_decode(session)))
        return false;
    if (png_get_interlace_type(session->png, session->info) == PNG_INTERLACE_NONE)
        read_pass(session, 0, 0, 1, 1);
    else
        for (int pass = 0; pass < PNG_INTERLACE_ADAM7_PASSES; pass++)
            read_pass(session, PNG_PASS_START_ROW(pass), PNG_PASS_START_COL(pass), PNG_PASS_ROW_OFFSET(pass),
                      PNG_PASS_COL_OFFSET(pass));
    return true;
}

static bool catch_errors(struct session *session, bool (*work)(struct session *))
{
    if (setjmp(png_jmpbuf(session->png)))
        return false;
    return work(session);
}

static bool run(struct session *session, bool (*work)(struct session *))
{
    session->position = PNG_SIGNATURE_SIZE;
    session->png =
        png_create_read_struct_2(PNG_LIBPNG_VER_STRING, session, on_error, on_warning, session, allocate, release);
    session->info = png_create_info_struct(session->png);
    bool ok = session->info ? catch_errors(session, work) : fail_out_of_memory(session->err);
    png_destroy_read_struct(&session->png, &session->info, NULL);
    free(session->row);
    return ok;
}

static bool read_header(struct image_file file, struct image_header *out, struct error *err)
{
    struct session session = {.file = file, .err = err};
    bool ok = run(&session, read_info) && chunks_read_orientation(file, &out->orientation, err);
    out->size = session.size;
    return ok;
}

static bool check(struct image_file file, struct error *err)
{
    return run(&(struct session){.file = file, .err = err}, read_image);
}

static bool decode(struct image_file file, uint8_t *pixels, struct error *err)
{
    return run(&(struct session){.file = file, .err = err, .pixels = pixels}, read_image);
}

const struct image_reader png_reader = {read_header, check, decode};
