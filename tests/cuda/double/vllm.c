/* What vLLM needs beyond torch. It is built only with CUDA_DOUBLE_FOR_VLLM set, as torch would use some of it too. */
#ifdef FOR_VLLM
#define _GNU_SOURCE
#include "double.h"
#include <dlfcn.h>
#include <stdio.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define UNSUPPORTED(name) int name(void) { return 801; }
#define NOT_FOUND 500

SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlShutdown)
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { *handle = (void *)(intptr_t)(index + 1); return 0; }
int nvmlDeviceGetName(void *handle, char *name, unsigned size) { snprintf(name, size, "%s", model()->name); return 0; }
int nvmlDeviceGetUUID(void *handle, char *id, unsigned size) { snprintf(id, size, "GPU-%p", handle); return 0; }
int nvmlDeviceGetCudaComputeCapability(void *handle, int *major, int *minor) { *major = model()->major; *minor = model()->minor; return 0; }
int nvmlDeviceGetMemoryInfo(void *handle, uint64_t *memory) { memory[0] = memory[1] = 80ull << 30; memory[2] = 0; return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status) *status = !*function;
    return *function ? 0 : NOT_FOUND;
}
int cudaHostGetDevicePointer(void **device, void *host, unsigned flags) { *device = host; return 0; }
int cudaOccupancyMaxActiveClusters(int *count) { *count = 16; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *count) { *count = 2; return 0; }
SUCCEEDS(cudaMemcpy2DAsync)
SUCCEEDS(cudaMemcpyToSymbol)
UNSUPPORTED(cuMemAddressFree)
UNSUPPORTED(cuMemAddressReserve)
UNSUPPORTED(cuMemCreate)
UNSUPPORTED(cuMemGetAllocationGranularity)
UNSUPPORTED(cuMemMap)
UNSUPPORTED(cuMemRelease)
UNSUPPORTED(cuMemSetAccess)
UNSUPPORTED(cuMemUnmap)
#endif
