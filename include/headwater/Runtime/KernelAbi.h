// How the runtime calls generated kernels. The compiler and the runtime both
// include this file, and stored programs depend on it.
//
// A kernel's arguments are 64-bit words: the address of the Control block, then
// the launch's own. Its work is a one-dimensional grid of blocks. On CUDA each
// word is a kernel parameter, and shared memory is static. If an image holds
// `griddepcontrol.wait`, its kernels begin with that, and so may be launched
// before the kernel in front of them has ended.
//
// A group kernel has two words: the Control block and a table of words,
//
//   count, stride, firstBlock[count + 1], then count rows of `stride` words
//
// in which a row is the member's body, followed by its arguments.

#ifndef HEADWATER_RUNTIME_KERNELABI_H
#define HEADWATER_RUNTIME_KERNELABI_H

#include <cstdint>

namespace headwater {

/// The version of Program.fbs and of this file that the compiler writes.
inline constexpr uint32_t kProgramVersion = 4;

/// The rows in each part of a Matmul's `column_sums`.
inline constexpr int64_t kSummedRows = 192;

/// The deepest product that Hopper multiplies with the runtime's own kernel.
/// That is about a tenth slower than cuBLASLt, but spares a gelu its own pass.
inline constexpr int64_t kMostGeluDepth = 2048;

/// What every kernel can see. It lives in device memory.
struct Control {
  /// The Philox key: the user's seed, mixed with the rank.
  uint64_t seed;
  /// How many forward passes came before this one.
  uint64_t call;
  /// Zero, or one more than an index into Entry.faults. While it is set,
  /// kernels that would write state return at once.
  uint32_t fault;
};

/// Runs the blocks from `begin` up to `end` on the calling CPU thread.
using HostKernel = void (*)(const uint64_t *words, int64_t begin, int64_t end);

} // namespace headwater

#endif // HEADWATER_RUNTIME_KERNELABI_H
