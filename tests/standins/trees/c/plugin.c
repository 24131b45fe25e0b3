#include <hip/hip_runtime.h>

const char *rccl_origin(void);

const char *plugin_rccl_origin(void) { return hipInit(0) ? "broken" : rccl_origin(); }
