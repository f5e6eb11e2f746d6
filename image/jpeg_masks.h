/* Lets libjpeg read a file's scans with a sixteenth of its usual memory, if no pixels are wanted.
 *
 * Between the scans of a progressive file, libjpeg keeps 16 bits for each coefficient, which is up to 8 bytes for each
 * pixel. But to parse a later scan, it has to know only which coefficients are zero. So this replaces its arrays of
 * coefficients with a mask for each block of 64. */
#pragma once

#include <stdio.h>
/* This needs stdio.h before it. */
#include <jpeglib.h>

/* Call this before jpeg_start_decompress, in buffered-image mode. Any pixels that libjpeg then gives are wrong. */
void jpeg_masks_install(j_decompress_ptr jpeg);
