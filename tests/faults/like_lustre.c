/* Preloaded, it makes the folder PREFIX behave as a file system with neither flock nor hard links.
   REFUSAL is flock's errno. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int inside(const char *path) { return strncmp(path, PREFIX, strlen(PREFIX)) == 0; }

int flock(int descriptor, int operation) {
    char link[64], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0 && inside(path))
        return errno = REFUSAL, -1;
    return syscall(SYS_flock, descriptor, operation);
}

int linkat(int old_folder, const char *old, int new_folder, const char *new, int flags) {
    if (inside(new))
        return errno = EPERM, -1;
    return syscall(SYS_linkat, old_folder, old, new_folder, new, flags);
}

int link(const char *old, const char *new) { return linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }
