/* Finds out what a group's model is from its small files, before any weights are downloaded. */
#pragma once

#include "launcher/options/options.h"
#include "model/files/hub.h"

/* Locates the model of a group, reads its config, and checks the index of its weights if it has one. The config has the
 * vision model if the workers are expected to serve it. For `may_be_bare`, see vision_files_predict. */
bool group_model_describe(const struct hub *hub, const struct options *options, int group, bool may_be_bare,
                          struct model_location *location, struct model_config *config, struct error *err);

/* Takes the vision model out of the config, for lack of memory. */
void group_model_drop_vision(struct model_config *config);
