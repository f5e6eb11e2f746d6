/* Decides whether a checkpoint's vision model is served. Nothing that is wrong with it keeps the text model from being
 * served, so these functions cannot fail. They leave a `refusal` in the config instead. */
#pragma once

#include "model/config.h"
#include "model/files/safetensors.h"

/* Returns whether the checkpoint has a vision model of a kind that is implemented, be it served or not. */
bool vision_files_expected(const struct model_config *config);

/* Fills in the `vision` of a config that config_file_read has made, and checks that the `files`, unless they are NULL,
 * have its tensors. For `assumes_processor`, see vision_settings.h. */
void vision_files_read(const char *directory, const struct safetensors *files, bool assumes_processor,
                       struct model_config *config);

/* Does the same before the weights are loaded, or even downloaded: it goes by their index, or else by the files if they
 * are there. A folder that `may_be_bare` is taken to stand for a published model if it has neither. */
void vision_files_predict(const char *directory, bool random_weights, bool may_be_bare, struct model_config *config);

/* Leaves only the reason in the config's `vision`. */
void vision_files_refuse(struct model_config *config, const char *reason);

/* Gives as the reason a fault in one of the model's files. */
void vision_files_refuse_for(struct model_config *config, const struct error *fault);

/* Takes the model's directory out of such a fault's message, because clients will read it. */
void vision_files_hide_path(const char *directory, struct error *fault);
