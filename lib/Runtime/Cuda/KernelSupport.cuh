// What the hand-written kernels share. Clang compiles them to PTX without
// CUDA's headers.

#ifndef HEADWATER_LIB_RUNTIME_CUDA_KERNELSUPPORT_CUH
#define HEADWATER_LIB_RUNTIME_CUDA_KERNELSUPPORT_CUH

#include "KernelParameters.h"

#include <type_traits>

#define KERNEL extern "C" __attribute__((global)) void
#define DEVICE static inline __attribute__((device, always_inline))
#define MEMBER __attribute__((device, always_inline))
#define INLINED __attribute__((always_inline))

namespace headwater::cuda {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLog2E = 1.44269504F;

/// A row of an operand.
struct Row {
  int64_t batch, head, position;
};

/// The rows that one sequence takes up.
struct Range {
  int64_t begin, length;
};

DEVICE unsigned getThreadInBlock() { return __nvvm_read_ptx_sreg_tid_x(); }
DEVICE uint32_t getBlock() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE uint32_t countAllBlocks() { return __nvvm_read_ptx_sreg_nctaid_x(); }

DEVICE int64_t getThread() {
  return int64_t{getBlock()} * kBuiltinThreads + getThreadInBlock();
}

DEVICE float exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
DEVICE float exp(float x) { return __nvvm_ex2_approx_f(x * kLog2E); }
DEVICE float log(float x) { return __nvvm_lg2_approx_f(x) * 0.69314718F; }

template <typename T>
DEVICE T &at(uint64_t address, int64_t index = 0) {
  return reinterpret_cast<T *>(address)[index];
}

template <FloatType Type>
using Half = std::conditional_t<Type == FloatType::BF16, __bf16, _Float16>;

template <FloatType Type>
DEVICE uint32_t pack(const float *pair) {
  uint32_t both;
  if constexpr (Type == FloatType::BF16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
        : "=r"(both)
        : "f"(pair[1]), "f"(pair[0]));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;"
        : "=r"(both)
        : "f"(pair[1]), "f"(pair[0]));
  return both;
}

/// The first or the second half of a pair.
template <FloatType Type>
DEVICE float unpack(uint32_t pair, int place) {
  if constexpr (Type == FloatType::BF16)
    return __builtin_bit_cast(float, place ? pair & 0xffff0000 : pair << 16);
  using Pair = _Float16 __attribute__((ext_vector_type(2)));
  return __builtin_bit_cast(Pair, pair)[place];
}

DEVICE float load(FloatType type, uint64_t address, int64_t index) {
  if (type == FloatType::F32)
    return at<float>(address, index);
  if (type == FloatType::F16)
    return at<_Float16>(address, index);
  return at<__bf16>(address, index);
}

DEVICE void store(const Operand &operand, int64_t index, float value) {
  if (operand.type == FloatType::F32)
    at<float>(operand.address, index) = value;
  else if (operand.type == FloatType::F16)
    at<_Float16>(operand.address, index) = static_cast<_Float16>(value);
  else
    at<__bf16>(operand.address, index) = static_cast<__bf16>(value);
}

DEVICE int64_t getOffset(const Operand &operand, Row row) {
  return row.batch * operand.strides[0] + row.head * operand.strides[1] +
         row.position * operand.strides[2];
}

DEVICE float load(const Operand &operand, Row row, int64_t element) {
  return load(operand.type, operand.address, getOffset(operand, row) + element);
}

/// Splits a flat index into a row; the batch is what is left over.
DEVICE Row getRow(int64_t index, int64_t heads, int64_t positions) {
  return {index / positions / heads, index / positions % heads,
          index % positions};
}

DEVICE int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : (value > high ? high : value);
}

/// Bad starts and lengths are clamped, so that no access is out of bounds.
DEVICE Range getRange(const Sequences &s, bool ofKeys, int64_t batch) {
  Range range = {0, ofKeys ? s.keyLength : s.queryLength};
  if (uint64_t starts = ofKeys ? s.keyStarts : s.queryStarts) {
    int64_t capacity = ofKeys ? s.keyCapacity : s.queryCapacity;
    range.begin = clamp(at<int32_t>(starts, batch), 0, capacity);
    int64_t end = clamp(at<int32_t>(starts, batch + 1), range.begin, capacity);
    range.length = clamp(end - range.begin, 0, range.length);
  }
  if (ofKeys && s.keyLengths)
    range.length = clamp(at<int32_t>(s.keyLengths, batch), 0, range.length);
  return range;
}

DEVICE float &getLogSumExp(const AttentionParameters &p, Row head, int query) {
  return at<float>(p.logSumExp, (head.batch * p.queryHeads + head.head) *
                                        p.sequences.queryLength +
                                    query);
}

} // namespace headwater::cuda

#endif // HEADWATER_LIB_RUNTIME_CUDA_KERNELSUPPORT_CUH
