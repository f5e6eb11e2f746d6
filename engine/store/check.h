/* Verifies a state directory, and changes nothing in it. */
#pragma once

#include "base/error.h"

#include <stdio.h>

/* Reads the database, every journal and every adapter file, and prints a line for each problem. Fails with ERROR_USER
 * if there was any. It needs room for a copy of the database in the folder `scratch`. */
bool check_state_directory(const char *directory, const char *scratch, FILE *out, struct error *err);
