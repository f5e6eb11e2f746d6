#include "launcher/supervise/scratch.h"

#include "base/file.h"

#include <stdlib.h>

static bool make_unique(char out[PATH_MAX], const char *parent, struct error *err)
{
    bool ok = file_path(out, err, "%s/tinkerd-XXXXXX", parent) &&
              (mkdtemp(out) || fail_errno(err, "cannot create a directory in %s", parent));
    if (!ok)
        out[0] = '\0';
    return ok;
}

bool scratch_create(struct scratch *scratch, struct error *err)
{
    const char *temporary = getenv("TMPDIR");
    struct error ignored;
    if (!make_unique(scratch->temporary, temporary && temporary[0] ? temporary : "/tmp", err))
        return false;
    (void)make_unique(scratch->shared_memory, "/dev/shm", &ignored);
    return true;
}

void scratch_remove(const struct scratch *scratch)
{
    file_remove_tree(scratch->temporary);
    if (scratch->shared_memory[0])
        file_remove_tree(scratch->shared_memory);
}

void scratch_adopt(void)
{
    const char *directory = getenv(SCRATCH_VARIABLE);
    if (directory && file_exists(directory)) {
        setenv("OMPI_MCA_btl_vader_backing_directory", directory, 0); /* Open MPI 4 */
        setenv("OMPI_MCA_btl_sm_backing_directory", directory, 0);    /* Open MPI 5 */
    }
}
