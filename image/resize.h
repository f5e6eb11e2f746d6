/* Bicubic resizing with antialiasing, which gives the same bytes as PyTorch does for uint8 on a CPU. */
#pragma once

#include "image/orientation.h"

/* `pixels` gets [size.height][size.width][IMAGE_CHANNELS] bytes. It fails only for lack of memory. */
bool resize_bicubic(struct image_view source, struct image_size size, uint8_t *pixels, struct error *err);
