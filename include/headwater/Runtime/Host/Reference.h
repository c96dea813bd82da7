// Library calls as plain loops over host memory: the meaning of each, and what
// runs where no library does.

#ifndef HEADWATER_RUNTIME_HOST_REFERENCE_H
#define HEADWATER_RUNTIME_HOST_REFERENCE_H

#include "headwater/Runtime/Command.h"

#include <bit>
#include <cmath>

namespace headwater {

/// Reads an element of a float32, float16 or bfloat16 array.
inline float loadElement(DType dtype, DevicePointer address, int64_t index) {
  if (dtype == DType::F32)
    return reinterpret_cast<const float *>(address)[index];
  if (dtype == DType::F16)
    return reinterpret_cast<const _Float16 *>(address)[index];
  uint32_t high = reinterpret_cast<const uint16_t *>(address)[index];
  return std::bit_cast<float>(high << 16);
}

/// Writes such an element, rounding to nearest even.
inline void storeElement(DType dtype, DevicePointer address, int64_t index,
                         float value) {
  if (dtype == DType::F32) {
    reinterpret_cast<float *>(address)[index] = value;
  } else if (dtype == DType::F16) {
    reinterpret_cast<_Float16 *>(address)[index] = static_cast<_Float16>(value);
  } else {
    auto bits = std::bit_cast<uint32_t>(value);
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    reinterpret_cast<uint16_t *>(address)[index] =
        std::isnan(value) ? 0x7fc0 : rounded;
  }
}

void runReference(const BoundMatmul &matmul);
/// Only its gelu or that one's slope, which start from the stored result.
void runReferenceGelu(const BoundMatmul &matmul);
void runReference(const BoundAttention &attention);
void runReference(const BoundConvolution &convolution);

} // namespace headwater

#endif // HEADWATER_RUNTIME_HOST_REFERENCE_H
