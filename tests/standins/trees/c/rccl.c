#include <hip/hip_runtime.h>

const char *rccl_origin(void) { return hipInit(0) ? "broken" : ORIGIN; }
