/* Reads a model's config.json and generation_config.json, as transformers writes them. */
#pragma once

#include "model/config.h"

/* Fills in `out` from the files in `directory`. A setting that would change the model's output and is not implemented
 * is refused with an error that names it. It reads only the text model, and leaves a multimodal checkpoint with a
 * refusal of images, which vision_files.h may then lift. */
bool config_file_read(const char *directory, struct model_config *out, struct error *err);
