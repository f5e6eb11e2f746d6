#include "image/jpeg_masks.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Stands in for one of libjpeg's virtual arrays, which holds the blocks of one component. libjpeg asks for a few rows
 * of blocks at a time, and has finished with them when it asks again. */
struct mask_array {
    size_t columns;
    uint64_t *masks;  /* [rows][columns], or NULL if the file is not progressive */
    JBLOCKARRAY lent; /* the rows that libjpeg works on */
    size_t first_lent, rows_to_save;
};

/* Bit 16 * (i % 4) + i / 4 of a mask is for coefficient i, so that four coefficients are one 64-bit word's work. */
#define WORDS (DCTSIZE2 / 4)
#define LOW_BITS UINT64_C(0x0001000100010001)
_Static_assert(sizeof(JBLOCK) == WORDS * sizeof(uint64_t), "a coefficient has 16 bits");

static uint64_t mask_of(const JCOEF *block)
{
    uint64_t words[WORDS], mask = 0, low_15 = LOW_BITS * 0x7fff;
    memcpy(words, block, sizeof words);
    for (int i = 0; i < WORDS; i++) {
        uint64_t top_bit_if_nonzero = ((words[i] & low_15) + low_15) | words[i];
        mask |= (top_bit_if_nonzero >> 15 & LOW_BITS) << i;
    }
    return mask;
}

static void fill_from_mask(JCOEF *block, uint64_t mask)
{
    uint64_t words[WORDS];
    for (int i = 0; i < WORDS; i++)
        words[i] = mask >> i & LOW_BITS;
    memcpy(block, words, sizeof words);
}

static jvirt_barray_ptr request_array(j_common_ptr jpeg, int pool, boolean zeroed, JDIMENSION columns, JDIMENSION rows,
                                      JDIMENSION rows_at_once)
{
    (void)zeroed;
    struct mask_array *array = jpeg->mem->alloc_small(jpeg, pool, sizeof *array);
    *array =
        (struct mask_array){.columns = columns, .lent = jpeg->mem->alloc_barray(jpeg, pool, columns, rows_at_once)};
    if (((j_decompress_ptr)jpeg)->progressive_mode) {
        size_t size = (size_t)rows * columns * sizeof *array->masks;
        array->masks = memset(jpeg->mem->alloc_large(jpeg, pool, size), 0, size);
    }
    return (jvirt_barray_ptr)array;
}

static JBLOCKARRAY access_array(j_common_ptr jpeg, jvirt_barray_ptr handle, JDIMENSION first, JDIMENSION rows,
                                boolean writable)
{
    (void)writable;
    struct mask_array *array = (struct mask_array *)handle;
    size_t columns = array->columns;
    for (size_t row = 0; row < array->rows_to_save; row++)
        for (size_t column = 0; column < columns; column++)
            array->masks[(array->first_lent + row) * columns + column] = mask_of(array->lent[row][column]);

    /* A scan that starts at coefficient 0 has only that one, and is parsed in the same way whatever came before. */
    bool needs_masks = array->masks && ((j_decompress_ptr)jpeg)->Ss > 0;
    array->first_lent = first;
    array->rows_to_save = needs_masks ? rows : 0;
    for (size_t row = 0; row < array->rows_to_save; row++)
        for (size_t column = 0; column < columns; column++)
            fill_from_mask(array->lent[row][column], array->masks[(first + row) * columns + column]);
    return array->lent;
}

void jpeg_masks_install(j_decompress_ptr jpeg)
{
    jpeg->mem->request_virt_barray = request_array;
    jpeg->mem->access_virt_barray = access_array;
}
