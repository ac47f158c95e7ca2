// Region masking: out[b, s, pixel] = regions[b, pixel] & subsets[s] ? photos[b, pixel] : black.
//
// One work item reads 16 bytes of a photograph once, and writes them in every subset. Adjacent items access
// adjacent vectors, so every access on the device is coalesced. The host compiles the same function for its test.
#pragma once

#include <cstdint>

#define HOST_DEVICE __host__ __device__ __forceinline__

struct alignas(16) Vector {
  uint32_t words[4];
};

struct MaskJob {
  const Vector* photos;    // [B, H, W, 3] uint8
  const uint8_t* regions;  // [B, H, W]
  Vector* out;             // [B, S, H, W, 3] uint8
  uint32_t photo_count;    // B
  uint32_t pixel_count;    // H W, a multiple of 16 and below 2^30
  uint32_t subsets;        // four bits each, the first subset in the lowest bits
  uint32_t subset_count;   // S, at most 8

  HOST_DEVICE uint32_t get_vector_count() const { return pixel_count / 16 * 3; }
};

// 0xFF in each byte of `bits` that shares a bit with `subset`, else 0. A byte is at most 15 after the AND, so adding
// 0x7F sets its top bit exactly when it is not zero, and never carries into the next.
HOST_DEVICE uint32_t compute_byte_mask(uint32_t bits, uint32_t subset) {
  const uint32_t overlap = bits & subset * 0x01010101u;
  return ((overlap + 0x7F7F7F7Fu) >> 7 & 0x01010101u) * 0xFFu;
}

HOST_DEVICE void mask_vector(const MaskJob& job, uint64_t photo, uint32_t index) {
  const Vector colors = job.photos[photo * job.get_vector_count() + index];

  // The 16 bytes span exactly 6 pixels, and start `phase` bytes into the first.
  const uint8_t* regions = job.regions + photo * job.pixel_count + 16 * index / 3;
  const uint32_t phase = 16 * index % 3;
  uint64_t packed_regions = 0;
  for (int pixel = 0; pixel < 6; ++pixel) packed_regions |= uint64_t{regions[pixel]} << 8 * pixel;
  Vector bits{};  // each colour byte's region bits, little-endian
  for (int byte = 0; byte < 16; ++byte) {
    bits.words[byte / 4] |= uint32_t(packed_regions >> 8 * ((byte + phase) / 3) & 0xFF) << 8 * (byte % 4);
  }

  for (uint32_t subset_index = 0; subset_index < job.subset_count; ++subset_index) {
    const uint32_t subset = job.subsets >> 4 * subset_index & 0xF;
    Vector masked;
    for (int word = 0; word < 4; ++word) {
      masked.words[word] = colors.words[word] & compute_byte_mask(bits.words[word], subset);
    }
    job.out[(photo * job.subset_count + subset_index) * job.get_vector_count() + index] = masked;
  }
}
