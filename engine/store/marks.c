#include "engine/store/marks.h"

#include "base/file.h"
#include "base/memory.h"
#include "engine/store/internal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOTS 4096

/* The file is an array of these, and a key has one place in it. */
struct slot {
    uint64_t key;
    uint16_t crashes, is_set, unused[2];
};

struct marks {
    int file;
    pthread_mutex_t lock;
    struct slot slots[SLOTS];
};

static bool put(struct marks *marks, struct slot *slot, struct slot value)
{
    *slot = value;
    return pwrite(marks->file, slot, sizeof *slot, (char *)slot - (char *)marks->slots) == sizeof *slot;
}

struct marks *marks_open(struct store *store, struct error *err)
{
    char path[PATH_MAX];
    struct marks *marks = file_path(path, err, "%s/marks", store->directory) ? memory_new(1, sizeof *marks, err) : NULL;
    if (!marks)
        return NULL;
    pthread_mutex_init(&marks->lock, NULL);
    marks->file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (marks->file >= 0 && read(marks->file, marks->slots, sizeof marks->slots) > 0)
        for (struct slot *slot = marks->slots; slot < marks->slots + SLOTS; slot++)
            if (slot->is_set)
                (void)put(marks, slot, (struct slot){slot->key, (uint16_t)(slot->crashes + 1)});
    return marks;
}

void marks_close(struct marks *marks)
{
    if (marks && marks->file >= 0)
        close(marks->file);
    free(marks);
}

int marks_crashes(struct marks *marks, uint64_t key)
{
    pthread_mutex_lock(&marks->lock);
    struct slot slot = marks->slots[key % SLOTS];
    pthread_mutex_unlock(&marks->lock);
    return slot.key == key ? slot.crashes : 0;
}

void marks_set(struct marks *marks, uint64_t key)
{
    struct slot *slot = &marks->slots[key % SLOTS];
    pthread_mutex_lock(&marks->lock);
    if (!slot->is_set)
        (void)put(marks, slot, (struct slot){key, slot->key == key ? slot->crashes : 0, true});
    pthread_mutex_unlock(&marks->lock);
}

void marks_clear(struct marks *marks, uint64_t key)
{
    struct slot *slot = &marks->slots[key % SLOTS];
    pthread_mutex_lock(&marks->lock);
    if (slot->key == key)
        (void)put(marks, slot, (struct slot){0});
    pthread_mutex_unlock(&marks->lock);
}
