/* Reads JPEG files with libjpeg-turbo, at the default settings, which are also Pillow's.
 *
 * Where data is missing or corrupt, libjpeg only warns, and makes up the pixels. Those warnings are errors here. An
 * error leaves libjpeg by a longjmp to catch_errors. */
#include "base/buffer.h"
#include "base/memory.h"
#include "base/progress.h"
#include "base/text.h"
#include "image/jpeg_masks.h"
#include "image/reader.h"
#include "image/signature.h"

#include <jerror.h>
#include <setjmp.h>
#include <string.h>

#ifndef LIBJPEG_TURBO_VERSION
#error "libjpeg must be libjpeg-turbo: the others compute different pixels"
#endif

#define MAX_SCANS 100 /* encoders write about 10, and each is a pass over the image */
#define CMYK_CHANNELS 4
#define MARKER_APP1 (JPEG_APP0 + 1)
#define CORRUPT_PREFIX "Corrupt JPEG data: " /* of libjpeg's messages; ours say so already */
#define XMP_PREFIX "http://ns.adobe.com/xap/1.0/"

struct session {
    struct jpeg_decompress_struct jpeg; /* first, so that a pointer to it is one to the session */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr monitor;
    jmp_buf failed;
    struct image_file file;
    struct error *err;

    bool may_lack_end_marker, ran_out;
    int scans;
    uint64_t begun[MAX_COMPONENTS]; /* a bit for each coefficient whose first scan has come */

    struct buffer exif;
    struct image_bytes xmp;
    uint8_t *pixels;
};

/* Leaves libjpeg, after the error has been set. */
static _Noreturn void leave(struct session *session)
{
    longjmp(session->failed, 1);
}

static _Noreturn void leave_corrupt(struct session *session, const char *reason)
{
    if (session->ran_out)
        signature_fail_cut_short(session->file, session->err);
    else
        error_set(session->err, ERROR_USER, "the image is a corrupt JPEG file: %s", reason);
    leave(session);
}

static _Noreturn void leave_unsupported(struct session *session, const char *kind)
{
    error_set(session->err, ERROR_USER,
              "the image is %s JPEG file, which is not supported: convert it to an ordinary JPEG or PNG file", kind);
    leave(session);
}

/* Some versions of the library read further kinds of frame. They are refused with all, so that every build can read
 * every journal. The low bits of the frame's marker tell its kind. */
static void check_frame(struct session *session, int marker)
{
    if (session->ran_out)
        return;
    if ((marker & 3) == 3)
        leave_unsupported(session, "a lossless");
    if (marker & 4)
        leave_unsupported(session, "a hierarchical");
    if (session->jpeg.data_precision == 12)
        leave_unsupported(session, "a 12-bit");
}

static _Noreturn void on_error(j_common_ptr jpeg)
{
    struct session *session = (struct session *)jpeg;
    int code = jpeg->err->msg_code;
    if (code == JERR_OUT_OF_MEMORY) {
        error_set(session->err, ERROR_SERVER, "out of memory: cannot read a JPEG file");
        leave(session);
    }
    if (code == JERR_IMAGE_TOO_BIG && !session->ran_out) {
        error_set(session->err, ERROR_USER,
                  "the image has %u x %u pixels, more than JPEG's limit of %ld on a side: scale it down",
                  session->jpeg.image_width, session->jpeg.image_height, JPEG_MAX_DIMENSION);
        leave(session);
    }
    if (code == JERR_SOF_UNSUPPORTED)
        check_frame(session, jpeg->err->msg_parm.i[0]);
    char text[JMSG_LENGTH_MAX];
    jpeg->err->format_message(jpeg, text);
    leave_corrupt(session, text + (text_starts_with(text, CORRUPT_PREFIX) ? strlen(CORRUPT_PREFIX) : 0));
}

/* A level below 0 is a warning, and the others trace what libjpeg reads. */
static void on_message(j_common_ptr jpeg, int level)
{
    struct session *session = (struct session *)jpeg;
    switch (jpeg->err->msg_code) {
    case JTRC_SOF:
        check_frame(session, jpeg->err->msg_parm.i[0]);
        return;
    case JWRN_JPEG_EOF:
        session->ran_out = true;
        if (!session->may_lack_end_marker)
            on_error(jpeg);
        return;
    case JWRN_HIT_MARKER:
        leave_corrupt(session, "part of its pixels' data is missing");
    case JWRN_ADOBE_XFORM: /* Cameras and editors write files with these four faults, which lose nothing. */
    case JWRN_EXTRANEOUS_DATA:
    case JWRN_JFIF_MAJOR:
    case JWRN_NOT_SEQUENTIAL:
        return;
    default:
        if (level < 0)
            on_error(jpeg);
    }
}

static bool starts_with(struct image_bytes bytes, const char *prefix, size_t size)
{
    return bytes.size >= size && memcmp(bytes.data, prefix, size) == 0;
}

/* Reads an APP1 segment, which starts with its size. Long EXIF data goes on in further segments. */
static boolean read_metadata(j_decompress_ptr jpeg)
{
    struct session *session = (struct session *)jpeg;
    struct jpeg_source_mgr *source = jpeg->src;
    const uint8_t *at = source->next_input_byte;
    size_t size = source->bytes_in_buffer < 2 ? 2 : (size_t)MAX(at[0] << 8 | at[1], 2);
    if (size > source->bytes_in_buffer) {
        signature_fail_cut_short(session->file, session->err);
        leave(session);
    }
    struct image_bytes segment = {at + 2, size - 2};
    if (starts_with(segment, XMP_PREFIX, sizeof XMP_PREFIX))
        session->xmp = segment;
    if (starts_with(segment, EXIF_PREFIX, EXIF_PREFIX_SIZE) &&
        !buffer_append(&session->exif, segment.data + EXIF_PREFIX_SIZE, segment.size - EXIF_PREFIX_SIZE, session->err))
        leave(session);
    source->next_input_byte += size;
    source->bytes_in_buffer -= size;
    return TRUE;
}

static void read_metadata_and_frame(struct session *session)
{
    jpeg_set_marker_processor(&session->jpeg, MARKER_APP1, read_metadata);
    jpeg_read_header(&session->jpeg, TRUE);
    if (session->jpeg.jpeg_color_space == JCS_UNKNOWN)
        leave_unsupported(session, "neither a grey, an RGB nor a CMYK");
}

/* Bounds the work that a small file can cause. libjpeg has verified the scan's range of coefficients. */
static void check_scan(struct session *session)
{
    j_decompress_ptr jpeg = &session->jpeg;
    session->scans = jpeg->input_scan_number;
    if (session->scans > MAX_SCANS) {
        error_set(session->err, ERROR_USER,
                  "the image is a JPEG file with more than the limit of %d scans: save it again with fewer", MAX_SCANS);
        leave(session);
    }
    if (jpeg->progressive_mode && jpeg->Ah > 0)
        return;
    uint64_t coefficients =
        jpeg->progressive_mode ? UINT64_MAX << jpeg->Ss & UINT64_MAX >> (63 - jpeg->Se) : UINT64_MAX;
    for (int i = 0; i < jpeg->comps_in_scan; i++) {
        uint64_t *begun = &session->begun[jpeg->cur_comp_info[i]->component_index];
        if (*begun & coefficients)
            leave_corrupt(session, "a scan repeats an earlier one");
        *begun |= coefficients;
    }
}

/* It is called before each row of pixels or of blocks. */
static void on_progress(j_common_ptr jpeg)
{
    struct session *session = (struct session *)jpeg;
    if (session->scans < session->jpeg.input_scan_number)
        check_scan(session);
    progress_advance_if_watched();
}

static void read_frame(struct session *session)
{
    j_decompress_ptr jpeg = &session->jpeg;
    jpeg_read_header(jpeg, TRUE);
    jpeg->out_color_space = jpeg->num_components == CMYK_CHANNELS ? JCS_CMYK : JCS_RGB;
    /* Only in a single scan of Huffman codes can libjpeg tell that no data is missing. */
    session->may_lack_end_marker = !jpeg_has_multiple_scans(jpeg) && !jpeg->arith_code;
}

static void check_all_colors_came(struct session *session)
{
    for (int i = 0; i < session->jpeg.num_components; i++)
        if (!session->begun[i])
            leave_corrupt(session, "it ends before all its colours have come");
}

/* Parses all scans, and computes no pixel. */
static void read_scans(struct session *session)
{
    j_decompress_ptr jpeg = &session->jpeg;
    read_frame(session);
    jpeg->buffered_image = TRUE;
    jpeg_masks_install(jpeg);
    jpeg_start_decompress(jpeg);
    int last = jpeg_has_multiple_scans(jpeg) ? JPEG_REACHED_EOI : JPEG_SCAN_COMPLETED;
    do
        on_progress((j_common_ptr)jpeg);
    while (jpeg_consume_input(jpeg) != last);
    check_all_colors_came(session);
}

/* Like Pillow and the browsers, this takes all CMYK files to be inverted as Adobe's are: 255 is no ink. */
static void convert_cmyk(const uint8_t *inks, size_t count, uint8_t *out)
{
    for (size_t x = 0; x < count; x++, inks += CMYK_CHANNELS)
        for (int channel = 0; channel < IMAGE_CHANNELS; channel++)
            *out++ = multiply_fractions(inks[channel], inks[CMYK_CHANNELS - 1]);
}

/* Nothing after the last row's data is read. */
static void read_pixels(struct session *session)
{
    j_decompress_ptr jpeg = &session->jpeg;
    read_frame(session);
    jpeg_start_decompress(jpeg);
    JSAMPARRAY inks = NULL;
    if (jpeg->out_color_space == JCS_CMYK)
        inks = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->output_width * CMYK_CHANNELS, 1);
    while (jpeg->output_scanline < jpeg->output_height) {
        uint8_t *row = session->pixels + (size_t)jpeg->output_scanline * jpeg->output_width * IMAGE_CHANNELS;
        jpeg_read_scanlines(jpeg, inks ? inks : &row, 1);
        if (inks)
            convert_cmyk(inks[0], jpeg->output_width, row);
    }
    check_all_colors_came(session);
}

static bool catch_errors(struct session *session, void (*work)(struct session *))
{
    if (setjmp(session->failed))
        return false;
    jpeg_create_decompress(&session->jpeg);
    session->jpeg.mem->max_memory_to_use = 0; /* whatever the environment's JPEGMEM says */
    session->jpeg.progress = &session->monitor;
    jpeg_mem_src(&session->jpeg, session->file.bytes, session->file.size);
    work(session);
    return true;
}

static bool run(struct session *session, void (*work)(struct session *))
{
    session->jpeg.err = jpeg_std_error(&session->errors);
    session->errors.error_exit = on_error;
    session->errors.emit_message = on_message;
    session->monitor.progress_monitor = on_progress;
    bool ok = catch_errors(session, work);
    jpeg_destroy_decompress(&session->jpeg);
    return ok;
}

static bool read_header(struct image_file file, struct image_header *out, struct error *err)
{
    struct session session = {.file = file, .err = err};
    bool ok = run(&session, read_metadata_and_frame);
    out->size = (struct image_size){.height = (int)session.jpeg.image_height, .width = (int)session.jpeg.image_width};
    out->orientation = orientation_find((struct image_bytes){session.exif.data, session.exif.size}, session.xmp);
    buffer_free(&session.exif);
    return ok;
}

static bool check(struct image_file file, struct error *err)
{
    return run(&(struct session){.file = file, .err = err}, read_scans);
}

static bool decode(struct image_file file, uint8_t *pixels, struct error *err)
{
    return run(&(struct session){.file = file, .err = err, .pixels = pixels}, read_pixels);
}

const struct image_reader jpeg_reader = {read_header, check, decode};
