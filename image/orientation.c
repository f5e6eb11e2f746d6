/* EXIF data is a TIFF file: "II" or "MM" for the byte order, the number 42, and the offset of the first directory. A
 * directory is a count and that many entries. An entry has a tag, a type, a count and, if it fits, its value. */
#include "image/orientation.h"

#include <string.h>

#define TIFF_HEADER_SIZE 8
#define TIFF_MAGIC 42
#define TIFF_ENTRY_SIZE 12
#define TIFF_VALUE_SIZE 4 /* an entry with more has an offset in their place */
#define TIFF_TAG_ORIENTATION 0x112
#define NOT_FOUND (-1)

enum tiff_type { TIFF_SHORT = 3, TIFF_LONG = 4, TIFF_SIGNED_SHORT = 8, TIFF_SIGNED_LONG = 9 };

static uint32_t read_number(const uint8_t *bytes, int size, bool big_endian)
{
    uint32_t value = 0;
    for (int i = 0; i < size; i++)
        value = value << 8 | bytes[big_endian ? i : size - 1 - i];
    return value;
}

/* Pillow takes the number in either byte order, since some programs write it in the wrong one. */
static bool is_tiff_header(const uint8_t *tiff)
{
    return (memcmp(tiff, "II", 2) == 0 || memcmp(tiff, "MM", 2) == 0) &&
           (read_number(tiff + 2, 2, true) == TIFF_MAGIC || read_number(tiff + 2, 2, false) == TIFF_MAGIC);
}

/* Returns the size of one value, or 0 for a type that an orientation does not have. */
static int value_size(uint32_t type)
{
    return type == TIFF_SHORT || type == TIFF_SIGNED_SHORT ? 2 : type == TIFF_LONG || type == TIFF_SIGNED_LONG ? 4 : 0;
}

static int64_t find_in_exif(const uint8_t *tiff, size_t size)
{
    for (; size >= EXIF_PREFIX_SIZE && memcmp(tiff, EXIF_PREFIX, EXIF_PREFIX_SIZE) == 0; size -= EXIF_PREFIX_SIZE)
        tiff += EXIF_PREFIX_SIZE;
    if (size < TIFF_HEADER_SIZE || !is_tiff_header(tiff))
        return NOT_FOUND;
    bool big_endian = tiff[0] == 'M';
    size_t directory = read_number(tiff + 4, 4, big_endian);
    if (directory > size - 2)
        return NOT_FOUND;
    size_t count = read_number(tiff + directory, 2, big_endian);
    int64_t found = NOT_FOUND;
    for (size_t at = directory + 2; count > 0 && size - at >= TIFF_ENTRY_SIZE; count--, at += TIFF_ENTRY_SIZE) {
        if (read_number(tiff + at, 2, big_endian) != TIFF_TAG_ORIENTATION)
            continue;
        int each = value_size(read_number(tiff + at + 2, 2, big_endian));
        int64_t all = (int64_t)each * read_number(tiff + at + 4, 4, big_endian);
        if (all > 0 && all <= TIFF_VALUE_SIZE)
            found = read_number(tiff + at + 8, each, big_endian);
    }
    return found;
}

/* The value is an attribute, tiff:Orientation="6", or an element, <tiff:Orientation>6</tiff:Orientation>. */
static int64_t find_in_xmp(const char *text, size_t size)
{
    static const char name[] = "tiff:Orientation";
    for (const char *found; size > 0 && (found = memmem(text, size, name, strlen(name)));) {
        size -= found + strlen(name) - text;
        text = found + strlen(name);
        size_t digit = size >= 2 && text[0] == '>' ? 1 : size >= 3 && memcmp(text, "=\"", 2) == 0 ? 2 : 0;
        if (digit && text[digit] >= '0' && text[digit] <= '9')
            return text[digit] - '0';
    }
    return NOT_FOUND;
}

enum orientation orientation_find(struct image_bytes exif, struct image_bytes xmp)
{
    int64_t value = find_in_exif((const uint8_t *)exif.data, exif.size);
    if (value == NOT_FOUND)
        value = find_in_xmp((const char *)xmp.data, xmp.size);
    bool valid = value >= ORIENTATION_UPRIGHT && value <= ORIENTATION_TURN_LEFT;
    return valid ? (enum orientation)value : ORIENTATION_UPRIGHT;
}

/* The stored rows and columns are reversed first, and then swapped. */
static const struct {
    bool reverse_rows, reverse_columns, swap;
} moves[] = {
    [ORIENTATION_FLIP_LEFT_RIGHT] = {.reverse_columns = true},
    [ORIENTATION_TURN_HALF] = {.reverse_rows = true, .reverse_columns = true},
    [ORIENTATION_FLIP_TOP_BOTTOM] = {.reverse_rows = true},
    [ORIENTATION_TRANSPOSE] = {.swap = true},
    [ORIENTATION_TURN_RIGHT] = {.reverse_rows = true, .swap = true},
    [ORIENTATION_TRANSVERSE] = {.reverse_rows = true, .reverse_columns = true, .swap = true},
    [ORIENTATION_TURN_LEFT] = {.reverse_columns = true, .swap = true},
};

struct image_size orientation_upright_size(enum orientation orientation, struct image_size stored)
{
    return moves[orientation].swap ? (struct image_size){.height = stored.width, .width = stored.height} : stored;
}

struct image_view orientation_upright_view(enum orientation orientation, const uint8_t *pixels,
                                           struct image_size stored)
{
    ptrdiff_t row_step = (ptrdiff_t)stored.width * IMAGE_CHANNELS, column_step = IMAGE_CHANNELS;
    if (moves[orientation].reverse_rows) {
        pixels += (stored.height - 1) * row_step;
        row_step = -row_step;
    }
    if (moves[orientation].reverse_columns) {
        pixels += (stored.width - 1) * column_step;
        column_step = -column_step;
    }
    bool swap = moves[orientation].swap;
    return (struct image_view){.origin = pixels,
                               .row_step = swap ? column_step : row_step,
                               .column_step = swap ? row_step : column_step,
                               .size = orientation_upright_size(orientation, stored)};
}
