#include <ucp/api/ucp.h>

const char *mpi_ucx_version(void) { return ucp_get_version_string(); }
