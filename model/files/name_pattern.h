/* Matches the names of modules against the regular expressions with which a quantization_config lists them. */
#pragma once

#include <stdbool.h>

/* Returns whether the pattern matches a start of the name, as Python's re.match does. With `whole_parts`, that start
 * must end at a dot or at the name's end.
 *
 * It knows literals, escapes, \d, \w, the dot, classes, groups, | ^ $ and ?, and * and + after anything but a group.
 * Its time is linear in the pattern's length, which the C library's regcomp does not promise. */
bool name_pattern_matches(const char *pattern, const char *name, bool whole_parts);
