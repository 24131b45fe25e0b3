/* Preloaded into a FUSE server, it holds back each reply for 1 ms, as a network would. */
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    usleep(1000);
    return syscall(SYS_writev, descriptor, parts, count);
}
