/* The file `reserve` holds a little disk space. On a full disk it is given up for the few writes that must still
 * succeed: deleting a checkpoint, and noting that a request could not be stored. Any thread may call these functions.
 */
#pragma once

#include <stdbool.h>

/* Grows the reserve to its full size, if the disk has room to spare. */
void reserve_fill(const char *directory);

/* Frees a part of the reserve. Returns false if nothing was left. */
bool reserve_release(const char *directory);
