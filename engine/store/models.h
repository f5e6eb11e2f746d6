/* The base models that stored runs and samplers belong to. */
#pragma once

#include "engine/store/store.h"

#include <stdint.h>

/* A model that the server is about to serve. */
struct model_record {
    const char *const *names; /* ends with NULL */
    const char *group;
    uint64_t fingerprint, format_1_fingerprint;
};

/* Gives the runs and samplers that have a model's format 1 fingerprint its fingerprint instead. Several models may have
 * one format 1 fingerprint. A row then goes to the one with its model name, or else with its group name, and otherwise
 * stays as it is. Call this before the records are read, and at every start: a row's model may not have been served
 * before, and rows can be rebuilt from old files. Those rows get their model's name here too. */
bool models_upgrade_fingerprints(struct store *store, const struct model_record *models, int count, struct error *err);

/* Gives the number of the newest run whose base model has this fingerprint, or 0 if there is none. */
bool models_find_newest_run(struct store *store, uint64_t fingerprint, int64_t *number, struct error *err);
