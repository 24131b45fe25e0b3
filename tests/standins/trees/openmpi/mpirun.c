#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const char *mpi_ucx_version(void);

int main(void) {
    const char *moved = getenv("OPAL_PREFIX");
    char help[4096];
    snprintf(help, sizeof help, "%s/share/openmpi/help-orterun.txt", moved ? moved : PREFIX);
    if (access(help, R_OK)) {
        fprintf(stderr, "I couldn't open the help file:\n    %s: No such file or directory.\n", help);
        return 1;
    }
    printf("mpirun (Open MPI) 4.1.6\nUCX %s\n", mpi_ucx_version());
    return 0;
}
