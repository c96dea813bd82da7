// How the kernels of Depthwise.cu share out their work.
//
// A block keeps to one slice of the channels. Its threads form crews, each with
// a thread for every few channels of the slice. A crew takes one task after
// another: a strip of a few columns of one sample, down a run of rows.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISEPARAMETERS_H
#define HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISEPARAMETERS_H

#include "KernelParameters.h"

namespace headwater::cuda {

/// What a thread holds of a square window. It is as much as its registers take.
struct DepthwiseWindow {
  int taps, stride;

  constexpr int countChannels() const { return taps == 3 ? 4 : 2; }
  /// Of the output.
  constexpr int countColumns() const { return 4 / stride; }
  /// How many rows or columns of the output read one of the input, at most.
  constexpr int getDepth() const { return (taps + stride - 1) / stride; }
  constexpr int countThreads() const { return taps == 7 ? 256 : 192; }
  constexpr int countBlocksOnProcessor() const { return taps == 7 ? 1 : 2; }
};

inline constexpr int kLargestCrew = kWarpSize;
/// A block of `addParts` has a warp for each of this many parts at a time.
inline constexpr int kPartsAtOnce = 32;

/// Halves whose channels are adjacent. Strides are in bytes.
struct DepthwiseImage {
  uint64_t address;
  int64_t sampleStride;
  int32_t rowStride, columnStride;
  int32_t rows, columns;
};

struct DepthwiseParameters {
  DepthwiseImage input, output;
  /// Its axes are channels, rows and columns.
  Operand kernel;
  int32_t channels, taps;
  int32_t topPad, leftPad;

  uint32_t slices, crewSize;
  /// There is a task for each sample, run and strip.
  uint32_t tasks, runs, strips;
  int32_t runLength;

  /// The blocks of each slice.
  uint32_t parts;
  /// float[parts, taps * taps, channels], for the kernel's gradient.
  uint64_t partialSums;
};

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_DEPTHWISEPARAMETERS_H
