/* An input is a config.json. A NUL may follow it, and then a preprocessor_config.json. */
#include "model/files/config_file.h"
#include "model/files/vision_files.h"
#include "model/files/weights.h"
#include "model/lora/adapter.h"
#include "model/vision.h"
#include "tests/fuzz/fuzz.h"

static void check_vision(const struct model_config *config)
{
    static const struct image_size sizes[] = {{1, 1}, {1, (int)IMAGE_MAX_PIXELS}, {8192, 8192}};
    struct token_grid grid;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        if (vision_find_grid(&config->vision, sizes[i], &grid, &err) &&
            (token_grid_count(grid) < 1 || vision_work_per_token(config, token_grid_count(grid)) < 1))
            abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    size_t first = strnlen((const char *)data, size), second = MIN(first + 1, size);
    struct model_config config;
    struct error err;
    if (!config_file_read(fuzz_write("config.json", data, first), &config, &err))
        return 0;
    if (vision_files_expected(&config))
        vision_files_read(fuzz_write("preprocessor_config.json", data + second, size - second), NULL, false, &config);
    if (vision_is_served(&config.vision))
        check_vision(&config);
    struct shard shard = config_shard(&config, config_max_ranks(&config) - 1, config_max_ranks(&config), 1);
    if (weights_estimate(&config, &shard, DTYPE_F32) == 0 ||
        lora_parameter_count(&config, &(struct lora_config){1, true, true, true}) == 0)
        abort();
    return 0;
}
