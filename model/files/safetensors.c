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
    json_t *owners; /* has a key for each tensor, and as its value the index of its shard if there are shards */
    char index_path[PATH_MAX];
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

/* Returns the files, or closes them and returns NULL unless all is well. A name belongs to the first shard with it. */
static struct safetensors *finish_opening(struct safetensors *files, bool ok, struct error *err)
{
    const char *name;
    json_t *unused;
    if (ok)
        files->owners = json_object();
    for (size_t i = ok ? files->count : 0; i-- > 0;)
        json_object_foreach (files->shards[i].header, name, unused)
            ok = ok && (json_object_set_new(files->owners, name, json_integer((json_int_t)i)) == 0 ||
                        fail(err, ERROR_SERVER, "out of memory"));
    if (ok)
        return files;
    safetensors_close(files);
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
    return finish_opening(files, ok, err);
}

struct safetensors *safetensors_open_file(const char *path, struct error *err)
{
    struct safetensors *files = memory_new(1, sizeof *files + sizeof files->shards[0], err);
    bool ok = files && file_path(files->shards[files->count++].path, err, "%s", path) && open_shard(files->shards, err);
    return finish_opening(files, ok, err);
}

struct safetensors *safetensors_open_index(const char *directory, struct error *err)
{
    if (folder_has(directory, SAFETENSORS_SINGLE)) {
        error_set(err, ERROR_NOT_FOUND, "%s has its weights in one file", directory);
        return NULL;
    }
    json_t *index = json_file_read(directory, SAFETENSORS_INDEX, err);
    struct safetensors *files = index ? memory_new(1, sizeof *files, err) : NULL;
    if (files)
        files->owners = json_incref(json_object_get(index, "weight_map"));
    json_decref(index);
    if (files && file_path(files->index_path, err, "%s/%s", directory, SAFETENSORS_INDEX))
        return files;
    safetensors_close(files);
    return NULL;
}

size_t safetensors_count(const struct safetensors *files)
{
    size_t count = 0;
    for (size_t i = 0; i < files->count; i++) {
        const char *name;
        json_t *tensor;
        json_object_foreach (files->shards[i].header, name, tensor)
            count += offset_of(tensor, 1) > offset_of(tensor, 0);
    }
    return count;
}

void safetensors_close(struct safetensors *files)
{
    for (size_t i = 0; files && i < files->count; i++) {
        json_decref(files->shards[i].header);
        file_unmap(&files->shards[i].file);
    }
    if (files)
        json_decref(files->owners);
    free(files);
}

static const struct shard_file *shard_with(const struct safetensors *files, const char *name)
{
    const json_t *owner = json_object_get(files->owners, name);
    return owner && files->count > 0 ? &files->shards[json_integer_value(owner)] : NULL;
}

bool safetensors_has(const struct safetensors *files, const char *name)
{
    return json_object_get(files->owners, name) != NULL;
}

const char *safetensors_path(const struct safetensors *files, const char *name)
{
    const struct shard_file *shard = shard_with(files, name);
    return shard ? shard->path : files->count > 0 ? files->shards[0].path : files->index_path;
}

const char *safetensors_name_at(const struct safetensors *files, const void *address)
{
    const char *name;
    json_t *tensor;
    for (const struct shard_file *shard = files->shards; shard < files->shards + files->count; shard++) {
        uintptr_t offset = (uintptr_t)address - (uintptr_t)shard->data;
        if (offset >= shard->size)
            continue;
        json_object_foreach (shard->header, name, tensor)
            if (offset >= (uintptr_t)offset_of(tensor, 0) && offset < (uintptr_t)offset_of(tensor, 1))
                return name;
    }
    return "a tensor";
}

static const struct {
    const char *name;
    size_t size;
} stored_types[STORED_OTHER] = {
    [STORED_F32] = {"F32", 4},      [STORED_BF16] = {"BF16", 2},    [STORED_F16] = {"F16", 2},
    [STORED_E4M3] = {"F8_E4M3", 1}, [STORED_E8M0] = {"F8_E8M0", 1}, [STORED_U8] = {"U8", 1},
    [STORED_I32] = {"I32", 4},      [STORED_I64] = {"I64", 8},
};

enum stored_type safetensors_type(const struct safetensors *files, const char *name)
{
    const struct shard_file *shard = shard_with(files, name);
    const char *dtype = shard ? json_text_member(json_object_get(shard->header, name), "dtype", NULL) : NULL;
    enum stored_type type = 0;
    while (type < STORED_OTHER && !text_equal(dtype, stored_types[type].name))
        type++;
    return type;
}

static bool has_shape(const json_t *entry, const struct stored_tensor *tensor)
{
    const json_t *shape = json_object_get(entry, "shape");
    size_t dimensions = json_array_size(shape), trailing = tensor->depth > 0 ? 2 : 1;
    size_t size = MAX(tensor->rows, 1) * tensor->columns * MAX(tensor->depth, 1) * stored_types[tensor->type].size;
    return (tensor->rows > 0 ? dimensions > trailing : dimensions == trailing) &&
           (size_t)json_integer_value(json_array_get(shape, dimensions - trailing)) == tensor->columns &&
           (tensor->depth == 0 || (size_t)json_integer_value(json_array_get(shape, dimensions - 1)) == tensor->depth) &&
           (size_t)(offset_of(entry, 1) - offset_of(entry, 0)) == size;
}

bool safetensors_read(const struct safetensors *files, const char *name, struct stored_types types,
                      struct stored_tensor *tensor, struct error *err)
{
    tensor->path = safetensors_path(files, name);
    if (!safetensors_has(files, name))
        return fail(err, ERROR_USER, "%s%s: the tensor %s is missing", tensor->path,
                    files->count > 1 ? " and its fellow shards" : "", name);
    const struct shard_file *shard = shard_with(files, name);
    if (!shard) { /* only the index is open */
        tensor->type = (enum stored_type)__builtin_ctz((unsigned)types.mask);
        tensor->data = NULL;
        return true;
    }
    const json_t *entry = json_object_get(shard->header, name);
    tensor->type = safetensors_type(files, name);
    tensor->data = shard->data + offset_of(entry, 0);
    if (!(types.mask >> tensor->type & 1))
        return fail(err, ERROR_USER, "%s: %s is not %s", shard->path, name, types.description);
    char depth[24] = "";
    if (tensor->depth > 0)
        text_format(depth, sizeof depth, " x %zu", tensor->depth);
    return has_shape(entry, tensor) ||
           fail(err, ERROR_USER, "%s: %s is not %zu x %zu%s, as config.json says it should be", shard->path, name,
                MAX(tensor->rows, 1), tensor->columns, depth);
}

bool safetensors_find(const struct safetensors *files, const char *name, int outputs, int inputs, struct matrix *out,
                      struct error *err)
{
    struct stored_tensor tensor = {(size_t)outputs, (size_t)inputs};
    if (!safetensors_read(files, name, STORED_FLOATS, &tensor, err))
        return false;
    *out = (struct matrix){tensor.data, (enum dtype)tensor.type, MAX(outputs, 1), inputs};
    return true;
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
