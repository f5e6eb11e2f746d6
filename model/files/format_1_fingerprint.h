/* The fingerprint that state directories and adapter files of format 1 have for their base model. It covers no setting,
 * and only the start, middle and end of each tensor, so it serves only to recognize the model of such stored data. */
#pragma once

#include "model/files/load_plan.h"

/* Returns it for a whole model, as load_plan_list_model lists it. The result must never change. */
uint64_t format_1_fingerprint(const struct load_plan *model);

/* Computes it for the model in a folder. */
bool format_1_fingerprint_of_folder(const char *directory, uint64_t *out, struct error *err);
