#include "engine/store/crash_counters.h"

#include "base/file.h"
#include "base/memory.h"
#include "engine/store/internal.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 4096

/* The file is an array of slots, and a key can be only in slot `key % SLOTS`. One more byte follows, which is 1 after
 * crash_counters_note_failure. */
struct slot {
    uint64_t key;
    uint16_t crashes, in_progress;
    uint16_t kills, unused; /* `kills` are the ends at which the head saw no failure */
};

#define FAILURE_OFFSET ((off_t)(SLOTS * sizeof(struct slot)))

static atomic_int open_file = -1; /* for crash_counters_note_failure */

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
    uint8_t failed = 0;
    if (counters->file < 0 || read(counters->file, counters->slots, sizeof counters->slots) < 0 ||
        pread(counters->file, &failed, 1, FAILURE_OFFSET) < 0)
        return counters;
    for (struct slot *slot = counters->slots; slot < counters->slots + SLOTS; slot++)
        if (slot->in_progress)
            (void)put(counters, slot,
                      (struct slot){slot->key, (uint16_t)(slot->crashes + (failed != 0)),
                                    .kills = (uint16_t)(slot->kills + !failed)});
    if (pwrite(counters->file, &(uint8_t){0}, 1, FAILURE_OFFSET) == 1)
        open_file = counters->file;
    return counters;
}

void crash_counters_close(struct crash_counters *counters)
{
    open_file = -1;
    if (counters && counters->file >= 0)
        close(counters->file);
    free(counters);
}

void crash_counters_note_failure(void)
{
    ssize_t ignored = pwrite(open_file, &(uint8_t){1}, 1, FAILURE_OFFSET);
    (void)ignored;
}

int crash_counters_get(struct crash_counters *counters, uint64_t key)
{
    pthread_mutex_lock(&counters->lock);
    struct slot slot = counters->slots[key % SLOTS];
    pthread_mutex_unlock(&counters->lock);
    return slot.key == key ? slot.crashes + slot.kills / 2 : 0;
}

void crash_counters_set(struct crash_counters *counters, uint64_t key, int crashes)
{
    pthread_mutex_lock(&counters->lock);
    (void)put(counters, &counters->slots[key % SLOTS], (struct slot){key, (uint16_t)crashes});
    pthread_mutex_unlock(&counters->lock);
}

void crash_counters_begin(struct crash_counters *counters, uint64_t key)
{
    struct slot *slot = &counters->slots[key % SLOTS];
    pthread_mutex_lock(&counters->lock);
    struct slot begun = slot->key == key ? *slot : (struct slot){key};
    begun.in_progress = true;
    if (!slot->in_progress)
        (void)put(counters, slot, begun);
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
