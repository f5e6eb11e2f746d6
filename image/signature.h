/* Tells a file's format from its first bytes. */
#pragma once

#include "image/image.h"

/* Fails unless the file starts as its format requires. The error says what the file is instead, if that is known. */
bool signature_check(struct image_file file, struct error *err);

/* Finds the format that the file starts as, whatever its sender says. It fails as signature_check does. */
bool signature_find_format(struct image_file file, enum image_format *out, struct error *err);

/* Sets the error of a file that ends before its image does, and returns false. */
bool signature_fail_cut_short(struct image_file file, struct error *err);
