#include "engine/store/adapter_file.h"

#include "base/memory.h"
#include "base/text.h"

#include <stdlib.h>
#include <sys/stat.h>

#define MAGIC "tinkerd adapter\n"
#define FORMAT 2
#define HASH_SIZE 32
#define MAX_LABEL_SIZE (64 * MIB) /* far more than the metadata that requests can bring */

struct stored_header {
    char magic[16];
    uint32_t format, arrays;
    uint64_t count, steps, fingerprint;
    uint32_t rank;
    uint8_t train_attention, train_mlp, train_unembed, optimizer;
    uint8_t hash[HASH_SIZE];
};
_Static_assert(sizeof(struct stored_header) == 88, "the header has no padding");

static void hash_header(const struct stored_header *stored, uint8_t out[HASH_SIZE])
{
    crypto_generichash(out, HASH_SIZE, (const uint8_t *)stored, offsetof(struct stored_header, hash), NULL, 0);
}

void adapter_writer_discard(struct adapter_writer *writer)
{
    if (writer->open)
        atomic_file_discard(&writer->file);
    writer->open = false;
    buffer_free(&writer->label);
}

static void write_bytes(struct adapter_writer *writer, const void *data, size_t size)
{
    if (writer->open && !atomic_file_write(&writer->file, data, size, writer->err))
        adapter_writer_discard(writer);
    writer->size += size;
}

void adapter_writer_open(struct adapter_writer *writer, const char *path, const struct adapter_header *header,
                         struct buffer label, struct error *err)
{
    struct stored_header stored = {
        .format = FORMAT,
        .arrays = (uint32_t)header->arrays,
        .count = header->count,
        .steps = (uint64_t)header->steps,
        .fingerprint = header->fingerprint,
        .rank = (uint32_t)header->lora.rank,
        .train_attention = header->lora.train_attention,
        .train_mlp = header->lora.train_mlp,
        .train_unembed = header->lora.train_unembed,
        .optimizer = (uint8_t)header->lora.optimizer,
    };
    memcpy(stored.magic, MAGIC, sizeof stored.magic);
    hash_header(&stored, stored.hash);
    *writer = (struct adapter_writer){.label = label, .err = err};
    crypto_generichash_init(&writer->hash, NULL, 0, HASH_SIZE);
    writer->open = atomic_file_open(&writer->file, path, 0600, err);
    write_bytes(writer, &stored, sizeof stored);
}

void adapter_writer_add(struct adapter_writer *writer, const void *data, size_t size)
{
    if (writer->open)
        crypto_generichash_update(&writer->hash, data, size);
    write_bytes(writer, data, size);
}

bool adapter_writer_commit(struct adapter_writer *writer)
{
    uint8_t hash[HASH_SIZE] = {0};
    if (writer->open)
        crypto_generichash_final(&writer->hash, hash, sizeof hash);
    write_bytes(writer, hash, sizeof hash);
    uint64_t label_size = writer->label.size;
    crypto_generichash(hash, sizeof hash, writer->label.data, label_size, NULL, 0);
    write_bytes(writer, &label_size, sizeof label_size);
    write_bytes(writer, writer->label.data, label_size);
    write_bytes(writer, hash, sizeof hash);
    buffer_free(&writer->label);
    return writer->open && atomic_file_commit(&writer->file, writer->err);
}

static bool fail_damaged(const struct adapter_reader *reader, const char *how, struct error *err)
{
    return fail(err, ERROR_SERVER, "%s is damaged: %s", reader->path, how);
}

static bool read_bytes(struct adapter_reader *reader, void *data, size_t size, struct error *err)
{
    if (fread(data, 1, size, reader->file) == size)
        return true;
    return ferror(reader->file) ? fail_errno(err, "cannot read %s", reader->path)
                                : fail_damaged(reader, "it is cut short", err);
}

static bool check_size(const struct adapter_reader *reader, size_t expected, struct error *err)
{
    return reader->size == expected ||
           fail_damaged(reader, reader->size < expected ? "it is cut short" : "it is too long", err);
}

static bool seek(struct adapter_reader *reader, size_t offset, struct error *err)
{
    return fseeko(reader->file, (off_t)offset, SEEK_SET) == 0 || fail_errno(err, "cannot read %s", reader->path);
}

/* Reads the part of the file from `offset` on, which holds the label, and goes back to the arrays. */
static bool read_label(struct adapter_reader *reader, size_t offset, struct error *err)
{
    uint64_t size;
    uint8_t stored[HASH_SIZE], computed[HASH_SIZE];
    if (!seek(reader, offset, err) || !read_bytes(reader, &size, sizeof size, err) ||
        !(size <= MAX_LABEL_SIZE || fail_damaged(reader, "its label has an impossible size", err)) ||
        !check_size(reader, offset + sizeof size + size + HASH_SIZE, err) ||
        !(reader->label = memory_new(size + 1, 1, err)) || !read_bytes(reader, reader->label, size, err) ||
        !read_bytes(reader, stored, sizeof stored, err))
        return false;
    crypto_generichash(computed, sizeof computed, (const uint8_t *)reader->label, size, NULL, 0);
    return (memcmp(stored, computed, HASH_SIZE) == 0 ||
            fail_damaged(reader, "its label's content does not match its checksum", err)) &&
           seek(reader, sizeof(struct stored_header), err);
}

bool adapter_reader_open(struct adapter_reader *reader, const char *path, struct error *err)
{
    text_copy(reader->path, sizeof reader->path, path);
    reader->label = NULL;
    reader->file = fopen(path, "rbe");
    struct stat status;
    if (!reader->file || fstat(fileno(reader->file), &status) != 0)
        return fail_errno(err, "cannot read %s", path);
    struct stored_header stored;
    if (!read_bytes(reader, &stored, sizeof stored, err))
        return false;
    if (memcmp(stored.magic, MAGIC, sizeof stored.magic) != 0)
        return fail_damaged(reader, "it does not start like an adapter", err);
    if (stored.format > FORMAT)
        return fail(err, ERROR_SERVER,
                    "%s has format %u, and this tinkerd knows formats up to %d: it is from a newer tinkerd, or damaged",
                    path, stored.format, FORMAT);
    uint8_t hash[HASH_SIZE];
    hash_header(&stored, hash);
    if (memcmp(hash, stored.hash, HASH_SIZE) != 0)
        return fail_damaged(reader, "its header does not match its checksum", err);
    if (stored.optimizer >= OPTIMIZER_COUNT)
        return fail(err, ERROR_SERVER,
                    "%s names optimizer number %d, which this tinkerd does not know: it is from a newer one", path,
                    stored.optimizer);

    reader->header = (struct adapter_header){
        (int)stored.arrays,
        stored.count,
        (int64_t)stored.steps,
        stored.fingerprint,
        {(int)stored.rank, stored.train_attention, stored.train_mlp, stored.train_unembed, stored.optimizer},
    };
    if (reader->header.arrays != 1 && reader->header.arrays != adapter_arrays_with_state(&reader->header.lora))
        return fail_damaged(reader, "its number of arrays does not fit its optimizer", err);
    reader->left = adapter_header_payload(&reader->header);
    crypto_generichash_init(&reader->hash, NULL, 0, HASH_SIZE);
    reader->size = (size_t)status.st_size;
    size_t end = sizeof stored + reader->left + HASH_SIZE;
    return stored.format == 1 ? check_size(reader, end, err) : read_label(reader, end, err);
}

bool adapter_reader_read(struct adapter_reader *reader, void *data, size_t size, struct error *err)
{
    if (!read_bytes(reader, data, size, err))
        return false;
    crypto_generichash_update(&reader->hash, data, size);
    reader->left -= size;
    return true;
}

bool adapter_reader_verify(struct adapter_reader *reader, struct error *err)
{
    uint8_t chunk[64 * KIB], computed[HASH_SIZE];
    while (reader->left > 0)
        if (!adapter_reader_read(reader, chunk, MIN(reader->left, sizeof chunk), err))
            return false;
    crypto_generichash_final(&reader->hash, computed, sizeof computed);
    return read_bytes(reader, chunk, HASH_SIZE, err) &&
           (memcmp(chunk, computed, HASH_SIZE) == 0 ||
            fail_damaged(reader, "its content does not match its checksum", err));
}

void adapter_reader_close(struct adapter_reader *reader)
{
    if (!reader->file)
        return;
    fclose(reader->file);
    free(reader->label);
    reader->file = NULL;
}
