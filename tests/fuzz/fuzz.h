/* What the libFuzzer targets share. tests/e2e/test_fuzz.py gives them their seeds and runs them. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Writes the input to a file in the working directory, and returns the path of that directory. */
static inline const char *fuzz_write(const char *name, const uint8_t *data, size_t size)
{
    FILE *file = fopen(name, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0)
        abort();
    return ".";
}
