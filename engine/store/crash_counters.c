#include "engine/store/crash_counters.h"

#include "base/file.h"
#include "base/memory.h"
#include "engine/store/internal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 4096

/* The file is an array of slots, and a key can be only in slot `key % SLOTS`. */
struct slot {
    uint64_t key;
    uint16_t crashes, in_progress, unused[2];
};

struct crash_counters {
    int file;
    pthread_mutex_t lock;
    struct slot slots[SLOTS];
};

static bool put(struct crash_counters *counters, struct slot *slot, struct slot value)
{
    *slot = value;
    return pwrite(counters->file, slot, sizeof *slot, (char *)slot - (char *)counters->slots) == sizeof *slot;
}

struct crash_counters *crash_counters_open(struct store *store, struct error *err)
{
    char path[PATH_MAX]; /* the file's name is part of the state directory's format */
    struct crash_counters *counters =
        file_path(path, err, "%s/marks", store->directory) ? memory_new(1, sizeof *counters, err) : NULL;
    if (!counters)
        return NULL;
    pthread_mutex_init(&counters->lock, NULL);
    counters->file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (counters->file >= 0 && read(counters->file, counters->slots, sizeof counters->slots) > 0)
        for (struct slot *slot = counters->slots; slot < counters->slots + SLOTS; slot++)
            if (slot->in_progress)
                (void)put(counters, slot, (struct slot){slot->key, (uint16_t)(slot->crashes + 1)});
    return counters;
}

void crash_counters_close(struct crash_counters *counters)
{
    if (counters && counters->file >= 0)
        close(counters->file);
    free(counters);
}

int crash_counters_get(struct crash_counters *counters, uint64_t key)
{
    pthread_mutex_lock(&counters->lock);
    struct slot slot = counters->slots[key % SLOTS];
    pthread_mutex_unlock(&counters->lock);
    return slot.key == key ? slot.crashes : 0;
}

void crash_counters_begin(struct crash_counters *counters, uint64_t key)
{
    struct slot *slot = &counters->slots[key % SLOTS];
    pthread_mutex_lock(&counters->lock);
    if (!slot->in_progress)
        (void)put(counters, slot, (struct slot){key, slot->key == key ? slot->crashes : 0, true});
    pthread_mutex_unlock(&counters->lock);
}

void crash_counters_end(struct crash_counters *counters, uint64_t key)
{
    struct slot *slot = &counters->slots[key % SLOTS];
    pthread_mutex_lock(&counters->lock);
    if (slot->key == key)
        (void)put(counters, slot, (struct slot){0});
    pthread_mutex_unlock(&counters->lock);
}
