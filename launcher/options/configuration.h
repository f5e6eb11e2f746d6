/* Reads the configuration file, which is YAML and may therefore be JSON. Its keys are `groups`, `hosts`, and the
 * options' names without the leading dashes and with _ or - between words. */
#pragma once

#include "launcher/options/options.h"

/* Reads the file options->config into `options`. `given[i]` says whether option_rows[i] was on the command line, in
 * which case the option keeps its value. */
bool configuration_read(struct options *options, const bool *given, struct error *err);
