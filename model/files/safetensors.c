#include "model/files/safetensors.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/text.h"
#include "model/json_file.h"

#include <fcntl.h>
#include <glob.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define MAX_HEADER_BYTES (100 * MIB)  /* the format's own limit */
#define MAX_HEADER_MEMORY (256 * MIB) /* once parsed; enough for 200,000 tensors */
#define VERSION_SAMPLES 4

/* A file's times advance in steps: of a clock tick on most file systems, and of up to two seconds on some. */
#define FINE_TIME_STEP 0.02
#define COARSE_TIME_STEP 2.02

struct shard_file {
    char path[PATH_MAX];
    struct mapping file;
    json_t *header;
    const uint8_t *data; /* what follows the header */
    size_t size;
};

struct safetensors {
    uint64_t version;
    size_t count;
    struct shard_file shards[];
};

static bool fail_cut_short(const struct shard_file *shard, struct error *err)
{
    return fail(err, ERROR_USER,
                "%s is cut short at %zu bytes, or is not a safetensors file: delete it and download it again",
                shard->path, shard->file.size);
}

static json_int_t offset_of(const json_t *tensor, size_t which)
{
    return json_integer_value(json_array_get(json_object_get(tensor, "data_offsets"), which));
}

static bool open_shard(struct shard_file *shard, struct error *err)
{
    if (!file_map(shard->path, &shard->file, err) ||
        !reject_lfs_pointer(shard->path, shard->file.data, shard->file.size, err))
        return false;
    uint64_t length;
    if (shard->file.size < sizeof length)
        return fail_cut_short(shard, err);
    memcpy(&length, shard->file.data, sizeof length);
    if (length > MAX_HEADER_BYTES || length > shard->file.size - sizeof length)
        return fail_cut_short(shard, err);
    size_t memory;
    if (!json_check_cost((const char *)shard->file.data + sizeof length, length, MAX_HEADER_MEMORY, &memory, err))
        return fail_within(err, "the header of %s", shard->path);
    json_error_t problem;
    shard->header = json_loadb((const char *)shard->file.data + sizeof length, length, 0, &problem);
    if (!json_is_object(shard->header))
        return fail(err, ERROR_USER, "%s has a damaged header: delete it and download it again", shard->path);
    shard->data = shard->file.data + sizeof length + length;
    shard->size = shard->file.size - sizeof length - length;

    const char *name;
    json_t *tensor;
    json_object_foreach (shard->header, name, tensor)
        if (offset_of(tensor, 0) < 0 || offset_of(tensor, 0) > offset_of(tensor, 1) ||
            (size_t)offset_of(tensor, 1) > shard->size)
            return fail_cut_short(shard, err);
    return true;
}

/* The file is opened, because only that makes NFS ask its server for the times. The device is left out, since its
 * number differs from host to host. The samples tell apart file system images, whose times are all alike. */
static bool add_version(const char *path, uint64_t *version, struct error *err)
{
    struct stat status;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    bool ok = descriptor >= 0 && fstat(descriptor, &status) == 0;
    if (ok) {
        const int64_t facts[] = {(int64_t)status.st_ino, status.st_size,        status.st_mtim.tv_sec,
                                 status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec};
        *version = XXH3_64bits_withSeed(facts, sizeof facts, *version);
    }
    for (int i = 1; ok && i <= VERSION_SAMPLES; i++) {
        char sample[256] = {0};
        ok = pread(descriptor, sample, sizeof sample, status.st_size / (VERSION_SAMPLES + 1) * i) >= 0;
        *version = XXH3_64bits_withSeed(sample, sizeof sample, *version);
    }
    if (!ok)
        error_set_errno(err, "cannot read %s", path);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

json_t *safetensors_list_shards(const char *directory, struct error *err)
{
    json_t *index = json_file_read(directory, SAFETENSORS_INDEX, err);
    if (!index)
        return NULL;
    json_t *names = json_object(), *file;
    const char *tensor;
    bool ok = true;
    json_object_foreach (json_object_get(index, "weight_map"), tensor, file) {
        const char *name = json_string_value(file);
        ok = ok && name && name[0] && name[0] != '.' && !strchr(name, '/') &&
             json_object_set_new(names, name, json_true()) == 0;
    }
    json_decref(index);
    if (ok && json_object_size(names) > 0)
        return names;
    error_set(err, ERROR_USER, "%s/%s: weight_map must name files of the same folder", directory, SAFETENSORS_INDEX);
    json_decref(names);
    return NULL;
}

static bool folder_has(const char *directory, const char *pattern)
{
    char path[PATH_MAX];
    glob_t found = {0};
    bool any = text_format(path, sizeof path, "%s/%s", directory, pattern) &&
               (file_exists(path) || glob(path, 0, NULL, &found) == 0);
    globfree(&found);
    return any;
}

static json_t *list_files(const char *directory, struct error *err)
{
    if (folder_has(directory, SAFETENSORS_SINGLE)) {
        json_t *names = json_pack("{sb}", SAFETENSORS_SINGLE, true);
        if (!names)
            error_set(err, ERROR_SERVER, "out of memory");
        return names;
    }
    if (folder_has(directory, SAFETENSORS_INDEX))
        return safetensors_list_shards(directory, err);
    if (folder_has(directory, "*.bin"))
        error_set(err, ERROR_USER,
                  "%s has only .bin weights: load the model in transformers and call save_pretrained, which writes "
                  "safetensors",
                  directory);
    else if (folder_has(directory, "*.gguf"))
        error_set(err, ERROR_USER, "%s has only GGUF weights: use the model's safetensors release", directory);
    else
        error_set(err, ERROR_USER, "%s has neither %s nor %s", directory, SAFETENSORS_SINGLE, SAFETENSORS_INDEX);
    return NULL;
}

struct safetensors *safetensors_open(const char *directory, struct error *err)
{
    json_t *names = list_files(directory, err), *unused;
    if (!names)
        return NULL;
    struct safetensors *files = memory_new(1, sizeof *files + json_object_size(names) * sizeof files->shards[0], err);
    bool ok = files != NULL;
    const char *name;
    json_object_foreach (names, name, unused) {
        struct shard_file *shard = ok ? &files->shards[files->count++] : NULL;
        /* The version comes first, so that it is out of date if the file is replaced before it is mapped. */
        ok = ok && file_path(shard->path, err, "%s/%s", directory, name) &&
             (!file_exists(shard->path) || add_version(shard->path, &files->version, err)) && open_shard(shard, err);
    }
    json_decref(names);
    if (ok)
        return files;
    safetensors_close(files);
    return NULL;
}

struct safetensors *safetensors_open_file(const char *path, struct error *err)
{
    struct safetensors *files = memory_new(1, sizeof *files + sizeof files->shards[0], err);
    if (files && file_path(files->shards[files->count++].path, err, "%s", path) && open_shard(files->shards, err))
        return files;
    safetensors_close(files);
    return NULL;
}

size_t safetensors_count(const struct safetensors *files)
{
    size_t count = 0;
    for (size_t i = 0; i < files->count; i++)
        count += json_object_size(files->shards[i].header) -
                 (json_object_get(files->shards[i].header, "__metadata__") != NULL);
    return count;
}

void safetensors_close(struct safetensors *files)
{
    for (size_t i = 0; files && i < files->count; i++) {
        json_decref(files->shards[i].header);
        file_unmap(&files->shards[i].file);
    }
    free(files);
}

static const struct shard_file *shard_with(const struct safetensors *files, const char *name)
{
    for (size_t i = 0; i < files->count; i++)
        if (json_object_get(files->shards[i].header, name))
            return &files->shards[i];
    return NULL;
}

bool safetensors_has(const struct safetensors *files, const char *name)
{
    return shard_with(files, name) != NULL;
}

static bool read_dtype(const json_t *tensor, enum dtype *out)
{
    static const char *const names[] = {[DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16"};
    for (*out = 0; *out < COUNT_OF(names); ++*out)
        if (text_equal(json_string_value(json_object_get(tensor, "dtype")), names[*out]))
            return true;
    return false;
}

bool safetensors_find(const struct safetensors *files, const char *name, int outputs, int inputs, struct matrix *out,
                      struct error *err)
{
    const struct shard_file *shard = shard_with(files, name);
    if (!shard)
        return fail(err, ERROR_USER, "%s%s: the tensor %s is missing", files->shards[0].path,
                    files->count > 1 ? " and its fellow shards" : "", name);
    const json_t *tensor = json_object_get(shard->header, name), *shape = json_object_get(tensor, "shape");
    *out = (struct matrix){.data = shard->data + offset_of(tensor, 0), .outputs = MAX(outputs, 1), .inputs = inputs};
    if (!read_dtype(tensor, &out->dtype))
        return fail(err, ERROR_USER, "%s: %s is not bf16, fp16 or fp32; quantized weights are not supported",
                    shard->path, name);

    size_t dimensions = outputs > 0 ? MAX(json_array_size(shape), 2) : 1,
           size = (size_t)out->outputs * (size_t)inputs * dtype_size(out->dtype);
    bool fits = json_array_size(shape) == dimensions &&
                json_integer_value(json_array_get(shape, dimensions - 1)) == inputs &&
                (size_t)(offset_of(tensor, 1) - offset_of(tensor, 0)) == size;
    return fits || fail(err, ERROR_USER, "%s: %s is not %d x %d, as config.json says it should be", shard->path, name,
                        out->outputs, inputs);
}

uint64_t safetensors_version(const struct safetensors *files)
{
    return files->version;
}

bool safetensors_check_version(const struct safetensors *files, uint64_t version, struct error *err)
{
    uint64_t now = 0;
    for (size_t i = 0; i < files->count; i++)
        if (!add_version(files->shards[i].path, &now, err))
            return false;
    return (now == version && files->version == version) ||
           fail(err, ERROR_SERVER, "%s%s changed while the model was being loaded", files->shards[0].path,
                files->count > 1 ? " or a fellow shard" : "");
}

void safetensors_settle(const struct safetensors *files)
{
    double step = FINE_TIME_STEP;
    for (size_t i = 0; i < files->count; i++) {
        struct stat status;
        int descriptor = open(files->shards[i].path, O_RDONLY | O_CLOEXEC);
        if (descriptor < 0)
            continue; /* safetensors_check_version will say so */
        /* A write through a mapping updates the times only if its page has been written back since the last one. */
        (void)fdatasync(descriptor);
        if (fstat(descriptor, &status) == 0 && status.st_ctim.tv_nsec == 0)
            step = COARSE_TIME_STEP;
        close(descriptor);
    }
    clock_sleep(step);
}
