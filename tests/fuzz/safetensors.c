#include "model/files/safetensors.h"

#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    struct safetensors *files = safetensors_open(fuzz_write(SAFETENSORS_SINGLE, data, size), &err);
    for (int outputs = 0; files && outputs <= 3; outputs += 3) {
        struct matrix tensor;
        volatile float value = 0;
        if (safetensors_count(files) > 0 &&
            safetensors_find(files, outputs ? "matrix" : "vector", outputs, 4, &tensor, &err))
            for (int i = 0; i < tensor.outputs * tensor.inputs; i++)
                value = dtype_read(tensor.dtype, tensor.data, (size_t)i);
        (void)value;
    }
    safetensors_close(files);
    return 0;
}
