/* Optimizers in JSON: which one a run has, and the settings of a step. Names, defaults and versions come from the table
 * of model/lora/optimizer_kind.h. */
#pragma once

#include "engine/request.h"

#include <jansson.h>

/* Reads the body's "optimizer_config", which may be absent. An unknown type, version or field is refused by name. */
bool optimizers_read_config(const json_t *body, struct optimizer_choice *out, struct error *err);

/* Returns the "optimizer_config" that stands for the optimizer, or NULL if there is no memory. */
json_t *optimizers_config_json(enum optimizer_id optimizer);

/* Reads the body of an optim_step: its "adam_params", or its "optimizer_params", which have a type. It may have both
 * if they agree. The ranges of the values are not checked. */
bool optimizers_read_step(const json_t *body, struct optimizer_settings *out, struct error *err);
