#include "model/files/packed_file.h"

#include "base/log.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "model/files/packer.h"
#include "model/vision.h"

#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

struct writer {
    struct atomic_file file;
    XXH3_state_t *checksum;
};

static bool write_part(void *context, size_t offset, const void *bytes, size_t size, struct error *err)
{
    struct writer *writer = context;
    (void)offset;
    XXH3_64bits_update(writer->checksum, bytes, size);
    return atomic_file_write(&writer->file, bytes, size, err);
}

static bool write_file(const struct load_plan *plan, const struct weights_source *source, uint64_t files_version,
                       const char *path, uint64_t key, struct error *err)
{
    struct writer writer;
    if (!atomic_file_open(&writer.file, path, 0600, err))
        return false;
    writer.checksum = XXH3_createState();
    bool ok = ((writer.checksum && XXH3_64bits_reset_withSeed(writer.checksum, key) == XXH_OK) ||
               fail(err, ERROR_SERVER, "out of memory")) &&
              packer_run(plan, source, files_version, write_part, &writer, err);
    uint64_t trailer = ok ? XXH3_64bits_digest(writer.checksum) : 0;
    ok = ok && atomic_file_write(&writer.file, &trailer, sizeof trailer, err);
    XXH3_freeState(writer.checksum);
    if (!ok)
        atomic_file_discard(&writer.file);
    return ok && atomic_file_commit(&writer.file, err);
}

/* Returns a number that changes whenever the file is written or replaced, and is never 0. */
static uint64_t version_of(const struct stat *status)
{
    const int64_t facts[] = {(int64_t)status->st_ino, status->st_ctim.tv_sec, status->st_ctim.tv_nsec};
    return XXH3_64bits(facts, sizeof facts) | 1;
}

bool packed_file_is_intact(struct packed_file *file)
{
    struct stat status;
    if (file->descriptor < 0)
        return true;
    if (fstat(file->descriptor, &status) != 0 || (size_t)status.st_size != file->mapping.size)
        return false;
    if (version_of(&status) == file->verified)
        return true;
    uint64_t trailer;
    size_t size = file->mapping.size - sizeof trailer;
    memcpy(&trailer, file->mapping.data + size, sizeof trailer);
    if (XXH3_64bits_withSeed(file->mapping.data, size, file->key) != trailer)
        return false;
    file->verified = version_of(&status);
    return true;
}

/* Verifies a file that has just been mapped. The version that last passed is remembered in its lock file. */
static bool verify(struct packed_file *file, const char *lock_path)
{
    uint64_t remembered = 0;
    int memo = open(lock_path, O_RDWR | O_CLOEXEC);
    if (memo >= 0 && pread(memo, &remembered, sizeof remembered, 0) == sizeof remembered)
        file->verified = remembered;
    bool intact = packed_file_is_intact(file);
    if (memo >= 0 && intact && file->verified != remembered &&
        pwrite(memo, &file->verified, sizeof file->verified, 0) < 0)
        log_debug("cannot write %s, so the next start verifies the packed weights again", lock_path);
    if (memo >= 0)
        close(memo);
    return intact;
}

static bool map_verified(struct packed_file *out, const char *path, const char *lock_path, uint64_t key,
                         const struct load_plan *plan, struct error *err)
{
    size_t size = plan->size + sizeof(uint64_t);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    void *data = descriptor < 0 ? MAP_FAILED : mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) {
        error_set_errno(err, "cannot read %s", path);
        if (descriptor >= 0)
            close(descriptor);
        return false;
    }
    *out = (struct packed_file){{data, size}, key, descriptor};
    if (verify(out, lock_path))
        return true;
    packed_file_close(out);
    return fail(err, ERROR_SERVER, "%s is damaged", path);
}

/* A lock lets only one rank write the file. */
static bool map_cached(struct packed_file *out, const struct load_plan *plan, const struct model_identity *identity,
                       const struct weights_source *source, struct error *err)
{
    const char *cache_directory = source->cache_directory;
    uint64_t key = random_at(plan->key, identity->fingerprint);
    if (shard_has_vision(plan->config, plan->shard))
        key = random_at(key, identity->vision_fingerprint);
    char path[PATH_MAX], lock_path[PATH_MAX];
    if (!file_path(path, err, "%s/%016" PRIx64 ".%s", cache_directory, key, plan->device->weight_layout) ||
        !file_path(lock_path, err, "%s.lock", path))
        return false;
    if (map_verified(out, path, lock_path, key, plan, err))
        return true;
    int lock = file_make_directory(cache_directory, 0700, err) ? file_lock(lock_path, INFINITY, err) : -1;
    if (lock < 0)
        return false;
    bool ok = map_verified(out, path, lock_path, key, plan, err);
    if (!ok && unlink(path) == 0) /* which makes room for the new file */
        log_warning("%s; packing the weights again", err->message);
    ok = ok || (write_file(plan, source, identity->files_version, path, key, err) &&
                map_verified(out, path, lock_path, key, plan, err));
    close(lock);
    return ok;
}

static bool copy_part(void *memory, size_t offset, const void *bytes, size_t size, struct error *err)
{
    (void)err;
    memcpy((char *)memory + offset, bytes, size);
    return true;
}

bool packed_file_load(struct packed_file *out, const struct load_plan *plan, const struct model_identity *identity,
                      const struct weights_source *source, struct error *err)
{
    struct error cause;
    if (map_cached(out, plan, identity, source, &cause))
        return true;
    if (!safetensors_check_version(plan->files, identity->files_version, err))
        return false;
    log_warning("%s; this rank keeps its own copy of the weights (see --cache-dir)", cause.message);
    uint8_t *memory = mmap(NULL, plan->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return fail_errno(err, "cannot allocate %s for the weights", text_size((double)plan->size).text);
    *out = (struct packed_file){{memory, plan->size}, .descriptor = -1};
    if (packer_run(plan, source, identity->files_version, copy_part, memory, err))
        return true;
    packed_file_close(out);
    return false;
}

void packed_file_close(struct packed_file *file)
{
    if (file->mapping.data && file->descriptor >= 0)
        close(file->descriptor);
    file_unmap(&file->mapping);
}
