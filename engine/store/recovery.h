/* Makes a state directory usable again after its database has lost work, and saves what the adapter files hold. */
#pragma once

#include "base/error.h"

#include <stdio.h>

/* Makes a checkpoint of every file that the database does not name, and holds back the runs whose journals cannot be
 * trusted. It prints what it does, deletes no file, and keeps the old database in a folder of its own. */
bool recovery_run(const char *directory, FILE *out, struct error *err);
