/* A table of settings lists the fields of a structure by name, so that they can be copied and hashed into the model's
 * fingerprint (model/files/settings_hash.c). A row of zeros ends the table.
 *
 * Runs and checkpoints store fingerprints, so a row keeps its name when its field is renamed. A value of zero adds
 * nothing to the hash, so a new setting must be zero for the models that were served without it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum setting_type { SETTING_NOT_HASHED, SETTING_BOOL, SETTING_INT, SETTING_FLOAT, SETTING_DOUBLE };

struct setting {
    const char *name;
    size_t offset, size;
    enum setting_type type;
};

#define SETTING_FIELD(structure, field) (((struct structure *)NULL)->field)
#define SETTING_PLACE(structure, field) offsetof(struct structure, field), sizeof SETTING_FIELD(structure, field)

/* clang-format off */
#define SETTING(name, structure, field)                                                                   \
    {name, SETTING_PLACE(structure, field),                                                               \
     _Generic(SETTING_FIELD(structure, field), bool: SETTING_BOOL, int: SETTING_INT, unsigned: SETTING_INT, \
              float: SETTING_FLOAT, double: SETTING_DOUBLE)}

/* A field that changes no logprob, or that the fingerprint covers in another way. */
#define UNHASHED_SETTING(structure, field) {NULL, SETTING_PLACE(structure, field), SETTING_NOT_HASHED}
/* clang-format on */
