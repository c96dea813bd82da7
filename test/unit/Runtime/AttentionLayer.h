// An attention's two calls and their tensors, from a description of the case.

#ifndef HEADWATER_TEST_UNIT_RUNTIME_ATTENTIONLAYER_H
#define HEADWATER_TEST_UNIT_RUNTIME_ATTENTIONLAYER_H

#include "LibraryCalls.h"

namespace headwater::test::attention {

struct Case {
  std::string name;
  int64_t batch = 3, heads = 4, keyHeads = 4;
  int64_t queries = 13, keys = 13, size = 8, valueSize = 0;
  DType dtype = DType::BF16;
  bool causal = false, alibi = false;
  int64_t before = 0, after = 0;
  /// Query, key and value are runs of heads in one array.
  bool fused = false;
  /// Heads are outside positions, as in [batch, head, position, size].
  bool headsFirst = false;
  /// Which of batch, head and query the bias has, as in "hq"; null for none.
  const char *bias = nullptr;
  bool biasGrad = false;
  DType biasType = DType::BF16;
  std::vector<int32_t> keyLengths, queryStarts, keyStarts;
  float dropout = 0;
  /// Whether a GPU is expected to do without cuDNN.
  bool fallback = false;
  /// Whether it is expected to use its kernels for short sequences instead.
  bool isShort = false;
  /// Whether Hopper is expected to use its tiled kernels instead.
  bool isTiled = false;
  /// Whether it is expected to use them for the backward pass alone.
  bool isTiledBackward = false;
};

inline std::ostream &operator<<(std::ostream &stream, const Case &c) {
  return stream << c.name;
}

/// Makes the tensors of a case, and its two calls.
class Layer {
public:
  Layer(LibraryCalls &calls, const Case &c) : calls(calls), c(c) {
    describeForward();
    backward = forward;
    backward.resultGrad = rows("resultGrad", false, forward.valueSize, true);
    std::tie(backward.queryGrad, backward.keyGrad, backward.valueGrad) =
        makeInputs("Grad", false);
    if (c.biasGrad)
      backward.biasGrad = makeBias("biasGrad", false);
  }

  BoundAttention forward, backward;

private:
  /// Packed tensors have this many rows after the last sequence.
  static constexpr int64_t kSpareRows = 5;

  DevicePointer make(const std::string &name, DType dtype, int64_t size,
                     bool isSet) {
    return isSet ? calls.random(name, dtype, size)
                 : calls.unset(name, dtype, size);
  }

  BoundView rows(const std::string &name, bool ofKeys, int64_t size, bool isSet,
                 int64_t moreHeads = 0) {
    int64_t heads = (ofKeys ? c.keyHeads : c.heads) + moreHeads;
    int64_t length = ofKeys ? c.keys : c.queries;
    int64_t positions = c.batch * length, width = heads * size;
    if (forward.isPacked())
      positions = ofKeys ? forward.keyCapacity : forward.queryCapacity;
    DevicePointer address = make(name, c.dtype, positions * width, isSet);
    if (c.headsFirst)
      return {address, {length * width, length * size, size}};
    return {address, {forward.isPacked() ? 0 : length * width, size, width}};
  }

  std::tuple<BoundView, BoundView, BoundView>
  makeInputs(const std::string &suffix, bool isSet) {
    if (!c.fused)
      return {rows("query" + suffix, false, c.size, isSet),
              rows("key" + suffix, true, c.size, isSet),
              rows("value" + suffix, true, forward.valueSize, isSet)};
    BoundView all = rows("all" + suffix, false, c.size, isSet, 2 * c.keyHeads);
    size_t step = c.size * getByteWidth(c.dtype);
    return {all,
            {all.address + c.heads * step, all.strides},
            {all.address + (c.heads + c.keyHeads) * step, all.strides}};
  }

  BoundView makeBias(const std::string &name, bool isSet) {
    std::array sizes = {c.batch, c.heads, c.queries};
    BoundView view;
    int64_t size = c.keys;
    for (int axis = 2; axis >= 0; --axis) {
      if (!std::strchr(c.bias, "bhq"[axis]))
        continue;
      view.strides[axis] = size;
      size *= sizes[axis];
    }
    view.address = make(name, c.biasType, size, isSet);
    return view;
  }

  void describeForward() {
    forward = {.batch = c.batch,
               .queryHeads = c.heads,
               .keyHeads = c.keyHeads,
               .queryLength = c.queries,
               .keyLength = c.keys,
               .headSize = c.size,
               .valueSize = c.valueSize ? c.valueSize : c.size,
               .dtype = c.dtype,
               .biasType = c.biasType,
               .biasGradType = c.biasType,
               .scale = 1.5F / std::sqrt(static_cast<float>(c.size)),
               .causal = c.causal,
               .windowBefore = c.before,
               .windowAfter = c.after,
               .dropoutRatio = c.dropout};
    // These are not the slopes that cuDNN would choose by itself.
    for (int head = 0; c.alibi && head < c.heads; ++head)
      forward.alibiSlopes.push_back(0.1F * static_cast<float>(head + 1));
    if (!c.keyLengths.empty())
      forward.keyLengths = calls.counts("keyLengths", c.keyLengths);
    if (!c.queryStarts.empty()) {
      const auto &keyStarts = c.keyStarts.empty() ? c.queryStarts : c.keyStarts;
      forward.queryStarts = calls.counts("queryStarts", c.queryStarts);
      forward.keyStarts = calls.counts("keyStarts", keyStarts);
      forward.queryCapacity = c.queryStarts.back() + kSpareRows;
      forward.keyCapacity = keyStarts.back() + kSpareRows;
    }
    std::tie(forward.query, forward.key, forward.value) = makeInputs("", true);
    forward.result = rows("result", false, forward.valueSize, false);
    forward.logSumExp =
        calls.unset("logSumExp", DType::F32, c.batch * c.heads * c.queries);
    if (c.bias)
      forward.bias = makeBias("bias", true);
  }

  LibraryCalls &calls;
  const Case &c;
};

using OnDevices = testing::TestWithParam<std::tuple<Target, Case>>;

inline std::string
getTestName(const testing::TestParamInfo<std::tuple<Target, Case>> &info) {
  auto [target, c] = info.param;
  return c.name + "_" + EnumNameTarget(target);
}

inline void expectLibrary(const LibraryCalls &calls, Target target,
                          const Case &c) {
  if (target != Target::Cuda)
    return;
  if (c.fallback)
    EXPECT_THAT(calls.getProfileNames(), testing::HasSubstr("fallback"));
  else if (c.isTiled && hasHopper())
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(testing::HasSubstr("tiled attention backward"),
                               testing::Not(testing::HasSubstr("cuDNN"))));
  else if (c.isTiledBackward && hasHopper())
    EXPECT_THAT(calls.getProfileNames(),
                testing::HasSubstr("tiled attention backward"));
  else if (c.isShort)
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(testing::HasSubstr("short attention backward"),
                               testing::Not(testing::HasSubstr("cuDNN"))));
  else
    EXPECT_THAT(calls.getProfileNames(),
                testing::AllOf(testing::HasSubstr("cuDNN attention backward"),
                               testing::Not(testing::HasSubstr("fallback"))));
}

} // namespace headwater::test::attention

#endif // HEADWATER_TEST_UNIT_RUNTIME_ATTENTIONLAYER_H
