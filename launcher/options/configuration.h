/* The configuration file: YAML, and so also JSON. Its keys are the options, without their dashes and with _ or -
 * between words, and `groups` and `hosts`. */
#pragma once

#include "launcher/options/options.h"

/* Reads options->config. The rows of the table that are `given` on the command line keep their values. */
bool configuration_read(struct options *options, const bool *given, struct error *err);
