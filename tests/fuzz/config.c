#include "model/files/config_file.h"
#include "model/files/weights.h"
#include "model/lora/adapter.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct model_config config;
    struct error err;
    if (config_file_read(fuzz_write("config.json", data, size), &config, &err)) {
        struct shard shard = config_shard(&config, config_max_ranks(&config) - 1, config_max_ranks(&config), 1);
        if (weights_estimate(&config, &shard, DTYPE_F32) == 0 ||
            lora_parameter_count(&config, &(struct lora_config){1, true, true, true}) == 0)
            abort();
    }
    return 0;
}
