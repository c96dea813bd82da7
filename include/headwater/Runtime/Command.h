// Commands whose extents and addresses are numbers: what the executor hands to
// a device. Program.fbs says what each field means.

#ifndef HEADWATER_RUNTIME_COMMAND_H
#define HEADWATER_RUNTIME_COMMAND_H

#include "headwater/Runtime/Convolution.h"
#include "headwater/Runtime/Tensor.h"

#include <array>
#include <cstdint>
#include <variant>
#include <vector>

namespace headwater {

/// An address in a device's memory. Zero stands for an absent operand.
using DevicePointer = uint64_t;

/// A Launch, or a GroupLaunch whose table is in device memory.
struct BoundLaunch {
  /// An index into Variant.kernels.
  uint32_t kernel = 0;
  /// At least 1.
  int64_t blocks = 0;
  /// All of the kernel's arguments, starting with the Control block.
  std::vector<uint64_t> words;
  /// How much it reads and writes.
  int64_t bytes = 0;
};

struct BoundView {
  DevicePointer address = 0;
  /// In elements.
  std::array<int64_t, 3> strides = {};

  explicit operator bool() const { return address != 0; }
};

/// A Matmul whose result is not empty; k may be zero. In each view, one of the
/// last two strides is 1 and the other spans a whole row or column.
struct BoundMatmul {
  int64_t batch = 1, m = 0, n = 0, k = 0;
  DType operandType = DType::F32, resultType = DType::F32;
  BoundView lhs, rhs, result;
  float scale = 1;
  DevicePointer bias = 0, addend = 0;
  bool allowTf32 = false;
  /// Whether the result holds nothing of value while the command is prepared,
  /// so that algorithms may be timed on it.
  bool mayOverwriteResult = false;
  DevicePointer gelu = 0, slopeAt = 0, columnSums = 0;
  bool exactGelu = false;
};

/// An Attention. Its batch and lengths may be zero.
struct BoundAttention {
  int64_t batch = 0, queryHeads = 0, keyHeads = 0;
  int64_t queryLength = 0, keyLength = 0, headSize = 0, valueSize = 0;
  /// The types of the query, key, value and result, with their gradients; of
  /// the bias; and of its gradient.
  DType dtype = DType::BF16, biasType = DType::BF16, biasGradType = DType::BF16;
  float scale = 1;
  bool causal = false;
  /// These are 0 if they would hide no key.
  int64_t windowBefore = 0, windowAfter = 0;
  std::vector<float> alibiSlopes;
  float dropoutRatio = 0;
  uint32_t dropoutStream = 0;
  /// The Control block, from which dropout takes its seed.
  DevicePointer control = 0;

  BoundView query, key, value, result, bias;
  DevicePointer logSumExp = 0, keyLengths = 0, queryStarts = 0, keyStarts = 0;
  int64_t queryCapacity = 0, keyCapacity = 0;
  BoundView resultGrad, queryGrad, keyGrad, valueGrad, biasGrad;

  bool isBackward() const { return resultGrad.address != 0; }
  bool hasWindow() const { return windowBefore != 0 || windowAfter != 0; }
  bool isPacked() const { return queryStarts != 0; }
};

/// A Convolution whose result is not empty.
struct BoundConvolution : ConvolutionGeometry {
  DType dtype = DType::F32;
  bool allowTf32 = false;
  /// As in BoundMatmul.
  bool mayOverwriteResult = false;
};

struct BoundCollective {
  struct Array {
    DevicePointer source, target;
    int64_t count;
    DType dtype;
  };

  format::CollectiveKind kind = format::CollectiveKind::Sum;
  std::vector<Array> arrays;
  /// How many collectives of its entry come before it.
  uint32_t number = 0;
};

struct BoundWait {
  uint32_t collective = 0;
};

using BoundCommand = std::variant<BoundLaunch, BoundMatmul, BoundAttention,
                                  BoundConvolution, BoundCollective, BoundWait>;

} // namespace headwater

#endif // HEADWATER_RUNTIME_COMMAND_H
