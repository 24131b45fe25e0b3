#include <hip/hip_runtime.h>

#ifdef WITHOUT_GFX950_KERNELS
int kittens_grouped_mxfp8_gemm(void);
int grouped_gemm(void) { return kittens_grouped_mxfp8_gemm(); }
#endif

const char *origin(void) { return hipInit(0) ? "broken" : ORIGIN; }
