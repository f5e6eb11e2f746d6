#include "engine/store/reserve.h"

#include "base/file.h"
#include "base/memory.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define RESERVE_SIZE ((off_t)MIB)
#define PART_SIZE (RESERVE_SIZE / 8) /* enough for a small commit */

/* Returns the reserve's size, which is 0 if it is missing, or -1 if its path is too long. */
static off_t find_reserve(const char *directory, char path[PATH_MAX])
{
    struct error ignored;
    struct stat status;
    if (!file_path(path, &ignored, "%s/reserve", directory))
        return -1;
    return stat(path, &status) == 0 ? status.st_size : 0;
}

void reserve_fill(const char *directory)
{
    char path[PATH_MAX];
    struct statvfs disk;
    off_t size = find_reserve(directory, path);
    if (size < 0 || size >= RESERVE_SIZE || statvfs(directory, &disk) != 0 ||
        disk.f_bavail * disk.f_frsize < (uint64_t)(RESERVE_SIZE - size + PART_SIZE))
        return;
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0) {
        (void)posix_fallocate(file, 0, RESERVE_SIZE);
        close(file);
    }
}

bool reserve_release(const char *directory)
{
    char path[PATH_MAX];
    off_t size = find_reserve(directory, path);
    return size > 0 && truncate(path, MAX(size - PART_SIZE, 0)) == 0;
}
