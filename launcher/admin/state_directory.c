/* tinkerd check and recover: the subcommands that work on the state directory of a server that is not running. */
#include "engine/store/check.h"
#include "engine/store/recovery.h"
#include "launcher/subcommands.h"

#include <stdlib.h>

bool subcommand_check(const struct options *options, struct error *err)
{
    const char *scratch = getenv("TMPDIR");
    bool ok = check_state_directory(options->state_directory, scratch && scratch[0] ? scratch : P_tmpdir, stdout, err);
    fflush(stdout); /* so that the findings come before the error */
    return ok;
}

bool subcommand_recover(const struct options *options, struct error *err)
{
    return recovery_run(options->state_directory, stdout, err);
}
