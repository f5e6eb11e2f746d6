/* Each takes the words after its name, ending with NULL. */
#pragma once

#include "launcher/options.h"

enum exit_status subcommand_serve(char **words);
enum exit_status subcommand_launch(char **words);
enum exit_status subcommand_stop(char **words);
