#include "model/files/format_1_fingerprint.h"

#include "base/memory.h"
#include "base/random.h"
#include "model/files/config_file.h"

#define WINDOW 64 /* elements hashed at each of a tensor's start, middle and end */

static uint64_t add_tensor(uint64_t hash, const struct planned_tensor *tensor)
{
    size_t inputs = (size_t)tensor->shape.inputs, count = (size_t)tensor->shape.outputs * inputs;
    size_t window = MIN(count, WINDOW);
    hash = random_at(hash, count);
    for (size_t spot = 0; spot < 3; spot++) {
        for (size_t i = 0; i < window; i++) {
            size_t element = (count - window) / 2 * spot + i;
            float value = load_plan_read_element(tensor, element / inputs, element % inputs);
            uint32_t bits;
            memcpy(&bits, &value, sizeof bits);
            hash = random_at(hash, bits);
        }
    }
    return hash;
}

uint64_t format_1_fingerprint(const struct load_plan *model)
{
    uint64_t hash = 0;
    /* Format 1 left out the convolutions, and all experts but the first. */
    for (const struct planned_tensor *tensor = load_plan_begin(model); tensor < load_plan_end(model); tensor++)
        if (tensor->is_vector ? !tensor->is_convolution : tensor->matrix != NULL)
            hash = add_tensor(hash, tensor);
    return hash;
}

bool format_1_fingerprint_of_folder(const char *directory, uint64_t *out, struct error *err)
{
    struct model_config config;
    struct safetensors *files = config_file_read(directory, &config, err) ? safetensors_open(directory, err) : NULL;
    struct load_plan model = {files, &config};
    bool ok = files && load_plan_list_model(&model, err);
    if (ok)
        *out = format_1_fingerprint(&model);
    load_plan_free(&model);
    safetensors_close(files);
    return ok;
}
