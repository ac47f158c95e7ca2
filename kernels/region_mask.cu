// The masking kernel and its C interface, which hrvrl_fast/engines/tensorrt/masking.py loads with ctypes.
// The functions that use CUDA run in the caller's current context, and return null or the text of an error.

#include <cuda_runtime.h>

#include "region_mask.cuh"

#define EXPORT extern "C" __attribute__((visibility("default")))

constexpr uint32_t THREADS_PER_BLOCK = 256;

__global__ void __launch_bounds__(THREADS_PER_BLOCK) region_mask_kernel(const MaskJob job) {
  const uint32_t index = blockIdx.x * THREADS_PER_BLOCK + threadIdx.x;
  if (index < job.get_vector_count()) mask_vector(job, blockIdx.y, index);
}

static const char* get_error_message(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Check that this driver and GPU can run the kernel.
EXPORT const char* region_mask_probe() {
  cudaFuncAttributes attributes;
  return get_error_message(cudaFuncGetAttributes(&attributes, region_mask_kernel));
}

// A grid's second dimension, here the photographs, is limited to 65,535.
EXPORT const char* region_mask_launch(MaskJob* job, cudaStream_t stream) {
  const dim3 grid((job->get_vector_count() + THREADS_PER_BLOCK - 1) / THREADS_PER_BLOCK, job->photo_count);
  void* arguments[] = {job};
  return get_error_message(cudaLaunchKernel(region_mask_kernel, grid, dim3(THREADS_PER_BLOCK), arguments, 0, stream));
}

// Run the same work items on the CPU, for a job in host memory.
EXPORT void region_mask_host(const MaskJob* job) {
  for (uint32_t photo = 0; photo < job->photo_count; ++photo) {
    for (uint32_t index = 0; index < job->get_vector_count(); ++index) mask_vector(*job, photo, index);
  }
}
