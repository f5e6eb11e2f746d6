#include "launcher/supervise/temp_dirs.h"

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

bool temp_dirs_create(struct temp_dirs *dirs, struct error *err)
{
    const char *temporary = getenv("TMPDIR");
    struct error ignored;
    if (!make_unique(dirs->temporary, temporary && temporary[0] ? temporary : "/tmp", err))
        return false;
    (void)make_unique(dirs->shared_memory, "/dev/shm", &ignored);
    return true;
}

void temp_dirs_remove(const struct temp_dirs *dirs)
{
    file_remove_tree(dirs->temporary);
    if (dirs->shared_memory[0])
        file_remove_tree(dirs->shared_memory);
}

void temp_dirs_use_in_rank(void)
{
    const char *directory = getenv(SHARED_MEMORY_VARIABLE);
    if (directory && file_exists(directory)) {
        setenv("OMPI_MCA_btl_vader_backing_directory", directory, 0); /* Open MPI 4 */
        setenv("OMPI_MCA_btl_sm_backing_directory", directory, 0);    /* Open MPI 5 */
    }
}
