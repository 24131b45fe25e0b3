#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Like LLVM's option registry, this aborts when one process maps the library from two files. */
__attribute__((constructor)) static void register_options(void) {
    const char *owner = getenv("STANDIN_COMGR_PID");
    char pid[16];
    if (owner && atoi(owner) == getpid()) {
        fputs("CommandLine Error: Option 'spirv-expand-step' registered more than once!\n", stderr);
        abort();
    }
    snprintf(pid, sizeof pid, "%d", getpid());
    setenv("STANDIN_COMGR_PID", pid, 1);
}

int amd_comgr_get_version(void) { return 0; }
