#include "engine/head/files/copies.h"

#include "base/secret.h"
#include "base/text.h"
#include "engine/head/state.h"

#include <string.h>

bool copies_make(struct engine *engine, const struct tenant *tenant, const char *source, const char *project,
                 int64_t lifetime, const char *request, char path[CHECKPOINT_PATH_SIZE], struct error *err)
{
    struct checkpoint_record checkpoint;
    struct run_record run;
    if (!records_find_checkpoint(engine->store, tenant->name, source, &checkpoint, &run, err))
        return false;
    struct secret_text unique = request ? secret_hash(request, secret_hash(source, tenant->name).text) : secret_hex(12);
    text_format(run.id, sizeof run.id, "%.24s:copy:0", unique.text);
    text_copy(run.tenant, sizeof run.tenant, tenant->name);
    run.session[0] = '\0';
    text_format(checkpoint.path, sizeof checkpoint.path, "tinker://%s/%s%s", run.id,
                checkpoint_folders[checkpoint.kind], strrchr(source, '/'));
    checkpoint.lifetime = lifetime;
    text_copy(path, CHECKPOINT_PATH_SIZE, checkpoint.path);
    return records_add_copy(engine->store, &run, project, source, &checkpoint, err);
}
