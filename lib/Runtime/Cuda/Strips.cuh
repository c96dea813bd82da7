// How tensor cores spread a matrix over the registers of a warp.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_STRIPS_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_STRIPS_CUH

#include "KernelSupport.cuh"

namespace headwater::cuda {

/// Halves as tensor cores take them: four squares of 8 x 8, of which each
/// thread has two adjacent elements.
struct Squares {
  uint32_t pairs[4];
};

/// A warp's 16 rows of floats. Of each 8 columns, a thread has two in an upper
/// row, and then the same two in the row 8 below.
template <int Columns>
struct Strip {
  float parts[Columns / 8][4] = {};
};

DEVICE int getLane() { return getThreadInBlock() % kWarpSize; }
/// Four warps have 64 rows between them.
DEVICE int getFirstRow() { return getThreadInBlock() / kWarpSize % 4 * 16; }

/// Where a thread's element `i` of a part lies.
DEVICE int getRowOf(int i) { return getFirstRow() + getLane() / 4 + i / 2 * 8; }
DEVICE int getColumnOf(int part, int i) {
  return 8 * part + getLane() % 4 * 2 + i % 2;
}

/// Calls `body` with each part and element that a thread has of a strip.
template <int Columns, typename Body>
DEVICE void forEachElement(Body body) {
#pragma unroll
  for (int part = 0; part < Columns / 8; ++part)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      body(part, i);
}

/// Combines the values of the four threads that share a row.
template <typename Combine>
DEVICE float shareInRow(float value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < 4; mask *= 2)
    value = combine(value,
                    __nvvm_shfl_sync_bfly_f32(~0U, value, mask, kWarpSize - 1));
  return value;
}

DEVICE float sumRow(float value) {
  return shareInRow(value, [](float x, float y) { return x + y; });
}

DEVICE float findLargestInRow(float value) {
  return shareInRow(value,
                    [](float x, float y) { return __builtin_fmaxf(x, y); });
}

/// Rounds the 16 columns from `column` on.
template <FloatType Type, int Columns>
DEVICE Squares packSquares(const Strip<Columns> &strip, int column) {
  const float *first = strip.parts[column / 8],
              *second = strip.parts[column / 8 + 1];
  return {{pack<Type>(first), pack<Type>(first + 2), pack<Type>(second),
           pack<Type>(second + 2)}};
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_STRIPS_CUH
