/* config.json and generation_config.json, as transformers writes them. */
#pragma once

#include "model/config.h"

/* Whatever would change the result and is not implemented is refused by name. */
bool config_file_read(const char *directory, struct model_config *out, struct error *err);
